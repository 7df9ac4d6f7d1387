"""Llama 3. The whole answer is one or more calls, separated by semicolons:

{"name": ..., "parameters": {...}}
"""

import re

from tokenwire_frontend.formats.base import Functions, ReplyListener, ToolFormat
from tokenwire_frontend.formats.cursor import WHITESPACE, Parsing, TextCursor, discard
from tokenwire_frontend.formats.json_calls import parse_call_object
from tokenwire_frontend.formats.lark import CallGrammarBuilder

_PYTHON_TAG = "<|python_tag|>"
_BETWEEN_CALLS = re.compile(f"[;{WHITESPACE}]*")


class LlamaJsonFormat(ToolFormat):
    names = ("llama3_json", "llama4_json")
    signature = r'(^|\n|>)\s*\{\s*"name":\s*"probecall",\s*"parameters"'
    markers = (_PYTHON_TAG,)

    def parse(self, cursor: TextCursor, listener: ReplyListener, functions: Functions) -> Parsing[None]:
        start = cursor.position
        yield from cursor.follows(_PYTHON_TAG)
        # The tag is optional, so only the name of one of the request's tools tells a call from an answer in JSON.
        while (yield from parse_call_object(cursor, listener, only_names=functions)):
            yield from cursor.run(_BETWEEN_CALLS, discard)
            start = cursor.position
            yield from cursor.follows(_PYTHON_TAG)
        listener.on_text(cursor.since(start))

    def grammar(self, builder: CallGrammarBuilder) -> str:
        start = r"start: calls | /\s*[^{\s](?s:.*)/" if builder.or_text else "start: calls"
        calls = builder.repeated("call", '"; "')
        return "\n".join([start, f"calls: {calls}", *builder.json_call_objects("parameters")])
