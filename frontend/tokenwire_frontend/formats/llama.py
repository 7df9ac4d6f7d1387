"""Llama 3. The whole answer is one or more calls, separated by semicolons:

{"name": ..., "parameters": {...}}
"""

from collections.abc import Mapping
from typing import Any

from tokenwire_frontend.formats.base import ReplyListener, ToolFormat
from tokenwire_frontend.formats.cursor import WHITESPACE, Parsing, TextCursor
from tokenwire_frontend.formats.json_calls import JsonCallParser
from tokenwire_frontend.formats.lark import CallGrammarBuilder

_PYTHON_TAG = "<|python_tag|>"


class LlamaJsonFormat(ToolFormat):
    names = ("llama3_json",)
    signature = r'(^|\n|>)\s*\{\s*"name":\s*"probecall",\s*"parameters"'
    markers = (_PYTHON_TAG,)

    def parse(self, cursor: TextCursor, listener: ReplyListener, functions: Mapping[str, Any]) -> Parsing[None]:
        parser = JsonCallParser(cursor, listener)
        yield from parser.accept(_PYTHON_TAG)
        # The tag is optional, so only the name of one of the request's tools tells a call from an answer in JSON.
        while (yield from parser.json_call(only_names=functions)):
            yield from cursor.skip(WHITESPACE + ";")
            parser.consumed = []
            yield from parser.accept(_PYTHON_TAG)
        parser.give_back()

    def grammar(self, builder: CallGrammarBuilder) -> str:
        start = r"start: calls | /\s*[^{\s](?s:.*)/" if builder.or_text else "start: calls"
        calls = builder.repeated("call", '"; "')
        return "\n".join([start, f"calls: {calls}", *builder.json_call_rules("parameters")])
