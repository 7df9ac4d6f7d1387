"""Splits a reply into reasoning, answer and tool calls as it arrives, by running the request's formats on it."""

from tokenwire_frontend.formats.base import ReplyFormat, ReplyListener
from tokenwire_frontend.formats.cursor import Parsing, TextCursor


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat, listener: ReplyListener) -> None:
        self._cursor = TextCursor()
        self._parsing = _parse(reply_format, self._cursor, listener)

    @property
    def unparsed(self) -> int:
        """How many of the pushed characters are not consumed yet."""
        return self._cursor.unread

    def push(self, text: str) -> None:
        self._cursor.push(text)
        next(self._parsing, None)

    def end(self, *, cut_off: bool) -> None:
        """`cut_off` says that a limit ended the reply before the model did."""
        self._cursor.ended, self._cursor.cut_off = True, cut_off
        next(self._parsing, None)


def _parse(reply_format: ReplyFormat, cursor: TextCursor, listener: ReplyListener) -> Parsing[None]:
    if reply_format.reasoning:
        yield from reply_format.reasoning.parse(cursor, listener, reply_format)
    if reply_format.tools:
        yield from reply_format.tools.parse(cursor, listener, reply_format.functions)
    yield from cursor.rest(listener.on_text)
