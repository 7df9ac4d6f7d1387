"""The opposite of a subschema, where other keywords can say it exactly. `not`, `if` and `oneOf` are built on this."""

import itertools
from typing import Any

from tokenwire_frontend.prompt.schema.patterns import SchemaPattern
from tokenwire_frontend.prompt.schema.regular import any_word, complement
from tokenwire_frontend.prompt.schema.report import SchemaReport
from tokenwire_frontend.prompt.schema.subschema import KINDS, Subschema, kind_of

_MAX_DEPTH = 16
_OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE_BOUNDS |= {opposite: bound for bound, opposite in _OPPOSITE_BOUNDS.items()}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}


class _InexpressibleError(Exception):
    pass


class Negator:
    def __init__(self, report: SchemaReport) -> None:
        self._report = report
        self._known: dict[Subschema, Subschema | None] = {}

    def negate(self, node: Subschema) -> Subschema | None:
        try:
            return self._negate(node, 0)
        except _InexpressibleError:
            return None

    def _negate(self, node: Subschema, depth: int) -> Subschema:
        """A value fails a subschema by failing any one of its keywords."""
        if node not in self._known and depth < _MAX_DEPTH:
            self._known[node] = None  # which is also the answer for a subschema that contains itself
            ways = [way for keyword in node.keywords for way in self._ways_to_fail(node, keyword, depth + 1)]
            self._report.spend(1 + len(ways), node.path)
            self._known[node] = Subschema(node.path, anyOf=[Subschema(node.path, **way) for way in ways])
        if (opposite := self._known.get(node)) is None:
            raise _InexpressibleError
        return opposite

    def _ways_to_fail(self, node: Subschema, keyword: str, depth: int) -> list[dict[str, Any]]:
        value = node.keywords[keyword]
        match keyword:
            case "type":
                return [{"type": [kind for kind in KINDS if kind not in node.kinds]}]
            case "enum":
                return _other_values(value)
            case "required":
                return [{"type": ["object"], "properties": {name: Subschema.never(node.path)}} for name in value]
            case "properties":
                return [
                    {"type": ["object"], "required": [name], "properties": {name: self._negate(child, depth)}}
                    for name, child in value.items()
                    if child.keywords
                ]
            case "pattern" if value.exact:
                return [{"type": ["string"], "pattern": SchemaPattern(complement(value.expression))}]
            case "not":
                return [{"allOf": [value]}]
            case "$ref":
                return [{"allOf": [self._negate(value, depth)]}]
            case "allOf":
                return [{"allOf": [self._negate(each, depth)]} for each in value]
            case "anyOf":
                return [{"allOf": [self._negate(each, depth) for each in value]}]
            case _ if keyword in _OPPOSITE_BOUNDS:
                return [{"type": ["number"], _OPPOSITE_BOUNDS[keyword]: value}]
            case _ if (what := keyword[3:]) in _COUNTED and keyword.startswith("max"):
                return [{"type": [_COUNTED[what]], f"min{what}": value + 1}]
            case _ if (what := keyword[3:]) in _COUNTED and keyword.startswith("min"):
                return [{"type": [_COUNTED[what]], f"max{what}": value - 1}] if value else []
        raise _InexpressibleError


def _other_values(values: list[Any]) -> list[dict[str, Any]]:
    kinds = {kind_of(value) for value in values}
    if kinds & {"array", "object"}:
        raise _InexpressibleError
    ways: list[dict[str, Any]] = []
    if "boolean" in kinds:
        ways.append({"enum": [flag for flag in (True, False) if not any(flag is value for value in values)]})
    if "string" in kinds:
        words = any_word(value for value in values if isinstance(value, str))
        ways.append({"type": ["string"], "pattern": SchemaPattern(complement(words))})
    if numbers := sorted(value for value in values if kind_of(value) in ("integer", "fraction")):
        kinds |= {"integer", "fraction"}
        gaps = [{"exclusiveMinimum": low, "exclusiveMaximum": high} for low, high in itertools.pairwise(numbers)]
        gaps += [{"exclusiveMaximum": numbers[0]}, {"exclusiveMinimum": numbers[-1]}]
        ways += [{"type": ["number"], **gap} for gap in gaps]
    return [*ways, {"type": [kind for kind in KINDS if kind not in kinds]}]
