"""The first pass over the data: what is there, what is usable, and what identifies it."""

import hashlib
import json
import zlib
from array import array
from collections import Counter
from collections.abc import Callable
from typing import Any

from tokenwire.batch.options import LastTurn
from tokenwire.batch.rows import Row, Rows
from tokenwire.batch.summary import RowCounts, count_of
from tokenwire.errors import RequestError, SetupError

_LAST_TURNS = {
    "regenerate": "ready: the last assistant turn is generated afresh, and kept as `reference`",
    "continue": "ready: the last assistant turn is continued",
}
_UNUSED_KEYS = 12


class DatasetScan:
    """A checked data set."""

    def __init__(self, rows: Rows, last_turn: LastTurn, inspect: Callable[[Row], None]) -> None:
        """`inspect` sees each well-formed row, and raises the RequestError that the model would give it, if it can."""
        self.rows = rows
        self.ready = RowCounts()
        self.failed = RowCounts()
        self.has_chats = False
        self._shapes: Counter[str] = Counter()
        self._unused: dict[str, None] = {}
        self._content_sums = array("I")
        self._id_sums = array("I")
        digest = hashlib.sha256()
        for row in rows:
            digest.update(row.digest)
            self._note(row)
            failure = row.failure
            try:
                if not failure:
                    inspect(row)
            except RequestError as error:
                failure = row.refusal(error)
            if failure:
                self.failed.add_failure(failure, row.index, row.place)
            else:
                self.ready.add(_LAST_TURNS[last_turn] if row.ends_on_assistant else "ready", row.index)
        self.sha256 = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._content_sums)

    def _note(self, row: Row) -> None:
        self._content_sums.append(zlib.crc32(row.digest))
        self._id_sums.append(_id_sum(row.id))
        self.has_chats |= row.is_chat
        if row.shape:
            self._shapes[row.shape] += 1
        if len(self._unused) < _UNUSED_KEYS:
            self._unused |= dict.fromkeys(key[:40] for key in row.unused[:_UNUSED_KEYS])

    def has(self, index: int, row_id: Any) -> bool:
        return 0 <= index < len(self) and self._id_sums[index] == _id_sum(row_id)

    def confirm(self, row: Row) -> None:
        """The second pass must read what the first did."""
        if row.index >= len(self) or self._content_sums[row.index] != zlib.crc32(row.digest):
            raise self.changed()

    def changed(self) -> SetupError:
        return SetupError(f"{self.rows.name} changed during the run: restore it, or start again with another --output")

    def summary(self) -> str:
        names = [f"{count:,} {name}" if len(self._shapes) > 1 else name for name, count in self._shapes.most_common()]
        shapes = f" ({', '.join(names)})" if names else ""
        lines = [f"{self.rows.name}: {count_of(len(self))}{shapes}", *self.ready.lines(), *self.failed.lines("error, ")]
        if self._unused:
            lines.append(f"Keys that are not used: {', '.join(self._unused)}")
        return "\n".join(lines)


def _id_sum(row_id: Any) -> int:
    return zlib.crc32(json.dumps(row_id).encode())
