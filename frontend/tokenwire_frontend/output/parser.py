"""Splits a reply into reasoning, answer and tool calls as it arrives.

Only markup and the whitespace around it is dropped. A call is announced once its name is known and its arguments have
begun. Until then its text is kept, and it comes out as ordinary text if it is malformed or cut off.
"""

import json
from typing import Any, Protocol

from tokenwire_frontend.formats.base import (
    HERMES_CLOSE,
    HERMES_OPEN,
    MISTRAL_ARGS,
    MISTRAL_CALLS,
    MISTRAL_ID,
    PYTHON_TAG,
    CallFormat,
    ReasoningMarkers,
    ReplyFormat,
)
from tokenwire_frontend.formats.cursor import WHITESPACE, Reading, TextCursor

_NEWLINES = "\r\n"
_ARGUMENT_KEYS = ("arguments", "parameters")


class ReplyListener(Protocol):
    def on_reasoning(self, text: str) -> None: ...
    def on_text(self, text: str) -> None: ...
    def on_call(self, name: str) -> None: ...
    def on_arguments(self, text: str) -> None: ...
    def on_call_end(self) -> None: ...


class ReplyParser:
    def __init__(self, markup: ReplyFormat, listener: ReplyListener) -> None:
        self._markup = markup
        self._listener = listener
        self._reader = TextCursor()
        self._kept: list[str] = []
        self._steps = self._reply()

    def push(self, text: str) -> None:
        self._reader.text += text
        next(self._steps, None)

    def end(self) -> None:
        self._reader.ended = True
        next(self._steps, None)

    def _reply(self) -> Reading[None]:
        reader, calls = self._reader, self._markup.calls
        if self._markup.reasoning:
            yield from self._reasoning(self._markup.reasoning)
        if calls is CallFormat.LLAMA:
            yield from self._bare_calls()
        elif calls:
            marker, read = (HERMES_OPEN, self._hermes) if calls is CallFormat.HERMES else (MISTRAL_CALLS, self._mistral)
            while opening := (yield from reader.until(marker, self._listener.on_text, WHITESPACE)):
                self._kept = [opening]
                if (yield from read()):
                    yield from reader.skip()
                else:
                    self._listener.on_text("".join(self._kept))
        while (yield from reader.peek()):
            self._listener.on_text(reader.take(len(reader.text)))

    def _reasoning(self, markers: ReasoningMarkers) -> Reading[None]:
        reader = self._reader
        space = yield from reader.skip()
        # Some models write the opening marker although the prompt already has it.
        if not (yield from reader.accept(markers.open)):
            reader.text = space + reader.text
            if not self._markup.reasoning_opened:
                return
        yield from reader.skip(_NEWLINES)
        yield from reader.until(markers.close, self._listener.on_reasoning, _NEWLINES)
        yield from reader.skip(_NEWLINES)

    def _hermes(self) -> Reading[bool]:
        if not (yield from self._json_call()):
            return False
        yield from self._reader.skip()
        if not (yield from self._reader.accept(HERMES_CLOSE)) and HERMES_CLOSE.startswith(self._reader.text):
            self._reader.text = ""  # the reply was cut off inside the closing tag
        return True

    def _mistral(self) -> Reading[bool]:
        if not (yield from self._next_is("[")):
            return (yield from self._named_call())
        if not (yield from self._json_call()):
            return False
        while True:
            self._kept = []
            if not (yield from self._next_is(",")):
                yield from self._next_is("]")
                return True
            if not (yield from self._json_call()):
                return False

    def _named_call(self) -> Reading[bool]:
        name = yield from self._word()
        if (yield from self._next_is(MISTRAL_ID)):
            yield from self._word()
        yield from self._next_is(MISTRAL_ARGS)
        if not name or not (yield from self._next_is("{")):
            return False
        yield from self._stream_call(name)
        self._listener.on_call_end()
        return True

    def _bare_calls(self) -> Reading[None]:
        """With no marker to go by, only a call of one of the request's tools tells itself from a JSON answer."""
        self._kept = []
        yield from self._next_is(PYTHON_TAG)
        while (yield from self._json_call(bare=True)):
            yield from self._reader.skip(WHITESPACE + ";")
            self._kept = []
            yield from self._next_is(PYTHON_TAG)
        self._listener.on_text("".join(self._kept))

    def _json_call(self, *, bare: bool = False) -> Reading[bool]:
        """Reads {"name": ..., "arguments": ...}. Arguments are streamed if they come right after the name."""
        if not (yield from self._next_is("{")):
            return False
        start = len(self._kept) - 1
        key = yield from self._string()
        if bare and key not in ("name", "type", *_ARGUMENT_KEYS):
            return False
        if key == "name" and (yield from self._next_is(":")) and (name := (yield from self._string())):
            if bare and name not in self._markup.tool_names:
                return False
            if (
                (yield from self._next_is(","))
                and (yield from self._string()) in _ARGUMENT_KEYS
                and (yield from self._next_is(":"))
                and (yield from self._next_is("{"))
            ):
                if (yield from self._stream_call(name)):
                    yield from self._reader.json_rest(lambda _: None)
                self._listener.on_call_end()
                return True
        return (yield from self._reader.json_rest(self._kept.append)) and self._whole_call(start, bare)

    def _stream_call(self, name: str) -> Reading[bool]:
        self._listener.on_call(name)
        self._listener.on_arguments("{")
        return (yield from self._reader.json_rest(self._listener.on_arguments))

    def _whole_call(self, start: int, bare: bool) -> bool:
        """A call in a rarer shape: other keys or another order, no arguments, or arguments inside a string."""
        call = _parse("".join(self._kept[start:]))
        if not isinstance(call, dict) or not isinstance(name := call.get("name"), str) or not _is_text(name):
            return False
        given = [call[key] for key in _ARGUMENT_KEYS if key in call]
        if bare and not (given and name in self._markup.tool_names):
            return False
        arguments = given[0] if given and given[0] is not None else {}
        if isinstance(arguments, str):
            arguments = _parse(arguments)
        if not isinstance(arguments, dict) or not _is_text(text := json.dumps(arguments, ensure_ascii=False)):
            return False
        self._listener.on_call(name)
        self._listener.on_arguments(text)
        self._listener.on_call_end()
        return True

    def _next_is(self, marker: str) -> Reading[bool]:
        self._kept.append((yield from self._reader.skip()))
        if found := (yield from self._reader.accept(marker)):
            self._kept.append(marker)
        return found

    def _word(self) -> Reading[str]:
        self._kept.append((yield from self._reader.span(lambda char: char.isalnum() or char in "_-.:/")))
        return self._kept[-1]

    def _string(self) -> Reading[str | None]:
        self._kept.append((yield from self._reader.skip()))
        start = len(self._kept)
        if (yield from self._reader.peek()) != '"' or not (yield from self._reader.json_string(self._kept.append)):
            return None
        value = _parse("".join(self._kept[start:]))
        return value if isinstance(value, str) and _is_text(value) else None


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_text(value: str) -> bool:
    """JSON can escape half of a surrogate pair, which no reply can carry."""
    return bool(value) and not any("\ud800" <= char <= "\udfff" for char in value)
