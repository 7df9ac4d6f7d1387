"""Values in a notation that resembles JSON, such as Python's or Gemma's, and their translation to JSON."""

import json
import re
from dataclasses import dataclass, replace
from typing import Self

from tokenwire_frontend.formats.cursor import Emit, Parsing, TextCursor, discard

MAX_DEPTH = 64

_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_NUMBER = re.compile(r"(?:\+|(-))?(?=\.?[0-9])([0-9_]*)(?:(\.)([0-9_]*))?([eE][+-]?[0-9]+)?")
_SCALAR = re.compile(r"[\w.+-]*")
_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_QUOTES = ('"""', "'''", '"', "'")
_ESCAPE = re.compile(
    r"\\(?:(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|([0-7]{1,3})|(.))", re.S
)
_ESCAPED = dict(zip("abfnrtv\\'\"/", "\a\b\f\n\r\t\v\\'\"/", strict=True)) | {"\n": ""}


@dataclass(frozen=True)
class Constants:
    """The spelling of the three constants. A template that prints a value without `tojson` gives Python's."""

    true: str = "true"
    false: str = "false"
    null: str = "null"

    def as_in(self, sample: str) -> Self:
        """With the spellings that `sample` shows."""
        found = self
        if true := re.search(r"\b[Tt]rue\b", sample):
            found = replace(found, true=true[0], false="False" if true[0] == "True" else "false")
        if null := re.search(r"\b(None|null)\b", sample):
            found = replace(found, null=null[0])
        return found


PYTHON_CONSTANTS = Constants("True", "False", "None")


def json_string(text: str) -> str:
    """Half of a surrogate pair cannot be encoded in a reply, so it is escaped."""
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()


def as_string_content(emit: Emit) -> Emit:
    """Passes text on escaped for the inside of a JSON string."""
    return lambda text: emit(json_string(text)[1:-1])


def scalar_as_json(word: str) -> str | None:
    """A number or a constant, in JSON's spelling or Python's. None for any other word."""
    if _JSON_NUMBER.fullmatch(word):
        return word
    if number := _PYTHON_NUMBER.fullmatch(word.replace("_", "") if word[:1] != "_" else ""):
        sign, whole, point, fraction, exponent = number.groups("")
        return f"{sign}{whole.lstrip('0') or 0}{point}{fraction or (0 if point else '')}{exponent}"
    return _CONSTANTS.get(word.lower())


class LiteralReader:
    """Reads Python's literals, which include JSON, and emits them as JSON. A subclass changes the notation.

    `ast` would not do: it needs the whole text, and refuses argument names such as `from` and `max-results`.
    A method returns False at text that is malformed or cut off, and leaves the cursor there.
    """

    def __init__(self, cursor: TextCursor, emit: Emit) -> None:
        self._cursor = cursor
        self._emit = emit
        self._depth = 0

    def value(self) -> Parsing[bool]:
        yield from self._cursor.skip()
        opening = yield from self._cursor.peek()
        if opening not in _BRACKETS:
            return (yield from self._atom())
        if self._depth == MAX_DEPTH:
            return False
        self._cursor.take(1)
        self._depth += 1
        complete = yield from self._items(_BRACKETS[opening])
        self._depth -= 1
        return complete

    def _items(self, closing: str) -> Parsing[bool]:
        is_object = closing == "}"
        self._emit("{" if is_object else "[")
        separator = ""
        while not (yield from self._cursor.follows(closing)):
            self._emit(separator)
            if (is_object and not (yield from self._key())) or not (yield from self.value()):
                return False
            if not (yield from self._cursor.follows(",")) and not (yield from self._cursor.ahead(closing)):
                return False
            separator = ", "
        self._emit("}" if is_object else "]")
        return True

    def _key(self) -> Parsing[bool]:
        yield from self._cursor.skip()
        start = self._cursor.position
        key = yield from self._key_text()
        if key is None or not (yield from self._cursor.follows(":")):
            self._cursor.move_to(start)
            return False
        self._emit(f"{json_string(key)}: ")
        return True

    def _key_text(self) -> Parsing[str | None]:
        if (text := (yield from self._string())) is not None:
            return text
        return scalar_as_json((yield from self._cursor.span(_SCALAR)))

    def _atom(self) -> Parsing[bool]:
        """A string, a number or a constant."""
        if (text := (yield from self._string())) is not None:
            self._emit(json_string(text))
            return True
        scalar = scalar_as_json((yield from self._cursor.span(_SCALAR)))
        self._emit(scalar or "")
        return scalar is not None

    def _string(self) -> Parsing[str | None]:
        cursor = self._cursor
        for quote in _QUOTES:
            if (yield from cursor.accept(quote)):
                break
        else:
            return None
        start = cursor.position
        while (marker := (yield from cursor.until((quote, "\\"), discard))) == "\\":
            cursor.take(1)
            yield from cursor.peek()
            cursor.take(1)
        if marker is None:
            return None
        text = _ESCAPE.sub(_unescaped, cursor.since(start))
        cursor.take(len(quote))
        # JSON escapes a character above U+FFFF as two halves, which UTF-16 joins.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def literal_as_json(text: str) -> str | None:
    """None unless the whole of `text` is one literal."""
    cursor, parts = TextCursor(), list[str]()
    cursor.push(text)
    cursor.ended = True

    def read() -> Parsing[None]:
        if not ((yield from LiteralReader(cursor, parts.append).value()) and cursor.position == len(text)):
            parts.clear()

    next(read(), None)
    return "".join(parts) or None


def _unescaped(found: re.Match[str]) -> str:
    hexadecimal, octal, char = found.groups()
    if char:
        return _ESCAPED.get(char, found[0])
    return chr(int(hexadecimal[1:], 16) if hexadecimal else int(octal, 8))
