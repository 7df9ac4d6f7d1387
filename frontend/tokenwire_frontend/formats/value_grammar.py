"""Lark rules for the arguments of a call, for the formats that do not write them as one JSON object.

llguidance compiles a schema only to JSON. So objects and arrays are laid out here, and whatever is still JSON in the
format's notation is handed to llguidance as `%json`. The schemas are the simple ones that `prompt/schema` writes.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenwire.errors import RequestError
from tokenwire_frontend.formats.lark import CallGrammarBuilder, literal, text_without
from tokenwire_frontend.formats.literals import Constants
from tokenwire_frontend.formats.schema_branches import Branch, BranchFinder, UnsupportedSchemaError
from tokenwire_frontend.formats.string_grammar import count_range, string_conditions
from tokenwire_frontend.prompt.schema import json_rules

MemberWriter = Callable[[str, Any], str]
"""Takes the symbol of a key and the schema of its value, and returns the expression for both."""

_MAX_STEPS = 200_000
_FREE_KEY = r"/[0-9A-Za-z_\xc0-\x{1fff}\x{3040}-\x{d7ff}]+([ .-][0-9A-Za-z_\xc0-\x{1fff}\x{3040}-\x{d7ff}]+)*/"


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


class ValueGrammar:
    """Collects the rules of one grammar. Methods return expressions that refer to them."""

    def __init__(self, builder: CallGrammarBuilder, notation: Notation) -> None:
        self.rules: list[str] = []
        self._builder = builder
        self._notation = notation
        self._names: dict[str, str] = {}
        # These belong to the function that is being written.
        self._finder = BranchFinder({}, 0)
        self._json_options: dict[str, Any] = {}
        self._values: dict[str, str] = {}

    def arguments(self, function: str, member: MemberWriter, separator: str = "") -> str:
        """The arguments of a function, with no brackets around them."""
        schema = dict(self._builder.schemas[function])
        self._finder, self._values = BranchFinder(schema, _MAX_STEPS), {}
        self._json_options = {"x-guidance": schema["x-guidance"]} if "x-guidance" in schema else {}
        try:
            return self.rule(" | ".join(self._members(each, member, separator) for each in self.branches(schema)))
        except (UnsupportedSchemaError, RecursionError) as error:
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise RequestError(f"tools cannot be enforced: in {function!r}, {reason}", field="tools") from None

    def branches(self, schema: Any) -> list[Branch]:
        if not (found := self._finder.branches(schema)):
            raise UnsupportedSchemaError("no value satisfies a schema")
        return found

    def value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._values:
            # The name is known before the body is written, so that a schema can refer to itself.
            name = self._values[key] = f"value_{len(self.rules)}"
            self.rules.append("")
            at = len(self.rules) - 1
            self.rules[at] = f"{name}: {' | '.join(map(self.branch, self.branches(schema)))}"
        return self._values[key]

    def branch(self, branch: Branch, constants: Constants | None = None) -> str:
        """`constants` replaces the notation's for this value, but not for the values inside it."""
        kind, notation = branch["type"], self._notation
        constants = constants or notation.constants
        if kind == "null":
            return literal(constants.null)
        if kind == "boolean":
            values = branch.get("enum", [True, False])
            return f"({' | '.join(literal(constants.true if value else constants.false) for value in values)})"
        if kind == "string" and notation.quote:
            return f"{self._builder.marker(notation.quote)} {self.raw_string(branch, notation.quote)}"
        as_json = json.dumps(branch | self._json_options)
        if kind not in ("array", "object") or (notation == Notation() and '"$ref"' not in as_json):
            if as_json not in self._names:
                name = self._names[as_json] = f"json_{len(self.rules)}"
                self.rules += json_rules(name, branch | self._json_options)
            return self._names[as_json]
        if "enum" in branch:
            return f"({' | '.join(self.branch(_only(value)) for value in branch['enum'])})"
        if kind == "array":
            return f'"[" {self._items(branch)} "]"'
        return f'"{{" {self._members(branch, self.member, literal(notation.comma))} "}}"'

    def member(self, key: str, schema: Any) -> str:
        """The `MemberWriter` of the notation's objects."""
        marker, notation = self._builder.marker, self._notation
        return f"{marker(notation.key_open)} {key} {marker(notation.key_close)} {self.value(schema)}"

    def raw_string(self, branch: Branch, closing: str, *reserved: str) -> str:
        """A string with no escapes, and the marker that closes it. It cannot hold that marker, nor `reserved`."""
        text = " & ".join([*string_conditions(branch), text_without(closing.strip(), *reserved)])
        terminal, rest = self._builder.text_then(text, closing)
        return f"{self._define('STRING', terminal)} {rest}"

    def rule(self, body: str) -> str:
        return self._define("rule", body.strip() or '""')

    def _define(self, prefix: str, body: str) -> str:
        if body not in self._names:
            self._names[body] = f"{prefix}_{len(self.rules)}"
            self.rules.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def _members(self, branch: Branch, member: MemberWriter, separator: str) -> str:
        """Listed keys come in the schema's order, or sorted. Other keys are allowed only where the schema asks."""
        listed, required = branch.get("properties", {}), set(map(str, branch.get("required", ())))
        others = branch.get("additionalProperties", "properties" not in branch)
        keys = [key for key in listed if listed[key] is not False or key in required] + sorted(required - set(listed))
        if self._notation.sorted_keys:
            keys.sort(key=str.lower)

        # From the last key backwards: `first` is the rest if no member came before, and `later` if one did.
        first = later = ""
        if others is not False:
            taken = " | ".join(map(literal, dict.fromkeys([*listed, *keys])))
            other = self.rule(member(self._define("KEY", f"{_FREE_KEY} & ~({taken})" if taken else _FREE_KEY), others))
            later = f"({separator} {other})*"
            first = f"({other} {later})?"
        for key in reversed(keys):
            this = self.rule(member(literal(key), listed.get(key, branch.get("additionalProperties"))))
            if key in required:
                first, later = f"{this} {later}", self.rule(f"{separator} {this} {later}")
            elif separator:
                first = self.rule(f"{this} {later} | {self.rule(first)}")
                later = self.rule(f"({separator} {this})? {later}")
            else:
                first = later = self.rule(f"{this}? {later}")
        return self.rule(first)

    def _items(self, branch: Branch) -> str:
        least, most = count_range(branch, "minItems", "maxItems")
        leading, item = branch.get("prefixItems"), branch.get("items")
        if isinstance(item, list):
            leading, item = item, branch.get("additionalItems")  # as drafts before 2020 write a tuple
        comma = literal(self._notation.comma)
        fixed = [self.value(each) for each in leading[:most]] if isinstance(leading, list) else []
        if item is False or most == len(fixed):
            return f" {comma} ".join(fixed)
        one = self.value(item)
        head = fixed or [one]
        more = "" if most is None else most - len(head)
        tail = "" if more == 0 else f"({comma} {one}){{{max(0, least - len(head))},{more}}}"
        items = f"{f' {comma} '.join(head)} {tail}"
        return items if fixed or least else f"({items})?"


def _only(value: list[Any] | dict[str, Any]) -> Branch:
    """The schema that nothing but `value` fits."""
    if isinstance(value, list):
        return {
            "type": "array",
            "prefixItems": [{"const": each} for each in value],
            "items": False,
            "minItems": len(value),
        }
    properties = {key: {"const": each} for key, each in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
