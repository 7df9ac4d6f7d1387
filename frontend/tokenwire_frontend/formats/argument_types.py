"""Gives a JSON type to an argument that the model wrote as plain text, by the schema of its tool."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn
from urllib.parse import unquote

from tokenwire_frontend.formats.base import Functions
from tokenwire_frontend.formats.literals import json_string, literal_as_json

_TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
# Tools that are generated from Python signatures often have Python's names for types.
_TYPE_ALIASES = {"str": "string", "bool": "boolean", "list": "array", "dict": "object", "nonetype": "null"}
_TYPE_ALIASES |= dict.fromkeys(("integer", "int", "float"), "number")
_MAX_SCHEMA_DEPTH = 64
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
    types: frozenset[str] = _TYPES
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
NOT_STRING = ArgumentType(_TYPES - {"string"})


class ArgumentTypes:
    """The types of the arguments of one request's functions, worked out as a reply uses them.

    A tool that is not strict may have any schema, even a malformed one. What cannot be read allows every type.
    """

    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._objects: dict[str, list[dict[str, Any]]] = {}
        self._known: dict[int, ArgumentType] = {}
        """By a schema's `id`. Each is read once, however many references lead to it."""

    def of(self, function: str, key: str) -> ArgumentType:
        root = self._functions.get(function, {}).get("parameters")
        if function not in self._objects:
            self._objects[function] = _with_subschemas(root)
        objects = self._objects[function]
        listed = [each["properties"] for each in objects if isinstance(each.get("properties"), dict)]
        schemas = [each[key] for each in listed if key in each]
        schemas = schemas or [each["additionalProperties"] for each in objects if each.get("additionalProperties")]
        found = _either(self._read(schema, root, 0) for schema in schemas)
        return found if found.types else ArgumentType()

    def _read(self, schema: Any, root: Any, depth: int) -> ArgumentType:
        if not isinstance(schema, dict) or depth > _MAX_SCHEMA_DEPTH:
            return ArgumentType()
        if id(schema) not in self._known:
            self._known[id(schema)] = ArgumentType()  # for a reference to itself
            parts = [_own_type(schema)]
            parts += [self._read(each, root, depth + 1) for each in (*_listed(schema, "allOf"), _target(schema, root))]
            for alternatives in filter(None, (_listed(schema, "anyOf"), _listed(schema, "oneOf"))):
                parts.append(_either(self._read(each, root, depth + 1) for each in alternatives))
            types = _TYPES.intersection(*(each.types for each in parts))
            types |= {"null"} if schema.get("nullable") else set()
            self._known[id(schema)] = ArgumentType(types, _either(parts).listed_strings)
        return self._known[id(schema)]


def _own_type(schema: dict[str, Any]) -> ArgumentType:
    if values := ([schema["const"]] if "const" in schema else _listed(schema, "enum")):
        strings = frozenset(value for value in values if isinstance(value, str))
        return ArgumentType(frozenset(_TYPE_ALIASES[type(value).__name__.lower()] for value in values), strings)
    names = [str(name).lower() for name in _listed(schema, "type") or [schema.get("type", "")]]
    return ArgumentType(_TYPES & {_TYPE_ALIASES.get(name, name) for name in names} or _TYPES)


def _either(alternatives: Iterable[ArgumentType]) -> ArgumentType:
    types, strings = set[str](), set[str]()
    for each in alternatives:
        types |= each.types
        strings |= each.listed_strings
    return ArgumentType(frozenset(types), frozenset(strings))


def _with_subschemas(root: Any) -> list[dict[str, Any]]:
    """A schema, and all that it combines or refers to for the same value."""
    found, waiting = {}, [root]
    while waiting:
        schema = waiting.pop()
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting += [each for keyword in ("allOf", "anyOf", "oneOf") for each in _listed(schema, keyword)]
            waiting.append(_target(schema, root))
    return list(found.values())


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _target(schema: dict[str, Any], root: Any) -> Any:
    """What the schema's `$ref` points to in `root`, or None."""
    base, *path = unquote(str(schema.get("$ref"))).split("/")
    target: Any = root if base == "#" else None
    try:
        for step in path:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, ValueError, TypeError):
        return None
    return target


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return False
    return True


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
