"""The loop and the scheduler of a model in pipeline stages, which keep as many steps in flight as there are stages.

The driver holds the last stage, so hidden states and logits never travel. It starts a step on the first stage, and
finishes it later: it runs its own layers, samples and commits.

    start(N+1) -> finish(N) -> start(N+2) -> finish(N+1)

Every stage runs the steps in the order of their start. So a block or a state may be reused as soon as the step that
writes or last reads it has started, and a prompt's chunks may follow each other through the stages.
"""

import time
from collections import deque
from typing import Any

from tokenwire_backend.engine.loop import IDLE_SECONDS, Engine
from tokenwire_backend.engine.request import EngineOutput
from tokenwire_backend.engine.scheduler import ScheduledChunk, Scheduler
from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.engine.step import build_step


class PipelineScheduler(Scheduler):
    """A sequence waits until its last token is known. A step takes one stage's share of those that decode."""

    def __init__(self, *arguments: Any, num_stages: int, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.num_stages = num_stages

    def _decode(self, sequences: list[Sequence]) -> tuple[list[ScheduledChunk], int]:
        share, plan, awaited = -(-len(sequences) // self.num_stages), list[ScheduledChunk](), False
        for sequence in sequences:
            if sequence.num_computed >= len(sequence.tokens):
                awaited |= len(sequence.tokens) < sequence.max_len
            elif len(plan) < share and (chunk := self._next_chunk(sequence, 1)):
                plan.append(chunk)
        return plan, len(plan) or int(awaited)  # a stream in another step waits for this one too


class PipelinedEngine(Engine):
    def __init__(self, *, depth: int, **parts: Any) -> None:
        """`depth` is the most steps in flight."""
        super().__init__(**parts)
        self.depth = depth
        self._started: deque[tuple[list[ScheduledChunk], int]] = deque()  # each plan, and its number of samples
        # A preempted sequence keeps what its steps in flight give, so none is admitted until those have finished.
        self._steps_before_admitting = 0

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._started)

    def step(self) -> list[EngineOutput]:
        preemptions = self.stats.preemptions
        plan = self._plan(may_admit=not self._steps_before_admitting)
        if self.stats.preemptions > preemptions:
            self._steps_before_admitting = len(self._started)
        if plan:
            step = build_step(plan)
            self.runner.start(step)
            self._started.append((plan, step.num_samples))
        if self._started and (not plan or len(self._started) >= self.depth):
            self._finish(*self._started.popleft())
        elif not plan and self.scheduler.running:
            time.sleep(IDLE_SECONDS)  # every sequence is waiting for a processor
        return self._end_step()

    def _finish(self, plan: list[ScheduledChunk], num_samples: int) -> None:
        self.runner.finish()
        self._read_prompts(plan, first_row=num_samples)
        self._sample([chunk for chunk in plan if chunk.samples], self.runner.logits(0, num_samples))
        self._commit()
        self._steps_before_admitting = max(self._steps_before_admitting - 1, 0)
