"""Reads Parquet a few rows at a time, however large its row groups are. Lists and structs become JSON's."""

import json
from collections.abc import Iterator
from typing import IO, Any

import pyarrow
from pyarrow import parquet

from tokenwire.batch.records import Record, encoding_problem
from tokenwire.errors import SetupError

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20  # without a buffer, pyarrow reads a row group's whole column at once


def parquet_records(name: str, data: IO[bytes], where: str) -> Iterator[Record]:
    try:
        with parquet.ParquetFile(data, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in _rows(batch)), 1):
                text = json.dumps(row, default=_as_text, ensure_ascii=False)
                yield Record(json.loads(text), f"{where} {number}", encoding_problem(text), "invalid_row")
    except (pyarrow.ArrowException, ValueError, KeyError, TypeError) as error:
        raise SetupError(f"cannot read {name} as Parquet: {error}") from None


def _rows(batch: pyarrow.RecordBatch) -> list[dict[str, Any]]:
    # Python's datetime cannot hold the nanoseconds that pandas writes.
    fields = (
        field.with_type(pyarrow.string()) if pyarrow.types.is_temporal(field.type) else field for field in batch.schema
    )
    rows: list[dict[str, Any]] = batch.cast(pyarrow.schema(fields)).to_pylist(maps_as_pydicts="strict")
    return rows


def _as_text(value: object) -> str:
    """For what JSON lacks: decimals, UUIDs, and bytes, which is how older writers store strings."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
