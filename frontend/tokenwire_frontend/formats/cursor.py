"""A cursor for parsing text that arrives in pieces.

Each method is a generator that yields when it needs more text, so a parser built on them is straight-line code. A
method decides only on characters that it has seen, which is why no result depends on where the text was cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]
Emit = Callable[[str], object]

WHITESPACE = " \t\r\n"
_JSON_OUTSIDE_STRING = re.compile(r'["{}\[\]<]')
_JSON_INSIDE_STRING = re.compile(r'["\\]')


class TextCursor:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and is not consumed yet. To backtrack, a parser puts text back at the front."""
        self.ended = False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def peek(self) -> Parsing[str]:
        """The next character, or "" at the end."""
        while not self.text and not self.ended:
            yield
        return self.text[:1]

    def accept(self, marker: str) -> Parsing[bool]:
        """Consumes `marker` if it comes next."""
        while len(self.text) < len(marker) and marker.startswith(self.text) and not self.ended:
            yield
        return self.text.startswith(marker) and bool(self.take(len(marker)))

    def span(self, belongs: Callable[[str], bool]) -> Parsing[str]:
        """Consumes characters for as long as `belongs` is true of them."""
        parts = []
        while (yield from self.peek()) and belongs(self.text[0]):
            parts.append(
                self.take(next((at for at, char in enumerate(self.text) if not belongs(char)), len(self.text)))
            )
        return "".join(parts)

    def skip(self, chars: str = WHITESPACE) -> Parsing[str]:
        return self.span(chars.__contains__)

    def until(self, marker: str, emit: Emit, padding: str) -> Parsing[str | None]:
        """Emits the text before `marker`, but not the `padding` characters right before the marker.

        Returns that padding and the marker, or None if the text ends with no marker.
        """
        held: list[str] = []
        while True:
            at = self.text.find(marker)
            if at < 0 and self.ended:
                emit("".join(held) + self.take(len(self.text)))
                return None
            piece = self.take(at if at >= 0 else self._start_of_partial(marker))
            if body := piece.rstrip(padding):
                emit("".join(held) + body)
                held.clear()
            held.append(piece[len(body) :])
            if at >= 0:
                return "".join(held) + self.take(len(marker))
            yield

    def json_string(self, emit: Emit) -> Parsing[bool]:
        """Emits the string that starts here, with its quotes. False if the text ends first."""
        emit(self.take(1))
        while (yield from self.peek()):
            found = _JSON_INSIDE_STRING.search(self.text)
            emit(self.take(found.end() if found else len(self.text)))
            if found and found[0] == '"':
                return True
            if found and (yield from self.peek()):
                emit(self.take(1))
        return False

    def json_rest(self, emit: Emit) -> Parsing[bool]:
        """Emits the rest of an object after its opening brace. False if the text ends or a tag starts inside it."""
        depth = 1
        while depth and (yield from self.peek()):
            found = _JSON_OUTSIDE_STRING.search(self.text)
            emit(self.take(found.start() if found else len(self.text)))
            if not found:
                continue
            if found[0] == "<":
                return False
            if found[0] == '"':
                yield from self.json_string(emit)
            else:
                depth += 1 if found[0] in "{[" else -1
                emit(self.take(1))
        return depth == 0

    def _start_of_partial(self, marker: str) -> int:
        at = self.text.find(marker[0], max(0, len(self.text) - len(marker) + 1))
        while at >= 0 and not marker.startswith(self.text[at:]):
            at = self.text.find(marker[0], at + 1)
        return at if at >= 0 else len(self.text)
