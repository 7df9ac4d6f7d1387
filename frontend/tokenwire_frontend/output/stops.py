"""Stop strings in a text that arrives in pieces.

The stop that is completed first wins, and the longest if several end together. That rule does not depend on where the
text is cut or on the order of the list. Text that may be the start of a stop is held back until it matches or cannot.
"""

from bisect import bisect_left
from collections.abc import Iterable


class StopStringMatcher:
    def __init__(self, strings: Iterable[str], *, keep: bool) -> None:
        self._strings = sorted(strings)
        self._first_chars = {string[0] for string in self._strings}
        self._keep = keep
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str, *, armed: bool) -> str:
        """Returns the text that is now safe to send. With `armed` false, as before min_tokens, nothing matches."""
        if not self._held and self._first_chars.isdisjoint(text):
            return text
        old, text = len(self._held), self._held + text
        if armed:
            found = [
                (start + len(string), start, string)
                for string in self._strings
                if (start := text.find(string, max(0, old - len(string) + 1))) >= 0
            ]
            if found:
                end, start, self.matched = min(found)
                self._held = ""
                return text[: end if self._keep else start]
        cut = next((at for at, char in enumerate(text) if char in self._first_chars and self._begins(text[at:])), None)
        self._held = "" if cut is None else text[cut:]
        return text[:cut]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins(self, tail: str) -> bool:
        after = bisect_left(self._strings, tail + "\0")
        return after < len(self._strings) and self._strings[after].startswith(tail)
