"""Typed access to a JSON config that remembers what was read, so that what was not read can be refused."""

import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from tokenwire.errors import SetupError

T = TypeVar("T")


class Settings:
    """A missing key takes its default. So does null, except in `optional`, where it turns the feature off."""

    def __init__(self, values: Mapping[str, Any], source: str, prefix: str = "") -> None:
        self._values = values
        self._source = source
        self._prefix = prefix
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._values[key] if key in self else default

    def count(self, key: str, default: int | None = None, *, low: int = 1) -> int:
        value = self.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 or value < low:
            self.refuse(key, f"it must be a whole number of at least {low}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_positive(value):
            self.refuse(key, "it must be a positive number")
        return float(value)

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        values = self.items(key)
        if len(values) != length or not all(map(_is_positive, values)):
            self.refuse(key, f"it must be a list of {length} positive numbers")
        return tuple(values)

    def optional(self, key: str, default: float = 0) -> float:
        """A positive number, or 0 for a feature that is off."""
        return self.number(key, default) if self._values.get(key, default) else 0

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            self.refuse(key, "it must be true or false")
        return bool(value)

    def choice(self, key: str, default: str, choices: Mapping[str, T]) -> T:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            self.refuse(key, f"the supported values are {', '.join(choices)}")
        return choices[value]

    def items(self, key: str) -> list[Any]:
        value = self.get(key, [])
        if not isinstance(value, list):
            self.refuse(key, "it must be a list")
        return value

    def section(self, key: str) -> "Settings":
        value = self.get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "it must be an object")
        return Settings(value, self._source, f"{self._prefix}{key}.")

    def skip(self, *keys: str) -> None:
        """Declares that these keys have no effect on the output."""
        self._read.update(keys)

    def unread(self) -> list[str]:
        """The keys that nobody asked for, other than those that turn something off."""
        off: tuple[object, ...] = (None, False, "", [], {})
        return [key for key, value in self._values.items() if key not in self._read and value not in off]

    def refuse(self, key: str, reason: str) -> NoReturn:
        if key not in self:
            raise SetupError(f"{self._source} lacks {self._prefix}{key}: {reason}")
        shown = json.dumps(self._values[key])
        shown = shown if len(shown) <= 80 else shown[:77] + "..."
        raise SetupError(f"{self._source} sets {self._prefix}{key} to {shown}: {reason}")


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
