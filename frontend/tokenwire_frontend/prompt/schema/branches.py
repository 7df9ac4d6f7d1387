"""Expands the keywords that combine subschemas, so that a schema becomes a plain choice between branches.

A branch is a list of subschemas that all apply to one value. Only their own keywords count from there on.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tokenwire_frontend.prompt.schema.negation import Negator
from tokenwire_frontend.prompt.schema.report import SchemaError, SchemaReport
from tokenwire_frontend.prompt.schema.subschema import KINDS, Subschema, values_of

MAX_BRANCHES = 64
"""The most that combining two choices may give. A single choice may be any size."""
_MAX_DEPTH = 64
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"}


class Branch(NamedTuple):
    parts: tuple[Subschema, ...] = ()
    kinds: frozenset[str] = frozenset(KINDS)
    picks: tuple[tuple[Subschema, int], ...] = ()
    """Which alternative it takes of each `oneOf` whose alternatives may overlap."""


class BranchExpander:
    def __init__(self, report: SchemaReport) -> None:
        self._report = report
        self._negator = Negator(report)
        self._known: dict[Subschema, list[Branch] | None] = {}

    def expand_all(self, nodes: tuple[Subschema, ...], depth: int = 0) -> list[Branch]:
        branches = [Branch()]
        for node in nodes:
            branches = self._combine(branches, self._expand(node, depth), node, "anyOf")
        return branches

    def _expand(self, node: Subschema, depth: int) -> list[Branch]:
        if node not in self._known:
            if depth > _MAX_DEPTH:
                raise SchemaError(node.path, f"is behind more than {_MAX_DEPTH} references and combinations in a row")
            self._known[node] = None
            branches = [Branch()]
            for keyword, factor in self._factors(node, depth + 1):
                branches = self._combine(branches, factor, node, keyword)
            self._known[node] = branches
        if (known := self._known[node]) is None:
            raise SchemaError(node.path, "refers to itself without end")
        return known

    def _combine(self, left: list[Branch], right: list[Branch], node: Subschema, keyword: str) -> list[Branch]:
        if min(len(left), len(right)) > 1 and len(left) * len(right) > MAX_BRANCHES:
            self._report.unenforced(node.path, keyword)
            return left
        combined = [
            Branch(tuple(dict.fromkeys(one.parts + other.parts)), kinds, one.picks + other.picks)
            for one in left
            for other in right
            if (kinds := one.kinds & other.kinds)
        ]
        self._report.spend(sum(1 + (len(each.parts) + len(each.picks)) // 8 for each in combined), node.path)
        return combined

    def _factors(self, node: Subschema, depth: int) -> Iterator[tuple[str, list[Branch]]]:
        """The choices that a value must satisfy all of. Their order sets the order of properties in the output."""
        keywords = node.keywords
        own = [Branch((node,) if keywords.keys() - _COMBINING else (), frozenset(node.kinds))]
        if "properties" not in keywords:
            yield "type", own
        for keyword, value in keywords.items():
            if keyword == "properties":
                yield keyword, own
            elif keyword == "$ref":
                yield keyword, self._expand(value, depth)
            elif keyword == "allOf":
                yield from ((keyword, self._expand(each, depth)) for each in value)
            elif keyword == "anyOf":
                yield keyword, [branch for each in value for branch in self._expand(each, depth)]
            elif keyword == "oneOf":
                yield keyword, self._one_of(node, value, depth)
        if "not" in keywords:
            yield "not", self._opposite(keywords["not"], node, "not", depth)
        if "if" in keywords and ("then" in keywords or "else" in keywords):
            yield "if", self._conditional(node, depth)
        for name, needs in keywords.get("dependentSchemas", {}).items():
            absent = Subschema(node.path, properties={name: Subschema.never(node.path)})
            present = Subschema(node.path, type=["object"], required=[name], allOf=[needs])
            yield name[:40], self._expand(absent, depth) + self._expand(present, depth)
        for keyword in ("unevaluatedProperties", "unevaluatedItems"):
            if keyword in keywords:
                yield keyword, [Branch((self._unevaluated(node, keyword),))]

    def _opposite(self, negated: Subschema, node: Subschema, keyword: str, depth: int) -> list[Branch]:
        if (opposite := self._negator.negate(negated)) is None:
            self._report.unenforced(node.path, keyword)
            return [Branch()]
        return self._expand(opposite, depth)

    def _conditional(self, node: Subschema, depth: int) -> list[Branch]:
        condition = node.keywords["if"]
        met = self.expand_all((condition, *values_of([node], "then")), depth)
        otherwise = self.expand_all(tuple(values_of([node], "else")), depth)
        return met + self._combine(otherwise, self._opposite(condition, node, "if", depth), node, "if")

    def _one_of(self, node: Subschema, alternatives: list[Subschema], depth: int) -> list[Branch]:
        """A few simple alternatives each exclude the others. Any others are later tested for overlap."""
        if len(alternatives) <= 4 and all(map(_is_simple, alternatives)):
            opposites = [opposite for each in alternatives if (opposite := self._negator.negate(each))]
            if len(opposites) == len(alternatives):
                exclusive = [(each, *opposites[:n], *opposites[n + 1 :]) for n, each in enumerate(alternatives)]
                return [branch for parts in exclusive for branch in self.expand_all(parts, depth)]
        return [
            branch._replace(picks=(*branch.picks, (node, index)))
            for index, each in enumerate(alternatives)
            for branch in self._expand(each, depth)
        ]

    def _unevaluated(self, node: Subschema, keyword: str) -> Subschema:
        """The same rule by `additionalProperties` or `items`, given all that any branch could evaluate."""
        found, certain = [node], True
        for each in found:
            self._report.spend(1 + len(found) // 16, node.path)
            always = [*values_of([each], "$ref"), *each.keywords.get("allOf", ())]
            maybe = [*each.keywords.get("anyOf", ()), *each.keywords.get("oneOf", ())]
            maybe += [each.keywords[name] for name in ("if", "then", "else") if name in each.keywords]
            maybe += each.keywords.get("dependentSchemas", {}).values()
            certain = certain and not maybe
            found += [other for other in dict.fromkeys(always + maybe) if other not in found]
        of_items = keyword == "unevaluatedItems"
        contains = of_items and values_of(found, "contains")
        if not certain or contains:
            self._report.unenforced(node.path, keyword)
        anything, rest = Subschema(node.path), node.keywords[keyword]
        if (
            contains
            or values_of(found, "items" if of_items else "additionalProperties")
            or values_of(found[1:], keyword)
        ):
            return anything
        if of_items:
            count = max(map(len, values_of(found, "prefixItems")), default=0)
            return Subschema(node.path, prefixItems=[anything] * count, items=rest)
        listed = {
            name: {key: anything for keys in values_of(found, name) for key in keys}
            for name in ("properties", "patternProperties")
        }
        return Subschema(node.path, **listed, additionalProperties=rest)


def _is_simple(node: Subschema) -> bool:
    return node.keywords.keys().isdisjoint({"properties", "enum", *_COMBINING})
