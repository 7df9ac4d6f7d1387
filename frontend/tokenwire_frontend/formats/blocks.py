"""The outline that most formats share: text, with blocks of calls between an opening and a closing marker.

A call is announced once its name is known and its arguments have begun. If it turns out to be malformed or is cut off
before that, its text comes out as ordinary text. Only markup and the whitespace around it is dropped.
"""

import re
from collections.abc import Callable

from tokenwire_frontend.formats.base import ReplyListener
from tokenwire_frontend.formats.cursor import WHITESPACE, Parsing, TextCursor

FUNCTION_NAME = re.compile(r"[\w.:/-]*")


def parse_blocks(
    cursor: TextCursor,
    listener: ReplyListener,
    openings: tuple[str, ...],
    closing: str,
    parse_call: Callable[[str], Parsing[bool]],
) -> Parsing[None]:
    """Parses the rest of the reply. A block ends at `closing`, or where no further call follows.

    `parse_call` gets the marker that opened the block, or "" for a later call in it. It returns False for no call.
    """
    while opening := (yield from cursor.until(openings, listener.on_text, WHITESPACE)):
        start = cursor.position
        yield from cursor.follows(opening)
        while (yield from parse_call(opening)):
            closed = yield from cursor.follows(closing, or_end=True)
            yield from cursor.skip()
            if closed:
                break
            opening, start = "", cursor.position
        else:
            listener.on_text(cursor.since(start))
