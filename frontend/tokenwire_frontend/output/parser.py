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
        return len(self._cursor.text)

    def push(self, text: str) -> None:
        self._cursor.text += text
        next(self._parsing, None)

    def end(self) -> None:
        self._cursor.ended = True
        next(self._parsing, None)


def _parse(reply_format: ReplyFormat, cursor: TextCursor, listener: ReplyListener) -> Parsing[None]:
    if reply_format.reasoning:
        yield from reply_format.reasoning.parse(cursor, listener, opened=reply_format.reasoning_opened)
    if reply_format.tools:
        yield from reply_format.tools.parse(cursor, listener, reply_format.functions)
    while (yield from cursor.peek()):
        listener.on_text(cursor.take(len(cursor.text)))
