"""The loop that turns sequences into tokens. One thread calls it.

    schedule(N+1) -> forward(N+1) -> commit(N) -> sample(N+1)

With `overlap`, the host plans step N+1 while the device still runs step N. Sampling waits for the commit
of step N, so a logits processor always sees the whole history. Without `overlap`, each step commits its own
tokens. That is right for a CPU, which computes as it is called.

Step N+1 is planned as if all the drafts of step N were right. The device moves each sequence back over the wrong ones
before it runs N+1, and the host does the same to its plan once it has committed N.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tokenwire.errors import ErrorCode, RequestError
from tokenwire_backend.engine.input_processor import InputProcessor
from tokenwire_backend.engine.request import EngineOutput, FinishReason, Task
from tokenwire_backend.engine.scheduler import ScheduledChunk, Scheduler
from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.engine.stats import EngineStats
from tokenwire_backend.engine.step import build_step
from tokenwire_backend.speculation.speculator import Speculator

if TYPE_CHECKING:
    from torch import Tensor

    from tokenwire_backend.runtime.runner import ModelRunner
    from tokenwire_backend.sampling.sampler import SampledTokens, Sampler

IDLE_SECONDS = 0.001


class PromptReader(Protocol):
    """Turns a prompt's hidden states into what its task returns, such as prompt logprobs or an embedding."""

    def read(self, sequence: Sequence, positions: range, first_row: int) -> None:
        """The states of `positions` are the rows of `runner.hidden` from `first_row` on."""


class _InFlight(NamedTuple):
    chunks: list[ScheduledChunk]
    samples: SampledTokens


class Engine:
    def __init__(
        self,
        *,
        input_processor: InputProcessor,
        scheduler: Scheduler,
        runner: ModelRunner,
        sampler: Sampler,
        prompt_readers: Mapping[Task, PromptReader],
        stats: EngineStats,
        speculator: Speculator | None = None,
        overlap: bool = False,
        steps_per_flush: int = 1,
    ) -> None:
        scheduler.cache.track_windows(runner.windows)
        if runner.num_states:
            scheduler.cache.track_states(runner.num_states)
        self.input_processor = input_processor
        self.scheduler = scheduler
        self.runner = runner
        self.speculator = speculator
        self.overlap = overlap
        self.stats = stats
        self._sampler = sampler
        self._prompt_readers = prompt_readers
        self._steps_per_flush = steps_per_flush
        self._sequences: dict[int, Sequence] = {}
        self._in_flight: _InFlight | None = None
        self._send_now: list[Sequence] = []  # their output leaves with this step
        self._send_at_flush: list[Sequence] = []  # their output waits for the next multiple of `steps_per_flush`

    @property
    def busy(self) -> bool:
        return bool(self._sequences) or self._in_flight is not None

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence from `input_processor.prepare`."""
        self._sequences[sequence.id] = sequence
        self.scheduler.add(sequence)

    def abort(self, request_id: int) -> None:
        """Drops a request, with no further output. Does nothing if it has ended."""
        if sequence := self._sequences.get(request_id):
            sequence.unsent_output = None
            self._remove(sequence)

    def forget_prefixes(self) -> None:
        self.scheduler.cache.forget_prefixes()

    def on_weights_replaced(self) -> None:
        """Drops all that was computed from the old weights. No sequence may be left."""
        assert not self._sequences
        self.forget_prefixes()
        self.scheduler.adapter_slots.forget_contents()

    def step(self) -> list[EngineOutput]:
        plan = self._plan()
        if plan:
            step = build_step(plan)
            self.runner.forward(step, self._in_flight.samples.tokens if self._in_flight else None)
            self._read_prompts(plan, first_row=step.num_samples)
            logits = self.runner.logits(0, step.num_samples)
            self._commit()
            if self.speculator and step.in_flight_at:
                self.speculator.correct(plan)
            self._sample([chunk for chunk in plan if chunk.samples], logits)
        elif self._in_flight is None and self.scheduler.running:
            time.sleep(IDLE_SECONDS)  # every sequence is waiting for a processor
        if not plan or not self._may_stay_in_flight(plan):
            self._commit()
        return self._end_step()

    def _plan(self, *, may_admit: bool = True) -> list[ScheduledChunk]:
        admit = self.stats.steps % self._steps_per_flush == 0 or not self.scheduler.running
        plan = self.scheduler.schedule(admit=admit and may_admit)
        if self.speculator and plan:
            self.speculator.start_step(plan)
            self.scheduler.add_drafts(plan, self.speculator.propose)
        for slot, adapter in self.scheduler.adapter_slots.take_unwritten().items():
            self.runner.write_adapter(slot, adapter)
        return plan

    def _end_step(self) -> list[EngineOutput]:
        self.scheduler.cache.end_step()
        self.stats.steps += 1
        return self._collect_outputs()

    def _may_stay_in_flight(self, plan: list[ScheduledChunk]) -> bool:
        if not self.overlap or not self.speculator:
            return self.overlap
        # Which recurrent state to go on from, and which to save, depends on how many drafts were right.
        if self.scheduler.cache.states and any(chunk.drafts for chunk in plan):
            return False
        return not self.speculator.needs_last_tokens()

    def _read_prompts(self, plan: list[ScheduledChunk], first_row: int) -> None:
        """Hands prompts' hidden states to their tasks, and ends each sequence that has no token to generate."""
        for chunk in plan:
            sequence = chunk.sequence
            if chunk.hidden_positions and not sequence.ended:
                try:
                    self._prompt_readers[sequence.request.task].read(sequence, chunk.hidden_positions, first_row)
                except RequestError as error:
                    self._end(sequence, error=error)
            first_row += len(chunk.hidden_positions)
            if chunk.stop >= sequence.max_len and not sequence.ended:
                self._end(sequence, "length" if sequence.request.task == "generate" else "stop")

    def _sample(self, chunks: list[ScheduledChunk], logits: Tensor) -> None:
        self._in_flight = _InFlight(chunks, self._sampler.sample(logits, chunks))
        if self.overlap:
            row = 0
            for chunk in chunks:
                chunk.sequence.in_flight_row = row
                row += 1
                if chunk.drafts:
                    chunk.sequence.in_flight_drafts = chunk.drafts
                    row += len(chunk.drafts)

    def _commit(self) -> None:
        """Waits for the tokens in flight and appends them, also to a sequence that was preempted meanwhile."""
        if self._in_flight is None:
            return
        (chunks, samples), self._in_flight = self._in_flight, None
        tokens = samples.wait()
        row = 0
        for chunk in chunks:
            sequence = chunk.sequence
            sequence.in_flight_row = None
            if chunk.drafts:
                self._commit_drafts(chunk, row, tokens, samples)
                row += len(chunk.drafts)
            elif not sequence.ended:
                self._append(sequence, tokens[row], row, samples)
            row += 1
        if self.speculator:
            self.speculator.end_step()

    def _commit_drafts(self, chunk: ScheduledChunk, first_row: int, tokens: list[int], samples: SampledTokens) -> None:
        """Appends the drafts that were right, and the token that was sampled after them."""
        assert self.speculator
        sequence, drafts = chunk.sequence, chunk.drafts
        sequence.in_flight_drafts = ()
        if sequence.ended:
            return
        accepted = self.speculator.verify(sequence, drafts, tokens[first_row : first_row + len(drafts)])
        if sequence.id in self.scheduler.running:
            self.scheduler.cache.rewind(sequence, len(drafts) - accepted)
        for row in range(first_row, first_row + accepted + 1):
            if not sequence.ended:
                self._append(sequence, tokens[row], row, samples)

    def _append(self, sequence: Sequence, token: int, row: int, samples: SampledTokens) -> None:
        if token < 0:
            self._end(sequence, error=RequestError(samples.failure(row), code=ErrorCode.FAILED))
            return
        sequence.tokens.append(token)
        self.stats.generation_tokens += 1
        output = sequence.next_output()
        output.token_ids.append(token)
        if sequence.params.logprobs is not None:
            output.logprobs = output.logprobs or []
            output.logprobs.append(samples.logprobs[row])
        if token in sequence.stop_ids:
            self._end(sequence, "stop")
        elif len(sequence.tokens) >= sequence.max_len:
            self._end(sequence, "length")
        else:
            for processor in sequence.processors:
                processor.advance(token)
            is_first_output = output.cached_tokens is not None
            (self._send_now if is_first_output else self._send_at_flush).append(sequence)

    def _end(
        self, sequence: Sequence, finish: FinishReason | None = None, *, error: RequestError | None = None
    ) -> None:
        output = sequence.next_output()
        output.finish, output.error = finish, error
        self._send_now.append(sequence)
        self._remove(sequence)

    def _remove(self, sequence: Sequence) -> None:
        sequence.ended = True
        del self._sequences[sequence.id]
        self.scheduler.remove(sequence)
        if self.speculator:
            self.speculator.proposer.forget(sequence)

    def _collect_outputs(self) -> list[EngineOutput]:
        sequences, self._send_now = self._send_now, []
        if self.stats.steps % self._steps_per_flush == 0:
            sequences += self._send_at_flush
            self._send_at_flush = []
        outputs = []
        for sequence in sequences:
            if sequence.unsent_output is not None:
                outputs.append(sequence.unsent_output)
                sequence.unsent_output = None
        return outputs
