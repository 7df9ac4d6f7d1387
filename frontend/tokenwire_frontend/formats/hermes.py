"""Hermes, which Qwen 2.5, Qwen 3 and Granite also use. Each call is

<tool_call>{"name": ..., "arguments": {...}}</tool_call>
"""

from tokenwire_frontend.formats.base import Functions, ReplyListener, ToolFormat
from tokenwire_frontend.formats.blocks import parse_blocks
from tokenwire_frontend.formats.cursor import Parsing, TextCursor
from tokenwire_frontend.formats.json_calls import parse_call_object
from tokenwire_frontend.formats.lark import CallGrammarBuilder, literal

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class HermesFormat(ToolFormat):
    names = ("hermes", "granite4")
    signature = r'<tool_call>\s*\{\s*"(name|arguments)"'
    markers = (_OPEN, _CLOSE)
    opening = _OPEN

    def parse(self, cursor: TextCursor, listener: ReplyListener, functions: Functions) -> Parsing[None]:
        return parse_blocks(cursor, listener, (_OPEN,), _CLOSE, lambda _: parse_call_object(cursor, listener))

    def grammar(self, builder: CallGrammarBuilder) -> str:
        calls = builder.repeated(rf'"\n" call "\n" {builder.marker(_CLOSE)}', rf'"\n" {builder.marker(_OPEN)}')
        return builder.after_marker(_OPEN, calls, builder.json_call_objects("arguments"))

    def call_as_content(self, name: str, arguments: str) -> str:
        return f'{_OPEN}\n{{"name": {literal(name)}, "arguments": {arguments}}}\n{_CLOSE}'
