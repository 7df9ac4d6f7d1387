"""Writes shapes as the simple JSON Schema that grammars are made from.

It has `type`, `anyOf` and `$ref`, and the keywords of each type that llguidance enforces exactly. What those cannot say
is under EXACT, which only `lark.py` reads. Without it, the schema allows more.
"""

from collections import Counter, deque
from typing import Any

from tokenwire_frontend.prompt.schema import regular
from tokenwire_frontend.prompt.schema.lexemes import json_literal, string_lexeme
from tokenwire_frontend.prompt.schema.report import SchemaReport
from tokenwire_frontend.prompt.schema.shapes import ArrayOption, ObjectOption, Option, ScalarOption, Shape, children

EXACT = "x-exact"

_KEYWORDS = {"lexeme": "pattern", "unique": "uniqueItems", "others": "patternProperties"}
_ALL_VALUES: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
_MAX_INLINE_DEPTH = 12
_MAX_UNROLLED_ITEMS = 256  # llguidance makes a rule for each item up to maxItems
_MAX_UNIQUE_VALUES = 8  # the grammar has a rule for each subset of them


class SchemaWriter:
    def __init__(self, report: SchemaReport, *, as_json: bool) -> None:
        """Grammars for notations other than JSON read EXACT only on numbers, and take fewer keywords."""
        self._as_json = as_json
        self.has_exact = False
        self._report = report
        self._uses: Counter[Shape] = Counter()
        self._names: dict[Shape, str] = {}
        self._unwritten: deque[Shape] = deque()

    def write(self, root: Shape) -> dict[str, Any]:
        reached = [root]
        for shape in reached:
            for child in (child for option in shape.options for child in children(option)):
                self._uses[child] += 1
                if self._uses[child] == 1 and child is not root:
                    reached.append(child)
        schema, definitions = self._inline(root, 0), {}
        while self._unwritten:
            shape = self._unwritten.popleft()
            definitions[self._names[shape]] = self._inline(shape, 0)
        return schema | {"$defs": definitions} if definitions else schema

    def _shape(self, shape: Shape, depth: int) -> dict[str, Any] | bool:
        if not shape.possible:
            return False
        is_small = len(shape.options) <= 2 and all(map(_is_small, shape.options))
        if shape.is_any or is_small or (self._uses[shape] == 1 and depth < _MAX_INLINE_DEPTH):
            return self._inline(shape, depth + 1)
        if shape not in self._names:
            self._names[shape] = str(len(self._names))
            self._unwritten.append(shape)
        return {"$ref": f"#/$defs/{self._names[shape]}"}

    def _inline(self, shape: Shape, depth: int) -> dict[str, Any]:
        if shape.is_any:
            return {}
        options = [self._option(option, shape.path, depth) for option in shape.options]
        self.has_exact = self.has_exact or any(EXACT in option for option in options)
        for option in () if self._as_json else options:
            for key in option.get(EXACT, ()) if option["type"] not in ("integer", "number") else ():
                self._report.unenforced(shape.path, _KEYWORDS.get(key, key))
            if "allOf" in option:
                option |= option.pop("allOf")[0]
                self._report.unenforced(shape.path, "pattern")
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _option(self, option: Option, path: str, depth: int) -> dict[str, Any]:
        if isinstance(option, ArrayOption):
            return {"type": "array", **self._array(option, depth)}
        if isinstance(option, ObjectOption):
            return {"type": "object", **self._object(option, path, depth)}
        return {"type": option.type, **option.keywords, **({EXACT: {"lexeme": option.lexeme}} if option.lexeme else {})}

    def _array(self, array: ArrayOption, depth: int) -> dict[str, Any]:
        high = array.high
        closed_at = next((index for index, shape in enumerate(children(array)) if not shape.possible), None)
        if closed_at is not None:
            high = closed_at if high is None else min(high, closed_at)
        out: dict[str, Any] = {"items": self._shape(array.rest, depth)}
        if prefix := array.prefix[:high]:
            out["prefixItems"] = [self._shape(shape, depth) for shape in prefix]
        counts = _counts("Items", array.low, high)
        exact: dict[str, Any] = counts if max(array.low, high or 0) > len(prefix) + _MAX_UNROLLED_ITEMS else {}
        if array.unique_in is not None and (high is None or high > 1):
            values = None if prefix else _few_values(array.rest)
            if values is not None and array.low <= len(values) and self._report.afford(len(values) << len(values) >> 1):
                exact = exact | {"unique": values}
            else:
                self._report.unenforced(array.unique_in, "uniqueItems")
        return (
            out | {key: count for key, count in counts.items() if key not in exact} | ({EXACT: exact} if exact else {})
        )

    def _object(self, option: ObjectOption, path: str, depth: int) -> dict[str, Any]:
        others = [(names, shape) for names, shape in option.others if shape.possible]
        listed = {name: shape for name, shape in option.properties.items() if shape.possible or others}
        required = [name for name in listed if name in option.required]
        out: dict[str, Any] = {"properties": {name: self._shape(shape, depth) for name, shape in listed.items()}}
        out["required"] = required
        exact: dict[str, Any] = {}
        if not others or (len(others) == 1 and others[0][0] is regular.ANY_TEXT):
            if not others or not listed or not option.only_open_by_default:
                out["additionalProperties"] = self._shape(others[0][1], depth) if others else False
        elif len(others) == 1 and others[0][0].is_plain and not listed and self._as_json:
            pattern = f"^{regular.to_regex(others[0][0])}$"
            out |= {"patternProperties": {pattern: self._shape(others[0][1], depth)}, "additionalProperties": False}
        else:
            out["additionalProperties"] = {}
            exact["others"] = [
                [string_lexeme(names, self._report, path), self._shape(shape, depth)] for names, shape in others
            ]

        high = None if option.high is None or (not others and option.high >= len(listed)) else option.high
        counts = _counts("Properties", option.low if option.low > len(required) else 0, high)
        if others and option.low > len(required) + 1:
            self._report.unenforced(path, "minProperties")  # a grammar cannot keep a name from being used twice
        if exact or len(required) < len(listed) or not self._as_json:
            exact |= counts
        else:
            out |= counts
        return out | ({EXACT: exact} if exact else {})


def _counts(what: str, low: int, high: int | None) -> dict[str, int]:
    return ({f"min{what}": low} if low else {}) | ({} if high is None else {f"max{what}": high})


def _is_small(option: Option) -> bool:
    """Whether it is a scalar that costs about as much to repeat as to refer to."""
    if not isinstance(option, ScalarOption) or option.lexeme:
        return False
    return all(isinstance(value, int | float) for value in option.keywords.values())


def _few_values(shape: Shape) -> list[str] | None:
    """All of the shape's values as Lark literals, if they are a few scalars."""
    values: list[Any] = []
    for option in shape.options:
        if not isinstance(option, ScalarOption):
            return None
        listed = option.values or _ALL_VALUES.get(option.type)
        if not listed or len(values) + len(listed) > _MAX_UNIQUE_VALUES:
            return None
        values += listed
    return None if shape.is_any else list(dict.fromkeys(map(json_literal, values)))
