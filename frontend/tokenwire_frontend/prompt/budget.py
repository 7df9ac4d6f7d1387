"""The time, or the steps, and the size that one rendering may use. Sizes are checked before a value is built."""

import math
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

MAX_SECONDS = 5.0
MAX_CHARS = 64 << 20
SMALL_SIZE = 1 << 14
"""A step counts once more for each time that this goes into the largest value so far."""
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


class _Allowance(threading.local):
    deadline = math.inf
    max_steps = math.inf
    steps = 0
    step_cost = 1


_allowance = _Allowance()


@contextmanager
def limited(seconds: float, steps: float) -> Iterator[None]:
    """Seconds are the thread's CPU time, which a busy machine does not use up, though the garbage collector does.
    Steps are loop turns and calls, so they are the same in every run."""
    _allowance.deadline, _allowance.max_steps = time.thread_time() + seconds, steps
    _allowance.steps, _allowance.step_cost = 0, 1
    try:
        yield
    finally:
        _allowance.deadline = _allowance.max_steps = math.inf


def step() -> None:
    before = _allowance.steps
    steps = _allowance.steps = before + _allowance.step_cost
    if steps >> 4 != before >> 4 and (steps > _allowance.max_steps or time.thread_time() > _allowance.deadline):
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
        if size > SMALL_SIZE:
            _check_size(size, MAX_CHARS)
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
    _check_size(size, MAX_CHARS)


def check_operator(operator: str, left: Any, right: Any) -> None:
    sequences = (str, list, tuple)
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
        _check_size(bits, _MAX_INT_BITS)
    elif operator == "+" and isinstance(left, sequences) and isinstance(right, sequences):
        _check_size(len(left) + len(right), MAX_CHARS if isinstance(left, str) else _MAX_ITEMS)
    elif operator == "*":
        count, items = (left, right) if isinstance(left, int) else (right, left)
        if isinstance(count, int) and isinstance(items, sequences):
            _check_size(count * len(items), MAX_CHARS if isinstance(items, str) else _MAX_ITEMS)
    elif operator == "%" and isinstance(left, str):
        check_call("format", left, [right])


def _check_size(size: int, most: int) -> None:
    if size > most:
        _too_large()
    if size > SMALL_SIZE:
        _allowance.step_cost = max(_allowance.step_cost, 1 + size // SMALL_SIZE)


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
