"""Mistral's reasoning, and its two syntaxes for calls. Older models write one list, and newer ones each call by name:

[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]
[TOOL_CALLS]name[ARGS]{...}
"""

from collections.abc import Callable

from tokenwire_frontend.formats.base import Functions, ReasoningFormat, ReplyListener, ToolFormat
from tokenwire_frontend.formats.blocks import FUNCTION_NAME, parse_blocks
from tokenwire_frontend.formats.cursor import Parsing, TextCursor
from tokenwire_frontend.formats.json_calls import parse_arguments, parse_call_object
from tokenwire_frontend.formats.lark import CallGrammarBuilder, literal

MISTRAL_THINK = ReasoningFormat(("mistral",), "[THINK]", "[/THINK]")

_CALLS, _ARGS, _CALL_ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"


class _MistralFormat(ToolFormat):
    """Parses both syntaxes. The subclasses differ in the one that their grammar forces."""

    names = ("mistral",)
    markers = (_CALLS, _ARGS, _CALL_ID)
    opening = _CALLS

    def parse(self, cursor: TextCursor, listener: ReplyListener, functions: Functions) -> Parsing[None]:
        in_list = False

        def parse_call(opening: str) -> Parsing[bool]:
            nonlocal in_list
            if opening:
                in_list = yield from cursor.follows("[")
            if opening and not in_list:
                return (yield from _parse_named_call(cursor, listener))
            if not in_list or not (opening or (yield from cursor.follows(","))):
                return False
            return (yield from parse_call_object(cursor, listener))

        return parse_blocks(cursor, listener, (_CALLS,), "]", parse_call)

    def call_id(self, digest: str) -> str:
        return digest[:9]  # Mistral's templates accept only ids of nine letters and digits


class MistralListFormat(_MistralFormat):
    signature = r"\[TOOL_CALLS\]\s*\[\s*\{"

    def fits_tokenizer(self, has_token: Callable[[str], bool]) -> bool:
        return not has_token(_ARGS)

    def grammar(self, builder: CallGrammarBuilder) -> str:
        calls = builder.repeated("call", '", "')
        return builder.after_marker(_CALLS, f'"[" {calls} "]"', builder.json_call_objects("arguments"))


class MistralNamedFormat(_MistralFormat):
    signature = r"\[TOOL_CALLS\]\s*probecall"

    def fits_tokenizer(self, has_token: Callable[[str], bool]) -> bool:
        return has_token(_ARGS)

    def grammar(self, builder: CallGrammarBuilder) -> str:
        rules = builder.json_calls({name: f"{literal(name)} {builder.marker(_ARGS)}" for name in builder.schemas})
        return builder.after_marker(_CALLS, builder.repeated("call", builder.marker(_CALLS)), rules)


def _parse_named_call(cursor: TextCursor, listener: ReplyListener) -> Parsing[bool]:
    yield from cursor.skip()
    name = yield from cursor.span(FUNCTION_NAME)
    if (yield from cursor.follows(_CALL_ID)):
        yield from cursor.span(FUNCTION_NAME)
    yield from cursor.follows(_ARGS)
    return bool(name) and (yield from parse_arguments(cursor, listener, name))
