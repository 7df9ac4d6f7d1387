"""A cursor for parsing text that arrives in pieces.

Its reading methods are generators that yield when they need more text, so a parser built on them is straight-line
code. A method decides only on characters that it has seen, which is why no result depends on where the text was cut.
Each takes time in proportion to the text that it passes over.
"""

import functools
import io
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]
Emit = Callable[[str], object]

WHITESPACE = " \t\r\n"
_SPACES = re.compile(f"[{WHITESPACE}]*")
_ANYTHING = re.compile(".*", re.DOTALL)


def discard(text: str) -> None:
    """An `Emit` for text that is only passed over."""


class TextCursor:
    def __init__(self) -> None:
        self.ended = False
        """No more text will come."""
        self.cut_off = False
        """A limit ended the text before the model did."""
        self._all = io.StringIO(newline="")
        # Reading uses a window on the end of the text, so that a push does not copy all that came before it.
        self._window = ""
        self._window_start = 0
        self._at = 0

    def push(self, text: str) -> None:
        self._all.write(text)
        self._window_start += self._at
        self._window, self._at = self._window[self._at :] + text, 0

    @property
    def position(self) -> int:
        return self._window_start + self._at

    @property
    def unread(self) -> int:
        """How many characters have arrived beyond the cursor."""
        return len(self._window) - self._at

    def since(self, start: int) -> str:
        """The text from an earlier position up to the cursor."""
        if start >= self._window_start:
            return self._window[start - self._window_start : self._at]
        self._all.seek(start)
        text = self._all.read(self.position - start)
        self._all.seek(0, io.SEEK_END)
        return text

    def move_to(self, position: int) -> None:
        """Moves to any position that the cursor has been at."""
        if position < self._window_start:
            self._at = len(self._window)
            self._window, self._window_start = self.since(position), position
        self._at = position - self._window_start

    def take(self, count: int) -> str:
        taken = self._window[self._at : self._at + count]
        self._at += len(taken)
        return taken

    def peek(self) -> Parsing[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._window) and not self.ended:
            yield
        return self._window[self._at : self._at + 1]

    def accept(self, marker: str, *, or_end: bool = False) -> Parsing[bool]:
        """Consumes `marker` if it comes next. With `or_end`, so much of it as comes before the end is enough."""
        while (seen := self._window[self._at : self._at + len(marker)]) != marker:
            if not marker.startswith(seen) or (self.ended and not or_end):
                return False
            if self.ended:
                break
            yield
        self._at += len(seen)
        return True

    def follows(self, *markers: str, or_end: bool = False) -> Parsing[bool]:
        """Consumes all of `markers`, each after any whitespace, or else nothing."""
        start = self.position
        for marker in markers:
            yield from self.skip()
            if not (yield from self.accept(marker, or_end=or_end)):
                self.move_to(start)
                return False
        return True

    def ahead(self, *markers: str, or_end: bool = False) -> Parsing[bool]:
        """Like `follows`, but never consumes."""
        start = self.position
        found = yield from self.follows(*markers, or_end=or_end)
        self.move_to(start)
        return found

    def run(self, characters: re.Pattern[str], emit: Emit) -> Parsing[None]:
        """Emits text for as long as it matches `characters`, a pattern of the form [...]*."""
        while True:
            found = characters.match(self._window, self._at)
            assert found is not None
            self._at = found.end()
            if found[0]:
                emit(found[0])
            if self._at < len(self._window) or self.ended:
                return
            yield

    def span(self, characters: re.Pattern[str]) -> Parsing[str]:
        """Like `run`, but returns the text whole."""
        parts: list[str] = []
        yield from self.run(characters, parts.append)
        return "".join(parts)

    def skip(self) -> Parsing[None]:
        return self.run(_SPACES, discard)

    def rest(self, emit: Emit) -> Parsing[None]:
        return self.run(_ANYTHING, emit)

    def until(self, markers: tuple[str, ...], emit: Emit, padding: str = "") -> Parsing[str | None]:
        """Emits text up to the first of `markers`, and returns that marker. None if the text ends without one.

        The cursor stops before the marker, and before any `padding` characters that lead up to it.
        No marker may be the start of another.
        """
        whole, whole_or_begun = _patterns(markers)
        emitted = self.position
        while True:
            found = (whole if self.ended else whole_or_begun).search(self._window, self._at)
            start, stop = self._at, found.start() if found else len(self._window)
            last = self.ended and not found
            body = self._window[start:stop].rstrip("" if last else padding)
            self._at = start + len(body)
            if body or (last and emitted < self.position):
                emit(self.since(emitted))
                emitted = self.position
            if last:
                return None
            if found and found[0] in markers:
                self.move_to(emitted)
                return found[0]
            self._at = stop
            yield


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One pattern for the markers, and one that also matches the start of a marker at the end of the text."""
    whole = "|".join(map(re.escape, markers))
    begun = "|".join({re.escape(marker[:length]) for marker in markers for length in range(1, len(marker))})
    return re.compile(whole), re.compile(rf"{whole}|(?:{begun})\Z" if begun else whole)
