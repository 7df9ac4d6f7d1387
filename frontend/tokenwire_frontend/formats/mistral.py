"""Mistral's reasoning, and its two syntaxes for calls. Older models write one list, and newer ones each call by name:

[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]
[TOOL_CALLS]name[ARGS]{...}
"""

from collections.abc import Callable, Mapping
from typing import Any

from tokenwire_frontend.formats.base import ReasoningFormat, ReplyListener, ToolFormat
from tokenwire_frontend.formats.cursor import Parsing, TextCursor
from tokenwire_frontend.formats.json_calls import JsonCallParser
from tokenwire_frontend.formats.lark import CallGrammarBuilder, literal

MISTRAL_THINK = ReasoningFormat(("mistral",), "[THINK]", "[/THINK]")

_CALLS, _ARGS, _CALL_ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"


class _MistralFormat(ToolFormat):
    """Parses both syntaxes. The subclasses differ in the one that their grammar forces."""

    names = ("mistral",)
    markers = (_CALLS, _ARGS, _CALL_ID)

    def parse(self, cursor: TextCursor, listener: ReplyListener, functions: Mapping[str, Any]) -> Parsing[None]:
        return JsonCallParser(cursor, listener).calls_after(_CALLS, _parse_calls)

    def call_id(self, digest: str, name: str, index: int) -> str:
        return digest[:9]  # Mistral's templates accept only ids of nine letters and digits


class MistralListFormat(_MistralFormat):
    signature = r"\[TOOL_CALLS\]\s*\[\s*\{"

    def fits_tokenizer(self, has_token: Callable[[str], bool]) -> bool:
        return not has_token(_ARGS)

    def grammar(self, builder: CallGrammarBuilder) -> str:
        calls = builder.repeated("call", '", "')
        return builder.after_marker(_CALLS, f'"[" {calls} "]"', builder.json_call_rules("arguments"))


class MistralNamedFormat(_MistralFormat):
    signature = r"\[TOOL_CALLS\]\s*probecall"

    def fits_tokenizer(self, has_token: Callable[[str], bool]) -> bool:
        return has_token(_ARGS)

    def grammar(self, builder: CallGrammarBuilder) -> str:
        names, rules = builder.json_arguments()
        call = " | ".join(f"{literal(function)} {builder.marker(_ARGS)} {rule}" for function, rule in names.items())
        return builder.after_marker(_CALLS, builder.repeated("call", builder.marker(_CALLS)), [*rules, f"call: {call}"])


def _parse_calls(parser: JsonCallParser) -> Parsing[bool]:
    if not (yield from parser.accept("[")):
        return (yield from _parse_named_call(parser))
    while (yield from parser.json_call()):
        parser.consumed = []
        if not (yield from parser.accept(",")):
            yield from parser.accept("]")
            return True
    return False


def _parse_named_call(parser: JsonCallParser) -> Parsing[bool]:
    name = yield from parser.word()
    if (yield from parser.accept(_CALL_ID)):
        yield from parser.word()
    yield from parser.accept(_ARGS)
    if not name or not (yield from parser.accept("{")):
        return False
    yield from parser.stream_arguments(name)
    parser.listener.on_call_end()
    return True
