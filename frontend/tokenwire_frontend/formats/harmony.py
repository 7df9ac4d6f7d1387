"""Harmony, the format of gpt-oss. A reply is a run of messages, each on a channel:

<|channel|>analysis<|message|>REASONING<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>
<|start|>assistant<|channel|>final<|message|>ANSWER<|return|>

The prompt has the first `<|start|>assistant`. The recipient may also come before the channel, as templates write it.
The `openai-harmony` package is not used: it downloads a vocabulary at run time, and raises at malformed output.
"""

from collections.abc import Container
from dataclasses import dataclass

from tokenwire_frontend.formats.base import Functions, ReasoningFormat, ReplyFormat, ReplyListener, ToolFormat
from tokenwire_frontend.formats.blocks import FUNCTION_NAME
from tokenwire_frontend.formats.cursor import Parsing, TextCursor
from tokenwire_frontend.formats.json_calls import parse_arguments
from tokenwire_frontend.formats.lark import CallGrammarBuilder, literal, text_without

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END, _CALL, _RETURN = "<|end|>", "<|call|>", "<|return|>"
_ENDINGS = (_END, _CALL, _RETURN)
_BODY_STOPS = (*_ENDINGS, _START, _CHANNEL)
_MARKERS = (*_BODY_STOPS, _CONSTRAIN, _MESSAGE)
_NAMESPACE = "functions."


@dataclass(frozen=True)
class _Header:
    channel: str
    recipient: str


class HarmonyChannels(ReasoningFormat):
    """Reads messages up to the first that has a recipient, which is left to `HarmonyFormat`."""

    @property
    def markers(self) -> tuple[str, ...]:
        return _MARKERS

    def is_used_by(self, template_text: str) -> bool:
        return f"{_CHANNEL}analysis" in template_text

    def parse(self, cursor: TextCursor, listener: ReplyListener, reply: ReplyFormat) -> Parsing[None]:
        if reply.reasoning_opened:
            yield from _parse_body(cursor, listener, "analysis")
        yield from _parse_messages(cursor, listener, None)

    def frame(self, builder: CallGrammarBuilder, calls: str | None) -> str:
        answer = f"thought? {builder.marker(f'{_CHANNEL}final{_MESSAGE}')} answer"
        start = [f"start: {answer} | calls", f"calls: %lark {{\n{calls}\n}}"] if calls else [f"start: {answer}"]
        return "\n".join([*start, *_message_rules(builder)])


HARMONY_CHANNELS = HarmonyChannels(("openai_gptoss",), f"{_CHANNEL}analysis{_MESSAGE}", _END)


class HarmonyFormat(ToolFormat):
    names = ("openai",)
    signature = r"to=functions\.probecall"
    markers = _MARKERS
    includes_reasoning = True

    def parse(self, cursor: TextCursor, listener: ReplyListener, functions: Functions) -> Parsing[None]:
        return _parse_messages(cursor, listener, functions)

    def grammar(self, builder: CallGrammarBuilder) -> str:
        """One call, since <|call|> ends a reply. Its header is as the models write it, or as their template does."""
        marker = builder.marker
        heads = {}
        for name in builder.schemas:
            recipient = literal(f" to={_NAMESPACE}{name}")
            heads[name] = f"(commentary {recipient} | {recipient} commentary) content_type {marker(_MESSAGE)}"
        rules = [
            f"commentary: {marker(f'{_CHANNEL}commentary')}",
            f'content_type: " json" | {marker(f" {_CONSTRAIN}json")}',
            *builder.json_calls(heads, f"({marker(_CALL)})?"),
            *_message_rules(builder),
        ]
        if not builder.or_text:
            return "\n".join(["start: thought? call", *rules])
        preamble = f"commentary {marker(_MESSAGE)} next_message"
        return "\n".join(
            [f"start: thought? (({preamble})? call | {marker(f'{_CHANNEL}final{_MESSAGE}')} BODY)", *rules]
        )


def _message_rules(builder: CallGrammarBuilder) -> list[str]:
    """Defines `thought` as a message of reasoning, up to where the next message's header goes on."""
    terminal, rest = builder.text_then("BODY", f"{_END}{_START}assistant")
    return [
        f"thought: {builder.marker(HARMONY_CHANNELS.open)} next_message",
        f"next_message: WHOLE_BODY {rest}",
        f"WHOLE_BODY: {terminal}",
        f"BODY: {text_without(*_BODY_STOPS)}",
    ]


def _parse_messages(cursor: TextCursor, listener: ReplyListener, functions: Container[str] | None) -> Parsing[None]:
    """With no `functions`, stops before a message that has a recipient."""
    while (yield from cursor.peek()):
        start = cursor.position
        header = yield from _parse_header(cursor)
        if header and header.recipient:
            if functions is None:
                cursor.move_to(start)
                return
            name = header.recipient.removeprefix(_NAMESPACE)
            is_function = name in functions or (name and name != header.recipient)
            if is_function and (yield from parse_arguments(cursor, listener, name)):
                yield from cursor.skip()
                yield from _parse_body(cursor, listener, "final")
                continue
        if header is None or header.recipient:
            listener.on_text(cursor.since(start))
            yield from _parse_body(cursor, listener, "final")
        else:
            yield from _parse_body(cursor, listener, header.channel)


def _parse_header(cursor: TextCursor) -> Parsing[_Header | None]:
    """Consumes up to <|message|>, or as far as the text can be a header."""
    start = cursor.position
    if (yield from cursor.follows(_START)):
        yield from cursor.follows("assistant", or_end=True)
    channel = recipient = ""
    while not (yield from cursor.follows(_MESSAGE)):
        if (yield from cursor.follows(_CHANNEL)):
            channel = (yield from cursor.span(FUNCTION_NAME)) or channel
        elif (yield from cursor.follows("to=")):
            recipient = yield from cursor.span(FUNCTION_NAME)
        elif (yield from cursor.follows(_CONSTRAIN, "")):
            yield from cursor.span(FUNCTION_NAME)
        elif not (channel or recipient) or not (yield from _content_type(cursor)):
            # A header that was cut off before it named a recipient has nothing in it but markup.
            only_markup = cursor.since(start).lstrip().startswith("<") and not recipient
            return _Header(channel, "") if only_markup and not (yield from cursor.peek()) and cursor.cut_off else None
    return _Header(channel, "" if recipient in ("assistant", "user", "all") else recipient)


def _content_type(cursor: TextCursor) -> Parsing[bool]:
    return (yield from cursor.follows("json")) or (yield from cursor.follows("code"))


def _parse_body(cursor: TextCursor, listener: ReplyListener, channel: str) -> Parsing[None]:
    stop = yield from cursor.until(_BODY_STOPS, listener.on_reasoning if channel == "analysis" else listener.on_text)
    if stop in _ENDINGS:
        yield from cursor.follows(stop)
