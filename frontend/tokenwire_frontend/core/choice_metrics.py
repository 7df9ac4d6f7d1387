"""The series about a request's choices: when their tokens came, and how each ended."""

import time
from dataclasses import dataclass

from tokenwire_frontend.core import metrics
from tokenwire_frontend.core.context import RequestContext


@dataclass(slots=True)
class _TokenTimes:
    first: float
    last: float
    count: int


class ChoiceMetrics:
    def __init__(self, ctx: RequestContext) -> None:
        self._ctx = ctx
        self._choices: dict[int, _TokenTimes] = {}  # by index, once it has a token

    def add_tokens(self, index: int, count: int) -> bool:
        """True if these are the request's first."""
        now = time.monotonic()
        if times := self._choices.get(index):
            metrics.inter_token.observe(now - times.last)
            times.last = now
            times.count += count
            return False
        self._choices[index] = _TokenTimes(now, now, count)
        if len(self._choices) > 1:
            return False
        metrics.first_token.observe(now - self._ctx.arrived)
        self._ctx.span.event("first token")
        return True

    def finish(self, index: int, reason: str) -> None:
        """`reason` is one of metrics.FINISHED_REASONS."""
        metrics.finished.labels(reason).inc()
        if times := self._choices.get(index):
            metrics.decode_time.observe(times.last - times.first)
            if times.count > 1:
                metrics.time_per_token.observe((times.last - times.first) / (times.count - 1))

    def end_request(self) -> None:
        if self._choices:
            metrics.longest_choice.observe(max(times.count for times in self._choices.values()))
