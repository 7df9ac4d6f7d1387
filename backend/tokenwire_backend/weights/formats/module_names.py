"""Matches modules against the names and patterns that a quantization config lists."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Generic, TypeVar

from tokenwire.errors import SetupError
from tokenwire_backend.weights.specs import without_prefix

T = TypeVar("T")

# Our module names lack the prefix that a config's patterns were written for.
_WRAPPERS = (
    *("", "model.", "transformer.", "backbone."),
    *("language_model.", "language_model.model.", "model.language_model."),
)


class ModuleTable(Generic[T]):
    """A value for each of some modules. Names win over patterns, and earlier patterns over later ones.

    A key is `re:` and a regular expression, a pattern with `*`, or some neighbouring parts of a module's name:
    `layers.3`, `mlp.gate` and `model.layers.3.mlp.gate` all match that last module.
    """

    def __init__(self, entries: Iterable[tuple[object, T]]) -> None:
        self._names: dict[str, T] = {}
        self._patterns: list[tuple[re.Pattern[str], T]] = []
        for entry, value in entries:
            key = str(entry)
            if key.startswith("re:"):
                self._patterns.append((_compile(key.removeprefix("re:")), value))
            elif "*" in key:
                self._patterns.append((re.compile(f"{fnmatch.translate(key)}|{fnmatch.translate(key + '.*')}"), value))
            else:
                self._names[without_prefix(key).strip(".")] = value

    def get(self, module: str, default: T) -> T:
        parts = module.split(".")
        for length in range(len(parts), 0, -1):
            for start in range(len(parts) - length + 1):
                if (name := ".".join(parts[start : start + length])) in self._names:
                    return self._names[name]
        spellings = [wrapper + module for wrapper in _WRAPPERS]
        return next((value for pattern, value in self._patterns if any(map(pattern.match, spellings))), default)


class ModuleSet:
    def __init__(self, keys: Iterable[object]) -> None:
        self._table = ModuleTable((key, True) for key in keys)

    def __contains__(self, module: str) -> bool:
        return self._table.get(module, False)


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise SetupError(f"the quantization config has the invalid regular expression {pattern!r}: {error}") from None
