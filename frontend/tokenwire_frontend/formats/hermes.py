"""Hermes, which Qwen 2.5, Qwen 3 and Granite also use. Each call is

<tool_call>{"name": ..., "arguments": {...}}</tool_call>
"""

from collections.abc import Mapping
from typing import Any

from tokenwire_frontend.formats.base import ReplyListener, ToolFormat
from tokenwire_frontend.formats.cursor import Parsing, TextCursor
from tokenwire_frontend.formats.json_calls import JsonCallParser
from tokenwire_frontend.formats.lark import CallGrammarBuilder, literal

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class HermesFormat(ToolFormat):
    names = ("hermes",)
    signature = r'<tool_call>\s*\{\s*"(name|arguments)"'
    markers = (_OPEN, _CLOSE)

    def parse(self, cursor: TextCursor, listener: ReplyListener, functions: Mapping[str, Any]) -> Parsing[None]:
        return JsonCallParser(cursor, listener).calls_after(_OPEN, _parse_call)

    def grammar(self, builder: CallGrammarBuilder) -> str:
        calls = builder.repeated(rf'"\n" call "\n" {builder.marker(_CLOSE)}', rf'"\n" {builder.marker(_OPEN)}')
        return builder.after_marker(_OPEN, calls, builder.json_call_rules("arguments"))

    def call_as_content(self, name: str, arguments: str) -> str:
        return f'{_OPEN}\n{{"name": {literal(name)}, "arguments": {arguments}}}\n{_CLOSE}'


def _parse_call(parser: JsonCallParser) -> Parsing[bool]:
    if not (yield from parser.json_call()):
        return False
    cursor = parser.cursor
    yield from cursor.skip()
    if not (yield from cursor.accept(_CLOSE)) and _CLOSE.startswith(cursor.text):
        cursor.text = ""  # the reply was cut off inside the closing tag
    return True
