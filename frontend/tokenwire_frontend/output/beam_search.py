"""Beam search, in rounds: each round asks a backend for one token's logprobs after every beam.

The backend knows nothing of beams. Each is a sequence that resumes from its tokens, so the prefix cache holds most of
it, and a search moves between backends as any request does.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

from tokenwire.backend.v1 import engine_pb2
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.output.choice import OutputSettings
from tokenwire_frontend.output.reply import ReplyBuilder


@dataclass(frozen=True)
class _Beam:
    token_ids: tuple[int, ...] = ()
    logprob: float = 0.0
    """The sum over its tokens."""
    entries: tuple[engine_pb2.Logprobs, ...] = ()
    """One for each token, if the request asks for logprobs."""
    finish: "engine_pb2.Finish.ValueType" = engine_pb2.FINISH_LENGTH


class BeamSearch(ReplyBuilder):
    """`submit` and `feed` take the index of a beam. Once the search is over, the best `n` become the choices."""

    def __init__(
        self, submit: engine_pb2.Submit, settings: OutputSettings, first: pb.GenerateResponse, echo: str
    ) -> None:
        """`submit` is from `ask_for_candidates`."""
        super().__init__(submit, settings, first, echo, None)
        self._sampling = settings.sampling
        self._stop_ids = frozenset(submit.sampling.stop_token_ids)
        self._beams = [_Beam()]
        self._finished: list[_Beam] = []
        self._candidates: dict[int, engine_pb2.Logprobs] = {}

    def beams_left(self) -> int:
        """How many sequences the next round has."""
        return len(self._beams)

    def submit(self, index: int, may_share: bool = False) -> engine_pb2.Submit:
        submit, token_ids = engine_pb2.Submit(another_choice=may_share), self._beams[index].token_ids
        if not may_share:
            submit.CopyFrom(self._submit)
            submit.sampling.max_tokens = len(token_ids) + 1
        submit.output_token_ids.extend(token_ids)
        return submit

    def feed(self, index: int, output: engine_pb2.Output) -> bool:
        if self._cached_tokens is None and output.HasField("cached_tokens"):
            self._cached_tokens = output.cached_tokens
        if not output.logprobs:
            return False
        self._candidates[index] = output.logprobs[0]
        if len(self._candidates) == len(self._beams):
            self._advance()
        return True

    def _advance(self) -> None:
        width, length = self._sampling.n, len(self._beams[0].token_ids) + 1
        ranked = heapq.merge(*map(self._continuations, range(len(self._beams))))
        beams: list[_Beam] = []
        for rank, (cost, index, token_id, logprob) in enumerate(ranked):
            if token_id not in self._stop_ids:
                beams.append(self._extended(index, token_id, logprob, -cost))
            elif rank < width and length > self._sampling.min_tokens:
                self._finished.append(self._extended(index, token_id, logprob, -cost))
            if len(beams) == width:
                break
        at_limit = length == self._sampling.max_tokens
        self._finished = heapq.nlargest(width, self._finished + (beams if at_limit else []), key=self._score)
        beaten = len(self._finished) == width and self._score(self._finished[-1]) >= self._score(beams[0])
        self._beams, self._candidates = [] if at_limit or beaten else beams, {}
        for index, beam in enumerate(() if self._beams else self._finished):
            super().feed(index, engine_pb2.Output(token_ids=beam.token_ids, logprobs=beam.entries, finish=beam.finish))

    def _continuations(self, index: int) -> Iterator[tuple[float, int, int, float]]:
        """Likeliest first. Each starts with the negated logprob of the beam that it would make."""
        candidates = self._candidates[index]
        for token_id, logprob in zip(candidates.top_token_ids, candidates.top_logprobs, strict=True):
            yield -(self._beams[index].logprob + logprob), index, token_id, logprob

    def _extended(self, index: int, token_id: int, logprob: float, total: float) -> _Beam:
        beam, candidates, top = self._beams[index], self._candidates[index], self._sampling.logprobs
        entries = beam.entries
        if self._sampling.HasField("logprobs"):
            ids, logprobs = candidates.top_token_ids[:top], candidates.top_logprobs[:top]
            entries += (engine_pb2.Logprobs(logprob=logprob, top_token_ids=ids, top_logprobs=logprobs),)
        finish = engine_pb2.FINISH_STOP if token_id in self._stop_ids else engine_pb2.FINISH_LENGTH
        return _Beam((*beam.token_ids, token_id), total, entries, finish)

    def _score(self, beam: _Beam) -> float:
        return float(beam.logprob / len(beam.token_ids) ** self._sampling.length_penalty)
