"""Adapt and tell: the one way to report that an input was changed or left out.

A field, a message, a schema keyword or a flag is honoured where possible. Otherwise it is adapted or left out, and a
note says so. It is refused only where a guess could give a wrong answer or weaken security.
"""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import islice

from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb

MAX_NOTES = 64
_MAX_FIELD_CHARS = 200
_MAX_MESSAGE_CHARS = 500


class NoteKind(StrEnum):
    """A fixed set, because kinds are used as metric labels and in a header."""

    UNKNOWN_FIELD = "unknown_field"
    """A field that we have never heard of was left out."""
    IGNORED_FIELD = "ignored_field"
    """A known field was left out, because this server or this model has no such feature."""
    ADAPTED_VALUE = "adapted_value"
    """A value was replaced by the nearest one that works."""
    ADAPTED_MESSAGE = "adapted_message"
    """Messages were merged, split or mended to suit the chat template."""
    ADAPTED_SCHEMA = "adapted_schema"
    """A part of a schema was rewritten or left out."""
    UNENFORCED_SCHEMA = "unenforced_schema"
    """The grammar cannot enforce a part of a schema, so it is checked on the finished output."""
    FLAG = "flag"
    """A flag or an environment variable was adapted or is not needed."""


REQUEST_NOTE_KINDS = tuple(kind for kind in NoteKind if kind is not NoteKind.FLAG)


class Notes:
    """The notes on one request or command line, in order and without repeats.

    Past MAX_NOTES, only the first note of a new kind is kept.
    """

    def __init__(self, earlier: Iterable[pb.Note] = ()) -> None:
        self._notes: dict[tuple[NoteKind, str, str], None] = {}
        self.kinds: list[NoteKind] = []
        self.extend(earlier)

    def add(self, kind: NoteKind, field: str, message: str) -> None:
        """`message` is a sentence that names `field` and says what was done with it."""
        if kind not in self.kinds:
            self.kinds.append(kind)
        elif len(self._notes) >= MAX_NOTES:
            return
        self._notes[kind, field[:_MAX_FIELD_CHARS], message[:_MAX_MESSAGE_CHARS]] = None

    def extend(self, notes: Iterable[pb.Note]) -> None:
        # No Notes object holds more than this, and a gRPC client could send millions.
        for note in islice(notes, MAX_NOTES + len(NoteKind)):
            # A newer client may send a kind that this server does not have.
            kind = NoteKind(note.kind) if note.kind in REQUEST_NOTE_KINDS else NoteKind.UNKNOWN_FIELD
            self.add(kind, note.field, note.message)

    def refuse_any(self) -> None:
        """Raises the first note as an error, which is what --strict-requests asks for."""
        for _, field, message in self._notes:
            raise RequestError(f"refused under --strict-requests; otherwise: {message}", field=field)

    def __iter__(self) -> Iterator[pb.Note]:
        return (pb.Note(kind=kind, field=field, message=message) for kind, field, message in self._notes)

    def __len__(self) -> int:
        return len(self._notes)


def misspelling_of(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is one or two edits from, ignoring letter case and separators.

    Short names allow fewer edits: "time" is two edits from "name", and no misspelling of it.
    """
    given, found = _letters(name), []
    for candidate in known:
        wanted = _letters(candidate)
        most = 0 if len(wanted) <= 2 else 1 if len(wanted) <= 4 else 2
        if abs(len(given) - len(wanted)) <= most and (edits := _edit_distance(given, wanted)) <= most:
            found.append((edits, candidate))
    return min(found)[1] if found else None


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _edit_distance(one: str, other: str) -> int:
    """Counts insertions, deletions, substitutions and swaps of two neighbours."""
    rows = [list(range(len(other) + 1))]
    for i, char in enumerate(one, 1):
        row = [i]
        for j, other_char in enumerate(other, 1):
            edits = min(row[-1] + 1, rows[-1][j] + 1, rows[-1][j - 1] + (char != other_char))
            if i > 1 and j > 1 and char == other[j - 2] and one[i - 2] == other_char:
                edits = min(edits, rows[-2][j - 2] + 1)
            row.append(edits)
        rows.append(row)
    return rows[-1][-1]
