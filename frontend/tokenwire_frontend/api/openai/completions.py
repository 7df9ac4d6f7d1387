"""Generated text as OpenAI's JSON: a whole completion, or its chunks. Batch files use this too.

Both come from the same code, so the chunks always join to the whole.
"""

import time
from collections.abc import Iterable, Sequence

import msgspec

from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.http_responses import fingerprint_of
from tokenwire_frontend.api.openai.logprobs import CompletionLogprobs, chat_logprobs, prompt_logprobs
from tokenwire_frontend.api.openai.replies import Json, transfer_fields
from tokenwire_frontend.api.openai.requests import CompletionRequest

FINISH_REASONS = {
    pb.FINISH_REASON_UNSPECIFIED: None,
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
# vLLM's clients read these as attributes, so a whole reply has them even when they are null.
_NO_PROMPT_FIELDS = {"prompt_token_ids": None, "prompt_logprobs": None}
_NO_CHOICE_FIELDS = {"token_ids": None}
_encode = msgspec.json.Encoder().encode


class _ChoiceWriter:
    """Turns the choices of one prompt into JSON. In a stream, it remembers which choices have begun."""

    def __init__(self, completion: CompletionRequest, index: int) -> None:
        request = completion.requests[index]
        sampling = self._sampling = request.sampling
        self._is_text = request.HasField("prompt")
        self._is_truncated = request.HasField("truncate_prompt_tokens")
        self._shows_prompt_text = completion.body.return_prompt_text
        self._first_index = index * max(sampling.n, 1)
        self._has_ids = sampling.return_token_ids
        self._uses_functions = completion.uses_functions
        self._tokens_as_ids = bool(completion.body.return_tokens_as_token_ids)
        self._has_logprobs = sampling.HasField("logprobs") or bool(sampling.logprob_token_ids)
        # A completion puts an echoed prompt's logprobs before its own. A chat returns them as prompt_logprobs.
        echoed_chat = completion.is_chat and sampling.echo and self._has_logprobs
        self._has_prompt_logprobs = sampling.HasField("prompt_logprobs") or echoed_chat
        self._prompt_ids: list[int] = []
        self._prompt_text = "" if sampling.return_prompt_text else request.prompt
        self._prompt_logprobs: list[pb.TokenLogprobs] = []
        self._begun: dict[int, CompletionLogprobs | None] = {}

    def keep_prompt_fields(self, response: pb.GenerateResponse) -> None:
        if not self._begun:
            self._prompt_ids.extend(response.prompt_token_ids)
            self._prompt_text += response.prompt_text
            self._prompt_logprobs.extend(response.prompt_logprobs)

    def prompt_fields(self) -> Json:
        fields: Json = {"prompt_token_ids": self._prompt_ids} if self._has_ids else {}
        if self._shows_prompt_text:
            fields["prompt_text"] = self._prompt_text
        if self._has_prompt_logprobs:
            fields["prompt_logprobs"] = prompt_logprobs(self._prompt_logprobs)
        return fields

    def completion(self, choice: pb.Choice) -> Json:
        result = self._common(choice)
        result["text"] = choice.text
        first = choice.index not in self._begun
        if first:
            self._begun[choice.index] = CompletionLogprobs(self._tokens_as_ids) if self._has_logprobs else None
            result |= self.prompt_fields()
        if logprobs := self._begun[choice.index]:
            if first and self._sampling.echo:
                prompt = self._prompt_text if self._is_text else None
                logprobs.add_prompt(self._prompt_logprobs, prompt, keeps_added=not self._is_truncated)
            result["logprobs"] = logprobs.take(choice.logprobs)
        return result

    def chat_message(self, choice: pb.Choice) -> Json:
        return self._chat(choice, "message", _role(choice))

    def chat_delta(self, choice: pb.Choice) -> Json:
        return self._chat(choice, "delta", {})

    def chat_opening(self, choice: pb.Choice) -> Json | None:
        """A choice's first chunk, with the role alone: the openai package counts logprobs in that chunk twice."""
        if choice.index in self._begun:
            return None
        self._begun[choice.index] = None
        return self._common(pb.Choice(index=choice.index)) | {"delta": _role(choice)}

    def _chat(self, choice: pb.Choice, key: str, message: Json) -> Json:
        if text := choice.text:
            message["content"] = text
        if reasoning := choice.reasoning_content:
            message["reasoning_content"] = message["reasoning"] = reasoning
        if (calls := choice.tool_calls) and self._uses_functions:
            message["function_call"] = _function(calls[0])
        elif calls:
            message["tool_calls"] = [_tool_call(call, indexed=key == "delta") for call in calls]
        result = self._common(choice)
        result[key] = message
        if self._has_logprobs and (choice.logprobs or key == "message"):
            result["logprobs"] = chat_logprobs(choice.logprobs, self._tokens_as_ids)
        return result

    def _common(self, choice: pb.Choice) -> Json:
        reason = FINISH_REASONS[choice.finish_reason]
        if reason == "tool_calls" and self._uses_functions:
            reason = "function_call"
        result: Json = {"index": self._first_index + choice.index, "logprobs": None, "finish_reason": reason}
        if self._has_ids:
            result["token_ids"] = list(choice.token_ids)
        if reason:
            matched = choice.WhichOneof("matched_stop")
            result["stop_reason"] = getattr(choice, matched) if matched else None
            result["seed"] = choice.seed
        return result


def _role(choice: pb.Choice) -> Json:
    return {"role": "assistant", "content": None if choice.tool_calls else ""}


def _function(call: pb.ToolCall) -> Json:
    return {"name": call.name, "arguments": call.arguments} if call.name else {"arguments": call.arguments}


def _tool_call(call: pb.ToolCall, *, indexed: bool) -> Json:
    result: Json = {"index": call.index} if indexed else {}
    if call.name:
        result |= {"id": call.id, "type": "function"}
    return result | {"function": _function(call)}


def _head(completion: CompletionRequest, first: pb.GenerateResponse, chat_object: str) -> Json:
    prefix, kind = ("chatcmpl", chat_object) if completion.is_chat else ("cmpl", "text_completion")
    return {
        "id": f"{prefix}-{first.id}",
        "object": kind,
        "created": int(time.time()),
        "model": first.model,
        "system_fingerprint": fingerprint_of(first.digest),
    }


def _usage(usages: Iterable[pb.Usage]) -> Json:
    usages = list(usages)
    return {
        "prompt_tokens": sum(usage.prompt_tokens for usage in usages),
        "completion_tokens": sum(usage.completion_tokens for usage in usages),
        "total_tokens": sum(usage.total_tokens for usage in usages),
        "prompt_tokens_details": {
            "cached_tokens": sum(usage.cached_tokens for usage in usages),
            "created_cache_tokens": sum(usage.created_cache_tokens for usage in usages),
        },
    }


def _metrics(metrics: pb.RequestMetrics) -> Json:
    return {field.name: value for field, value in metrics.ListFields()}


def completion_reply(completion: CompletionRequest, responses: Sequence[pb.GenerateResponse]) -> Json:
    """The body for any of the routes, from the joined response to each of `completion.requests`."""
    reply: Json = _head(completion, responses[0], "chat.completion") | {"choices": []}
    for index, response in enumerate(responses):
        writer = _ChoiceWriter(completion, index)
        writer.keep_prompt_fields(response)
        if completion.is_chat_batch:
            fields = _NO_CHOICE_FIELDS | _NO_PROMPT_FIELDS | writer.prompt_fields()
            reply["choices"] += [fields | writer.chat_message(choice) for choice in response.choices]
        elif completion.is_chat:
            reply["choices"] = [_NO_CHOICE_FIELDS | writer.chat_message(choice) for choice in response.choices]
            reply |= _NO_PROMPT_FIELDS | writer.prompt_fields()
        else:
            nulls = _NO_CHOICE_FIELDS | _NO_PROMPT_FIELDS
            reply["choices"] += [nulls | writer.completion(choice) for choice in response.choices]
    if len(responses) == 1 and responses[0].HasField("metrics"):
        # No content reaches the client before the whole reply does, so the time to the first is null.
        unmeasured = dict.fromkeys(pb.RequestMetrics.DESCRIPTOR.fields_by_name)
        reply["metrics"] = unmeasured | _metrics(responses[0].metrics) | {"time_to_first_content_token_ms": None}
    return reply | transfer_fields(responses[0]) | {"usage": _usage(response.usage for response in responses)}


class ChunkEncoder:
    """One stream's server-sent events. Each holds one choice, since many clients read only `choices[0]`."""

    def __init__(self, completion: CompletionRequest) -> None:
        self._completion = completion
        self._is_chat = completion.is_chat
        self._owes_prompt_fields = completion.is_chat and not completion.is_chat_batch
        self._writers = [_ChoiceWriter(completion, index) for index in range(len(completion.requests))]
        self._include_usage = completion.body.stream_options.include_usage
        self._continuous_usage = completion.requests[0].sampling.continuous_usage_stats
        self._usages: dict[int, pb.Usage] = {}
        """The latest of each prompt."""
        self._metrics: Json = {}
        self._start = b""
        """What every event starts with, encoded once."""

    def feed(self, index: int, response: pb.GenerateResponse) -> bytes:
        """The events, if any, for a response to the prompt at `index`."""
        if not self._start:
            head = _head(self._completion, response, "chat.completion.chunk") | transfer_fields(response)
            self._start = b"data: " + _encode(head)[:-1] + b',"choices":['
        writer, choices, events = self._writers[index], response.choices[:], []
        writer.keep_prompt_fields(response)
        if self._continuous_usage and index not in self._usages:
            count = response.usage.prompt_tokens
            self._usages[index] = pb.Usage(prompt_tokens=count, total_tokens=count)
        for choice in choices if self._is_chat else ():
            if opening := writer.chat_opening(choice):
                if self._completion.is_chat_batch:
                    opening |= writer.prompt_fields()
                events.append(self._event(index, opening, writer.prompt_fields() if self._owes_prompt_fields else {}))
                self._owes_prompt_fields = False
        if response.HasField("usage"):
            self._usages[index] = response.usage
            if len(self._writers) == 1 and response.HasField("metrics"):
                self._metrics = {"metrics": _metrics(response.metrics)}
        write = writer.chat_delta if self._is_chat else writer.completion
        events += [self._event(index, write(choice), {}) for choice in choices]
        return b"".join(events)

    def end(self) -> bytes:
        totals = {"usage": _usage(self._usages.values())} | self._metrics
        usage = self._start + b"]," + _encode(totals)[1:] + b"\n\n"
        return (usage if self._include_usage else b"") + b"data: [DONE]\n\n"

    def _event(self, index: int, choice: Json, more: Json) -> bytes:
        if self._include_usage:
            more["usage"] = _usage([self._usages[index]]) if self._continuous_usage else None
        return self._start + _encode(choice) + (b"]," + _encode(more)[1:] if more else b"]}") + b"\n\n"
