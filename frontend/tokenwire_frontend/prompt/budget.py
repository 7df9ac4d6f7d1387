"""The time and size that one rendering of a template may use. Sizes are checked before a value is built."""

import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

MAX_SECONDS = 5.0
MAX_CHARS = 64 << 20
_MAX_ITEMS = 1 << 20
_MAX_INT_BITS = 4096

_PADDING = frozenset({"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "to_bytes"})
GROWING = _PADDING | {"replace", "join", "format", "format_map", "wordwrap", "translate"}
"""Methods and filters that can return far more than they are given, by a width or by repeating an argument."""
_HUGE_WIDTH = re.compile(r"[%:][^\s%{}]{0,4}(\d{7}|[*{])")


class RenderError(Exception):
    """The template refused its input, failed on it, or passed a limit."""


class RenderLimitError(RenderError):
    pass


class _CpuClock(threading.local):
    deadline = float("inf")
    steps = 0


_clock = _CpuClock()


@contextmanager
def cpu_seconds(seconds: float) -> Iterator[None]:
    """Limits the thread's CPU time, not wall time, so that a busy machine does not make templates fail."""
    _clock.deadline = time.thread_time() + seconds
    try:
        yield
    finally:
        _clock.deadline = float("inf")


def step() -> None:
    _clock.steps += 1
    if _clock.steps % 16 == 0 and time.thread_time() > _clock.deadline:
        raise RenderLimitError("it ran for too long")


def metered(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        step()
        yield item


def joined(parts: Iterable[Any]) -> str:
    texts, size = [], 0
    for part in parts:
        texts.append(part if isinstance(part, str) else str(printable(part)))
        size += len(texts[-1])
        if size > MAX_CHARS:
            _too_large()
    return "".join(texts)


def printable(value: Any) -> Any:
    """Refuses a value whose text would be too long. Lists that share their items can be tiny and print gigabytes."""
    if not isinstance(value, str):
        _weight(value)
    return value


def check_call(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Refuses a method or a filter by an upper estimate of its result."""
    size = _weight(subject)
    if name not in GROWING:
        return
    added = _weight(arguments)
    text = subject if isinstance(subject, str) else ""
    if name in _PADDING:
        width = max([added, *(each for each in arguments if isinstance(each, int))])
        size += width * (1 + text.count("\n") + text.count("\t") if text else 8)
    elif name == "replace" and text and arguments:
        size += text.count(str(arguments[0])) * _weight(arguments[1:])
    elif name.startswith("format"):
        size += MAX_CHARS if _HUGE_WIDTH.search(text) else added * (text.count("{") + text.count("%"))
    elif name == "join":
        size += added * (len(subject) if isinstance(subject, (str, list, tuple, dict)) else 1)
    else:
        size += size * added
    if size > MAX_CHARS:
        _too_large()


def check_operator(operator: str, left: Any, right: Any) -> None:
    sequences = (str, list, tuple)
    if isinstance(left, int) and isinstance(right, int):
        too_large = (
            left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
        ) > _MAX_INT_BITS
    elif operator == "+" and isinstance(left, sequences) and isinstance(right, sequences):
        too_large = len(left) + len(right) > (MAX_CHARS if isinstance(left, str) else _MAX_ITEMS)
    elif operator == "*":
        count, items = (left, right) if isinstance(left, int) else (right, left)
        most = MAX_CHARS if isinstance(items, str) else _MAX_ITEMS
        too_large = isinstance(count, int) and isinstance(items, sequences) and count * len(items) > most
    else:
        too_large = False
        if operator == "%" and isinstance(left, str):
            check_call("format", left, [right])
    if too_large:
        _too_large()


def _weight(value: Any) -> int:
    """About the length of the value's text."""
    size, items, todo = 0, 0, [value]
    while todo:
        each = todo.pop()
        if isinstance(each, str):
            size += len(each)
        elif isinstance(each, (list, tuple, dict)):
            todo += [*each, *each.values()] if isinstance(each, dict) else each
            items += len(each)
        if size > MAX_CHARS or items > _MAX_ITEMS:
            _too_large()
    return size + items


def _too_large() -> NoReturn:
    raise RenderLimitError("it built a value that is too large")
