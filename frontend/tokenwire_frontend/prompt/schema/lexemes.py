"""Terminals, in llguidance's Lark dialect, for JSON text that its schema compiler cannot describe."""

import functools
import json

from tokenwire_frontend.prompt.schema.regular import ANY_TEXT, Expression, Op, class_has, quantifier
from tokenwire_frontend.prompt.schema.report import SchemaReport

# The characters that a JSON string must escape. Each has one spelling here, so that intersections and complements
# of the spelt text are those of the strings.
_ESCAPES = {char: json.dumps(char)[1:-1].replace("\\", r"\\") for char in ['"', "\\", *map(chr, range(32))]}
_ESCAPES["\x7f"] = r"\\u007f"
_UNESCAPED = r'[^"\\\x00-\x1f\x7f]'


def json_literal(value: object) -> str:
    return json.dumps(json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f"), ensure_ascii=False)


def string_lexeme(expression: Expression, report: SchemaReport, path: str) -> str:
    report.spend(expression.size // 4, path)
    terminal = _terminal(expression)
    report.spend(len(terminal) // 32, path)  # with its escapes, one class can take hundreds of characters
    return rf'"\"" {terminal} "\""'


def _terminal(node: Expression) -> str:
    if node.is_plain:
        return f"/(?:{_spelt(node)})/"
    parts = [_terminal(item) for item in node.items]
    if node.op is Op.COMPLEMENT:
        return f"({_terminal(ANY_TEXT)} & ~{parts[0]})"
    return "({})".format({Op.CONCAT: " ", Op.UNION: " | ", Op.INTERSECT: " & "}[node.op].join(parts))


def _spelt(node: Expression) -> str:
    """A plain expression as a regex over the text between a string's quotes."""
    if node.char:
        return _ESCAPES.get(node.char, node.char_class)
    if node.op is Op.CHAR:
        return _spelt_class(node.char_class)
    parts = map(_spelt, node.items)
    if node.op is Op.REPEAT:
        return f"(?:{next(parts)}){quantifier(node.low, node.high)}"
    return "".join(parts) if node.op is Op.CONCAT else f"(?:{'|'.join(parts) or '[a&&b]'})"


@functools.lru_cache(256)
def _spelt_class(char_class: str) -> str:
    escapes = [spelling for char, spelling in _ESCAPES.items() if class_has(char_class, char)]
    if not escapes:
        return char_class
    flag, members = ("i", char_class[4:-1]) if char_class.startswith("(") else ("", char_class)
    return f"(?:(?{flag}:[{members}&&{_UNESCAPED}])|{'|'.join(escapes)})"


def integer_lexeme(low: int | None, high: int | None) -> str:
    """The integers from `low` to `high`, of any size."""
    parts = []
    if high is None or high >= 0:
        parts.append(_naturals(max(low or 0, 0), high))
    if low is None or low < 0:
        parts.append("-" + _naturals(1 if high is None else max(-high, 1), None if low is None else -low))
    return f"/{'|'.join(parts)}/"


def _naturals(low: int, high: int | None) -> str:
    """Covers the range with blocks of numbers that share their leading digits."""
    blocks = []
    if high is None:
        blocks.append(f"[1-9][0-9]{{{len(str(low))},}}")
        high = 10 ** len(str(low)) - 1
    while low <= high:
        free = len(str(low)) - len(str(low).rstrip("0")) if low else 0
        while low + 10**free - 1 > high:
            free -= 1
        head, first = divmod(low // 10**free, 10)
        last = min(9, first + (high + 1 - low) // 10**free - 1)
        blocks.append(f"{head or ''}[{first}-{last}][0-9]{{{free}}}")
        low += (last - first + 1) * 10**free
    return f"(?:{'|'.join(blocks)})"


ANY_STRING = rf'"\"" {_terminal(ANY_TEXT)} "\""'
