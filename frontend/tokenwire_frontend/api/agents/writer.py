"""Cuts a reply into blocks of reasoning, text and calls, for a subclass to write as its API's events.

A reply that is not streamed is made from the same blocks, so the events always add up to it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.agents.request import AgentRequest
from tokenwire_frontend.api.agents.transcript import Json
from tokenwire_frontend.api.http_responses import fingerprint_of

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class ReplyBlock:
    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[pb.TokenLogprobs] = field(default_factory=list)
    complete: bool = False
    """False while it is open, and for good if a limit or a failure cut it off."""

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)

    def arguments(self) -> Json:
        """For an API that needs an object. Arguments that are cut off or malformed come as text inside one."""
        try:
            return msgspec.json.decode(self.text or "{}", type=dict)
        except (msgspec.DecodeError, RecursionError):
            return {"raw_arguments": self.text}


class BlockWriter(ABC):
    keep_alive: bytes
    """What a stream sends while it has nothing to say."""

    def __init__(self, agent: AgentRequest) -> None:
        self.agent = agent
        self.id, self.model = "", agent.request.model
        self.fingerprint: str | None = None
        self.blocks: list[ReplyBlock] = []
        self.usage = pb.Usage()
        self.ending = pb.Choice()
        """The choice's last piece, which says why it ended."""
        self._started = False

    def feed(self, response: pb.GenerateResponse) -> Iterator[Json]:
        self.fingerprint = fingerprint_of(response.digest)
        if response.HasField("usage"):
            self.usage = response.usage
        yield from self._start(response.id, response.model)
        for choice in response.choices:
            if not self.agent.prewarm:
                yield from self._feed_choice(choice)
            if choice.finish_reason:
                self.ending = choice

    def end(self) -> Iterator[Json]:
        cut_off = self.ending.finish_reason == pb.FINISH_REASON_LENGTH
        # Agents take a reply with neither text nor a call for a fault.
        if not cut_off and not self.agent.prewarm and all(block.kind == "reasoning" for block in self.blocks):
            yield from self._open(ReplyBlock("text", len(self.blocks)))
        yield from self._close(complete=not cut_off)
        yield from self.on_end()

    def fail(self, request_id: str, error: RequestError) -> Iterator[Json]:
        """The open block stays open, so that no client runs half a call."""
        yield from self._start(request_id, self.model)
        yield from self.on_error(error)

    def reply(self, responses: Iterable[pb.GenerateResponse]) -> Json:
        """The body of a reply that is not streamed."""
        for response in responses:
            list(self.feed(response))
        list(self.end())
        return self.whole()

    @abstractmethod
    def on_start(self) -> Iterator[Json]: ...
    @abstractmethod
    def on_block_start(self, block: ReplyBlock) -> Iterator[Json]: ...
    @abstractmethod
    def on_delta(self, block: ReplyBlock, text: str, logprobs: Sequence[pb.TokenLogprobs]) -> Iterator[Json]: ...
    @abstractmethod
    def on_block_end(self, block: ReplyBlock) -> Iterator[Json]: ...
    @abstractmethod
    def on_end(self) -> Iterator[Json]: ...
    @abstractmethod
    def on_error(self, error: RequestError) -> Iterator[Json]: ...
    @abstractmethod
    def whole(self) -> Json: ...

    def _start(self, request_id: str, model: str) -> Iterator[Json]:
        if not self._started:
            self._started, self.id, self.model = True, request_id, model
            yield from self.on_start()

    def _feed_choice(self, choice: pb.Choice) -> Iterator[Json]:
        """The parts of one piece were written in this order: reasoning, text, calls."""
        if choice.reasoning_content:
            yield from self._add("reasoning", choice.reasoning_content)
        if choice.text:
            yield from self._add("text", choice.text, choice.logprobs)
        elif choice.logprobs and (texts := [block for block in self.blocks if block.kind == "text"]):
            texts[-1].logprobs += choice.logprobs  # a token's entry waits until all of its text is settled
        for call in choice.tool_calls:
            if call.name:
                yield from self._open(ReplyBlock("call", len(self.blocks), call.id, call.name))
            if call.arguments:
                yield from self._add("call", call.arguments)

    def _add(self, kind: BlockKind, text: str, logprobs: Sequence[pb.TokenLogprobs] = ()) -> Iterator[Json]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(ReplyBlock(kind, len(self.blocks)))
        block = self.blocks[-1]
        block.pieces.append(text)
        block.logprobs += logprobs
        yield from self.on_delta(block, text, logprobs)

    def _open(self, block: ReplyBlock) -> Iterator[Json]:
        yield from self._close(complete=True)
        self.blocks.append(block)
        yield from self.on_block_start(block)

    def _close(self, *, complete: bool) -> Iterator[Json]:
        if self.blocks:
            self.blocks[-1].complete = complete
            yield from self.on_block_end(self.blocks[-1])
