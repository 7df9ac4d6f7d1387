"""The public protobuf's replies, translated to OpenAI's JSON. Pure: batch files take the same way.

A whole reply and a stream's chunks come from the same code, so the chunks always join to the whole.
"""

import base64
import struct
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai.logprobs import CompletionLogprobs, chat_logprobs, prompt_logprobs
from tokenwire_frontend.api.openai.requests import CompletionCall, EmbeddingsCall

Json = dict[str, Any]

FINISH_REASONS = {
    pb.FINISH_REASON_UNSPECIFIED: None,
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
_encode = msgspec.json.Encoder().encode


class _ChoiceWriter:
    """Turns the choices of one prompt into JSON, remembering what a stream has already said of each."""

    def __init__(self, request: pb.GenerateRequest, place: int) -> None:
        sampling = self._sampling = request.sampling
        self._prompt = request.prompt
        self._first_index = place * max(sampling.n, 1)
        self._has_logprobs = sampling.HasField("logprobs")
        self._has_ids = sampling.return_token_ids
        # A completion has an echoed prompt's logprobs among its own. A chat has no such place.
        echoed_chat = request.HasField("chat") and sampling.echo and self._has_logprobs
        self._has_prompt_logprobs = sampling.HasField("prompt_logprobs") or echoed_chat
        self._prompt_ids: list[int] = []
        self._prompt_logprobs: list[pb.TokenLogprobs] = []
        self._begun: dict[int, CompletionLogprobs | None] = {}

    def note_prompt(self, response: pb.GenerateResponse) -> None:
        if not self._begun:
            self._prompt_ids.extend(response.prompt_token_ids)
            self._prompt_logprobs.extend(response.prompt_logprobs)

    def about_prompt(self) -> Json:
        about: Json = {"prompt_token_ids": self._prompt_ids} if self._has_ids else {}
        if self._has_prompt_logprobs:
            about["prompt_logprobs"] = prompt_logprobs(self._prompt_logprobs)
        return about

    def completion(self, choice: pb.Choice) -> Json:
        result = self._common(choice)
        result["text"] = choice.text
        first = choice.index not in self._begun
        if first:
            self._begun[choice.index] = CompletionLogprobs() if self._has_logprobs else None
            result |= self.about_prompt()
        if logprobs := self._begun[choice.index]:
            echoed = (self._prompt_logprobs, self._prompt) if first and self._sampling.echo else ((), "")
            result["logprobs"] = logprobs.piece(choice.logprobs, *echoed)
        if choice.reasoning_content:
            result["reasoning_content"] = choice.reasoning_content
        return result

    def chat(self, choice: pb.Choice, key: str) -> Json:
        """`key` is "message" for a whole choice and "delta" for a piece."""
        message: Json = {}
        if choice.index not in self._begun:
            self._begun[choice.index] = None
            message = {"role": "assistant", "content": None if choice.tool_calls else ""}
        if text := choice.text:
            message["content"] = text
        if choice.reasoning_content:
            message["reasoning_content"] = choice.reasoning_content
        if choice.tool_calls:
            message["tool_calls"] = [_tool_call(call, indexed=key == "delta") for call in choice.tool_calls]
        result = self._common(choice)
        result[key] = message
        if self._has_logprobs:
            result["logprobs"] = chat_logprobs(choice.logprobs)
        return result

    def _common(self, choice: pb.Choice) -> Json:
        reason = FINISH_REASONS[choice.finish_reason]
        result: Json = {"index": self._first_index + choice.index, "logprobs": None, "finish_reason": reason}
        if self._has_ids:
            result["token_ids"] = list(choice.token_ids)
        if reason:
            matched = choice.WhichOneof("matched_stop")
            result["stop_reason"] = getattr(choice, matched) if matched else None
            result["seed"] = choice.seed
        return result


def _tool_call(call: pb.ToolCall, *, indexed: bool) -> Json:
    result: Json = {"index": call.index} if indexed else {}
    if call.name:
        return result | {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
    return result | {"function": {"arguments": call.arguments}}


def _head(completion: CompletionCall, first: pb.GenerateResponse, chat_object: str) -> Json:
    prefix, kind = ("chatcmpl", chat_object) if completion.is_chat else ("cmpl", "text_completion")
    return {
        "id": f"{prefix}-{first.id}",
        "object": kind,
        "created": int(time.time()),
        "model": first.model,
        "system_fingerprint": first.digest[:16] or None,  # a seed repeats its tokens while this stays the same
    }


def _usage(usages: Sequence[pb.Usage]) -> Json:
    return {
        "prompt_tokens": sum(usage.prompt_tokens for usage in usages),
        "completion_tokens": sum(usage.completion_tokens for usage in usages),
        "total_tokens": sum(usage.total_tokens for usage in usages),
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
    }


def completion_reply(completion: CompletionCall, responses: Sequence[pb.GenerateResponse]) -> Json:
    """The body for either route, from the joined response to each of `completion.requests`."""
    reply: Json = _head(completion, responses[0], "chat.completion") | {"choices": []}
    for place, (request, response) in enumerate(zip(completion.requests, responses, strict=True)):
        choices = _ChoiceWriter(request, place)
        choices.note_prompt(response)
        if completion.is_chat:
            reply["choices"] = [choices.chat(choice, "message") for choice in response.choices]
            reply |= choices.about_prompt()
        else:
            reply["choices"].extend(map(choices.completion, response.choices))
    return reply | {"usage": _usage([response.usage for response in responses])}


class ChunkEncoder:
    """One stream's server-sent events. Each holds one choice, since many clients read only `choices[0]`."""

    def __init__(self, completion: CompletionCall) -> None:
        self._completion = completion
        self._is_chat = completion.is_chat
        self._choices = [_ChoiceWriter(request, place) for place, request in enumerate(completion.requests)]
        self._usages: list[pb.Usage] = []
        self._open = b""  # what every event starts with, encoded once
        self._close = b'],"usage":null}\n\n' if completion.include_usage else b"]}\n\n"
        self._prompt_is_due = self._is_chat

    def feed(self, place: int, response: pb.GenerateResponse) -> bytes:
        """The events for a message about the prompt at `place`; perhaps none."""
        if not self._open:
            head = _head(self._completion, response, "chat.completion.chunk")
            self._open = b"data: " + _encode(head)[:-1] + b',"choices":['
        choices = self._choices[place]
        choices.note_prompt(response)
        if response.HasField("usage"):
            self._usages.append(response.usage)
        events = []
        for choice in response.choices:
            body = _encode(choices.chat(choice, "delta") if self._is_chat else choices.completion(choice))
            close = self._close
            if self._prompt_is_due:
                self._prompt_is_due = False
                if about := choices.about_prompt():
                    close = b"]," + _encode(about)[1:-1] + close[1:]
            events += [self._open, body, close]
        return b"".join(events)

    def end(self) -> bytes:
        usage = self._open + b'],"usage":' + _encode(_usage(self._usages)) + b"}\n\n"
        return (usage if self._completion.include_usage else b"") + b"data: [DONE]\n\n"


def embeddings_reply(embeddings: EmbeddingsCall, response: pb.EmbedResponse) -> Json:
    def vector(values: Sequence[float]) -> str | list[float]:
        if embeddings.base64:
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
    }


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
    return [
        *({"id": name, **card, "parent": None} for name in (info.model, *info.aliases)),
        *({"id": name, **card, "parent": info.model} for name in info.adapters),
    ]
