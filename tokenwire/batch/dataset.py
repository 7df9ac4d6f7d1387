"""Finds a data set's files, tells their formats apart, and streams their records."""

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
from typing import cast

from tokenwire.batch.csv_records import CsvError, csv_records
from tokenwire.batch.json_records import JsonSyntaxError, json_records
from tokenwire.batch.records import Record
from tokenwire.errors import SetupError

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_CSV_SUFFIXES = (".csv", ".tsv")
TABLE_SUFFIXES = (*_CSV_SUFFIXES, ".parquet")
_OTHER_FORMATS = {
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer",
}
_HEAD_CHARACTERS = 1 << 16
# A line that opens an object and its first key. Inside a CSV cell, that quote would be doubled.
_JSON_OBJECT = re.compile(r'^[ \t]*(\[\s*)?\{\s*"[^"]', re.MULTILINE)


@dataclass(frozen=True)
class Dataset:
    name: str
    files: dict[str, Path]  # by the name to show
    prompt_column: str | None = None  # marks the header of a CSV file, in place of the usual names

    def __iter__(self) -> Iterator[Record]:
        for name, path in self.files.items():
            try:
                yield from self._read(name, path, where=f"{name} " if len(self.files) > 1 else "")
            except JsonSyntaxError as error:
                raise SetupError(f"{name} is not valid JSON: {error}") from None
            except (CsvError, OSError, EOFError, zlib.error, UnicodeError) as error:
                raise SetupError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error

    def _read(self, name: str, path: Path, where: str) -> Iterator[Record]:
        with path.open("rb") as file:
            data = cast(io.BufferedReader, gzip.open(file)) if file.peek().startswith(b"\x1f\x8b") else file  # noqa: SIM115
            magic = data.peek(64)
            if magic.startswith(b"PAR1"):
                from tokenwire.batch.parquet_records import parquet_records  # pyarrow is slow to import

                yield from parquet_records(name, data, f"{where}record")
                return
            for start, kind in _OTHER_FORMATS.items():
                if magic.startswith(start):
                    raise SetupError(f"{name} is {kind}: give JSON, JSON Lines, CSV, TSV or Parquet, plain or gzipped")
            with io.TextIOWrapper(data, json.detect_encoding(magic), errors="surrogateescape") as text:
                head = text.read(_HEAD_CHARACTERS)
                text.seek(0)
                if _is_json(name, head):
                    yield from json_records(text, f"{where}line")
                else:
                    yield from csv_records(text, head, self.prompt_column, f"{where}line")


def _is_json(name: str, head: str) -> bool:
    head = head.lstrip()
    if _has_suffix(name, _CSV_SUFFIXES):
        return bool(_JSON_OBJECT.match(head))
    # Comments and bad lines may come before a JSON file's first row.
    return head.startswith(("{", "[")) or bool(_JSON_OBJECT.search(head)) or not head


@contextmanager
def open_dataset(name: str, prompt_column: str | None = None) -> Iterator[Dataset]:
    """`name` is a file, a folder or `-`. What can be read only once is first copied to a temporary file."""
    path = Path(name).expanduser()
    with ExitStack() as stack:
        try:
            if name != "-" and path.is_dir():
                # A table beside JSON files is most likely their index, or the same rows again.
                files = _files_in(path, _JSON_SUFFIXES) or _files_in(path, TABLE_SUFFIXES)
                if not files:
                    raise SetupError(f"the folder {name} has no .json, .jsonl, .csv, .tsv or .parquet file")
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
        yield Dataset(name, files, prompt_column)


def is_data_file(path: Path) -> bool:
    """Whether a folder's data set may include a file of this name."""
    return _has_suffix(path.name, _JSON_SUFFIXES + TABLE_SUFFIXES) and not path.name.startswith(".")


def _files_in(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    found = (file for file in sorted(folder.iterdir()) if is_data_file(file) and file.is_file())
    return {file.name: file for file in found if _has_suffix(file.name, suffixes)}


def _has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    return name.lower().removesuffix(".gz").endswith(suffixes)
