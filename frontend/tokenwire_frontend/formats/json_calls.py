"""Parsing that the formats with JSON arguments share. Arguments are passed on as the model wrote them."""

import json
import re
from collections.abc import Container
from typing import Any

from tokenwire_frontend.formats.base import ReplyListener
from tokenwire_frontend.formats.cursor import Emit, Parsing, TextCursor, discard

_ARGUMENT_KEYS = ("arguments", "parameters")
_OUTSIDE_STRING = re.compile(r'[^"{}\[\]<]*')
_INSIDE_STRING = re.compile(r'[^"\\]*')


def parse_arguments(cursor: TextCursor, listener: ReplyListener, name: str, id: str | None = None) -> Parsing[bool]:
    """Makes a call of the JSON object that comes next. False if none does."""
    if not (yield from cursor.follows("{")):
        return False
    yield from _stream_arguments(cursor, listener, name, id)
    listener.on_call_end()
    return True


def parse_call_object(
    cursor: TextCursor, listener: ReplyListener, only_names: Container[str] | None = None
) -> Parsing[bool]:
    """Parses {"name": ..., "arguments": ...}. Arguments are streamed if they come right after the name.

    With `only_names`, an object is a call only if it has arguments and one of those names.
    """
    start = cursor.position
    if not (yield from cursor.follows("{")):
        return False
    key = yield from _read_string(cursor)
    if only_names is not None and key not in ("name", "type", *_ARGUMENT_KEYS):
        return False
    if key == "name" and (yield from cursor.follows(":")) and (name := (yield from _read_string(cursor))):
        if only_names is not None and name not in only_names:
            return False
        if (
            (yield from cursor.follows(","))
            and (yield from _read_string(cursor)) in _ARGUMENT_KEYS
            and (yield from cursor.follows(":", "{"))
        ):
            if (yield from _stream_arguments(cursor, listener, name, None)):
                yield from _rest_of_object(cursor, discard)
            listener.on_call_end()
            return True
    return (yield from _rest_of_object(cursor, discard)) and _whole_call(cursor.since(start), listener, only_names)


def _stream_arguments(cursor: TextCursor, listener: ReplyListener, name: str, id: str | None) -> Parsing[bool]:
    """Announces a call whose arguments' opening brace has been consumed. False if they are cut off."""
    listener.on_call(name, id)
    listener.on_arguments("{")
    return (yield from _rest_of_object(cursor, listener.on_arguments))


def _whole_call(text: str, listener: ReplyListener, only_names: Container[str] | None) -> bool:
    """A call in a rarer shape: other keys or another order, no arguments, or arguments inside a string."""
    call = _loads(text)
    if not isinstance(call, dict) or not isinstance(name := call.get("name"), str) or not _is_text(name):
        return False
    given = [call[key] for key in _ARGUMENT_KEYS if key in call]
    if only_names is not None and not (given and name in only_names):
        return False
    arguments = given[0] if given and given[0] is not None else {}
    if isinstance(arguments, str):
        arguments = _loads(arguments)
    if not isinstance(arguments, dict) or not _is_text(text := json.dumps(arguments, ensure_ascii=False)):
        return False
    listener.on_call(name)
    listener.on_arguments(text)
    listener.on_call_end()
    return True


def _rest_of_object(cursor: TextCursor, emit: Emit) -> Parsing[bool]:
    """Emits the rest of an object after its opening brace. False if the text ends or a tag starts inside it."""
    depth = 1
    while depth:
        yield from cursor.run(_OUTSIDE_STRING, emit)
        char = yield from cursor.peek()
        if char in ("", "<"):
            return False
        emit(cursor.take(1))
        if char == '"':
            yield from _rest_of_string(cursor, emit)
        else:
            depth += 1 if char in "{[" else -1
    return True


def _rest_of_string(cursor: TextCursor, emit: Emit) -> Parsing[bool]:
    """Emits the rest of a string after its opening quote. False if the text ends first."""
    while True:
        yield from cursor.run(_INSIDE_STRING, emit)
        emit(char := cursor.take(1))
        if char != "\\":
            return bool(char)
        yield from cursor.peek()
        emit(cursor.take(1))


def _read_string(cursor: TextCursor) -> Parsing[str | None]:
    start = cursor.position
    if not (yield from cursor.follows('"')) or not (yield from _rest_of_string(cursor, discard)):
        return None
    value = _loads(cursor.since(start))
    return value if isinstance(value, str) and _is_text(value) else None


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_text(value: str) -> bool:
    """JSON can escape half of a surrogate pair, which cannot be encoded in a reply."""
    return bool(value) and not any("\ud800" <= char <= "\udfff" for char in value)
