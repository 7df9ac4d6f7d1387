"""Reads CSV and TSV as spreadsheets save them. Each row becomes an object whose keys are the column names.

The header is the first row that names a prompt column, and the separator is the one that splits it so. Rows above
it are titles. Cells stay text: `007` is not a number.
"""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from tokenwire.batch.records import Record, encoding_problem
from tokenwire.batch.shapes import PROMPT_KEYS, plain_key

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose cells may hold any of those without quotes
_ENDINGS = (["\x1a"], ["```"])  # left by `copy` on Windows, and by pasting from a chat
_MAX_TITLE_ROWS = 100
_MAX_CELL_CHARACTERS = 64 << 20


class CsvError(Exception):
    pass


class NoHeaderError(CsvError):
    def __init__(self, problem: str, head: str) -> None:
        self.first_lines = "\n".join(head.strip().splitlines()[:2])[:200]
        super().__init__(f"{problem}. The file starts with {self.first_lines!r}")


@dataclass(frozen=True)
class _CsvHeader:
    line: int  # its last, from 1
    cells: Sequence[str]
    separator: str

    @property
    def names(self) -> list[str]:
        return _names(self.cells)

    @property
    def spaces_follow_separators(self) -> bool:
        return len(self.cells) > 1 and self.cells[1].startswith(" ")


def csv_records(text: IO[str], head: str, prompt_column: str | None, where: str) -> Iterator[Record]:
    """`head` is the start of `text`."""
    if not head.strip():
        return
    wanted = [plain_key(prompt_column)] if prompt_column else PROMPT_KEYS
    header = _find_header(head, wanted, is_named=bool(prompt_column))
    names = header.names
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise CsvError(f"the header on line {header.line} has the column {repeated[0]!r} twice: rename one")
    prompt_name = next(name for name in wanted if name in names)
    for line, cells in _rows_below(header, text):
        # Joined files repeat the header.
        if not _width(cells) or cells in _ENDINGS or (len(cells) == len(header.cells) and _names(cells) == names):
            continue
        value = {name: cell for name, cell in zip(names, cells, strict=False) if name and cell.strip()}
        value.setdefault(prompt_name, "")  # so that an empty prompt is an error, and no other column stands in
        problem = encoding_problem("".join(value.values()))
        if _width(cells[len(names) :]):
            problem = f"the row has more cells than the header: quote each cell that holds {header.separator!r}"
        yield Record(value, f"{where} {line}", problem, "invalid_row")


def _rows_below(header: _CsvHeader, text: IO[str]) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line that it starts on."""
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    # Without `strict`, a quote that is never closed would swallow the rows after it.
    reader = csv.reader(
        itertools.islice(text, header.line, None),
        delimiter=header.separator if len(header.cells) > 1 else _NO_SEPARATOR,
        skipinitialspace=header.spaces_follow_separators,
        strict=True,
    )
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        rule = "A cell that starts with a quote must end with one, and double each quote inside it"
        raise CsvError(f"the row that starts on line {line} is not valid CSV ({error}). {rule}") from None


def _find_header(head: str, wanted: Sequence[str], *, is_named: bool) -> _CsvHeader:
    found = [header for each in _SEPARATORS if (header := _header_with(each, head, wanted, is_named=is_named))]
    if found:
        return max(found, key=lambda header: (_width(header.cells), len(header.cells), -header.line))
    advice = "Check --prompt-column" if is_named else "Name the prompts' column with --prompt-column, or add a header"
    raise NoHeaderError(f"no header has a column named {' or '.join(wanted)}. {advice}", head)


def _header_with(separator: str, head: str, wanted: Sequence[str], *, is_named: bool) -> _CsvHeader | None:
    reader = csv.reader(io.StringIO(head), delimiter=separator)
    alone, width_above = None, 0
    with suppress(csv.Error):
        for cells in itertools.islice(reader, _MAX_TITLE_ROWS + 1):
            width = _width(cells)
            # Below a row that is as wide, a cell that says "text" is data.
            is_table_top = is_named or width_above < max(width, 2)
            if is_table_top and not set(wanted).isdisjoint(_names(cells)):
                header = _CsvHeader(reader.line_num, cells, separator)
                if width > 1:
                    return header
                alone = alone or header  # a single column, unless it is a title and the header comes next
            elif alone and width:
                break
            width_above = width
    return alone


def _names(cells: Sequence[str]) -> list[str]:
    """Up to the last column that has one."""
    names = [plain_key(cell.strip('\ufeff "')) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _width(cells: Sequence[str]) -> int:
    """How many cells are not empty."""
    return sum(bool(cell.strip()) for cell in cells)
