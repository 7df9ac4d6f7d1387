"""The loop that turns sequences into tokens. One thread calls it.

    schedule(N+1) -> forward(N+1) -> commit(N) -> sample(N+1)

The host plans and commits while the device computes, yet a token is sampled only when all before it
are known, so every processor sees the whole history. Without `overlap`, each step commits its own
samples: that suits a device that computes as it is called, and a drafter, which needs the last token.
"""

from typing import NamedTuple

from torch import Tensor

from tokenwire.errors import ErrorCode, RequestError
from tokenwire_backend.drafter import Drafter
from tokenwire_backend.intake import Intake
from tokenwire_backend.reader import Reader
from tokenwire_backend.request import Finish, Output
from tokenwire_backend.runner import Runner
from tokenwire_backend.sampling.sampler import Sampler, Samples
from tokenwire_backend.scheduler import Chunk, Scheduler
from tokenwire_backend.sequence import Sequence
from tokenwire_backend.stats import Stats
from tokenwire_backend.step import build_step


class _InFlight(NamedTuple):
    chunks: list[Chunk]
    samples: Samples


class Engine:
    def __init__(
        self,
        *,
        intake: Intake,
        scheduler: Scheduler,
        runner: Runner,
        sampler: Sampler,
        reader: Reader,
        stats: Stats,
        drafter: Drafter | None = None,
        overlap: bool = False,
        steps_per_flush: int = 1,
    ) -> None:
        self.intake = intake
        self.scheduler = scheduler
        self.runner = runner
        self.stats = stats
        self._sampler = sampler
        self._reader = reader
        self._drafter = drafter
        self._overlap = overlap and drafter is None
        self._steps_per_flush = steps_per_flush
        self._sequences: dict[int, Sequence] = {}
        self._in_flight: _InFlight | None = None
        self._due: list[Sequence] = []  # whose news goes out with this step
        self._held: list[Sequence] = []  # whose news goes out with the next flush

    @property
    def busy(self) -> bool:
        return bool(self._sequences) or self._in_flight is not None

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence from `intake.prepare`."""
        self._sequences[sequence.id] = sequence
        self.scheduler.add(sequence)

    def abort(self, request_id: int) -> None:
        """Drops a request, with no further output. Does nothing if it has ended."""
        if sequence := self._sequences.get(request_id):
            sequence.output = None
            self._remove(sequence)

    def step(self) -> list[Output]:
        admit = self.stats.steps % self._steps_per_flush == 0 or not self.scheduler.running
        plan = self.scheduler.schedule(admit=admit)
        if self._drafter is not None:
            self.scheduler.add_drafts(plan, self._propose)
        if plan:
            step = build_step(plan)
            self.runner.forward(step, self._in_flight.samples.tokens if self._in_flight else None)
            self._read(plan, first_row=step.num_samples)
            logits = self.runner.logits(0, step.num_samples)
            self._commit()
            self._sample([chunk for chunk in plan if chunk.samples], logits)
        if not plan or not self._overlap:
            self._commit()
        self.stats.steps += 1
        return self._flush()

    def _propose(self, sequence: Sequence, limit: int) -> list[int]:
        assert self._drafter is not None
        drafts = self._drafter.propose(sequence, limit)
        for index, token in enumerate(drafts):
            if token in sequence.stop_ids:
                del drafts[index:]
                break
        for processor in sequence.processors:
            drafts = processor.trim(drafts)
        return drafts

    def _read(self, plan: list[Chunk], first_row: int) -> None:
        """Takes prompt logprobs and embeddings from the hidden states, and ends what generates nothing."""
        for chunk in plan:
            sequence = chunk.sequence
            if chunk.reads:
                try:
                    self._reader.read(sequence, chunk.reads, first_row)
                except RequestError as error:
                    self._end(sequence, error=error)
                first_row += len(chunk.reads)
            if chunk.stop >= sequence.max_len and not sequence.ended:
                self._end(sequence, "stop" if sequence.request.embed else "length")

    def _sample(self, chunks: list[Chunk], logits: Tensor) -> None:
        self._in_flight = _InFlight(chunks, self._sampler.sample(logits, chunks))
        if self._overlap:
            for row, chunk in enumerate(chunks):
                chunk.sequence.unknown_row = row

    def _commit(self) -> None:
        """Waits for the samples in flight and appends them. A sequence that was preempted meanwhile keeps its own."""
        if self._in_flight is None:
            return
        (chunks, samples), self._in_flight = self._in_flight, None
        tokens = samples.wait()
        row = 0
        for chunk in chunks:
            sequence = chunk.sequence
            sequence.unknown_row = None
            if chunk.drafts:
                self._verify(chunk, row, tokens, samples)
                row += len(chunk.drafts)
            elif not sequence.ended:
                self._append(sequence, tokens[row], row, samples)
            row += 1

    def _verify(self, chunk: Chunk, row: int, tokens: list[int], samples: Samples) -> None:
        assert self._drafter is not None
        sequence, drafts = chunk.sequence, chunk.drafts
        accepted = 0
        while accepted < len(drafts) and tokens[row + accepted] == drafts[accepted]:
            accepted += 1
        self.stats.draft_tokens += len(drafts)
        self.stats.accepted_tokens += accepted
        self._drafter.observe(sequence, len(drafts), accepted)
        if not sequence.ended:
            sequence.computed -= len(drafts) - accepted  # their slots hold the wrong tokens
        for index in range(row, row + accepted + 1):
            if not sequence.ended:
                self._append(sequence, tokens[index], index, samples)

    def _append(self, sequence: Sequence, token: int, row: int, samples: Samples) -> None:
        if token < 0:
            self._end(sequence, error=RequestError(samples.failure(row), code=ErrorCode.FAILED))
            return
        sequence.tokens.append(token)
        self.stats.generation_tokens += 1
        news = sequence.news()
        news.token_ids.append(token)
        if sequence.params.logprobs is not None:
            news.logprobs = news.logprobs or []
            news.logprobs.append(samples.logprobs[row])
        if token in sequence.stop_ids:
            self._end(sequence, "stop")
        elif len(sequence.tokens) >= sequence.max_len:
            self._end(sequence, "length")
        else:
            for processor in sequence.processors:
                processor.advance(token)
            is_first = news.cached_tokens is not None
            (self._due if is_first else self._held).append(sequence)

    def _end(self, sequence: Sequence, finish: Finish | None = None, *, error: RequestError | None = None) -> None:
        news = sequence.news()
        news.finish, news.error = finish, error
        self._due.append(sequence)
        self._remove(sequence)

    def _remove(self, sequence: Sequence) -> None:
        sequence.ended = True
        del self._sequences[sequence.id]
        self.scheduler.remove(sequence)

    def _flush(self) -> list[Output]:
        due, self._due = self._due, []
        if self.stats.steps % self._steps_per_flush == 0:
            due += self._held
            self._held = []
        outputs = []
        for sequence in due:
            if sequence.output is not None:
                outputs.append(sequence.output)
                sequence.output = None
        return outputs
