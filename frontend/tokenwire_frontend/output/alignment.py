"""Picks the logprobs that belong to a chat reply's text.

Reasoning, tool calls, markup and stop strings are generated tokens too, but they are not in the text. A token's entry
is therefore held until it is known how much of the token reaches the text.

    generated text --parser--> answer --stop strings--> text
"""

from collections import deque
from dataclasses import dataclass

from tokenwire.backend.v1 import engine_pb2


@dataclass(slots=True)
class TokenEntry:
    token_id: int
    logprobs: engine_pb2.Logprobs
    text: str | None = None
    """Set if only this part of the token is in the text."""


@dataclass(slots=True)
class _HeldTokens:
    """One token, or several that make a character together."""

    entries: list[TokenEntry]
    start: int
    end: int
    """Where its characters are in the generated text."""
    answer: str = ""
    """Those of them that are in the answer."""


class TextAligner:
    def __init__(self) -> None:
        self._held: deque[_HeldTokens] = deque()
        self._incomplete: list[TokenEntry] = []
        self._unmatched = ""
        """The generated text after the last piece of the answer. It starts at `_matched`."""
        self._matched = 0
        self._in_text = 0
        """Characters of the held tokens' answers that have reached the text."""

    def add_token(self, entry: TokenEntry | None, text: str) -> None:
        """`text` has the characters that the token completes."""
        self._incomplete += [entry] if entry else []
        if text:
            start = self._matched + len(self._unmatched)
            self._held.append(_HeldTokens(self._incomplete, start, start + len(text)))
            self._unmatched += text
            self._incomplete = []

    def add_answer(self, piece: str, unparsed: int) -> None:
        """The parser has put `piece` in the answer. It has yet to consume the last `unparsed` characters."""
        at = self._unmatched.rfind(piece, 0, len(self._unmatched) - unparsed)
        if at < 0 or not piece:
            return
        start = self._matched + at
        self._matched, self._unmatched = start + len(piece), self._unmatched[at + len(piece) :]
        for held in reversed(self._held):
            if held.end <= start:
                break
            held.answer += piece[max(0, held.start - start) : held.end - start]

    def add_text(self, count: int) -> None:
        """The next `count` characters of the answer have reached the text."""
        self._in_text += count

    def release(self, *, ended: bool = False) -> list[TokenEntry]:
        entries: list[TokenEntry] = []
        while self._held:
            held = self._held[0]
            if not ended and (held.end > self._matched or len(held.answer) > self._in_text):
                break
            self._held.popleft()
            kept = held.answer[: self._in_text]
            self._in_text -= len(kept)
            if kept and len(kept) < held.end - held.start and len(held.entries) == 1:
                held.entries[0].text = kept
            entries += held.entries if kept else ()
        return entries
