"""Turns a schema's pattern, which may match anywhere and may look ahead, into an expression for whole strings.

Each part is translated together with all that follows it. `(?=A)B` then becomes the intersection of "starts with A"
and B. What cannot be translated is replaced by something that matches more.
"""

import itertools
from dataclasses import dataclass

from tokenwire_frontend.prompt.schema.pattern_parser import PatternParser
from tokenwire_frontend.prompt.schema.regular import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Expression,
    Op,
    complement,
    concat,
    intersect,
    repeat,
    union,
)

MAX_PATTERN_CHARS = 1 << 16
# These two bound the depth and the size of a translation.
_MAX_ASSERTIONS_IN_A_ROW = 16
_MAX_GROWTH = 8


@dataclass(frozen=True, eq=False)
class SchemaPattern:
    expression: Expression
    exact: bool = True
    """If not, `expression` matches more than the pattern does."""
    python: str = ""
    """The pattern for the `regex` library's `search`."""


def read_pattern(source: str) -> SchemaPattern:
    """Raises ValueError if it is not a regular expression."""
    if len(source) > MAX_PATTERN_CHARS:
        raise ValueError(f"it has more than {MAX_PATTERN_CHARS} characters")
    parser = PatternParser(source)
    tree = parser.parse()
    if not tree.has_assertions:
        return SchemaPattern(concat(ANY_TEXT, tree, ANY_TEXT), True, parser.python)
    translator = _Translator()
    expression = translator.followed_by(tree, ANY_TEXT, at_start=True)
    if not _is_anchored(tree):
        later = translator.followed_by(tree, ANY_TEXT, at_start=False)
        expression = union(expression, concat(ANY_CHAR, ANY_TEXT, later))
    if expression.size > _MAX_GROWTH * tree.size + 100:
        return SchemaPattern(concat(ANY_TEXT, _without_assertions(tree), ANY_TEXT), False, parser.python)
    return SchemaPattern(expression, translator.exact, parser.python)


class _Translator:
    def __init__(self) -> None:
        self.exact = True

    def followed_by(self, node: Expression, rest: Expression, *, at_start: bool | None, depth: int = 0) -> Expression:
        """`node`, and then `rest` up to the end of the string. `at_start` is None where that depends on the string."""
        if not node.has_assertions:
            return concat(node, rest)
        match node.op:
            case Op.CONCAT:
                return self._sequence(node.items, rest, at_start, depth)
            case Op.UNION:
                return union(*(self.followed_by(item, rest, at_start=at_start, depth=depth) for item in node.items))
            case Op.REPEAT if node.high == 1:
                once = self.followed_by(node.items[0], rest, at_start=at_start, depth=depth)
                return once if node.low else union(once, rest)
            case Op.END:
                return EMPTY if rest.matches_empty else NOTHING
            case Op.START if at_start is not None:
                return rest if at_start else NOTHING
            case Op.AHEAD | Op.NOT_AHEAD:
                inner = _Translator()
                ahead = inner.followed_by(node.items[0], ANY_TEXT, at_start=at_start, depth=depth)
                if inner.exact:
                    return intersect(rest, ahead if node.op is Op.AHEAD else complement(ahead))
        return self._loosened(node, rest)

    def _sequence(
        self, items: tuple[Expression, ...], rest: Expression, at_start: bool | None, depth: int
    ) -> Expression:
        parts: list[tuple[Expression, bool | None]] = []
        for asserts, run in itertools.groupby(items, lambda item: item.has_assertions):
            for part in run if asserts else [concat(*run)]:
                parts.append((part, at_start))
                if not part.matches_empty:
                    at_start = False
                elif at_start and part.op not in (Op.START, Op.END, Op.AHEAD, Op.NOT_AHEAD):
                    at_start = None
        depth += sum(part.has_assertions for part, _ in parts)
        if depth > _MAX_ASSERTIONS_IN_A_ROW:
            return self._loosened(concat(*items), rest)
        for part, part_at_start in reversed(parts):
            rest = self.followed_by(part, rest, at_start=part_at_start, depth=depth)
        return rest

    def _loosened(self, node: Expression, rest: Expression) -> Expression:
        self.exact = False
        return concat(_without_assertions(node), rest)


def _is_anchored(node: Expression) -> bool:
    if node.op is Op.UNION:
        return all(map(_is_anchored, node.items))
    return node.op is Op.START or (node.op is Op.CONCAT and any(map(_is_anchored, node.items)))


def _without_assertions(node: Expression) -> Expression:
    if not node.has_assertions:
        return node
    items = map(_without_assertions, node.items)
    match node.op:
        case Op.CONCAT | Op.IRREGULAR:
            return concat(*items)
        case Op.UNION:
            return union(*items)
        case Op.REPEAT:
            return repeat(next(items), node.low, node.high)
    return EMPTY
