"""Splits a JSON text into one value for each row, without holding it in memory.

A bad line of JSON Lines is one bad record. A syntax error in an array hides where the later rows begin, so it
refuses the file.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any, NoReturn

from tokenwire.batch.records import Record, encoding_problem

# Joined files leave a byte-order mark in the middle, and `copy` on Windows leaves Ctrl-Z at the end.
_BLANK = " \t\r\n\ufeff\x1a"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_REMARKS = ("#", "//", "```")  # between rows: comments, and the fence around JSON that was pasted from a chat
_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string can mean only one thing
_CHUNK = 1 << 16


def json_records(text: IO[str], where: str) -> Iterator[Record]:
    by_line = _is_json_lines(_JsonScanner(text))
    text.seek(0)
    if by_line:
        for number, line in enumerate(text, 1):
            if (content := line.strip(_BLANK)) and not content.startswith(_REMARKS):
                yield _line_record(content, f"{where} {number}")
        return
    scanner = _JsonScanner(text)
    while scanner.peek():
        for value, source, number in _rows(scanner):
            yield Record(value, f"{where} {number}", encoding_problem(source))


def _line_record(line: str, place: str) -> Record:
    try:
        value = _DECODER.decode(line.removesuffix(","))
    except json.JSONDecodeError as error:
        return Record(
            line, place, f"the line is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        )
    except (ValueError, RecursionError):
        return Record(line, place, "the line is nested too deeply, or has a number that is too long")
    return Record(value, place, encoding_problem(line))


def _is_json_lines(scanner: "_JsonScanner") -> bool:
    """False for an array, for LMFlow's {"instances": [...]}, and for objects that span several lines."""
    # What follows a title decides, or each line of an indented file would become a bad row.
    while scanner.peek() not in ("{", "[", ""):
        scanner.skip_line()
    start, keys, is_array = scanner.line, 0, scanner.peek() == "["
    try:
        if is_array:
            # A short list on a line of its own, with objects on the next, is a bad row and not the data.
            for count, _ in enumerate(scanner.elements()):
                if scanner.line > start or count > 100:
                    return False
            return scanner.peek() == "{"
        for key in scanner.keys():  # noqa: SIM118
            if _opens_instances(key, scanner):
                return False
            if keys == 0 and scanner.line > start:
                return False
            keys += 1
            scanner.value()
    except JsonSyntaxError:
        return not is_array  # a broken first line must not cost the others
    return scanner.line == start


def _opens_instances(key: str, scanner: "_JsonScanner") -> bool:
    return key.strip().lower() == "instances" and scanner.peek() == "["


def _rows(scanner: "_JsonScanner") -> Iterator[tuple[Any, str, int]]:
    """The rows in one top-level value, each with its source text and its line."""
    if scanner.peek() != "{":
        yield from scanner.elements()
        return
    line, row, sources, wraps = scanner.line, {}, [], False
    for key in scanner.keys():  # noqa: SIM118
        if _opens_instances(key, scanner):
            wraps = True
            yield from scanner.elements()
        else:
            row[key], source = scanner.value()
            sources.append(source)
    if not wraps:
        yield row, "".join(sources), line


class JsonSyntaxError(Exception):
    pass


class _JsonScanner:
    """Walks the outer levels of a JSON text and leaves each row to `json`, so that a row means the same
    in an array as on a line of its own."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self._buffer = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """Skips blanks and remarks, and returns the next character, or "" at the end."""
        while True:
            found = _NOT_BLANK.search(self._buffer, self._at)
            self._advance(found.start() if found else len(self._buffer))
            if len(self._buffer) - self._at < 3 and self._read_more():
                continue
            if not self._buffer.startswith(_REMARKS, self._at):
                return found[0] if found else ""
            self.skip_line()

    def skip_line(self) -> None:
        while (end := self._buffer.find("\n", self._at)) < 0:
            self._at = len(self._buffer)
            if not self._read_more():
                return
        self._advance(end + 1)

    def value(self) -> tuple[Any, str]:
        self.peek()
        while True:
            # Near the buffer's end, both an error and a number may be only the start of something longer.
            edge = len(self._buffer) - 32
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                if (error.pos > edge or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                self._advance(error.pos)
                self._fail(error.msg.removesuffix(" at"))
            except (ValueError, RecursionError):
                self._fail("a value is nested too deeply, or is a number that is too long")
            if end <= edge or not self._read_more():
                source = self._buffer[self._at : end]
                self._advance(end)
                return value, source

    def elements(self) -> Iterator[tuple[Any, str, int]]:
        for _ in self._members("[", "]"):
            line = self.line
            yield *self.value(), line

    def keys(self) -> Iterator[str]:
        """After each key, the caller reads its value."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                self._fail("Expecting a key in double quotes")
            key, _source = self.value()
            self._expect(":")
            yield key

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._expect(",")
        self._expect(closing)

    def _expect(self, character: str) -> None:
        if self.peek() != character:
            self._fail(f"Expecting {character!r}")
        self._at += 1

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        # Doubling keeps a huge row linear, though each try parses it from its start.
        more = self._text.read(max(_CHUNK, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _fail(self, reason: str) -> NoReturn:
        near = self._buffer[self._at : self._at + 30]
        place = f"near {near!r}" if near else "where the file ends: is it cut short?"
        raise JsonSyntaxError(f"{reason} at line {self.line}, {place}")
