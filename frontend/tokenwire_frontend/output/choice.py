"""One choice of a reply: token ids in, pieces of the public reply out.

    token -> bytes -> UTF-8 -> reasoning and tool calls -> stop strings, on the answer's text alone

Tokens go through one at a time, so nothing depends on how many arrive together, and none after a stop is counted.
"""

import hashlib
from array import array
from codecs import utf_8_decode
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from tokenwire.backend.v1 import engine_pb2
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.formats.base import CallFormat, ReplyFormat
from tokenwire_frontend.output.detokenizer import Detokenizer
from tokenwire_frontend.output.parser import ReplyParser
from tokenwire_frontend.output.stops import StopStringMatcher

# Weights are upper estimates of bytes on the wire. A logprob counts for more, as it is slow to build.
PIECE_WEIGHT = 128 << 10
LOGPROB_WEIGHT = 128
_CHAR_WEIGHT = 4


@dataclass(frozen=True)
class OutputSettings:
    """What all choices of a request share."""

    detokenizer: Detokenizer
    prompt_ids: Sequence[int]
    sampling: pb.Sampling
    markup: ReplyFormat
    hidden_ids: frozenset[int]
    """Tokens that add no text."""


class _PendingDelta:
    """What is new in a choice and not yet sent."""

    __slots__ = ("calls", "logprobs", "reasoning", "text", "token_ids", "weight")

    def __init__(self) -> None:
        self.text = ""
        self.reasoning = ""
        self.calls: list[pb.ToolCall] = []
        self.token_ids: list[int] = []
        self.logprobs: list[engine_pb2.Logprobs] = []
        self.weight = 0


class ChoiceState:
    def __init__(self, rules: OutputSettings, seed: int, echo: str) -> None:
        sampling = rules.sampling
        self._rules = rules
        self.seed = seed
        self.token_ids: list[int] = []
        self.finish = pb.FINISH_REASON_UNSPECIFIED
        self._stop_token: int | None = None
        self._min_tokens = sampling.min_tokens
        self._return_token_ids = sampling.return_token_ids
        self._undecoded = b""
        self._stops = (
            StopStringMatcher(sampling.stop, keep=sampling.include_stop_str_in_output) if sampling.stop else None
        )
        self._parser = ReplyParser(rules.markup, self) if rules.markup.markers else None
        self._calls = 0
        self._closed = False
        """A stop string, or the end of the only call allowed, has ended the text."""
        self._full: deque[_PendingDelta] = deque()
        self._piece = _PendingDelta()
        for start in range(0, len(echo), PIECE_WEIGHT // _CHAR_WEIGHT):
            self._add_text(echo[start : start + PIECE_WEIGHT // _CHAR_WEIGHT])
            self._set_aside_if_full()

    @property
    def has_news(self) -> bool:
        return bool(self._piece.weight or self._full)

    def feed(self, output: engine_pb2.Output) -> None:
        rules, logprobs = self._rules, output.logprobs
        token_ids = output.token_ids[:]
        stop_at = len(token_ids) - 1 if output.finish == engine_pb2.FINISH_STOP else -1
        for at, token_id in enumerate(token_ids):
            self.token_ids.append(token_id)
            piece = self._piece
            if logprobs or self._return_token_ids:
                piece.token_ids.append(token_id)
                piece.weight += 4
            if logprobs:
                piece.logprobs.append(logprobs[at])
                piece.weight += LOGPROB_WEIGHT * (1 + len(logprobs[at].top_token_ids))
            if at == stop_at:
                self._stop_token = token_id
            if token_id not in rules.hidden_ids and (at != stop_at or self._shows_stop_token(token_id)):
                raw = self._undecoded + rules.detokenizer[token_id]
                text, used = utf_8_decode(raw, "replace", False)
                self._undecoded = raw[used:]
                self._push(text)
                if self._closed:
                    self._end(pb.FINISH_REASON_STOP)
                    return
            self._set_aside_if_full()
        if output.finish:
            self._end(pb.FINISH_REASON_LENGTH if output.finish == engine_pb2.FINISH_LENGTH else pb.FINISH_REASON_STOP)

    def write(self, out: pb.Choice) -> int:
        """Moves the oldest piece into `out`, and returns its weight."""
        last = not self._full
        if last:
            piece, self._piece = self._piece, _PendingDelta()
        else:
            piece = self._full.popleft()
        out.text = piece.text
        if piece.reasoning:
            out.reasoning_content = piece.reasoning
        if piece.calls:
            out.tool_calls.extend(piece.calls)
        if self._return_token_ids:
            out.token_ids.extend(piece.token_ids)
        if piece.logprobs:
            for token_id, logprobs in zip(piece.token_ids, piece.logprobs, strict=True):
                write_logprobs(out.logprobs.add(), token_id, logprobs, self._rules.detokenizer)
        if last and self.finish:
            out.finish_reason, out.seed = self.finish, self.seed
            if self._stops and self._stops.matched is not None:
                out.stop_string = self._stops.matched
            elif self._stop_token is not None:
                out.stop_token_id = self._stop_token
        return piece.weight

    def on_text(self, text: str) -> None:
        if self._closed:
            return
        if self._stops:
            text = self._stops.push(text, armed=len(self.token_ids) > self._min_tokens)
            self._closed = self._stops.matched is not None
        self._add_text(text)

    def on_reasoning(self, text: str) -> None:
        self._piece.reasoning += text
        self._piece.weight += _CHAR_WEIGHT * len(text)

    def on_call(self, name: str) -> None:
        if self._closed:
            return
        if self._stops:
            self._add_text(self._stops.release())
        self._piece.calls.append(pb.ToolCall(index=self._calls, id=self._call_id(), name=name))
        self._piece.weight += 64 + _CHAR_WEIGHT * len(name)
        self._calls += 1

    def on_arguments(self, text: str) -> None:
        if self._closed or not text:
            return
        if not self._piece.calls:
            self._piece.calls.append(pb.ToolCall(index=self._calls - 1))
        self._piece.calls[-1].arguments += text
        self._piece.weight += _CHAR_WEIGHT * len(text)

    def on_call_end(self) -> None:
        # Once the engine has ended the choice, its reason stands: a call that was cut off must say "length".
        if self._rules.markup.one_call and not self.finish:
            self._closed = True

    def _push(self, text: str) -> None:
        if self._parser:
            self._parser.push(text)
        else:
            self.on_text(text)

    def _add_text(self, text: str) -> None:
        self._piece.text += text
        self._piece.weight += _CHAR_WEIGHT * len(text)

    def _set_aside_if_full(self) -> None:
        if self._piece.weight >= PIECE_WEIGHT:
            self._full.append(self._piece)
            self._piece = _PendingDelta()

    def _shows_stop_token(self, token_id: int) -> bool:
        sampling = self._rules.sampling
        skipped = sampling.skip_special_tokens and token_id in self._rules.detokenizer.special_ids
        return sampling.include_stop_str_in_output and not skipped

    def _end(self, reason: "pb.FinishReason.ValueType") -> None:
        self.finish = reason
        self._push(self._undecoded.decode(errors="replace"))
        if self._parser:
            self._parser.end()
            self._parser = None
        if self._stops:
            self._add_text(self._stops.release())
        if self._closed or reason == pb.FINISH_REASON_STOP:
            self.finish = pb.FINISH_REASON_TOOL_CALLS if self._calls else pb.FINISH_REASON_STOP
        self._piece.weight += 32

    def _call_id(self) -> str:
        """Repeats with the request and seed, like the rest of the reply, and differs between a conversation's turns."""
        digest = hashlib.sha256(array("q", [self.seed, self._calls, *self._rules.prompt_ids])).hexdigest()
        # Mistral's templates take back only ids of nine letters and digits.
        short = self._rules.markup.calls in (CallFormat.MISTRAL_LIST, CallFormat.MISTRAL_NAMED)
        return digest[:9] if short else f"call_{digest[:24]}"


def write_logprobs(
    out: pb.TokenLogprobs, token_id: int, logprobs: engine_pb2.Logprobs | None, detokenizer: Detokenizer
) -> None:
    token, raw = out.token, detokenizer[token_id]
    token.token_id, token.raw, token.text = token_id, raw, raw.decode(errors="replace")
    if logprobs is None:
        return
    token.logprob = logprobs.logprob
    for other, logprob in zip(logprobs.top_token_ids, logprobs.top_logprobs, strict=True):
        raw = detokenizer[other]
        out.top.add(token_id=other, logprob=logprob, raw=raw, text=raw.decode(errors="replace"))
