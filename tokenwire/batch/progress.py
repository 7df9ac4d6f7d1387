"""Rows, tokens a second and time left: a bar on a terminal, and plain lines elsewhere."""

import sys
import time

from tqdm import tqdm

from tokenwire._common.terminal import printable

_LINE_SECONDS = 10.0
_BAR = "{percentage:3.0f}%|{bar}| {desc}"


class BatchProgress:
    def __init__(self, total: int, done: int) -> None:
        self.tokens = 0
        self._total = total
        self._done = done
        self._answered = 0
        self._failed = 0
        self._started = self._shown = time.monotonic()
        self._bar = tqdm(total=total, initial=done, bar_format=_BAR, dynamic_ncols=True, disable=None, leave=False)

    def add(self, tokens: int, *, failed: bool) -> None:
        self._done += 1
        self._answered += not failed
        self._failed += failed
        self.tokens += tokens

    def show(self, in_flight: int) -> None:
        now = time.monotonic()
        if not self._bar.disable:
            self._bar.n = self._done
            self._bar.set_description_str(self._status(now, in_flight))
        elif now - self._shown >= _LINE_SECONDS:
            self._shown = now
            self.note(self._status(now, in_flight))

    def note(self, text: str) -> None:
        self._bar.write(printable(text), file=sys.stderr)

    def close(self) -> None:
        self._bar.close()

    def speed(self) -> str:
        seconds = time.monotonic() - self._started
        return f"{self.tokens:,} tokens in {tqdm.format_interval(seconds)}, {self.tokens / seconds:,.0f} tokens/s"

    def _status(self, now: float, in_flight: int) -> str:
        seconds = max(now - self._started, 1e-6)
        # Rows that fail cost next to nothing, so only answers set the pace. Rows in flight are half done on average.
        worked, to_do = self._answered + in_flight / 2, self._total - self._done - in_flight / 2
        left = tqdm.format_interval(seconds * to_do / worked) if self._answered else "?"
        failed = f", {self._failed:,} failed" if self._failed else ""
        rows = f"{self._done:,}/{self._total:,} rows{failed}, {in_flight:,} in flight"
        return f"{rows}, {self.tokens / seconds:,.0f} tokens/s, {left} left"
