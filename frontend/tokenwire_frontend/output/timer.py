"""Times one choice, for the `metrics` of its reply."""

import time

from tokenwire.backend.v1 import engine_pb2
from tokenwire.v1 import inference_pb2 as pb


class ChoiceTimer:
    """Only the wait in the queue is measured by the backend. Tokens are timed as they reach the frontend."""

    def __init__(self) -> None:
        self._submitted = time.monotonic()
        self._queued: float | None = None
        self._first: float | None = None
        self._first_text: float | None = None
        self._last = 0.0

    def record(self, output: engine_pb2.Output, has_text: bool) -> None:
        if self._queued is None and output.HasField("queue_seconds"):
            self._queued = output.queue_seconds
        if output.token_ids:
            self._last = time.monotonic()
            self._first = self._first or self._last
            if has_text:
                self._first_text = self._first_text or self._last

    def write(self, out: pb.RequestMetrics, tokens: int) -> None:
        started = self._submitted + (self._queued or 0.0)
        if self._queued is not None:
            out.queue_time_ms = 1000 * self._queued
        if self._first is None:
            return
        out.time_to_first_token_ms = 1000 * (self._first - started)
        out.generation_time_ms = 1000 * (self._last - self._first)
        if self._first_text is not None:
            out.time_to_first_content_token_ms = 1000 * (self._first_text - started)
        if tokens > 1:
            out.mean_itl_ms = out.generation_time_ms / (tokens - 1)
        if self._last > started:
            out.tokens_per_second = tokens / (self._last - started)
