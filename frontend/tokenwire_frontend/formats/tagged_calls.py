"""Parsing and grammar for the formats that put each argument between tags of its own.

A value is plain text with no escapes. Its type comes from the tool's schema, and its end from the markup after it.
"""

import re
from dataclasses import dataclass

from tokenwire_frontend.formats.argument_types import ArgumentType, ArgumentTypes
from tokenwire_frontend.formats.base import Functions, ReplyListener, ToolFormat
from tokenwire_frontend.formats.blocks import FUNCTION_NAME, parse_blocks
from tokenwire_frontend.formats.cursor import Emit, Parsing, TextCursor, discard
from tokenwire_frontend.formats.lark import ANY_TEXT, CallGrammarBuilder, literal, text_without_matches
from tokenwire_frontend.formats.literals import as_string_content, json_string
from tokenwire_frontend.formats.value_grammar import Notation, Schema, ValueGrammar

_INSIDE_TAG = re.compile(r"[^<>\n]*")
_QUOTES = re.compile(r"""["' ]*""")


@dataclass(frozen=True, kw_only=True)
class Tags:
    """A format's markup, in the order of its use. A tag that the format lacks is empty."""

    block_open: str
    call_open: str
    name_close: str
    key_open: str
    key_close: str
    value_open: str = ""
    value_close: str
    call_close: str
    block_close: str

    quote: str = ""
    """Stands on both sides of a function's name and of a key."""
    padding: str = ""
    """Stands on both sides of a value, and is not part of it."""
    gap: str = "\n"
    """The whitespace that templates put between tags. The parser takes any."""
    lead: str = ""
    """The whitespace that templates put before the first block."""
    shared_block: bool = False
    """A reply's calls are all in one block."""
    optional_block: bool = False
    """Models are known to leave out `block_open`."""


class TaggedFormat(ToolFormat):
    arguments_are_json = False
    tags: Tags

    def __init__(self) -> None:
        tags = self.tags
        self.opening = tags.block_open
        words = (tags.block_open, tags.call_open, tags.key_open, tags.key_close, tags.value_open, tags.value_close)
        self.markers = tuple(tag for tag in (*words, tags.call_close, tags.block_close) if tag.startswith("<"))

    def read_key(self, text: str) -> tuple[str, ArgumentType | None]:
        """The key in the text between `key_open` and `key_close`, and its value's type if that text gives one."""
        return text.strip().strip("\"'" if self.tags.quote else ""), None

    def key_attributes(self, *, is_string: bool) -> str:
        """What the grammar puts between a key and `key_close`."""
        return ""

    def parse(self, cursor: TextCursor, listener: ReplyListener, functions: Functions) -> Parsing[None]:
        tags = self.tags
        openings = (tags.block_open, tags.call_open) if tags.optional_block else (tags.block_open,)
        parser = _TaggedCallParser(self, cursor, listener, functions)
        return parse_blocks(cursor, listener, openings, tags.block_close, parser.call)

    def grammar(self, builder: CallGrammarBuilder) -> str:
        tags, marker, values = self.tags, builder.marker, ValueGrammar(builder, Notation())
        before_value = tags.key_close + (tags.gap + tags.value_open if tags.value_open else "") + tags.padding
        closing = tags.padding + tags.value_close
        # A string may hold markup, but nothing that the parser would take for its end or for a quoted call.
        next_tags = " | ".join(literal(tag) for tag in (tags.key_open, tags.call_close, tags.block_close) if tag)
        allowed = text_without_matches(
            literal(closing),
            rf"{literal(tags.value_close)} /\s*/ ({next_tags})",
            f"{literal(tags.block_open)} {ANY_TEXT} {literal(tags.key_open)}",
        )

        def member(key: str, schema: Schema) -> str:
            forms = []
            for option in values.options(schema):
                if is_string := option["type"] == "string":
                    value = values.raw_string(option, closing, allowed)
                else:
                    value = f"{values.option(option, self.constants)} {marker(closing)}"
                forms.append(f"{marker(tags.quote + self.key_attributes(is_string=is_string) + before_value)} {value}")
            return f"{marker(tags.key_open + tags.quote)} {key} ({' | '.join(forms)}) {marker(tags.gap)}"

        after_name = marker(tags.quote + tags.name_close + tags.gap)
        named = [f"{literal(name)} {after_name} {values.arguments(name, member)}" for name in builder.schemas]
        call = f"({' | '.join(named)})"
        if tags.call_open:
            call = f"{marker(tags.gap)} {marker(tags.call_open + tags.quote)} {call} {marker(tags.call_close)}"
        end = f"{marker(tags.gap if tags.call_open else '')} {marker(tags.block_close)}"
        between = "" if tags.shared_block else f"{end} {marker(tags.gap + tags.block_open)}"
        return builder.after_marker(
            tags.block_open,
            f"{builder.repeated('call', between)} {end}",
            [f"call: {call}", *values.rules],
            lead=tags.lead,
            not_in_text=[tags.call_open] if tags.optional_block else [],
        )


class _TaggedCallParser:
    def __init__(self, form: TaggedFormat, cursor: TextCursor, listener: ReplyListener, functions: Functions) -> None:
        self._form = form
        self._tags = tags = form.tags
        self._cursor = cursor
        self._listener = listener
        self._functions = functions
        self._types = ArgumentTypes(functions)
        self._closers = (tags.padding + tags.value_close, tags.value_close)
        self._call_end = tags.call_close or tags.block_close
        self._markup = (*self._closers, tags.padding + self._call_end, tags.block_open)
        self._well_formed = True
        """The reply may still turn out to be nothing but whole calls, from its first call on."""

    def call(self, opening: str) -> Parsing[bool]:
        cursor, tags, emit = self._cursor, self._tags, self._listener.on_arguments
        if not (name := (yield from self._name(opening))):
            return False
        key = yield from self._key()
        if key is None and not (yield from cursor.ahead(self._call_end)):
            return False
        # Where little markup surrounds the name, only the name tells a call from text that mentions a tag.
        if name not in self._functions and (not (key or tags.call_open) or (opening and opening == tags.call_open)):
            return False

        self._listener.on_call(name)
        emit("{")
        separator, complete = "", True
        while key:
            emit(f"{separator}{json_string(key[0])}: ")
            complete = yield from self._value(key[1] or self._types.of(name, key[0]))
            key, separator = (yield from self._key()), ", "
        # Arguments that are left open are not valid JSON, so no client runs a call that lacks some of them.
        closed = (yield from cursor.ahead(self._call_end)) or (yield from cursor.ahead(tags.block_close))
        ended = yield from cursor.ahead(self._call_end, or_end=True)
        if complete and (closed or (ended and not cursor.cut_off)):
            emit("}")
        yield from cursor.follows(tags.call_close, or_end=True)
        self._listener.on_call_end()
        return True

    def _name(self, opening: str) -> Parsing[str | None]:
        cursor, tags = self._cursor, self._tags
        if tags.call_open:
            if opening != tags.call_open and not (yield from cursor.follows(tags.call_open)):
                return None
        elif not opening:
            return None
        yield from cursor.skip()
        yield from cursor.run(_QUOTES, discard)
        name = yield from cursor.span(FUNCTION_NAME)
        yield from cursor.run(_QUOTES, discard)
        return name if (yield from cursor.accept(tags.name_close)) else None

    def _key(self) -> Parsing[tuple[str, ArgumentType | None] | None]:
        """Consumes the tags before a value, or else nothing."""
        cursor, tags, start = self._cursor, self._tags, self._cursor.position
        if (yield from cursor.follows(tags.key_open)):
            text = yield from cursor.span(_INSIDE_TAG)
            if (yield from cursor.follows(*filter(None, (tags.key_close, tags.value_open)))):
                return self._form.read_key(text)
        cursor.move_to(start)
        return None

    def _value(self, kind: ArgumentType) -> Parsing[bool]:
        """Emits a value as JSON. A string is streamed. False if the reply ends inside the value."""
        cursor, emit = self._cursor, self._listener.on_arguments
        padded = bool(self._tags.padding) and (yield from cursor.accept(self._tags.padding))
        if kind.is_string((yield from cursor.peek())):
            emit('"')
            complete = yield from self._value_text(as_string_content(emit), padded)
            emit('"' if complete else "")
            return complete
        parts: list[str] = []
        complete = yield from self._value_text(parts.append, padded)
        text = "".join(parts)
        if complete:
            emit(kind.to_json(text))
        else:
            emit(json_string(text)[:-1] if "string" in kind.types else text)
        return complete

    def _value_text(self, emit: Emit, padded: bool) -> Parsing[bool]:
        """A value may hold markup. From its first tag on, it is held back until what follows shows where it ends."""
        cursor = self._cursor
        yield from cursor.until(self._markup, emit)
        start = cursor.position
        if self._well_formed and not (yield from self._find_exact_end(padded)):
            # That search ran to the end of the reply. Not trying it again keeps the time linear.
            self._well_formed = False
            cursor.move_to(start)
        complete = self._well_formed or (yield from self._find_likely_end())
        emit(cursor.since(start))
        yield from cursor.accept(self._tags.padding)
        yield from cursor.accept(self._tags.value_close)
        return complete

    def _find_exact_end(self, padded: bool) -> Parsing[bool]:
        """Moves to the closing tag after which the reply goes on as the format demands. Skips calls quoted whole."""
        cursor, tags = self._cursor, self._tags
        quoting = False
        while marker := (yield from cursor.until((*self._closers, tags.block_open, tags.block_close), discard)):
            at = cursor.position
            cursor.take(len(marker))
            if marker == tags.block_open:
                quoting = quoting or (yield from self._starts_call())
            elif marker == tags.block_close:
                quoting = False
            elif not quoting:
                on_line_edge = not padded or marker != tags.value_close or (yield from cursor.peek()) == tags.padding
                if on_line_edge and (yield from self._goes_on()):
                    cursor.move_to(at)
                    return True
        return False

    def _starts_call(self) -> Parsing[bool]:
        start = self._cursor.position
        found = (yield from self._name(self._tags.block_open)) and (yield from self._key())
        self._cursor.move_to(start)
        return bool(found)

    def _goes_on(self) -> Parsing[bool]:
        """Whether an argument, another call or the end of the reply comes next."""
        cursor, tags = self._cursor, self._tags
        return (
            (yield from cursor.ahead(tags.key_open, or_end=True))
            or (yield from cursor.ahead(tags.call_close, tags.block_close, tags.block_open, or_end=True))
            or (bool(tags.call_open) and (yield from cursor.ahead(tags.call_close, tags.call_open, or_end=True)))
        )

    def _find_likely_end(self) -> Parsing[bool]:
        """For a reply with text after a call, or with tags missing: moves to the first place that could be the end."""
        cursor, tags = self._cursor, self._tags
        while marker := (yield from cursor.until(self._markup, discard)):
            at = cursor.position
            cursor.take(len(marker))
            if marker in self._closers:
                found = False
                for tag in (tags.key_open, self._call_end, tags.block_close):
                    found = found or (yield from cursor.ahead(tag, or_end=True))
            else:
                # The model left out the value's closing tag, and then ended its reply.
                last = tags.block_close if tags.call_close else ""
                found = marker != tags.block_open and not cursor.cut_off and (yield from self._ends_with(last))
            if found:
                cursor.move_to(at)
                return True
        return False

    def _ends_with(self, tag: str) -> Parsing[bool]:
        start = self._cursor.position
        found = (yield from self._cursor.follows(tag, "", or_end=True)) and not (yield from self._cursor.peek())
        self._cursor.move_to(start)
        return found
