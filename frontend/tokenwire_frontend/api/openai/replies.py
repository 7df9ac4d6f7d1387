"""The JSON of errors, and of the routes that generate no text. These are pure functions, which batch files use too."""

import base64
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai.requests import CompletionRequest, EmbeddingsRequest

Json = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


def error_body(error: RequestError, status: int) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.field or None, "code": error.code.value}}


def embeddings_reply(embeddings: EmbeddingsRequest, response: pb.EmbedResponse) -> Json:
    def vector(values: Sequence[float]) -> str | list[float]:
        if embeddings.body.encoding_format == "base64":
            return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
        return list(values)

    data = [
        {"object": "embedding", "index": index, "embedding": vector(embedding.values)}
        for index, embedding in enumerate(response.embeddings)
    ]
    usage = {"prompt_tokens": response.usage.prompt_tokens, "total_tokens": response.usage.total_tokens}
    return {"object": "list", "model": response.model, "data": data, "usage": usage}


def render_reply(response: pb.RenderResponse) -> Json:
    template = {"source": response.template.source, "sha256": response.template.sha256}
    return {
        "prompt": response.prompt,
        "token_ids": list(response.token_ids),
        "template": template if response.HasField("template") else None,
        "sampling": _plain(response.sampling),
        "notes": _notes(response.notes),
    }


def vllm_render_reply(
    completion: CompletionRequest, responses: Sequence[pb.RenderResponse], request_id: str
) -> Json | list[Json]:
    """vLLM's shape: one object for a chat, and a list for a completion."""
    body, prefix = completion.body, "chatcmpl" if completion.is_chat else "cmpl"
    rendered = [
        {
            "request_id": f"{prefix}-{request_id}" + (f"-{index}" if len(responses) > 1 else ""),
            "model": response.model,
            "token_ids": list(response.token_ids),
            "sampling_params": _plain(response.sampling),
            "features": None,
            "stream": body.stream,
            "stream_options": body.stream_options if body.stream else None,
            "cache_salt": body.cache_salt or None,
            "priority": body.priority,
            "notes": _notes(response.notes),
        }
        for index, response in enumerate(responses)
    ]
    return rendered[0] if completion.is_chat else rendered


def tokenize_reply(response: pb.TokenizeResponse) -> Json:
    return {
        "tokens": list(response.token_ids),
        "count": len(response.token_ids),
        "max_model_len": response.max_model_len,
        "token_strs": list(response.token_strs) or None,
    }


def tokenizer_info_reply(info: pb.GetTokenizerInfoResponse) -> Json:
    """With the keys of tokenizer_config.json. The class is the one in transformers that tokenizes as we do."""
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **info.special_tokens,
        "added_tokens_decoder": {str(id): {"content": text} for id, text in sorted(info.added_tokens.items())},
        "model_max_length": info.max_model_len,
        "chat_template": info.chat_template or None,
    }


def _notes(notes: Iterable[pb.Note]) -> list[Json]:
    return [{"kind": note.kind, "field": note.field, "message": note.message} for note in notes]


def _plain(message: pb.Sampling | pb.StructuredOutputs) -> Json:
    """The fields that are set. Protobuf's own JSON would write the seed as a string."""
    result: Json = {}
    for field, value in message.ListFields():
        if isinstance(value, pb.StructuredOutputs):
            value = _plain(value)
        elif field.name == "logits_processors":
            value = {name: msgspec.json.decode(arguments or "{}") for name, arguments in value.items()}
        elif field.name == "logit_bias":
            value = {str(token): bias for token, bias in sorted(value.items())}
        elif not isinstance(value, str | int | float):
            value = list(value)
        result[field.name] = value
    return result


def model_cards(info: pb.GetModelInfoResponse, created: int) -> list[Json]:
    card = {"object": "model", "created": created, "owned_by": "tokenwire", "max_model_len": info.max_model_len}
    paths = info.adapter_paths
    return [
        *({"id": name, **card, "root": info.model, "parent": None} for name in (info.model, *info.aliases)),
        *({"id": name, **card, "root": paths.get(name, name), "parent": info.model} for name in info.adapters),
    ]


def transfer_fields(response: pb.GenerateResponse) -> Json:
    if not response.HasField("kv_transfer_params"):
        return {}
    params = response.kv_transfer_params
    return {"kv_transfer_params": {name: getattr(params, name) for name in params.DESCRIPTOR.fields_by_name}}
