"""A response's JSON, and the events of its stream. Batch files use this too."""

import itertools
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tokenwire.errors import ErrorCode, RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.agents.transcript import Json, pack_reasoning
from tokenwire_frontend.api.agents.writer import BlockWriter, ReplyBlock
from tokenwire_frontend.api.openai.logprobs import chat_logprobs
from tokenwire_frontend.api.responses.requests import ResponsesRequest
from tokenwire_frontend.api.responses.tools import CUSTOM_INPUT, CallTarget

_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
# A failed response's code comes from a fixed list of OpenAI's.
_FAILURE_CODES = {ErrorCode.INVALID: "invalid_prompt", ErrorCode.OVERLOADED: "rate_limit_exceeded"}


class ResponseWriter(BlockWriter):
    keep_alive = b": keep-alive\n\n"

    def __init__(self, responses: ResponsesRequest) -> None:
        super().__init__(responses.agent)
        self._responses = responses
        self._created = int(time.time())
        self._sequence = itertools.count()
        # Agents keep items by their ids, so these must not repeat even where a client repeats its request id.
        self._item_stem = secrets.token_hex(12)

    def on_start(self) -> Iterator[Json]:
        yield self._event("response.created", response=self._response("in_progress"))
        yield self._event("response.in_progress", response=self._response("in_progress"))

    def on_block_start(self, block: ReplyBlock) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=self._part(block))

    def on_delta(self, block: ReplyBlock, text: str, logprobs: Sequence[pb.TokenLogprobs]) -> Iterator[Json]:
        match self._item_type(block):
            case "reasoning":
                yield self._about(block, "reasoning_text.delta", delta=text)
            case "message":
                yield self._about(block, "output_text.delta", delta=text, logprobs=_logprobs(logprobs))
            case "function_call":
                yield self._about(block, "function_call_arguments.delta", delta=text)

    def on_block_end(self, block: ReplyBlock) -> Iterator[Json]:
        item = self._item(block)
        match item["type"]:
            case "reasoning":
                yield self._about(block, "reasoning_text.done", text=block.text)
            case "message":
                yield self._about(block, "output_text.done", text=block.text, logprobs=item["content"][0]["logprobs"])
            case "function_call":
                yield self._about(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
            case "custom_tool_call":  # its input is known only once the JSON around it is whole
                yield self._about(block, "custom_tool_call_input.delta", delta=item["input"])
                yield self._about(block, "custom_tool_call_input.done", input=item["input"])
        if block.kind != "call":
            yield self._about(block, "content_part.done", part=item["content"][0])
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def on_end(self) -> Iterator[Json]:
        response = self.whole()
        yield self._event(f"response.{response['status']}", response=response)

    def on_error(self, error: RequestError) -> Iterator[Json]:
        yield self._event("error", code=error.code.value, message=error.message, param=error.field or None)
        failure = {"code": _FAILURE_CODES.get(error.code, "server_error"), "message": error.message}
        yield self._event("response.failed", response=self._response("failed") | {"error": failure})

    def whole(self) -> Json:
        if self.ending.finish_reason == pb.FINISH_REASON_LENGTH and not self.agent.prewarm:
            return self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._response("completed") | {"completed_at": int(time.time())}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._sequence), **fields}

    def _about(self, block: ReplyBlock, kind: str, **fields: Any) -> Json:
        """An event inside an item. A message or a piece of reasoning has one content part."""
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return self._event(
            f"response.{kind}", **place, **({} if block.kind == "call" else {"content_index": 0}), **fields
        )

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self._created,
            "completed_at": None,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "model": self.model,
            "system_fingerprint": self.fingerprint,
            "output": [self._item(block) for block in self.blocks],
            "usage": None if status == "in_progress" else _usage(self.usage),
            **self._responses.settings,
        }

    def _item(self, block: ReplyBlock) -> Json:
        kind, status = self._item_type(block), "completed" if block.complete else "incomplete"
        item: Json = {"id": self._item_id(block), "type": kind, "status": status}
        if kind == "message":
            return item | {"role": "assistant", "content": [self._part(block)]}
        if kind == "reasoning":
            if self._responses.packs_reasoning and block.pieces:
                item["encrypted_content"] = pack_reasoning(block.text)
            return item | {"summary": [], "content": [self._part(block)]}
        item["call_id"], target = block.call_id, self._target(block)
        if kind == "tool_search_call":
            return item | {"execution": "client", "arguments": block.arguments()}
        item |= {"name": target.name} | ({"namespace": target.namespace} if target.namespace else {})
        return item | ({"arguments": block.text} if kind == "function_call" else {"input": _custom_input(block)})

    def _part(self, block: ReplyBlock) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": _logprobs(block.logprobs)}

    def _item_id(self, block: ReplyBlock) -> str:
        return f"{_ID_PREFIXES[self._item_type(block)]}_{self._item_stem}{block.index:04x}"

    def _item_type(self, block: ReplyBlock) -> str:
        if block.kind == "call":
            return self._target(block).item_type
        return "message" if block.kind == "text" else "reasoning"

    def _target(self, block: ReplyBlock) -> CallTarget:
        """A model may call a function that nobody declared. Its client can then tell it so."""
        return self._responses.targets.get(block.name) or CallTarget("function_call", block.name)


def _custom_input(block: ReplyBlock) -> str:
    """Arguments that are not the one string that was asked for come as they were written."""
    text = block.arguments().get(CUSTOM_INPUT)
    return text if isinstance(text, str) else block.text


def _logprobs(entries: Sequence[pb.TokenLogprobs]) -> list[Json]:
    content: list[Json] = chat_logprobs(entries)["content"]
    return content


def _usage(usage: pb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        # Writing to the cache is no separate act here.
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }
