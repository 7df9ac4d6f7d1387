"""Splits a file or a folder into JSON values, one for each row, without holding a file in memory.

The content decides how a file is read, never its name. A bad line of JSON Lines is one bad record. A syntax
error in an array hides where the later rows begin, so it refuses the file.
"""

import gzip
import io
import json
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn, cast

from tokenwire.errors import SetupError

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OTHER_FORMATS = {
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer",
}
# Joined files leave a byte-order mark in the middle, and `copy` on Windows leaves Ctrl-Z at the end.
_BLANK = " \t\r\n\ufeff\x1a"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_REMARKS = ("#", "//", "```")  # between rows: comments, and the fence around JSON that was pasted from a chat
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_UTF8 = "the row is not valid UTF-8: save the file as UTF-8"
_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string can mean only one thing
_CHUNK = 1 << 16


@dataclass(frozen=True, slots=True)
class Record:
    value: Any  # with `problem`, perhaps only the line's text
    place: str  # such as "line 7"
    problem: str = ""


@contextmanager
def open_dataset(name: str) -> Iterator["Dataset"]:
    """`name` is a file, a folder or `-`. What can be read only once is first copied to a temporary file."""
    path = Path(name).expanduser()
    with ExitStack() as stack:
        try:
            if name != "-" and path.is_dir():
                files = {file.name: file for file in sorted(path.iterdir()) if is_data_file(file) and file.is_file()}
                if not files:
                    raise SetupError(f"the folder {name} has no .json or .jsonl file")
            elif name != "-" and path.is_file():
                files = {name: path}
            else:
                source = sys.stdin.buffer if name == "-" else stack.enter_context(path.open("rb"))
                copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="tokenwire-"))
                shutil.copyfileobj(source, copy)
                copy.flush()
                files = {name: Path(copy.name)}
        except OSError as error:
            raise SetupError(f"cannot read {name}: {error.strerror}") from None
        yield Dataset(name, files)


def is_data_file(path: Path) -> bool:
    """Whether a folder's data set includes a file of this name."""
    return path.name.lower().removesuffix(".gz").endswith(_SUFFIXES) and not path.name.startswith(".")


@dataclass(frozen=True)
class Dataset:
    name: str
    files: dict[str, Path]  # by the name to show

    def __iter__(self) -> Iterator[Record]:
        for name, path in self.files.items():
            where = f"{name} line" if len(self.files) > 1 else "line"
            try:
                with _open_text(name, path) as text:
                    yield from _records(text, where)
            except _JsonSyntaxError as error:
                raise SetupError(f"{name} is not valid JSON: {error}") from None
            except (OSError, EOFError, zlib.error, UnicodeError) as error:
                raise SetupError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def _open_text(name: str, path: Path) -> Iterator[IO[str]]:
    with path.open("rb") as file:
        data = cast(io.BufferedReader, gzip.open(file)) if file.peek().startswith(b"\x1f\x8b") else file  # noqa: SIM115
        head = data.peek(64)
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise SetupError(f"{name} is {kind}: give JSON or JSON Lines, plain or compressed with gzip")
        # Bytes that are not UTF-8 stay in the text as surrogates, and spoil only their own row.
        with io.TextIOWrapper(data, json.detect_encoding(head), errors="surrogateescape") as text:
            yield text


def _records(text: IO[str], where: str) -> Iterator[Record]:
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
            yield Record(value, f"{where} {number}", _NOT_UTF8 if _UNDECODED.search(source) else "")


def _line_record(line: str, place: str) -> Record:
    try:
        value = _DECODER.decode(line.removesuffix(","))
    except json.JSONDecodeError as error:
        return Record(
            line, place, f"the line is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        )
    except (ValueError, RecursionError):
        return Record(line, place, "the line is nested too deeply, or has a number that is too long")
    return Record(value, place, _NOT_UTF8 if _UNDECODED.search(line) else "")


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
    except _JsonSyntaxError:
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


class _JsonSyntaxError(Exception):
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
        raise _JsonSyntaxError(f"{reason} at line {self.line}, {place}")
