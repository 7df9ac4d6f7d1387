"""Calls written as Python. For Llama 3.2, Llama 4 and ToolACE, the whole answer is one list:

[NAME(KEY="TEXT", KEY=[1, True]), NAME()]

LFM2 puts that list between markers, and OLMo 3 puts one call on each line between tags. Ordinary text can start like
a call, so a call is announced only once it is complete.
"""

import json
import re

from tokenwire_frontend.formats.argument_types import ArgumentTypes
from tokenwire_frontend.formats.base import Functions, ReplyListener, ToolFormat
from tokenwire_frontend.formats.blocks import FUNCTION_NAME, parse_blocks
from tokenwire_frontend.formats.cursor import Parsing, TextCursor
from tokenwire_frontend.formats.lark import ANY_TEXT, CallGrammarBuilder, literal
from tokenwire_frontend.formats.literals import PYTHON_CONSTANTS, LiteralReader, json_string
from tokenwire_frontend.formats.value_grammar import Notation, Schema, ValueGrammar

_KEY = re.compile(r"""[^=,()\[\]{}"'<\n]*""")


class _PythonCallFormat(ToolFormat):
    arguments_are_json = False
    constants = PYTHON_CONSTANTS

    def _call_rules(self, builder: CallGrammarBuilder) -> list[str]:
        values = ValueGrammar(builder, Notation(self.constants, single_quotes=True))

        def member(key: str, schema: Schema) -> str:
            return f'{key} "=" {values.value(schema)}'

        comma = literal(", ")
        named = [f"{literal(f'{name}(')} {values.arguments(name, member, comma)}" for name in builder.schemas]
        return [f'call: ({" | ".join(named)}) ")"', *values.rules]


class PythonicFormat(_PythonCallFormat):
    names = ("pythonic", "llama4_pythonic")
    signature = r"\[\s*probecall\("
    markers = ("<|python_start|>", "<|python_end|>", "<|python_tag|>")

    def parse(self, cursor: TextCursor, listener: ReplyListener, functions: Functions) -> Parsing[None]:
        opening, closing, tag = self.markers
        start = cursor.position
        if not (yield from cursor.follows(opening)):
            yield from cursor.follows(tag)
        parser = _PythonCallParser(cursor, listener, functions, known_only=True)
        if (yield from cursor.follows("[")):
            while (yield from parser.call()):
                closed = yield from cursor.follows("]", or_end=True)
                start = cursor.position
                if closed:
                    yield from cursor.follows(closing, or_end=True)
                    yield from cursor.skip()
                    return
        listener.on_text(cursor.since(start))

    def grammar(self, builder: CallGrammarBuilder) -> str:
        marked = " | ".join(map(literal, self.markers))
        text = rf"TEXT: /\s*[^\[\s](?s:.*)/ & ~(/\s*/ ({marked}) {ANY_TEXT})"
        start = ["start: calls | TEXT", text] if builder.or_text else ["start: calls"]
        calls = builder.repeated("call", '", "')
        return "\n".join([*start, f'calls: "[" {calls} "]"', *self._call_rules(builder)])


class _MarkedPythonFormat(_PythonCallFormat):
    """Calls between an opening and a closing marker, anywhere in the answer."""

    closing: str
    brackets = ("", "")
    separator: str

    def parse(self, cursor: TextCursor, listener: ReplyListener, functions: Functions) -> Parsing[None]:
        parser = _PythonCallParser(cursor, listener, functions, known_only=False)

        def parse_call(opened: str) -> Parsing[bool]:
            if opened:
                yield from cursor.follows("[")
            found = yield from parser.call()
            if found:
                yield from cursor.follows("]")
            return found

        return parse_blocks(cursor, listener, (self.opening,), self.closing, parse_call)

    def grammar(self, builder: CallGrammarBuilder) -> str:
        before, after = self.brackets
        calls = builder.repeated("call", literal(self.separator))
        block = f"{builder.marker(before)} {calls} {builder.marker(after + self.closing)}"
        return builder.after_marker(self.opening, block, self._call_rules(builder))


class Lfm2Format(_MarkedPythonFormat):
    names = ("lfm2",)
    signature = r"<\|tool_call_start\|>\s*\[\s*probecall\(|<\|tool_list_start\|>"
    opening, closing = markers = "<|tool_call_start|>", "<|tool_call_end|>"
    brackets = ("[", "]")
    separator = ", "


class Olmo3Format(_MarkedPythonFormat):
    names = ("olmo3",)
    signature = r"<function_calls>\s*probecall\("
    opening, closing = markers = "<function_calls>", "</function_calls>"
    separator = "\n"


class _PythonCallParser:
    def __init__(self, cursor: TextCursor, listener: ReplyListener, functions: Functions, *, known_only: bool) -> None:
        """`known_only` takes only the request's functions, where no marker says that a call is meant."""
        self._cursor = cursor
        self._listener = listener
        self._only_names = functions if known_only else None
        self._types = ArgumentTypes(functions)

    def call(self) -> Parsing[bool]:
        """Consumes a call and the comma after it."""
        cursor = self._cursor
        yield from cursor.skip()
        name = yield from cursor.span(FUNCTION_NAME)
        if not name or (self._only_names is not None and name not in self._only_names):
            return False
        if not (yield from cursor.follows("(")):
            return False
        members = []
        while not (yield from cursor.follows(")")):
            member = yield from self._member(name)
            if member is None or not ((yield from cursor.follows(",")) or (yield from cursor.ahead(")"))):
                return False
            members.append(member)
        self._listener.on_call(name)
        self._listener.on_arguments(f"{{{', '.join(members)}}}")
        self._listener.on_call_end()
        yield from cursor.follows(",")
        return True

    def _member(self, function: str) -> Parsing[str | None]:
        cursor, parts = self._cursor, list[str]()
        yield from cursor.skip()
        key = (yield from cursor.span(_KEY)).strip()
        if (
            not key
            or not (yield from cursor.accept("="))
            or not (yield from LiteralReader(cursor, parts.append).value())
        ):
            return None
        value, kind = "".join(parts), self._types.of(function, key)
        if value.startswith('"') and "string" not in kind.types:
            value = kind.to_json(json.loads(value))  # Llama 4's template puts every value in quotes
        return f"{json_string(key)}: {value}"
