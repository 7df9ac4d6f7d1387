"""Reads a Mooncake or an Azure trace. `batch`'s readers split the file into rows, and a row's keys tell its format."""

import dataclasses
import heapq
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from tokenwire.batch.csv_records import NoHeaderError
from tokenwire.batch.dataset import Dataset, open_dataset
from tokenwire.batch.records import Record
from tokenwire.errors import SetupError

HASH_TOKENS = 512
"""What one of Mooncake's `hash_ids` stands for."""
MAX_REQUESTS = 1_000_000
MAX_LENGTH = 10_000_000

_FORMATS = (
    "A Mooncake trace is JSON Lines with timestamp, input_length, output_length and hash_ids. "
    "An Azure trace is CSV with TIMESTAMP, ContextTokens and GeneratedTokens"
)
_HEADER_MARKS = ("ContextTokens", "Context Tokens", "context_tokens", "context-tokens")
_NOT_A_LETTER = re.compile("[^a-z]")
# Tables add zeros after the point, and separate thousands. 1.000 could be either, so it matches neither.
_PLAIN_COUNT = re.compile(r"\+?(\d{1,18})(?:[.,]0{1,2})?")
_GROUPED_COUNT = re.compile(r"(\d{1,3}(?:[,'\u2019\s]\d{3}){1,3})(?:\.0{1,2})?")
_WITH_EXPONENT = re.compile(r"\d(\.\d+)?[eE]\+?\d\d?")
_DATE_AND_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d")


@dataclass(frozen=True, slots=True)
class TraceRow:
    seconds: float
    input_len: int
    output_len: int
    hash_ids: tuple[int, ...]  # none if the trace does not tell what prompts share
    place: str = dataclasses.field(default="", compare=False)


class _BadRow(Exception):
    pass


def read_trace(name: str, count: int | None = None) -> list[TraceRow]:
    """The earliest `count` requests in order of time, which starts at 0. Any bad row refuses the file."""
    with open_dataset(name) as dataset:
        rows = _rows(dataset)
        earliest = heapq.nsmallest(count, rows, key=_order) if count else sorted(_limited(name, rows), key=_order)
    if not earliest:
        raise SetupError(f"{name} has no requests. {_FORMATS}")
    return [dataclasses.replace(row, seconds=round(row.seconds - earliest[0].seconds, 6)) for row in earliest]


def _order(row: TraceRow) -> tuple[float, tuple[int, ...], int, int]:
    """Requests of one instant also have an order that does not depend on the file's."""
    return row.seconds, row.hash_ids, row.input_len, row.output_len


def _limited(name: str, rows: Iterator[TraceRow]) -> Iterator[TraceRow]:
    for count, row in enumerate(rows):
        if count == MAX_REQUESTS:
            raise SetupError(f"{name} has over {MAX_REQUESTS:,} requests: take the first with --num-prompts")
        yield row


def _rows(dataset: Dataset) -> Iterator[TraceRow]:
    clock = _Clock()
    for record in _records(dataset):
        try:
            yield _row(record, clock)
        except _BadRow as error:
            raise SetupError(f"{dataset.name}, {record.place}: {error}") from None


def _records(dataset: Dataset) -> Iterator[Record]:
    for mark in _HEADER_MARKS:
        try:
            yield from dataclasses.replace(dataset, prompt_column=mark)
            return
        except SetupError as error:
            if not isinstance(error.__cause__, NoHeaderError):
                raise
            start = f"The file starts with {error.__cause__.first_lines!r}"
    raise SetupError(f"{dataset.name} has no header with the column ContextTokens. {_FORMATS}. {start}")


def _row(record: Record, clock: "_Clock") -> TraceRow:
    if record.problem:
        raise _BadRow(record.problem)
    if not isinstance(record.value, dict):
        raise _BadRow(f"the row is not a JSON object. {_FORMATS}")
    fields = {_plain(key): value for key, value in record.value.items() if value not in (None, "")}
    if "contexttokens" in fields or "generatedtokens" in fields:
        seconds = clock.of_date(_field(fields, "TIMESTAMP"))
        return TraceRow(seconds, _length(fields, "ContextTokens"), _length(fields, "GeneratedTokens"), (), record.place)
    seconds, length = clock.of_milliseconds(_field(fields, "timestamp")), _length(fields, "input_length")
    return TraceRow(seconds, length, _length(fields, "output_length"), _hash_ids(fields, length), record.place)


def _plain(key: str) -> str:
    return _NOT_A_LETTER.sub("", key.lower())


def _field(fields: dict[str, Any], name: str) -> Any:
    if (value := fields.get(_plain(name))) is None:
        raise _BadRow(f"{name} is missing or empty. {_FORMATS}")
    return value


def _whole_number(value: Any) -> int | None:
    if isinstance(value, str) and _WITH_EXPONENT.fullmatch(value.strip()):
        value = float(value)
    if isinstance(value, str):
        found = _PLAIN_COUNT.fullmatch(value.strip()) or _GROUPED_COUNT.fullmatch(value.strip())
        return int(re.sub(r"\D", "", found[1])) if found else None
    return int(value) if type(value) is int or (type(value) is float and value.is_integer()) else None


def _length(fields: dict[str, Any], name: str) -> int:
    """Logs have requests with no tokens in or out, which no server takes. Those get one."""
    value = _field(fields, name)
    if (length := _whole_number(value)) is None or not 0 <= length <= MAX_LENGTH:
        raise _BadRow(f"{name} must be a whole number from 0 to {MAX_LENGTH:,} in plain digits, not {value!r:.60}")
    return max(length, 1)


def _hash_ids(fields: dict[str, Any], length: int) -> tuple[int, ...]:
    given = _field(fields, "hash_ids")
    ids = tuple(each for each in map(_whole_number, given) if each is not None) if isinstance(given, list) else None
    if ids is None or len(ids) < len(given):
        raise _BadRow(f"hash_ids must be a list of whole numbers, not {given!r:.60}")
    # The last block may be short, and then may have no id.
    if ids and not length // HASH_TOKENS <= len(ids) <= math.ceil(length / HASH_TOKENS):
        raise _BadRow(
            f"an input_length of {length:,} takes {math.ceil(length / HASH_TOKENS):,} hash_ids "
            f"of {HASH_TOKENS} tokens each, but the row has {len(ids):,}"
        )
    return ids


class _Clock:
    """Turns a file's times into seconds. They must all be of one kind, or their order would be a guess."""

    def __init__(self) -> None:
        self._kind = ""
        self._origin: datetime | None = None

    def of_milliseconds(self, value: Any) -> float:
        try:
            seconds = math.nan if isinstance(value, bool) else float(value) / 1000
        except (ValueError, TypeError, OverflowError):
            seconds = math.nan
        if not abs(seconds) < 1e12:
            raise _BadRow(f"timestamp must be a number of milliseconds, not {value!r:.60}")
        self._check_kind("is in milliseconds")
        return seconds

    def of_date(self, value: Any) -> float:
        text = str(value).strip().replace("/", "-").removesuffix(" UTC")
        try:
            moment = datetime.fromisoformat(text if _DATE_AND_TIME.match(text) else "")
        except ValueError:
            raise _BadRow(
                f"TIMESTAMP must look like 2023-11-16 18:15:46.68, not {value!r:.60}. "
                "A spreadsheet may have rewritten it: import that column as text"
            ) from None
        self._check_kind("has a time zone" if moment.tzinfo else "has no time zone")
        moment = moment.replace(tzinfo=moment.tzinfo or UTC)
        self._origin = self._origin or moment
        return (moment - self._origin).total_seconds()

    def _check_kind(self, kind: str) -> None:
        self._kind = self._kind or kind
        if kind != self._kind:
            raise _BadRow(f"this row's time {kind}, but the first row's {self._kind}: write them all alike")
