"""Building blocks for a tool format's grammar, in llguidance's Lark dialect."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenwire_frontend.prompt.schema import json_rules

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark's lexer takes no bare DEL


def text_without(*markers: str) -> str:
    """A terminal's expression for any text in which none of `markers` is spelt out."""
    return text_without_matches(*map(literal, markers))


def text_without_matches(*expressions: str) -> str:
    return f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(expressions)}) {ANY_TEXT})"


@dataclass(frozen=True)
class CallGrammarBuilder:
    """The calls that one request allows, and helpers to write them in a format's syntax."""

    schemas: Mapping[str, Mapping[str, Any]]
    """The JSON schema of each function's arguments, by the function's name."""
    one_call: bool
    or_text: bool
    """The reply may be plain text, or have text before its calls."""
    added_ids: Mapping[str, int]
    """The tokenizer's added tokens."""
    after_reasoning: bool = False
    """Reasoning may come first. Its grammar has the newlines that follow it."""
    _symbols: dict[str, list[str]] = field(default_factory=dict)

    def marker(self, text: str) -> str:
        """Markup, with each added token in it as that token. Never for the request's own text."""
        return " ".join(self._symbols_of(text))

    def text_then(self, text: str, marker: str) -> tuple[str, str]:
        """Text that runs up to a marker, as the expression of one terminal and the symbols that follow it.

        The lexer never backtracks, so the plain text that a marker starts with must be part of the same terminal.
        """
        first, *others = symbols = self._symbols_of(marker)
        return (f"({text}) {first}", " ".join(others)) if first.startswith('"') else (text, " ".join(symbols))

    def repeated(self, one: str, separator: str) -> str:
        """`one`, as often as the request allows calls."""
        return one if self.one_call else f"{one} ({separator} {one})*"

    def json_calls(self, heads: Mapping[str, str], tail: str = "") -> list[str]:
        """Defines `call` as a function's head, its arguments as JSON, and `tail`."""
        rules = [
            rule for at, schema in enumerate(self.schemas.values()) for rule in json_rules(f"arguments_{at}", schema)
        ]
        calls = " | ".join(f"{heads[function]} arguments_{at}" for at, function in enumerate(self.schemas))
        return [*rules, f"call: ({calls}) {tail}"]

    def json_call_objects(self, arguments_key: str) -> list[str]:
        """Defines `call` as {"name": ..., ARGUMENTS_KEY: {...}}."""
        heads = {function: literal(f'{{"name": "{function}", "{arguments_key}": ') for function in self.schemas}
        return self.json_calls(heads, '"}"')

    def after_marker(
        self, opening: str, calls: str, rules: Iterable[str], *, lead: str = "", not_in_text: Iterable[str] = ()
    ) -> str:
        """The whole grammar of a format whose first call starts with `opening`. `calls` is all that follows it.

        `lead` is the whitespace that templates put before `opening`.
        """
        if not self.or_text:
            space = f"{literal(lead)}? " if lead and not self.after_reasoning else ""
            start = [f"start: {space}{self.marker(opening)} calls"]
        else:
            # The model may write the marker with its added tokens, or spell it with ordinary ones.
            before_token, tokens = self.text_then("TEXT", opening)
            start = [
                f"start: TEXT | SPELT calls{f' | BEFORE_TOKEN {tokens} calls' if tokens else ''}",
                f"TEXT: {text_without(opening, *not_in_text)}",
                f"SPELT: TEXT {literal(opening)}",
                f"BEFORE_TOKEN: {before_token}",
            ]
        return "\n".join([*start, f"calls: {calls}", *rules])

    def _symbols_of(self, markup: str) -> list[str]:
        if markup not in self._symbols:
            # Some tokenizers have added tokens for whitespace or ordinary words, which are not markup.
            tokens = [each for each in self.added_ids if each in markup and each[1:].strip() and not each.isalnum()]
            pattern = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
            pieces = re.split(f"({pattern})", markup) if tokens else [markup]
            self._symbols[markup] = [
                f"<[{self.added_ids[piece]}]>" if piece in tokens else literal(piece) for piece in pieces if piece
            ]
        return self._symbols[markup]
