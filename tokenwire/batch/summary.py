"""Counts rows by outcome and cause, in bounded memory, and says so once."""

import re
import sys
from dataclasses import dataclass, field

from tokenwire._common.terminal import printable
from tokenwire.batch.rows import RowFailure

_EXAMPLES = 3
_CAUSES = 12
_DETAILS = re.compile(r"""\d+|(?<!\w)'[^']*'|"[^"]*\"""")


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def count_of(number: int, noun: str = "row") -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@dataclass
class _CountGroup:
    label: str
    count: int = 0
    examples: list[tuple[int, str]] = field(default_factory=list)


class RowCounts:
    """Rows in groups. Messages that differ only in numbers or quoted text are one cause, shown by its first."""

    def __init__(self) -> None:
        self.total = 0
        self._groups: dict[str, _CountGroup] = {}

    def add(self, label: str, index: int, place: str = "") -> None:
        key = _DETAILS.sub("", label)
        if key not in self._groups and len(self._groups) >= _CAUSES:
            key = label = "other causes"
        group = self._groups.setdefault(key, _CountGroup(label if len(label) <= 300 else f"{label[:300]}..."))
        group.count += 1
        group.examples = sorted([*group.examples, (index, place)])[:_EXAMPLES]
        self.total += 1

    def add_failure(self, failure: RowFailure, index: int, place: str = "") -> None:
        self.add(f"{failure.code}: {' '.join(failure.message.split())}", index, place)

    def lines(self, prefix: str = "") -> list[str]:
        lines = []
        for group in sorted(self._groups.values(), key=lambda group: (-group.count, group.examples)):
            shown = [f"{index} ({place})" if place else str(index) for index, place in group.examples]
            more = ", ..." if group.count > len(shown) else ""
            rows = f"row{'s' if group.count > 1 else ''} {', '.join(shown)}{more}"
            lines.append(f"{group.count:>9,}  {prefix}{group.label}\n{'':>11}  {rows}")
        return lines
