"""Regular expressions as trees, with intersection and complement. An expression matches whole strings."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

import regex

_MAX_WORDS = 64


class Op(Enum):
    CHAR = auto()
    CONCAT = auto()
    UNION = auto()
    REPEAT = auto()
    INTERSECT = auto()
    COMPLEMENT = auto()
    # The parser also makes these. `patterns.py` replaces them with the ones above.
    START = auto()
    END = auto()
    AHEAD = auto()
    NOT_AHEAD = auto()
    IRREGULAR = auto()
    """A back-reference, a look-behind or the like. Its one item matches at least what it consumes."""


_ASSERTIONS = frozenset({Op.START, Op.END, Op.AHEAD, Op.NOT_AHEAD, Op.IRREGULAR})


@dataclass(frozen=True, eq=False)
class Expression:
    op: Op
    items: tuple["Expression", ...] = ()
    char_class: str = ""
    """For CHAR, in the syntax that Rust's regex crate and Python's `regex` share."""
    char: str = ""
    """For a CHAR that matches only this."""
    low: int = 0
    high: int | None = None

    @functools.cached_property
    def ops(self) -> frozenset[Op]:
        return frozenset({self.op}).union(*(item.ops for item in self.items))

    @functools.cached_property
    def size(self) -> int:
        """Its nodes as written out. A shared subtree counts each time."""
        return 1 + sum(item.size for item in self.items)

    @functools.cached_property
    def matches_empty(self) -> bool:
        each = (item.matches_empty for item in self.items)
        match self.op:
            case Op.CHAR:
                return False
            case Op.CONCAT | Op.INTERSECT:
                return all(each)
            case Op.UNION:
                return any(each)
            case Op.REPEAT:
                return self.low == 0 or all(each)
            case Op.COMPLEMENT:
                return not all(each)
        return True

    @functools.cached_property
    def lengths(self) -> tuple[float, float]:
        """Bounds on the length of a match."""
        shortest, longest = ([item.lengths[end] for item in self.items] for end in (0, 1))
        match self.op:
            case Op.CHAR:
                return 1, 1
            case Op.CONCAT:
                return sum(shortest), sum(longest)
            case Op.UNION:
                return min(shortest, default=math.inf), max(longest, default=0)
            case Op.INTERSECT:
                return max(shortest), min(longest)
            case Op.REPEAT:
                most = math.inf if self.high is None else float(self.high)
                return self.low and float(self.low) * shortest[0], most and longest[0] and most * longest[0]
        return 0, math.inf

    @property
    def has_assertions(self) -> bool:
        return not self.ops.isdisjoint(_ASSERTIONS)

    @property
    def is_plain(self) -> bool:
        """Whether ordinary regex syntax can write it."""
        return self.ops.isdisjoint({Op.INTERSECT, Op.COMPLEMENT})


EMPTY = Expression(Op.CONCAT)
NOTHING = Expression(Op.UNION)
ANY_CHAR = Expression(Op.CHAR, char_class=r"[\x00-\U0010ffff]")
ANY_TEXT = Expression(Op.REPEAT, (ANY_CHAR,))


def escape(char: str) -> str:
    return char if char.isascii() and char.isalnum() else rf"\U{ord(char):08x}"


@functools.lru_cache(1024)
def one_char(char: str) -> Expression:
    return Expression(Op.CHAR, char_class=escape(char), char=char)


def concat(*items: Expression) -> Expression:
    if NOTHING in items:
        return NOTHING
    flat = tuple(part for item in items for part in (item.items if item.op is Op.CONCAT else (item,)))
    return flat[0] if len(flat) == 1 else Expression(Op.CONCAT, flat) if flat else EMPTY


def union(*items: Expression) -> Expression:
    kept = tuple(item for item in items if item is not NOTHING)
    return kept[0] if len(kept) == 1 else Expression(Op.UNION, kept) if kept else NOTHING


def intersect(*items: Expression) -> Expression:
    kept = tuple(dict.fromkeys(item for item in items if item is not ANY_TEXT))
    if NOTHING in kept or any(item.op is Op.COMPLEMENT and item.items[0] in kept for item in kept):
        return NOTHING
    return kept[0] if len(kept) == 1 else Expression(Op.INTERSECT, kept) if kept else ANY_TEXT


def complement(item: Expression) -> Expression:
    return ANY_TEXT if item is NOTHING else NOTHING if item is ANY_TEXT else Expression(Op.COMPLEMENT, (item,))


def repeat(item: Expression, low: int, high: int | None) -> Expression:
    if item is ANY_CHAR and (low, high) == (0, None):
        return ANY_TEXT
    return Expression(Op.REPEAT, (item,), low=low, high=high)


def any_word(words: Iterable[str]) -> Expression:
    return union(*(concat(*map(one_char, word)) for word in words))


def quantifier(low: int, high: int | None) -> str:
    return f"{{{low},{'' if high is None else high}}}"


def to_regex(expression: Expression) -> str:
    """A plain expression in ordinary syntax."""
    parts = map(to_regex, expression.items)
    match expression.op:
        case Op.CHAR:
            return expression.char_class
        case Op.CONCAT:
            return "".join(parts)
        case Op.REPEAT:
            return f"(?:{next(parts)}){quantifier(expression.low, expression.high)}"
    return f"(?:{'|'.join(parts)})" if expression.items else r"[^\x00-\U0010ffff]"


def class_has(char_class: str, char: str) -> bool:
    return _compiled(char_class).match(char) is not None


@functools.lru_cache(256)
def _compiled(char_class: str) -> "regex.Pattern[str]":
    return regex.compile(char_class, cache_pattern=False)


def matches(expression: Expression, text: str, spend: Callable[[int], None]) -> bool:
    """Follows all positions at once, and reports its work to `spend`. A regex engine could run without limit."""

    def ends(node: Expression, starts: set[int]) -> set[int]:
        spend(1 + len(starts) // 4)
        if not starts:
            return starts
        if node is ANY_TEXT:
            return set(range(min(starts), len(text) + 1))
        match node.op:
            case Op.CHAR if node.char:
                return {at + 1 for at in starts if text.startswith(node.char, at)}
            case Op.CHAR:
                return {at + 1 for at in starts if at < len(text) and class_has(node.char_class, text[at])}
            case Op.CONCAT:
                for item in node.items:
                    if not (starts := ends(item, starts)):
                        break
                return starts
            case Op.UNION:
                return {end for item in node.items for end in ends(item, starts)}
            case Op.INTERSECT:
                return {end for at in starts for end in set.intersection(*(ends(item, {at}) for item in node.items))}
            case Op.COMPLEMENT:
                return {end for at in starts for end in ends(ANY_TEXT, {at}) - ends(node.items[0], {at})}
        for _ in range(min(node.low, len(text) + 1)):
            starts = ends(node.items[0], starts)
        found, count = set(starts), node.low
        while starts and count != node.high:
            starts, count = ends(node.items[0], starts) - found, count + 1
            found |= starts
        return found

    return len(text) in ends(expression, {0})


def words_of(expression: Expression) -> list[str] | None:
    """All that it matches, if it is only a short list of literal alternatives."""
    if expression.op is Op.CHAR:
        return [expression.char] if expression.char else None
    optional = expression.op is Op.REPEAT and (expression.low, expression.high) == (0, 1)
    if not optional and expression.op not in (Op.CONCAT, Op.UNION):
        return None
    words = [""] if optional or expression.op is Op.CONCAT else []
    for item in expression.items:
        if (more := words_of(item)) is None:
            return None
        words = [word + rest for word in words for rest in more] if expression.op is Op.CONCAT else words + more
        if len(words) > _MAX_WORDS or any(len(word) > 256 for word in words):
            return None
    return words


def prefix_of(expression: Expression) -> str:
    """Text that every match starts with."""
    items = expression.items if expression.op is Op.CONCAT else (expression,)
    return "".join(itertools.takewhile(bool, (item.char for item in items)))
