"""Gemma 4. Its reasoning is in a channel named `thought`, and each call is

<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:[1,true],KEY:{KEY:2.5}}<tool_call|>

Keys are bare, and a string has no escapes. The template sorts keys, so the grammar does too.
"""

import re

from tokenwire_frontend.formats.base import Functions, ReasoningFormat, ReplyListener, ToolFormat
from tokenwire_frontend.formats.blocks import FUNCTION_NAME, parse_blocks
from tokenwire_frontend.formats.cursor import Emit, Parsing, TextCursor
from tokenwire_frontend.formats.lark import CallGrammarBuilder, literal
from tokenwire_frontend.formats.literals import LiteralReader, as_string_content, json_string, scalar_as_json
from tokenwire_frontend.formats.value_grammar import Notation, ValueGrammar

GEMMA4_THOUGHT = ReasoningFormat(("gemma4",), "<|channel>", "<channel|>", label="thought\n")

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_BARE_KEY = re.compile(r"[^:,{}<]*")
_BARE_VALUE = re.compile(r"[^,{}\[\]<]*")


class Gemma4Format(ToolFormat):
    arguments_are_json = False
    names = ("gemma4",)
    signature = re.escape(f"{_OPEN}call:")
    markers = (_OPEN, _CLOSE, _QUOTE)
    opening = _OPEN

    def parse(self, cursor: TextCursor, listener: ReplyListener, functions: Functions) -> Parsing[None]:
        return parse_blocks(cursor, listener, (_OPEN,), _CLOSE, lambda _: _parse_call(cursor, listener))

    def grammar(self, builder: CallGrammarBuilder) -> str:
        notation = Notation(self.constants, comma=",", key_open="", key_close=":", sorted_keys=True, quote=_QUOTE)
        values = ValueGrammar(builder, notation)
        comma = literal(notation.comma)
        named = [
            f"{literal(f'call:{name}{{')} {values.arguments(name, values.member, comma)}" for name in builder.schemas
        ]
        call = f'call: ({" | ".join(named)}) "}}" {builder.marker(_CLOSE)}'
        return builder.after_marker(_OPEN, builder.repeated("call", builder.marker(_OPEN)), [call, *values.rules])


def _parse_call(cursor: TextCursor, listener: ReplyListener) -> Parsing[bool]:
    if not (yield from cursor.follows("call:")):
        return False
    name = yield from cursor.span(FUNCTION_NAME)
    if not name or not (yield from cursor.ahead("{")):
        return False
    listener.on_call(name)
    yield from _GemmaReader(cursor, listener.on_arguments).value()
    listener.on_call_end()
    return True


class _GemmaReader(LiteralReader):
    """Also takes what the models sometimes write instead: strings in ordinary quotes or in none, and quoted keys."""

    def _key_text(self) -> Parsing[str | None]:
        if (yield from self._cursor.accept(_QUOTE)):
            parts: list[str] = []
            return "".join(parts) if (yield from self._rest_of_string(parts.append, ":")) else None
        if (text := (yield from self._string())) is not None:
            return text
        return (yield from self._cursor.span(_BARE_KEY)).strip() or None

    def _atom(self) -> Parsing[bool]:
        cursor, start = self._cursor, self._cursor.position
        if (yield from cursor.accept(_QUOTE)):
            self._emit('"')
            complete = yield from self._rest_of_string(as_string_content(self._emit), ",]}")
            self._emit('"' if complete else "")
            return complete
        if (text := (yield from self._string())) is not None:
            self._emit(json_string(text))
            return True
        word = (yield from cursor.span(_BARE_VALUE)).strip()
        if not word or not (yield from cursor.peek()):
            cursor.move_to(start)
            return False
        self._emit(scalar_as_json(word) or json_string(word))
        return True

    def _rest_of_string(self, emit: Emit, delimiters: str) -> Parsing[bool]:
        """A quote ends the string only if one of `delimiters` follows it, or the reply ends."""
        cursor = self._cursor
        while (yield from cursor.until((_QUOTE,), emit)):
            start = cursor.position
            yield from cursor.follows(_QUOTE, "")
            if (yield from cursor.peek()) in delimiters:
                return True
            emit(cursor.since(start))
        return False
