"""Building blocks for a tool format's grammar, in llguidance's Lark dialect."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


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

    def marker(self, text: str) -> str:
        """Markup, as its added token if the tokenizer has one."""
        return f"<[{self.added_ids[text]}]>" if text in self.added_ids else literal(text)

    def repeated(self, one: str, separator: str) -> str:
        """`one`, as often as the request allows calls."""
        return one if self.one_call else f"{one} ({separator} {one})*"

    def json_arguments(self) -> tuple[dict[str, str], list[str]]:
        """For each function, the name of a rule that matches its arguments as JSON. Then those rules."""
        names = {function: f"arguments_{index}" for index, function in enumerate(self.schemas)}
        return names, [f"{names[function]}: %json {json.dumps(schema)}" for function, schema in self.schemas.items()]

    def json_call_rules(self, arguments_key: str) -> list[str]:
        """Defines `call` as {"name": ..., ARGUMENTS_KEY: {...}}."""
        names, rules = self.json_arguments()
        heads = {function: literal(f'{{"name": "{function}", "{arguments_key}": ') for function in names}
        return [*rules, "call: " + " | ".join(f'{heads[function]} {rule} "}}"' for function, rule in names.items())]

    def after_marker(self, opening: str, calls: str, rules: Iterable[str]) -> str:
        """The whole grammar of a format whose first call starts with `opening`. `calls` is all that follows it."""
        if not self.or_text:
            return "\n".join([f"start: {self.marker(opening)} calls", f"calls: {calls}", *rules])
        # The model may write the marker as its added token, or spell it with ordinary tokens.
        as_token = f" | TEXT? {self.marker(opening)} calls" if opening in self.added_ids else ""
        text_rules = [f"lead[lazy]: TEXT {literal(opening)}", "TEXT: /(?s:.*)/"]
        return "\n".join([f"start: TEXT | lead calls{as_token}", f"calls: {calls}", *rules, *text_rules])
