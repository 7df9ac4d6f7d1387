"""What every file format is read into: one JSON value for each row."""

import re
from dataclasses import dataclass
from typing import Any

# Text is decoded with surrogateescape, so that bytes that are not UTF-8 spoil only their own row.
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True, slots=True)
class Record:
    value: Any  # with `problem`, perhaps only the line's text
    place: str  # such as "line 7"
    problem: str = ""
    problem_code: str = "invalid_json"


def encoding_problem(text: str) -> str:
    return "the row is not valid UTF-8: save the file as UTF-8" if _UNDECODED.search(text) else ""
