"""Gives a JSON type to an argument that the model wrote as plain text, by the schema of its tool."""

import json
from dataclasses import dataclass
from typing import NoReturn

from tokenwire_frontend.formats.base import Functions
from tokenwire_frontend.formats.literals import json_string, literal_as_json
from tokenwire_frontend.formats.schema_branches import TYPES, Branch, BranchFinder, UnsupportedSchemaError

# For each function in a reply. Parsing shares a thread with other requests. Past this, arguments have no known type.
_MAX_STEPS = 20_000
_MAX_PYTHON_LITERAL = 1 << 16
_TYPE_BY_FIRST_CHARACTER = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
_FIRST_CHARACTERS = {
    "object": "{",
    "array": "[",
    "boolean": "tTfF",
    "null": "nN",
    "number": "-0123456789",
    "string": "",
}


@dataclass(frozen=True)
class ArgumentType:
    types: frozenset[str] = frozenset(TYPES)
    """Integers count as numbers."""
    listed_strings: frozenset[str] = frozenset()
    """The strings in its `enum`."""

    def is_string(self, first_character: str) -> bool:
        """Whether a value that starts so is a string, however it goes on."""
        if self.types == {"string"}:
            return True
        others = "".join(_FIRST_CHARACTERS[name] for name in self.types)
        return "string" in self.types and not first_character.isspace() and first_character not in others

    def to_json(self, text: str) -> str:
        """Text that is of none of its types stays a string, for the tool to refuse."""
        if text in self.listed_strings or self.is_string(text[:1]):
            return json_string(text)
        bare = text.strip()
        value = bare if _is_json(bare) else None
        if "string" not in self.types:
            if value is None and len(bare) <= _MAX_PYTHON_LITERAL:
                value = literal_as_json(bare)
            return value or json_string(text)
        # Here the text may be meant as a string, so it takes another type only as a template would have written that.
        if bare in ("True", "False", "None"):
            value = literal_as_json(bare)
        kind = _TYPE_BY_FIRST_CHARACTER.get(value[0], "number") if value else "string"
        if kind == "number" and json.dumps(json.loads(bare)) != text:
            kind = "string"
        return value if value and kind != "string" and kind in self.types else json_string(text)


STRING = ArgumentType(frozenset({"string"}))
NOT_STRING = ArgumentType(frozenset(TYPES) - {"string"})


class ArgumentTypes:
    """The types of the arguments of one request's functions, worked out as a reply uses them."""

    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._finders: dict[str, BranchFinder] = {}
        self._known: dict[tuple[str, str], ArgumentType] = {}

    def of(self, function: str, key: str) -> ArgumentType:
        if (function, key) not in self._known:
            try:
                branches = self._branches(function, key)
            except UnsupportedSchemaError:
                branches = []
            types = frozenset(each["type"].replace("integer", "number") for each in branches)
            listed = frozenset(text for each in branches if each["type"] == "string" for text in each.get("enum", ()))
            self._known[function, key] = ArgumentType(types, listed) if types else ArgumentType()
        return self._known[function, key]

    def _branches(self, function: str, key: str) -> list[Branch]:
        root = self._functions.get(function, {}).get("parameters") or {}
        finder = self._finders.setdefault(function, BranchFinder(root, _MAX_STEPS))
        objects = [each for each in finder.branches(root) if each["type"] == "object"]
        schemas = [each["properties"][key] for each in objects if key in each.get("properties", ())]
        return finder.branches({"anyOf": schemas or [each.get("additionalProperties") for each in objects]})


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return False
    return True


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
