"""Lark rules for the arguments of a call, for the formats that do not write them as one JSON object.

llguidance compiles a schema only to JSON. So objects and arrays are laid out here, and whatever is still JSON in the
format's notation is handed to llguidance as `%json`. The schemas are the simple ones that `prompt/schema` writes.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenwire.errors import RequestError
from tokenwire_frontend.formats.lark import CallGrammarBuilder, literal, text_without
from tokenwire_frontend.formats.literals import Constants
from tokenwire_frontend.prompt.schema import SPACING, json_rules
from tokenwire_frontend.prompt.schema.formats import format_pattern
from tokenwire_frontend.prompt.schema.lark import lark_regex
from tokenwire_frontend.prompt.schema.regular import quantifier, to_regex

Schema = Mapping[str, Any]
MemberWriter = Callable[[str, Schema], str]
"""Takes the symbol of a key and the schema of its value, and returns the expression for both."""

_ANY_VALUE: tuple[Schema, ...] = (
    *({"type": name} for name in ("string", "number", "boolean", "null")),
    {"type": "array", "items": {}},
    {"type": "object", "properties": {}, "required": [], "additionalProperties": {}},
)
_KEY_WORD = r"[0-9A-Za-z_\xc0-\x{1fff}\x{3040}-\x{d7ff}]+"
_UNLISTED_KEY = f"/{_KEY_WORD}([ .-]{_KEY_WORD})*/"  # it is written bare, so it has no punctuation of any notation


@dataclass(frozen=True)
class Notation:
    """How a format writes values. The default is JSON."""

    constants: Constants = Constants()
    comma: str = ", "
    key_open: str = '"'
    key_close: str = '": '
    sorted_keys: bool = False
    quote: str | None = None
    """The marker on both sides of a string that has no escapes. None for JSON's strings."""
    single_quotes: bool = False
    """A string that needs no escapes may also stand in single quotes."""


class ValueGrammar:
    """Collects the rules of one grammar. Methods return expressions that refer to them."""

    def __init__(self, builder: CallGrammarBuilder, notation: Notation) -> None:
        self.rules: list[str] = []
        self._builder = builder
        self._notation = notation
        self._names: dict[str, str] = {}
        # These belong to the function that is being written.
        self._root: Schema = {}
        self._values: dict[str, str] = {}

    def arguments(self, function: str, member: MemberWriter, separator: str = "") -> str:
        """The arguments of a function, with no brackets around them."""
        self._root, self._values = self._builder.schemas[function], {}
        try:
            return self._rule(" | ".join(self._members(each, member, separator) for each in self.options(self._root)))
        except RecursionError:
            raise RequestError(f"the schema of the tool {function!r} is nested too deeply", field="tools") from None

    def options(self, schema: Schema) -> list[Schema]:
        """The alternatives that `schema` allows. Each has one `type`."""
        if "$ref" in schema:
            schema = self._root["$defs"][schema["$ref"].rpartition("/")[2]]
        return [schema] if "type" in schema else list(schema.get("anyOf", _ANY_VALUE))

    def value(self, schema: Schema) -> str:
        key = json.dumps(schema)
        if key not in self._values:
            # The name is known before the body is written, so that a schema can refer to itself.
            at = len(self.rules)
            name = self._values[key] = f"value_{at}"
            self.rules.append("")
            self.rules[at] = f"{name}: {' | '.join(map(self.option, self.options(schema)))}"
        return self._values[key]

    def option(self, option: Schema, constants: Constants | None = None) -> str:
        """`constants` replaces the notation's for this value, but not for the values inside it."""
        kind, notation = option["type"], self._notation
        constants = constants or notation.constants
        if kind == "null":
            return literal(constants.null)
        if kind == "boolean":
            values = option.get("enum", [True, False])
            return f"({' | '.join(literal(constants.true if value else constants.false) for value in values)})"
        if kind == "string" and notation.quote:
            return self._quoted(option, notation.quote)
        if kind == "string" and notation.single_quotes:
            single_quoted = self._quoted(option, "'", "\\", "\n", "\r")
            return f"({self._json(option)} | {single_quoted})"
        if kind not in ("array", "object") or (notation == Notation() and '"$ref"' not in json.dumps(option)):
            return self._json(option)
        if kind == "array":
            return f'"[" {self._items(option)} "]"'
        return f'"{{" {self._members(option, self.member, literal(notation.comma))} "}}"'

    def member(self, key: str, schema: Schema) -> str:
        """The `MemberWriter` of the notation's objects."""
        marker, notation = self._builder.marker, self._notation
        return f"{marker(notation.key_open)} {key} {marker(notation.key_close)} {self.value(schema)}"

    def raw_string(self, option: Schema, closing: str, allowed: str) -> str:
        """A string with no escapes, and the marker that closes it. `allowed` is the text that cannot end it early."""
        conditions = [allowed]
        if "enum" in option:
            conditions.append(f"({' | '.join(map(literal, option['enum']))})")
        if "minLength" in option or "maxLength" in option:
            conditions.append(f"/(?s:.){quantifier(option.get('minLength', 0), option.get('maxLength'))}/")
        if "format" in option:
            conditions.append(lark_regex(to_regex(format_pattern(option["format"]).expression)))
        if "pattern" in option:
            conditions.append(lark_regex(option["pattern"]))
        terminal, rest = self._builder.text_then(" & ".join(conditions), closing)
        return f"{self._define('STRING', terminal)} {rest}"

    def _quoted(self, option: Schema, quote: str, *reserved: str) -> str:
        return f"{self._builder.marker(quote)} {self.raw_string(option, quote, text_without(quote, *reserved))}"

    def _json(self, option: Schema) -> str:
        key = json.dumps(option)
        if key not in self._names:
            name = self._names[key] = f"json_{len(self.rules)}"
            self.rules += json_rules(name, {**option, SPACING: self._root[SPACING]})
        return self._names[key]

    def _rule(self, body: str) -> str:
        return self._define("rule", body.strip() or '""')

    def _define(self, prefix: str, body: str) -> str:
        if body not in self._names:
            self._names[body] = f"{prefix}_{len(self.rules)}"
            self.rules.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def _members(self, option: Schema, member: MemberWriter, separator: str) -> str:
        """Listed keys come in the schema's order, or sorted. Other keys are allowed only where the schema asks."""
        listed, required = option["properties"], set(option["required"])
        others = option.get("additionalProperties", False)
        keys = [key for key in listed if listed[key] is not False]
        if self._notation.sorted_keys:
            keys.sort(key=str.lower)

        # From the last key backwards: `first` is the rest if no member came before, and `later` if one did.
        first = later = ""
        if others is not False:
            taken = " | ".join(map(literal, listed))
            other = self._rule(
                member(self._define("KEY", f"{_UNLISTED_KEY} & ~({taken})" if taken else _UNLISTED_KEY), others)
            )
            later = f"({separator} {other})*"
            first = f"({other} {later})?"
        for key in reversed(keys):
            this = self._rule(member(literal(key), listed[key]))
            if key in required:
                first, later = f"{this} {later}", self._rule(f"{separator} {this} {later}")
            elif separator:
                first = self._rule(f"{this} {later} | {self._rule(first)}")
                later = self._rule(f"({separator} {this})? {later}")
            else:
                first = later = self._rule(f"{this}? {later}")
        return self._rule(first)

    def _items(self, option: Schema) -> str:
        least, most, comma = option.get("minItems", 0), option.get("maxItems"), literal(self._notation.comma)
        if most == 0:
            return ""
        leading = option.get("prefixItems") or [option["items"]]
        items = ""
        if most is None or most > len(leading):
            count = quantifier(max(0, least - len(leading)), None if most is None else most - len(leading))
            items = f"({comma} {self.value(option['items'])}){count}"
        for at in reversed(range(len(leading))):
            items = self._rule(f"{comma if at else ''} {self.value(leading[at])} {items}") + ("" if at < least else "?")
        return items
