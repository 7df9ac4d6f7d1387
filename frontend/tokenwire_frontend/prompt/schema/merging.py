"""Builds a schema's shapes. Each stands for a set of subschemas that apply to one value, and is built once."""

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

from tokenwire_frontend.prompt.schema import regular
from tokenwire_frontend.prompt.schema.branches import Branch, BranchExpander
from tokenwire_frontend.prompt.schema.patterns import SchemaPattern
from tokenwire_frontend.prompt.schema.regular import Expression
from tokenwire_frontend.prompt.schema.report import SchemaError, SchemaReport, child_path
from tokenwire_frontend.prompt.schema.scalars import NumberRules, StringRules, count_range
from tokenwire_frontend.prompt.schema.shapes import (
    ArrayOption,
    ObjectOption,
    Option,
    ScalarOption,
    Shape,
    are_disjoint,
    fault_in,
    prune,
)
from tokenwire_frontend.prompt.schema.subschema import KINDS, Subschema, kind_of, values_of

_MAX_COUNTING_RULES = 2048


class ShapeBuilder:
    def __init__(self, report: SchemaReport) -> None:
        self._report = report
        self._expander = BranchExpander(report)
        self._shapes: dict[frozenset[Subschema], Shape] = {}
        self._unbuilt: deque[tuple[Shape, tuple[Subschema, ...]]] = deque()
        self._constants: dict[int, Subschema] = {}
        self._rivals: defaultdict[tuple[Shape, Subschema], list[tuple[int, Option]]] = defaultdict(list)
        """For each `oneOf`, the options that come from each of its alternatives."""

    def build(self, root: Subschema) -> Shape:
        top = self._shape([root])
        while self._unbuilt:
            self._fill(*self._unbuilt.popleft())
        prune(self._shapes.values())
        if not top.possible:
            raise SchemaError(fault_in(top), "allows no value, so no output can fit the schema")
        for (_, node), rivals in self._rivals.items():
            pairs = ((one, other) for (n, one), (m, other) in itertools.combinations(rivals, 2) if n != m)
            if not all(are_disjoint(one, other, lambda: self._report.afford(1)) for one, other in pairs):
                self._report.unenforced(node.path, "oneOf")
        return top

    def _shape(self, nodes: Iterable[Subschema]) -> Shape:
        parts = tuple(dict.fromkeys(_referred(node) for node in nodes if node.keywords))
        if (key := frozenset(parts)) not in self._shapes:
            self._shapes[key] = Shape(parts[0].path if parts else "#")
            self._unbuilt.append((self._shapes[key], parts))
        self._report.spend(1 + len(parts), self._shapes[key].path)
        return self._shapes[key]

    def _fill(self, shape: Shape, nodes: tuple[Subschema, ...]) -> None:
        for branch in self._expander.expand_all(nodes):
            if not branch.parts and not branch.picks:
                shape.is_any = True
                continue
            self._report.spend(8 + len(branch.parts), shape.path)
            options = [option for option in self._options(branch, shape.path) if option]
            shape.options += options
            for node, index in branch.picks:
                self._rivals[shape, node] += [(index, option) for option in options]

    def _options(self, branch: Branch, path: str) -> list[Option | None]:
        parts, kinds = branch.parts, branch.kinds
        if lists := values_of(parts, "enum"):
            return self._listed(parts, kinds, lists, path)
        options: list[Option | None] = [ScalarOption(kind) for kind in KINDS[:2] if kind in kinds]
        if "fraction" in kinds:
            options.append(number := NumberRules(parts, self._report).numbers())
            if number and "integer" not in kinds:
                self._report.unenforced(path, "type")
        elif "integer" in kinds:
            options.append(NumberRules(parts, self._report).integers())
        if "string" in kinds:
            options.append(StringRules(parts, self._report).option(None))
        if "array" in kinds:
            options.append(self._array(parts))
        if "object" in kinds:
            options.append(self._object(parts, path))
        return options

    def _listed(
        self, parts: Sequence[Subschema], kinds: frozenset[str], lists: list[list[Any]], path: str
    ) -> list[Option | None]:
        self._report.spend(sum(map(len, lists)), path)
        others = [set(map(_identity, values)) for values in lists[1:]]
        by_kind = defaultdict(list)
        for value in lists[0]:
            if (kind := kind_of(value)) in kinds and all(_identity(value) in each for each in others):
                by_kind[kind].append(value)
        options: list[Option | None] = [
            ScalarOption(kind, {"enum": values}, values) for kind in KINDS[:2] if (values := by_kind[kind])
        ]
        if numbers := by_kind["integer"] + by_kind["fraction"]:
            options.append(NumberRules(parts, self._report).listed(numbers))
        if by_kind["string"]:
            options.append(StringRules(parts, self._report).option(by_kind["string"]))
        options += [self._array((self._constant(value, path), *parts)) for value in by_kind["array"]]
        return options + [self._object((self._constant(value, path), *parts), path) for value in by_kind["object"]]

    def _constant(self, value: Any, path: str) -> Subschema:
        """A subschema that allows only this array or object, by its structure."""
        if id(value) not in self._constants:
            if isinstance(value, list):
                items = [Subschema(path, enum=[item]) for item in value]
                node = Subschema(path, prefixItems=items, minItems=len(items), maxItems=len(items))
            else:
                members = {name: Subschema(path, enum=[member]) for name, member in value.items()}
                node = Subschema(
                    path, properties=members, required=[*value], additionalProperties=Subschema.never(path)
                )
            self._constants[id(value)] = node
        return self._constants[id(value)]

    def _array(self, parts: Sequence[Subschema]) -> ArrayOption | None:
        low, high = count_range(parts, "Items")
        for part in parts:
            least = part.keywords.get("minContains", 1)
            if "contains" in part.keywords and (least or "maxContains" in part.keywords):
                low = max(low, min(least, 10**9))
                self._report.unenforced(part.path, "contains")
        if high is not None and low > high:
            return None

        def item(index: int) -> Shape:
            prefixes = [(part, part.keywords.get("prefixItems", ())) for part in parts]
            found = (prefix[index] if index < len(prefix) else part.keywords.get("items") for part, prefix in prefixes)
            return self._shape(filter(None, found))

        count = max(map(len, values_of(parts, "prefixItems")), default=0)
        unique_in = next((part.path for part in parts if "uniqueItems" in part.keywords), None)
        return ArrayOption([item(index) for index in range(count)], item(count), low, high, unique_in)

    def _object(self, parts: Sequence[Subschema], path: str) -> ObjectOption | None:
        required = dict.fromkeys(name for names in values_of(parts, "required") for name in names)
        listed = dict.fromkeys(name for names in values_of(parts, "properties") for name in names)
        # Readers of a discriminated union need its tag, even where the tag has a default.
        required |= dict.fromkeys(tag for tag in values_of(parts, "discriminator") if tag in listed)
        parts = [self._with_exact_patterns(part) for part in parts]
        patterns = list(dict.fromkeys(key for keys in values_of(parts, "patternProperties") for key in keys))
        words, allowed = self._names(values_of(parts, "propertyNames"))
        spend = functools.partial(self._report.spend, path=path)

        # Names from a short list become properties. A pattern for them could have none left to match.
        names, open_patterns = [*listed, *required, *words], []
        for pattern in patterns:
            if (matched := regular.words_of(pattern.expression)) is None:
                open_patterns.append(pattern)
            names += matched or ()
        properties = {}
        for name in dict.fromkeys(names):
            spend(len(parts))
            if allowed is regular.ANY_TEXT or name in words or regular.matches(allowed, name, spend):
                matching = [pattern for pattern in patterns if regular.matches(pattern.expression, name, spend)]
                properties[name] = self._shape(each for part in parts for each in _members(part, name, matching))
            else:
                properties[name] = Shape(child_path(f"{path}/propertyNames", name))
        low, high = count_range(parts, "Properties")
        if high is not None and max(low, len(required)) > high:
            return None
        others = self._others(parts, open_patterns, allowed, path)
        low, high = self._countable(low, high, len(properties), path)
        return ObjectOption(properties, set(required), others, low, high, not values_of(parts, "additionalProperties"))

    def _countable(self, low: int, high: int | None, properties: int, path: str) -> tuple[int, int | None]:
        """The grammar counts with a rule for each property and each count, so it cannot count far."""

        def affordable(count: int) -> bool:
            rules = min(count, properties) * properties
            return rules <= _MAX_COUNTING_RULES and self._report.afford(rules)

        if high is not None and not affordable(high):
            self._report.unenforced(path, "maxProperties")
            high = None
        if low and not affordable(low):
            self._report.unenforced(path, "minProperties")
            low = 0
        return low, high

    def _with_exact_patterns(self, part: Subschema) -> Subschema:
        """A pattern that matches too much would put its schema on the wrong names, so it is left out."""
        patterns = part.keywords.get("patternProperties", {})
        if all(pattern.exact for pattern in patterns):
            return part
        self._report.unenforced(part.path, "patternProperties")
        kept = {key: value for key, value in part.keywords.items() if key != "additionalProperties"}
        kept["patternProperties"] = {pattern: child for pattern, child in patterns.items() if pattern.exact}
        return Subschema(part.path, **kept)

    def _names(self, rules: list[Subschema]) -> tuple[dict[str, None], Expression]:
        """What `propertyNames` allows: some words, and an expression for all other names."""
        if not rules:
            return {}, regular.ANY_TEXT
        words: dict[str, None] = {}
        expressions = []
        for branch in self._expander.expand_all(tuple(rules)):
            for node, _ in branch.picks:
                self._report.unenforced(node.path, "oneOf")
            for option in self._options(branch._replace(kinds=branch.kinds & {"string"}), rules[0].path):
                if isinstance(option, ScalarOption) and option.values is not None:
                    words |= dict.fromkeys(option.values)
                elif option:
                    expressions.append(StringRules(branch.parts, self._report).expression)
        return words, regular.union(*expressions)

    def _others(
        self, parts: Sequence[Subschema], patterns: list[SchemaPattern], allowed: Expression, path: str
    ) -> list[tuple[Expression, Shape]]:
        self._report.spend(len(patterns) * len(parts) + sum(each.expression.size for each in patterns) // 4, path)
        prefixes = sorted(regular.prefix_of(pattern.expression) for pattern in patterns)
        if overlap := any(longer.startswith(prefix) for prefix, longer in itertools.pairwise(prefixes)):
            self._report.unenforced(path, "patternProperties")
        others = []
        for pattern in patterns:
            # If a name may match other patterns too, only this pattern's own schemas are sure to apply.
            sure = [
                part
                for part in parts
                if not overlap or pattern in (part.keywords.get("patternProperties") or [pattern])
            ]
            others.append((pattern.expression, [each for part in sure for each in _members(part, None, [pattern])]))
        unmatched = regular.complement(regular.union(*(pattern.expression for pattern in patterns)))
        others.append((unmatched, values_of(parts, "additionalProperties")))
        named = [(regular.intersect(names, allowed), members) for names, members in others]
        return [(names, self._shape(members)) for names, members in named if names is not regular.NOTHING]


def _members(part: Subschema, name: str | None, matching: list[SchemaPattern]) -> list[Subschema]:
    """The subschemas that `part` applies to the property with this name, which matches these patterns."""
    listed, patterns = part.keywords.get("properties", {}), part.keywords.get("patternProperties", {})
    found = [listed[name]] if name in listed else []
    found += [patterns[pattern] for pattern in matching if pattern in patterns]
    return found or values_of([part], "additionalProperties")


def _referred(node: Subschema) -> Subschema:
    """The target of a bare reference, so that all references to one subschema share a shape."""
    only: list[Subschema] = node.keywords.get("allOf", []) if len(node.keywords) == 1 else []
    return only[0].keywords.get("$ref", node) if len(only) == 1 else node


def _identity(value: Any) -> Any:
    """Equal for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, list):
        return tuple(map(_identity, value))
    if isinstance(value, dict):
        return frozenset((name, _identity(member)) for name, member in value.items())
    return (bool, value) if isinstance(value, bool) else value
