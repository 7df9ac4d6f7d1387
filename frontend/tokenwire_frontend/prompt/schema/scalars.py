"""Merges what several subschemas say about a string or a number."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from tokenwire_frontend.prompt.schema import regular
from tokenwire_frontend.prompt.schema.formats import LLGUIDANCE_FORMATS, format_pattern
from tokenwire_frontend.prompt.schema.lexemes import integer_lexeme, json_literal, string_lexeme
from tokenwire_frontend.prompt.schema.regular import Expression
from tokenwire_frontend.prompt.schema.report import SchemaReport
from tokenwire_frontend.prompt.schema.shapes import ScalarOption
from tokenwire_frontend.prompt.schema.subschema import Subschema, values_of

_UNREACHABLE_COUNT = 10**9  # no output has this many characters, items or properties
_LARGEST_EXACT = 2**53  # llguidance holds a schema's numbers as doubles
_MOST_BOUND_DIGITS = 40
_LARGEST_STEP = 100_000  # llguidance takes time and memory in proportion to the digits of a multipleOf, as a number


def count_range(parts: Sequence[Subschema], what: str) -> tuple[int, int | None]:
    """The bounds from keywords such as minItems and maxItems. If they allow no count, the lower is above the upper."""
    low = max(values_of(parts, f"min{what}"), default=0)
    high = min(values_of(parts, f"max{what}"), default=_UNREACHABLE_COUNT)
    return (1, 0) if low > _UNREACHABLE_COUNT else (low, None if high >= _UNREACHABLE_COUNT else high)


class StringRules:
    def __init__(self, parts: Sequence[Subschema], report: SchemaReport) -> None:
        self._report = report
        self._path = parts[0].path if parts else "#"
        self._low, self._high = count_range(parts, "Length")
        self._formats = list(dict.fromkeys(values_of(parts, "format")))
        self._patterns = [pattern.expression for pattern in values_of(parts, "pattern")]
        for part in parts:
            if "pattern" in part.keywords and not part.keywords["pattern"].exact:
                report.unenforced(part.path, "pattern")

    @functools.cached_property
    def expression(self) -> Expression:
        if self._high is not None and self._low > self._high:
            return regular.NOTHING
        formats = (format_pattern(name).expression for name in self._formats)
        whole = regular.intersect(*self._patterns, *formats, regular.repeat(regular.ANY_CHAR, self._low, self._high))
        shortest, longest = whole.lengths
        return whole if shortest <= longest else regular.NOTHING

    def option(self, values: list[str] | None) -> ScalarOption | None:
        if values is None:
            values = next((words for each in self._patterns if (words := regular.words_of(each)) is not None), None)
        if values is not None:
            kept = [value for value in dict.fromkeys(values) if self._allows(value)]
            return ScalarOption("string", {"enum": kept}, kept) if kept else None
        if self.expression is regular.NOTHING:
            return None
        self._report.spend(sum(pattern.size for pattern in self._patterns) // 4, self._path)
        if not all(pattern.is_plain for pattern in self._patterns):
            return ScalarOption("string", lexeme=string_lexeme(self.expression, self._report, self._path))
        built_in = [name for name in self._formats if name in LLGUIDANCE_FORMATS]
        patterns = self._patterns + [format_pattern(name).expression for name in self._formats if name not in built_in]
        rules = [{"pattern": f"^{regular.to_regex(each)}$"} for each in patterns]
        rules += [{"format": name} for name in built_in]
        keywords: dict[str, Any] = rules[0] if len(rules) == 1 else {"allOf": rules} if rules else {}
        lengths = {"minLength": self._low or None, "maxLength": self._high}
        return ScalarOption("string", keywords | {key: value for key, value in lengths.items() if value is not None})

    def _allows(self, value: str) -> bool:
        if len(value) < self._low or (self._high is not None and len(value) > self._high):
            return False
        patterns = [*self._patterns, *(format_pattern(name).expression for name in self._formats)]
        spend = functools.partial(self._report.spend, path=self._path)
        return all(regular.matches(pattern, value, spend) for pattern in patterns)


class NumberRules:
    def __init__(self, parts: Sequence[Subschema], report: SchemaReport) -> None:
        self._parts = parts
        self._report = report
        # A bound is its value, and whether it is exclusive. An upper bound is negated, so that the largest wins.
        self._low = self._tightest("minimum", "exclusiveMinimum", 1)
        self._high = self._tightest("maximum", "exclusiveMaximum", -1)
        steps = [_exact(step) for step in values_of(parts, "multipleOf")]
        numerator, denominator = math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps))
        self._step = Fraction(numerator, denominator) if steps else None

    def listed(self, values: list[float]) -> ScalarOption | None:
        kept = [int(_exact(value)) if value == int(value) else value for value in values if self._allows(value)]
        kept = list(dict.fromkeys(kept))
        if not kept:
            return None
        name = "integer" if all(isinstance(value, int) for value in kept) else "number"
        if all(value == 0 or 1e-6 <= abs(value) <= _LARGEST_EXACT for value in kept):
            return ScalarOption(name, {"enum": kept}, kept)
        return ScalarOption(name, {}, kept, " | ".join(map(json_literal, kept)))

    def integers(self) -> ScalarOption | None:
        step = self._step.numerator if self._step else 1
        low = self._low and step * _first_multiple(*self._low, Fraction(step))
        high = self._high and -step * _first_multiple(*self._high, Fraction(step))
        if low is not None and high is not None and low >= high:
            return self.listed([low]) if low == high else None
        largest = max(abs(low or 0), abs(high or 0))
        if largest > _LARGEST_EXACT and step == 1 and largest < 10**_MOST_BOUND_DIGITS:
            self._report.spend(_MOST_BOUND_DIGITS, self._parts[0].path)
            return ScalarOption("integer", lexeme=integer_lexeme(low, high))
        keywords = self._bound("minimum", low) | self._bound("maximum", high)
        return ScalarOption("integer", keywords | (self._multiple(Fraction(step)) if step > 1 else {}))

    def numbers(self) -> ScalarOption | None:
        low, high, step = self._low, self._high, self._step
        if low and high:
            if low[0] >= -high[0]:
                return self.listed([_plain(low[0])])
            if step and _first_multiple(*low, step) > -_first_multiple(*high, step):
                return None
        keywords = self._multiple(step) if step else {}
        if low:
            keywords |= self._bound("exclusiveMinimum" if low[1] else "minimum", _plain(low[0]))
        if high:
            keywords |= self._bound("exclusiveMaximum" if high[1] else "maximum", _plain(-high[0]))
        return ScalarOption("number", keywords)

    def _tightest(self, inclusive: str, exclusive: str, sign: int) -> tuple[Fraction, bool] | None:
        keywords = (inclusive, exclusive)
        bounds = [(sign * _exact(value), key == exclusive) for key in keywords for value in values_of(self._parts, key)]
        return max(bounds, default=None)

    def _allows(self, value: float) -> bool:
        if not (self._low or self._high or self._step):
            return True
        exact = _exact(value)
        for bound, signed in ((self._low, exact), (self._high, -exact)):
            if bound and (signed < bound[0] or (bound[1] and signed == bound[0])):
                return False
        return not self._step or exact % self._step == 0

    def _bound(self, keyword: str, value: float | None) -> dict[str, float]:
        if value is None:
            return {}
        if abs(value) <= _LARGEST_EXACT:
            return {keyword: value}
        side = keyword.removeprefix("exclusive").lower()
        self._unenforced(side, f"exclusive{side.title()}")
        return {}

    def _multiple(self, step: Fraction) -> dict[str, float]:
        # llguidance finds the digits by multiplying a double by ten until it is whole, which can go wrong.
        digits, places = float(min(step, Fraction(2**32))), 0
        while digits != int(digits):
            digits, places = digits * 10, places + 1
        if digits <= _LARGEST_STEP and places < 10 and Fraction(int(digits), 10**places) == step:
            return {"multipleOf": _plain(step)}
        self._unenforced("multipleOf")
        return {}

    def _unenforced(self, *keywords: str) -> None:
        for part in self._parts:
            for keyword in part.keywords.keys() & keywords:
                self._report.unenforced(part.path, keyword)


def _exact(number: float) -> Fraction:
    """The number as it was written: 0.1 is a tenth, not the double nearest to it."""
    return Fraction(number if isinstance(number, int) else repr(number))


def _plain(number: Fraction) -> float:
    return int(number) if number.denominator == 1 else float(number)


def _first_multiple(bound: Fraction, exclusive: bool, step: Fraction) -> int:
    """The least n for which n * step satisfies a lower bound."""
    return bound // step + 1 if exclusive else math.ceil(bound / step)
