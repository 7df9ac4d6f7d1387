"""One choice of a reply: token ids in, deltas of the public reply out.

    token -> bytes -> UTF-8 -> reasoning and tool calls -> stop strings, on the answer's text alone

Tokens are processed one at a time, so the result does not depend on how many arrive together, and tokens after a stop
string are not counted.
"""

import hashlib
from array import array
from codecs import utf_8_decode
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tokenwire.backend.v1 import engine_pb2
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.formats.base import ReplyFormat
from tokenwire_frontend.output.alignment import TextAligner, TokenEntry
from tokenwire_frontend.output.detokenizer import Detokenizer
from tokenwire_frontend.output.parser import ReplyParser
from tokenwire_frontend.output.stops import StopStringMatcher

# A weight is an upper estimate of bytes on the wire, used to bound the size of a message. A logprob weighs more than
# its bytes, because it is slow to build.
_DELTA_WEIGHT = 128 << 10
LOGPROB_WEIGHT = 128
_CHAR_WEIGHT = 4


@dataclass(frozen=True)
class OutputSettings:
    """What all choices of a request share."""

    detokenizer: Detokenizer
    prompt_ids: Sequence[int]
    sampling: pb.Sampling
    reply_format: ReplyFormat
    hidden_ids: frozenset[int]
    """Tokens that add no text."""
    logprobs_match_text: bool = False
    """Only the tokens of the answer's text get logprobs, as in a chat's `content`."""
    cacheable_tokens: int = 0
    """The prompt's tokens that the prefix cache can hold."""


class _PendingDelta:
    """What is new in a choice and not yet sent."""

    __slots__ = ("calls", "logprobs", "reasoning", "text", "token_ids", "weight")

    def __init__(self) -> None:
        self.text = ""
        self.reasoning = ""
        self.calls: list[pb.ToolCall] = []
        self.token_ids: list[int] = []
        self.logprobs: list[TokenEntry] = []
        self.weight = 0

    def add_text(self, text: str) -> None:
        self.text += text
        self.weight += _CHAR_WEIGHT * len(text)

    def add_logprobs(self, entries: Iterable[TokenEntry]) -> None:
        for entry in entries:
            self.logprobs.append(entry)
            self.weight += LOGPROB_WEIGHT * (1 + len(entry.logprobs.top_token_ids))


class ChoiceState:
    """The tokens of one choice so far, and its unsent output. It is the ReplyListener of its own parser."""

    def __init__(self, settings: OutputSettings, seed: int, echo: str) -> None:
        sampling = settings.sampling
        self._settings = settings
        self.seed = seed
        self.token_ids: list[int] = []
        self.reasoning_tokens = 0
        self.has_text = False
        self.finish = pb.FINISH_REASON_UNSPECIFIED
        self._stop_token: int | None = None
        self._min_tokens = sampling.min_tokens
        self._return_token_ids = sampling.return_token_ids
        self._undecoded = b""
        self._stops = (
            StopStringMatcher(sampling.stop, keep=sampling.include_stop_str_in_output) if sampling.stop else None
        )
        self._parser = ReplyParser(settings.reply_format, self) if settings.reply_format.markers else None
        self._aligner = TextAligner() if settings.logprobs_match_text else None
        self._shows_reasoning = sampling.include_reasoning or not sampling.HasField("include_reasoning")
        self._calls = 0
        self._closed = False
        """A stop string, or the end of the only call allowed, has ended the text."""
        self._full_deltas: deque[_PendingDelta] = deque()
        self._delta = _PendingDelta()
        for start in range(0, len(echo), _DELTA_WEIGHT // _CHAR_WEIGHT):
            self._delta.add_text(echo[start : start + _DELTA_WEIGHT // _CHAR_WEIGHT])
            self._set_aside_if_full()

    @property
    def has_delta(self) -> bool:
        return bool(self._delta.weight or self._full_deltas)

    def feed(self, output: engine_pb2.Output) -> None:
        settings, logprobs = self._settings, output.logprobs
        token_ids = output.token_ids[:]
        stop_at = len(token_ids) - 1 if output.finish == engine_pb2.FINISH_STOP else -1
        for at, token_id in enumerate(token_ids):
            self.token_ids.append(token_id)
            if self._return_token_ids:
                self._delta.token_ids.append(token_id)
                self._delta.weight += 4
            entry = TokenEntry(token_id, logprobs[at]) if logprobs else None
            if entry and not self._aligner:
                self._delta.add_logprobs([entry])
            if at == stop_at:
                self._stop_token = token_id
            if token_id not in settings.hidden_ids and (at != stop_at or self._shows_stop_token(token_id)):
                raw = self._undecoded + settings.detokenizer[token_id]
                text, used = utf_8_decode(raw, "replace", False)
                self._undecoded = raw[used:]
                self._push(text, entry)
                if self._closed:
                    self._end(pb.FINISH_REASON_STOP)
                    return
            self._set_aside_if_full()
        if output.finish:
            self._end(pb.FINISH_REASON_LENGTH if output.finish == engine_pb2.FINISH_LENGTH else pb.FINISH_REASON_STOP)

    def write(self, out: pb.Choice) -> int:
        """Moves the oldest delta into `out`, and returns its weight."""
        last = not self._full_deltas
        if last:
            delta, self._delta = self._delta, _PendingDelta()
        else:
            delta = self._full_deltas.popleft()
        out.text = delta.text
        if delta.reasoning:
            out.reasoning_content = delta.reasoning
        if delta.calls:
            out.tool_calls.extend(delta.calls)
        if self._return_token_ids:
            out.token_ids.extend(delta.token_ids)
        for entry in delta.logprobs:
            written = out.logprobs.add()
            write_logprobs(written, entry.token_id, entry.logprobs, self._settings.detokenizer)
            if self._settings.sampling.logprob_token_ids:
                _rank_with_own_token(written)
            if entry.text is not None:
                written.token.text, written.token.raw = entry.text, entry.text.encode()
        if last and self.finish:
            out.finish_reason, out.seed = self.finish, self.seed
            if self._stops and self._stops.matched is not None:
                out.stop_string = self._stops.matched
            elif self._stop_token is not None:
                out.stop_token_id = self._stop_token
        return delta.weight

    def on_text(self, text: str) -> None:
        if self._closed:
            return
        if self._aligner:
            self._aligner.add_answer(text, self._parser.unparsed if self._parser else 0)
        if self._stops:
            text = self._stops.push(text, armed=len(self.token_ids) > self._min_tokens)
            self._closed = self._stops.matched is not None
        self._add_text(text)

    def on_reasoning(self, text: str) -> None:
        if text:
            self.reasoning_tokens = len(self.token_ids)
        if self._shows_reasoning:
            if text and (self._delta.text or self._delta.calls):
                self._set_aside()
            self._delta.reasoning += text
            self._delta.weight += _CHAR_WEIGHT * len(text)

    def on_call(self, name: str, id: str | None = None) -> None:
        # A parser may settle its calls only once the reply has ended, too late for `on_call_end` to stop it.
        self._closed = self._closed or (self._settings.reply_format.one_call and self._calls > 0)
        if self._closed:
            return
        if self._stops:
            self._add_text(self._stops.release())
        self._delta.calls.append(pb.ToolCall(index=self._calls, id=id or self._call_id(), name=name))
        self._delta.weight += 64 + _CHAR_WEIGHT * len(name)
        self._calls += 1

    def on_arguments(self, text: str) -> None:
        if self._closed or not text:
            return
        if not self._delta.calls:
            self._delta.calls.append(pb.ToolCall(index=self._calls - 1))
        self._delta.calls[-1].arguments += text
        self._delta.weight += _CHAR_WEIGHT * len(text)

    def on_call_end(self) -> None:
        # If the engine has already ended the choice, keep its reason: a call that was cut off must report "length".
        if self._settings.reply_format.one_call and not self.finish:
            self._closed = True

    def _push(self, text: str, entry: TokenEntry | None = None) -> None:
        if self._aligner:
            self._aligner.add_token(entry, text)
        if self._parser:
            self._parser.push(text)
        else:
            self.on_text(text)

    def _add_text(self, text: str) -> None:
        if text and self._delta.calls:
            self._set_aside()  # a delta's parts are in one order, so readers can tell what came first
        self._delta.add_text(text)
        self.has_text = self.has_text or bool(text)
        if self._aligner:
            self._aligner.add_text(len(text))
            self._delta.add_logprobs(self._aligner.release())

    def _set_aside_if_full(self) -> None:
        if self._delta.weight >= _DELTA_WEIGHT:
            self._set_aside()

    def _set_aside(self) -> None:
        self._full_deltas.append(self._delta)
        self._delta = _PendingDelta()

    def _shows_stop_token(self, token_id: int) -> bool:
        sampling = self._settings.sampling
        skipped = sampling.skip_special_tokens and token_id in self._settings.detokenizer.special_ids
        return sampling.include_stop_str_in_output and not skipped

    def _end(self, reason: "pb.FinishReason.ValueType") -> None:
        self.finish = reason
        self._push(self._undecoded.decode(errors="replace"))
        if self._parser:
            self._parser.end(cut_off=reason == pb.FINISH_REASON_LENGTH)
            self._parser = None
        if self._stops:
            self._add_text(self._stops.release())
        if self._aligner:
            self._delta.add_logprobs(self._aligner.release(ended=True))
        if self._closed or reason == pb.FINISH_REASON_STOP:
            self.finish = pb.FINISH_REASON_TOOL_CALLS if self._calls else pb.FINISH_REASON_STOP
        self._delta.weight += 32

    def _call_id(self) -> str:
        """The same request and seed give the same ids. The prompt makes them differ between a conversation's turns."""
        digest = hashlib.sha256(array("q", [self.seed, self._calls, *self._settings.prompt_ids])).hexdigest()
        assert self._settings.reply_format.tools is not None
        return self._settings.reply_format.tools.call_id(digest)


def _rank_with_own_token(entry: pb.TokenLogprobs) -> None:
    if all(other.token_id != entry.token.token_id for other in entry.top):
        entry.top.append(entry.token)
    entry.top.sort(key=lambda other: -other.logprob)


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
