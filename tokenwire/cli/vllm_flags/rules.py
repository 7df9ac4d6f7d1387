"""The kinds of row in the table of vLLM's flags and variables.

A row lists its flags in one string, and the way that each is written says what it takes:

    --name          a switch, which also has a --no- form
    --name=         one value
    --name=...      one value or more
    --name=1|auto   one value, of which these change nothing and so are never refused
    VLLM_NAME=0     a variable, likewise
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Tell = Callable[[str], None]
Translator = Callable[[Any, Tell], Mapping[str, Any]]
"""Takes a value as it was given, and returns values for our own options. It may tell, or raise SetupError."""

_OFF = ("", "none", "null", "{}", "[]")


class VllmSetting(NamedTuple):
    """One flag or variable of a row."""

    name: str
    takes: str | None  # what follows the "=", or None for a switch

    @property
    def is_variable(self) -> bool:
        return not self.name.startswith("--")

    def is_neutral(self, value: object) -> bool:
        """Whether this value asks for nothing."""
        return value is False or str(value).lower() in (*_OFF, *(self.takes or "").split("|"))


@dataclass(frozen=True)
class Rule:
    text: str
    """Shown at start-up and in the manual, after the flag's name."""
    names: str

    @property
    def settings(self) -> list[VllmSetting]:
        parts = (each.partition("=") for each in self.names.split())
        return [VllmSetting(name, takes if has_value else None) for name, has_value, takes in parts]


class Honoured(Rule):
    """Ours has the same name and meaning."""


class NotNeeded(Rule):
    """Leaving it out weakens no security and gives no wrong result. It gets a line at start-up."""


class RefusedFlag(Rule):
    """Start-up stops, unless the value is neutral."""


@dataclass(frozen=True)
class Translated(Rule):
    """It is honoured through options of other names."""

    translate: Translator


@dataclass(frozen=True)
class Widened(Rule):
    """We have the flag too, but vLLM's takes more values or forms. `rewrite` turns a value into one of ours."""

    rewrite: Callable[[Any, Tell], Any]
