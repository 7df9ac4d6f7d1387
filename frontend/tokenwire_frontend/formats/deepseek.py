"""DeepSeek V3, R1 and V3.1. All calls are between <｜tool▁calls▁begin｜> and <｜tool▁calls▁end｜>.
In V3 and R1 a call is

<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME
```json
{...}
```<｜tool▁call▁end｜>

and in V3.1 it is <｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{...}<｜tool▁call▁end｜>.
"""

from tokenwire_frontend.formats.base import Functions, ReplyListener, ToolFormat
from tokenwire_frontend.formats.blocks import FUNCTION_NAME, parse_blocks
from tokenwire_frontend.formats.cursor import Parsing, TextCursor
from tokenwire_frontend.formats.json_calls import parse_arguments
from tokenwire_frontend.formats.lark import CallGrammarBuilder, literal

_BLOCK_OPEN, _BLOCK_CLOSE = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL_OPEN, _SEPARATOR, _CALL_CLOSE = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_FENCE = "```"


class _DeepSeekFormat(ToolFormat):
    """Parses both syntaxes. The subclasses differ in the one that their grammar forces."""

    markers = (_BLOCK_OPEN, _BLOCK_CLOSE, _CALL_OPEN, _SEPARATOR, _CALL_CLOSE)
    opening = _BLOCK_OPEN

    def parse(self, cursor: TextCursor, listener: ReplyListener, functions: Functions) -> Parsing[None]:
        return parse_blocks(cursor, listener, (_BLOCK_OPEN,), _BLOCK_CLOSE, lambda _: _parse_call(cursor, listener))


class DeepSeekV3Format(_DeepSeekFormat):
    names = ("deepseek_v3",)
    signature = f"{_SEPARATOR}probecall"

    def grammar(self, builder: CallGrammarBuilder) -> str:
        heads = {name: literal(f"{name}\n{_FENCE}json\n") for name in builder.schemas}
        rules = builder.json_calls(heads, builder.marker(f"\n{_FENCE}{_CALL_CLOSE}"))
        calls = builder.repeated(f"{builder.marker(f'{_CALL_OPEN}function{_SEPARATOR}')} call", r'"\n"')
        return builder.after_marker(_BLOCK_OPEN, f"{calls} {builder.marker(_BLOCK_CLOSE)}", rules)


class DeepSeekV31Format(_DeepSeekFormat):
    names = ("deepseek_v31",)
    signature = f"probecall{_SEPARATOR}"

    def grammar(self, builder: CallGrammarBuilder) -> str:
        heads = {name: f"{literal(name)} {builder.marker(_SEPARATOR)}" for name in builder.schemas}
        rules = builder.json_calls(heads, builder.marker(_CALL_CLOSE))
        calls = builder.repeated(f"{builder.marker(_CALL_OPEN)} call", "")
        return builder.after_marker(_BLOCK_OPEN, f"{calls} {builder.marker(_BLOCK_CLOSE)}", rules)


def _parse_call(cursor: TextCursor, listener: ReplyListener) -> Parsing[bool]:
    if not (yield from cursor.follows(_CALL_OPEN, "")):
        return False
    name = yield from cursor.span(FUNCTION_NAME)
    if not (yield from cursor.follows(_SEPARATOR, "")):
        return False
    if name == "function":
        name = (yield from cursor.span(FUNCTION_NAME)) or name
    if fenced := (yield from cursor.follows(_FENCE)):
        yield from cursor.accept("json")
    if not name or not (yield from parse_arguments(cursor, listener, name)):
        return False
    if fenced:
        yield from cursor.follows(_FENCE, or_end=True)
    yield from cursor.follows(_CALL_CLOSE, or_end=True)
    return True
