"""Parsing that the formats with JSON arguments share.

A call is announced once its name is known and its arguments have begun. Until then its text is kept, so that it can
come out as ordinary text if it is malformed or cut off. Only markup and the whitespace around it is dropped.
"""

import json
from collections.abc import Callable, Container
from typing import Any

from tokenwire_frontend.formats.base import ReplyListener
from tokenwire_frontend.formats.cursor import WHITESPACE, Parsing, TextCursor

_ARGUMENT_KEYS = ("arguments", "parameters")


class JsonCallParser:
    def __init__(self, cursor: TextCursor, listener: ReplyListener) -> None:
        self.cursor = cursor
        self.listener = listener
        self.consumed: list[str] = []
        """The text of the call that is being parsed, to give back if it turns out not to be one."""

    def give_back(self) -> None:
        self.listener.on_text("".join(self.consumed))

    def calls_after(self, marker: str, parse_call: Callable[["JsonCallParser"], Parsing[bool]]) -> Parsing[None]:
        """Parses the rest of the reply: text, with `parse_call` after each `marker`. That returns False for no call."""
        while opening := (yield from self.cursor.until(marker, self.listener.on_text, WHITESPACE)):
            self.consumed = [opening]
            if (yield from parse_call(self)):
                yield from self.cursor.skip()
            else:
                self.give_back()

    def json_call(self, only_names: Container[str] | None = None) -> Parsing[bool]:
        """Parses {"name": ..., "arguments": ...}. Arguments are streamed if they come right after the name.

        With `only_names`, an object is a call only if it has arguments and one of those names.
        """
        if not (yield from self.accept("{")):
            return False
        start = len(self.consumed) - 1
        key = yield from self._string()
        if only_names is not None and key not in ("name", "type", *_ARGUMENT_KEYS):
            return False
        if key == "name" and (yield from self.accept(":")) and (name := (yield from self._string())):
            if only_names is not None and name not in only_names:
                return False
            if (
                (yield from self.accept(","))
                and (yield from self._string()) in _ARGUMENT_KEYS
                and (yield from self.accept(":"))
                and (yield from self.accept("{"))
            ):
                if (yield from self.stream_arguments(name)):
                    yield from self.cursor.json_rest(lambda _: None)
                self.listener.on_call_end()
                return True
        return (yield from self.cursor.json_rest(self.consumed.append)) and self._whole_call(start, only_names)

    def stream_arguments(self, name: str) -> Parsing[bool]:
        """Announces a call whose arguments' opening brace has been consumed. False if they are cut off."""
        self.listener.on_call(name)
        self.listener.on_arguments("{")
        return (yield from self.cursor.json_rest(self.listener.on_arguments))

    def accept(self, marker: str) -> Parsing[bool]:
        """Consumes whitespace, and then `marker` if it comes next."""
        self.consumed.append((yield from self.cursor.skip()))
        if found := (yield from self.cursor.accept(marker)):
            self.consumed.append(marker)
        return found

    def word(self) -> Parsing[str]:
        """Consumes a function's name or a call's id."""
        self.consumed.append((yield from self.cursor.span(lambda char: char.isalnum() or char in "_-.:/")))
        return self.consumed[-1]

    def _whole_call(self, start: int, only_names: Container[str] | None) -> bool:
        """A call in a rarer shape: other keys or another order, no arguments, or arguments inside a string."""
        call = _loads("".join(self.consumed[start:]))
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
        self.listener.on_call(name)
        self.listener.on_arguments(text)
        self.listener.on_call_end()
        return True

    def _string(self) -> Parsing[str | None]:
        self.consumed.append((yield from self.cursor.skip()))
        start = len(self.consumed)
        if (yield from self.cursor.peek()) != '"' or not (yield from self.cursor.json_string(self.consumed.append)):
            return None
        value = _loads("".join(self.consumed[start:]))
        return value if isinstance(value, str) and _is_text(value) else None


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_text(value: str) -> bool:
    """JSON can escape half of a surrogate pair, which cannot be encoded in a reply."""
    return bool(value) and not any("\ud800" <= char <= "\udfff" for char in value)
