"""A JSON schema as a list of plain alternatives, for the formats whose arguments are not JSON."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

Branch = dict[str, Any]
"""A schema with a single `type`, and no `$ref`, `allOf`, `anyOf`, `oneOf` or `const` at its top."""

TYPES = ("string", "number", "boolean", "null", "array", "object")
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
# Tools that are generated from Python signatures often have these.
_TYPE_ALIASES = {kind.__name__: name for kind, name in _TYPE_OF.items()}
_ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions", "$schema", "$id", "x-guidance"}
_MAX_DEPTH = 64


class UnsupportedSchemaError(ValueError):
    """The schema is malformed or too large, or has keywords that cannot be combined or enforced."""


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "null")


class BranchFinder:
    def __init__(self, root: Mapping[str, Any], max_steps: int) -> None:
        """`max_steps` bounds all its work, since references can multiply the alternatives at every level."""
        self._root = root
        self._steps_left = max_steps

    def branches(self, schema: Any, depth: int = 0) -> list[Branch]:
        """A value fits `schema` if it fits one of these. `oneOf` counts as `anyOf`."""
        if schema is False:
            return []
        if depth > _MAX_DEPTH:
            raise UnsupportedSchemaError('a "$ref" refers to itself, or schemas are nested too deeply')
        own = {key: value for key, value in schema.items() if key not in _ANNOTATIONS} if type(schema) is dict else {}
        conditions = [[each] for each in _listed(own, "allOf") or ()]
        conditions += [each for key in ("anyOf", "oneOf") if (each := _listed(own, key)) is not None]
        if "$ref" in own:
            conditions.append([self._resolve(own.pop("$ref"))])
        found = _by_type(own)
        self._spend(1)
        for alternatives in conditions:
            others = [branch for each in alternatives for branch in self.branches(each, depth + 1)]
            self._spend(len(found) * len(others))
            found = [both for other in others for one in found if (both := _intersection(one, other))]
        return found

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise UnsupportedSchemaError("it has too many alternatives")

    def _resolve(self, reference: Any) -> Any:
        target: Any = self._root
        base, *path = unquote(str(reference)).split("/")
        try:
            if base != "#":
                raise LookupError(base)
            for step in path:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, ValueError, TypeError):
            raise UnsupportedSchemaError(f'the "$ref" {str(reference)[:200]!r} is not in the schema') from None
        return target


def _listed(schema: dict[str, Any], keyword: str) -> list[Any] | None:
    """Takes out a keyword whose value is a list."""
    value = schema.pop(keyword, None)
    if value is not None and not isinstance(value, list):
        raise UnsupportedSchemaError(f'"{keyword}" must be a list')
    return value


def _by_type(schema: dict[str, Any]) -> list[Branch]:
    for keyword, kind in (("properties", dict), ("required", list)):
        if not isinstance(schema.get(keyword, kind()), kind):
            del schema[keyword]  # such as `"required": true` on a property, from JSON Schema's draft 3
    given = schema.pop("type", None)
    names = [str(name).lower() for name in (given if isinstance(given, list) else [given])]
    names = [_TYPE_ALIASES.get(name, name) for name in names]
    types = [name for name in dict.fromkeys(names) if name in TYPES or name == "integer"] or list(TYPES)
    if schema.pop("nullable", False) and "null" not in types:
        types.append("null")
    values = [schema.pop("const")] if "const" in schema else _listed(schema, "enum")
    if values is None:
        return [schema | {"type": name} for name in types]
    groups = {name: [value for value in values if _common_type(name, type_of(value))] for name in types}
    return [schema | {"type": name, "enum": group} for name, group in groups.items() if group]


def _common_type(one: str, other: str) -> str | None:
    return one if one == other else "integer" if {one, other} == {"integer", "number"} else None


def _intersection(one: Branch, other: Branch) -> Branch | None:
    """None if no value fits both."""
    if not (common := _common_type(one["type"], other["type"])):
        return None
    both = one | other | {"type": common}
    for keyword in (one.keys() & other.keys()) - {"type"}:
        first, second = one[keyword], other[keyword]
        if first == second:
            continue
        if keyword == "enum":
            allowed = set(map(repr, second))
            both[keyword] = [value for value in first if repr(value) in allowed]
        elif keyword == "required":
            both[keyword] = first + second
        elif keyword == "properties":
            both[keyword] = (
                first | second | {key: {"allOf": [first[key], second[key]]} for key in first if key in second}
            )
        elif keyword in ("items", "additionalProperties"):
            both[keyword] = False if first is False or second is False else {"allOf": [first, second]}
        elif keyword.startswith(("min", "max", "exclusive")) and {type(first), type(second)} <= {int, float}:
            both[keyword] = max(first, second) if "min" in keyword.lower() else min(first, second)
        else:
            raise UnsupportedSchemaError(f'two values of "{keyword}" apply to the same value')
    return both if both.get("enum") != [] else None
