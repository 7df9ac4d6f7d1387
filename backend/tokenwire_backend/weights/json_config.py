"""Typed access to a JSON config. It remembers which keys were read, so that the others can be refused."""

import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from tokenwire.errors import SetupError

T = TypeVar("T")


class JsonConfig:
    """A key that is missing or null takes its value from `defaults`, and else from the caller's `default`.

    Only `optional` tells the two apart: there, null turns the feature off.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        source: str,
        prefix: str = "",
        *,
        defaults: Mapping[str, Any] | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        """`aliases` maps a key's other name to its main one. Either name reads it, and either may be in the file."""
        self.source = source
        self._prefix = prefix
        self._aliases = aliases or {}
        self._values = self._by_main_name(values)
        self._defaults = self._by_main_name(defaults or {})
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        """Whether the file itself sets the key."""
        return self._values.get(self._main_name(key)) is not None

    @property
    def values(self) -> Mapping[str, Any]:
        return self._values

    def get(self, key: str, default: Any = None) -> Any:
        key = self._main_name(key)
        self._read.add(key)
        return next((each for each in (self._values.get(key), self._defaults.get(key)) if each is not None), default)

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

    def numbers(self, key: str, length: int) -> list[float]:
        values = self.items(key)
        if len(values) != length or not all(map(_is_positive, values)):
            self.refuse(key, f"it must be a list of {length} positive numbers")
        return values

    def optional(self, key: str) -> float:
        """A positive number, or 0 for a feature that is off."""
        return self.number(key) if self._values.get(key, self._defaults.get(key)) else 0

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            self.refuse(key, "it must be true or false")
        return bool(value)

    def choice(self, key: str, choices: Mapping[str, T], default: str = "") -> T:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            self.refuse(key, f"the supported values are {', '.join(choices)}")
        return choices[value]

    def items(self, key: str) -> list[Any]:
        value = self.get(key, [])
        if not isinstance(value, list):
            self.refuse(key, "it must be a list")
        return value

    def section(self, key: str) -> "JsonConfig":
        value = self.get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "it must be an object")
        return JsonConfig(value, self.source, f"{self._prefix}{key}.")

    def skip(self, *keys: str) -> None:
        """Declares that these keys have no effect on the output."""
        self._read.update(keys)

    def unread(self) -> list[str]:
        """The keys that were never read, other than those that turn something off."""
        off: tuple[object, ...] = (None, False, "", [], {})
        return [key for key, value in self._values.items() if key not in self._read and value not in off]

    def refuse(self, key: str, reason: str) -> NoReturn:
        key = self._main_name(key)
        if key not in self:
            raise SetupError(f"{self.source} lacks {self._prefix}{key}: {reason}")
        shown = json.dumps(self._values[key])
        shown = shown if len(shown) <= 80 else shown[:77] + "..."
        raise SetupError(f"{self.source} sets {self._prefix}{key} to {shown}: {reason}")

    def _main_name(self, key: str) -> str:
        return self._aliases.get(key, key)

    def _by_main_name(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Where both names are given, the main one wins."""
        renamed = {self._aliases[key]: value for key, value in values.items() if key in self._aliases}
        return renamed | {key: value for key, value in values.items() if key not in self._aliases}


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
