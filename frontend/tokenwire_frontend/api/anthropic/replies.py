"""Anthropic's JSON: a message, the events of its stream, and errors."""

import re
from collections.abc import Iterator, Sequence

from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.agents.transcript import Json, pack_reasoning
from tokenwire_frontend.api.agents.writer import BlockWriter, ReplyBlock
from tokenwire_frontend.api.anthropic.requests import MessagesRequest
from tokenwire_frontend.api.http_gate import STATUSES

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_OVERFLOW = re.compile(r"This model's maximum context length is (\d+) tokens\. However, \D*(\d+)")
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: RequestError, status: int) -> Json:
    kind, message = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error"), error.message
    # Claude Code shortens its history when it finds these words and numbers.
    if found := _OVERFLOW.match(message):
        message = f"prompt is too long: {found[2]} tokens > {int(found[1]) - 1} maximum. {message}"
    # On this code, the anthropic package's tool runner sends the whole conversation instead.
    details = {"details": {"error_code": "thread_unsupported_request"}} if error.field == "thread" else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}


class MessageWriter(BlockWriter):
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, messages: MessagesRequest) -> None:
        super().__init__(messages.agent)
        self._hides_thinking = messages.hides_thinking

    def on_start(self) -> Iterator[Json]:
        message = self._message() | {"stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": message | {"usage": self._input_usage() | {"output_tokens": 0}}}

    def on_block_start(self, block: ReplyBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def on_delta(self, block: ReplyBlock, text: str, logprobs: Sequence[pb.TokenLogprobs]) -> Iterator[Json]:
        if block.kind != "reasoning" or not self._hides_thinking:
            kind, key = _DELTAS[block.kind]
            yield _delta(block, {"type": kind, key: text})

    def on_block_end(self, block: ReplyBlock) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": self._signature(block)})
        yield {"type": "content_block_stop", "index": block.index}

    def on_end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def on_error(self, error: RequestError) -> Iterator[Json]:
        yield error_body(error, STATUSES[error.code])

    def whole(self) -> Json:
        return self._message() | self._stop() | {"usage": self._usage()}

    def _message(self) -> Json:
        content = [self._content(block) for block in self.blocks]
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "system_fingerprint": self.fingerprint,
            "content": content,
        }

    def _content(self, block: ReplyBlock) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments()}
        thinking = "" if self._hides_thinking else block.text
        return {"type": "thinking", "thinking": thinking, "signature": self._signature(block) if block.pieces else ""}

    def _signature(self, block: ReplyBlock) -> str:
        """Clients drop a block that has none. Thinking that is omitted travels here, to come back on the next turn."""
        return pack_reasoning(block.text if self._hides_thinking else "")

    def _stop(self) -> Json:
        ending, limit = self.ending, self.agent.request.sampling.max_tokens
        if self.agent.prewarm:
            reason = "max_tokens"
        elif ending.finish_reason == pb.FINISH_REASON_LENGTH:
            reason = "max_tokens" if self.usage.completion_tokens == limit else "model_context_window_exceeded"
        elif ending.finish_reason == pb.FINISH_REASON_TOOL_CALLS:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if ending.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": ending.stop_string if reason == "stop_sequence" else None}

    def _input_usage(self) -> Json:
        """The three counts add up to the prompt. Writing to the cache is no separate act here."""
        prompt, cached = self.usage.prompt_tokens, self.usage.cached_tokens
        return {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}

    def _usage(self) -> Json:
        details = {"thinking_tokens": self.usage.reasoning_tokens}
        return self._input_usage() | {"output_tokens": self.usage.completion_tokens, "output_tokens_details": details}


def _delta(block: ReplyBlock, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
