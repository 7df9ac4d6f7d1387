"""Kimi K2. All calls are between <|tool_calls_section_begin|> and <|tool_calls_section_end|>, and each is

<|tool_call_begin|>functions.NAME:NUMBER<|tool_call_argument_begin|>{...}<|tool_call_end|>

`functions.NAME:NUMBER` is the call's id. The template prints a call's id and not its name, so replies keep that id.
"""

import re

from tokenwire_frontend.formats.base import Functions, ReplyListener, ToolFormat
from tokenwire_frontend.formats.blocks import FUNCTION_NAME, parse_blocks
from tokenwire_frontend.formats.cursor import Parsing, TextCursor
from tokenwire_frontend.formats.json_calls import parse_arguments
from tokenwire_frontend.formats.lark import CallGrammarBuilder, literal

_BLOCK_OPEN, _BLOCK_CLOSE = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL_OPEN, _ARGUMENTS, _CALL_CLOSE = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_NAMESPACE = "functions."
_NUMBERED = re.compile(r"(.+):([0-9]{1,9})")


class KimiFormat(ToolFormat):
    names = ("kimi_k2",)
    signature = re.escape(_ARGUMENTS)
    markers = (_BLOCK_OPEN, _BLOCK_CLOSE, _CALL_OPEN, _ARGUMENTS, _CALL_CLOSE)
    opening = _BLOCK_OPEN

    def parse(self, cursor: TextCursor, listener: ReplyListener, functions: Functions) -> Parsing[None]:
        ids: set[str] = set()
        highest = -1

        def parse_call(_: str) -> Parsing[bool]:
            nonlocal highest
            if not (yield from cursor.follows(_CALL_OPEN, "")):
                return False
            written = (yield from cursor.span(FUNCTION_NAME)).removeprefix(_NAMESPACE)
            numbered = _NUMBERED.fullmatch(written)
            if not (numbered or written in functions) or not (yield from cursor.follows(_ARGUMENTS)):
                return False
            name = numbered[1] if numbered else written
            # Clients match results to calls by id, so a call with no number, or a repeated one, gets the next.
            number = int(numbered[2]) if numbered and f"{name}:{int(numbered[2])}" not in ids else highest + 1
            highest = max(highest, number)
            ids.add(f"{name}:{number}")
            if not (yield from parse_arguments(cursor, listener, name, f"{_NAMESPACE}{name}:{number}")):
                return False
            yield from cursor.follows(_CALL_CLOSE, or_end=True)
            return True

        return parse_blocks(cursor, listener, (_BLOCK_OPEN,), _BLOCK_CLOSE, parse_call)

    def grammar(self, builder: CallGrammarBuilder) -> str:
        heads = {
            name: f"{literal(f'{_NAMESPACE}{name}:')} NUMBER {builder.marker(_ARGUMENTS)}" for name in builder.schemas
        }
        rules = [*builder.json_calls(heads, builder.marker(_CALL_CLOSE)), "NUMBER: /0|[1-9][0-9]{0,4}/"]
        calls = builder.repeated(f"{builder.marker(_CALL_OPEN)} call", "")
        return builder.after_marker(_BLOCK_OPEN, f"{calls} {builder.marker(_BLOCK_CLOSE)}", rules)

    def id_with_name(self, id: str, name: str, index: int) -> str:
        head = f"{_NAMESPACE}{name}:"
        return id if id.startswith(head) else f"{head}{index}"
