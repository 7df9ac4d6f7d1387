"""OpenAI request bodies, translated to the public protobuf. Pure functions: batch files take the same way."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai.fields import BOOL, IDS, INT32, TEXT, TEXTS, Fields, Int32, Kind, checked, parse_json
from tokenwire_frontend.api.openai.messages import read_chat
from tokenwire_frontend.api.openai.sampling import read_sampling

Body = bytes | Mapping[str, Any]

MAX_PROMPTS = 2048
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions; a chat has none
_INPUTS = "a string, a list of strings, a list of token ids or a list of such lists"
_HARMLESS = (
    *("user", "metadata", "safety_identifier", "store", "service_tier", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),  # hints for speed
)


@dataclass(frozen=True)
class CompletionCall:
    """A call of /v1/completions or /v1/chat/completions."""

    requests: list[pb.GenerateRequest]  # one for each prompt; a chat has one
    stream: bool
    include_usage: bool
    names: Mapping[str, str]  # for `named_as_sent`

    @property
    def is_chat(self) -> bool:
        return self.requests[0].HasField("chat")


@dataclass(frozen=True)
class EmbeddingsCall:
    """A call of /v1/embeddings."""

    request: pb.EmbedRequest
    base64: bool


def read_chat_completion(body: Body) -> CompletionCall:
    return _read_chat_completion(Fields(parse_json(body)))


def read_completion(body: Body) -> CompletionCall:
    return _read_completion(Fields(parse_json(body)))


def read_render(body: Body) -> CompletionCall:
    fields = Fields(parse_json(body))
    completion = _read_chat_completion(fields) if _has_messages(fields) else _read_completion(fields)
    if len(completion.requests) > 1:
        fields.refuse("prompt", "must be a single prompt here; render each with its own call")
    return completion


def read_embeddings(body: Body) -> EmbeddingsCall:
    fields = Fields(parse_json(body))
    request = pb.EmbedRequest(
        model=fields.take("model", TEXT),
        inputs=[
            pb.EmbedInput(text=each) if isinstance(each, str) else pb.EmbedInput(token_ids=each)
            for each in _read_inputs(fields, "input")
        ],
        dimensions=fields.take("dimensions", INT32),
        priority=fields.take("priority", INT32),
        cache_salt=fields.take("cache_salt", TEXT),
    )
    encoding = fields.one_of("encoding_format", "float", "base64")
    fields.only_defaults({"add_special_tokens": True})
    fields.skip(*_HARMLESS)
    fields.finish()
    return EmbeddingsCall(request, base64=encoding == "base64")


def read_tokenize(body: Body) -> pb.TokenizeRequest:
    fields = Fields(parse_json(body))
    request = pb.TokenizeRequest(model=fields.take("model", TEXT))
    if _has_messages(fields):
        request.chat.CopyFrom(read_chat(fields))
    else:
        request.prompt = fields.need("prompt", TEXT)
        if "add_special_tokens" in fields:
            request.add_special_tokens = fields.take("add_special_tokens", BOOL)
    fields.only_defaults({"return_token_strs": False})
    fields.skip(*_HARMLESS)
    fields.finish()
    return request


def read_detokenize(body: Body) -> pb.DetokenizeRequest:
    fields = Fields(parse_json(body))
    request = pb.DetokenizeRequest(
        model=fields.take("model", TEXT),
        token_ids=fields.need("tokens", IDS),
        skip_special_tokens=fields.take("skip_special_tokens", BOOL),
    )
    fields.skip(*_HARMLESS)
    fields.finish()
    return request


@contextmanager
def named_as_sent(names: Mapping[str, str]) -> Iterator[None]:
    """Errors from below name protobuf fields. This renames those that the request spelt in another way."""
    try:
        yield
    except RequestError as error:
        for inner, outer in names.items():
            if found := re.match(rf"{inner}(\.\w+)?\b", error.field):
                message, count = re.subn(rf"\b{inner}(\.\w+)?\b", outer, error.message, count=1)
                message = message if count else f"{outer}: {message}"
                raise RequestError(message, field=outer + error.field[found.end() :], code=error.code) from None
        raise


def _has_messages(fields: Fields) -> bool:
    if ("messages" in fields) == ("prompt" in fields):
        fields.refuse("prompt", "or messages must be given, but not both")
    return "messages" in fields


def _read_chat_completion(fields: Fields) -> CompletionCall:
    names = {"logprobs": "top_logprobs"}
    request = pb.GenerateRequest(chat=read_chat(fields), sampling=read_sampling(fields, names))
    top = fields.take("top_logprobs", INT32)
    if fields.take("logprobs", BOOL):
        request.sampling.logprobs = top or 0
    elif top:
        fields.refuse("top_logprobs", "needs logprobs to be true")
    fields.only_defaults({"modalities": ["text"], "verbosity": "medium", "include_reasoning": True})
    return _finish(fields, [request], names)


def _read_completion(fields: Fields) -> CompletionCall:
    names: dict[str, str] = {}
    prompts = _read_inputs(fields, "prompt")
    sampling = read_sampling(fields, names)
    if "logprobs" in fields:
        sampling.logprobs = fields.take("logprobs", INT32)
    if not sampling.HasField("max_tokens"):
        sampling.max_tokens = max(_COMPLETION_TOKENS, sampling.min_tokens)
    fields.only_defaults({"suffix": "", "add_special_tokens": True})
    # Each prompt gets a copy of the settings, so a small body could otherwise ask for gigabytes.
    if (len(prompts) - 1) * sampling.ByteSize() > 16 << 20:
        fields.refuse("prompt", f"has too many entries ({len(prompts)}) for settings this large; send fewer at a time")
    requests = [
        pb.GenerateRequest(prompt=prompt, sampling=sampling)
        if isinstance(prompt, str)
        else pb.GenerateRequest(token_ids=prompt, sampling=sampling)
        for prompt in prompts
    ]
    return _finish(fields, requests, names)


def _finish(fields: Fields, requests: list[pb.GenerateRequest], names: dict[str, str]) -> CompletionCall:
    """Reads the fields that the two routes share, and refuses what is left."""
    shared = pb.GenerateRequest(
        model=fields.take("model", TEXT),
        priority=fields.take("priority", INT32),
        cache_salt=fields.take("cache_salt", TEXT),
    )
    if (len(requests) - 1) * shared.ByteSize() > 16 << 20:
        fields.refuse("cache_salt" if len(shared.cache_salt) > len(shared.model) else "model", "is too long")
    for request in requests:
        request.MergeFrom(shared)
    stream = fields.take("stream", BOOL)
    options = fields.child("stream_options")
    include_usage = options.take("include_usage", BOOL)
    options.skip("include_obfuscation")
    options.only_defaults({"continuous_usage_stats": False})
    options.finish()
    fields.skip(*_HARMLESS)
    fields.finish()
    return CompletionCall(requests, bool(stream), bool(include_usage), names)


def _read_inputs(fields: Fields, key: str) -> list[str | pb.TokenIds]:
    given = fields.need(key, Kind(str | list, _INPUTS))
    if isinstance(given, str):
        return [given]
    if not given:
        fields.refuse(key, "is an empty list; give at least one input")
    if not isinstance(given[0], str | list):
        return [pb.TokenIds(ids=checked(given, Kind(IDS.shape, _INPUTS), key))]
    if len(given) > MAX_PROMPTS:
        fields.refuse(key, f"has {len(given)} entries; send at most {MAX_PROMPTS} at a time")
    if isinstance(given[0], str):
        return list(checked(given, Kind(TEXTS.shape, _INPUTS), key))
    return [pb.TokenIds(ids=ids) for ids in checked(given, Kind(list[list[Int32]], _INPUTS), key)]
