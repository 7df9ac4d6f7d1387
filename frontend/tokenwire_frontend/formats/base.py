"""What a reasoning format and a tool format must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from tokenwire_frontend.formats.cursor import Parsing, TextCursor
from tokenwire_frontend.formats.lark import CallGrammarBuilder

_NEWLINES = "\r\n"


class ReplyListener(Protocol):
    """Receives the parts of a reply as a format parses them. Each text may come in any number of pieces."""

    def on_reasoning(self, text: str) -> None: ...
    def on_text(self, text: str) -> None: ...
    def on_call(self, name: str) -> None: ...
    def on_arguments(self, text: str) -> None: ...
    def on_call_end(self) -> None: ...


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning between two markers at the start of a reply. A subclass may override any method."""

    names: tuple[str, ...]
    """The values of --reasoning-parser that select it."""
    open: str
    close: str

    @property
    def markers(self) -> tuple[str, ...]:
        """Its markup. These stay in the text for `parse` even if they are special tokens."""
        return self.open, self.close

    def is_used_by(self, template_text: str) -> bool:
        """`template_text` holds the string literals of a chat template."""
        return self.open in template_text or self.close in template_text

    def parse(self, cursor: TextCursor, listener: ReplyListener, *, opened: bool) -> Parsing[None]:
        """Consumes the reasoning, if there is any. `opened` says that the prompt ends with the opening marker."""
        space = yield from cursor.skip()
        # Some models write the opening marker although the prompt already has it.
        if not (yield from cursor.accept(self.open)):
            cursor.text = space + cursor.text
            if not opened:
                return
        yield from cursor.skip(_NEWLINES)
        yield from cursor.until(self.close, listener.on_reasoning, _NEWLINES)
        yield from cursor.skip(_NEWLINES)


class ToolFormat(ABC):
    """One syntax for tool calls: how to recognise it in a template, parse it, and force it with a grammar."""

    names: tuple[str, ...]
    """The values of --tool-call-parser that select it. Logs show the first."""
    signature: str
    """A regular expression that finds this syntax in a template's rendering of a call to a tool named `probecall`."""
    markers: tuple[str, ...]
    """Its markup. These stay in the text for `parse` even if they are special tokens, and users cannot forge them."""

    @abstractmethod
    def parse(self, cursor: TextCursor, listener: ReplyListener, functions: Mapping[str, Any]) -> Parsing[None]:
        """Parses the reply after its reasoning. `functions` has the request's function definitions by name.

        Text that is not a well-formed call goes to `listener.on_text`, and so does whatever is left on return.
        """

    @abstractmethod
    def grammar(self, builder: CallGrammarBuilder) -> str:
        """A Lark grammar for the calls that `builder` allows."""

    def fits_tokenizer(self, has_token: Callable[[str], bool]) -> bool:
        """Chooses between formats that share a name, when the template does not show which is meant."""
        return True

    def call_id(self, digest: str, name: str, index: int) -> str:
        """The id of a reply's call number `index`. `digest` is a SHA-256 in hexadecimal that is unique to the call."""
        return f"call_{digest[:24]}"

    def call_as_content(self, name: str, arguments: str) -> str | None:
        """An earlier call as text, for a template that ignores `tool_calls`. None if the format has no such form."""
        return None


@dataclass(frozen=True)
class ReplyFormat:
    """What one request's replies may contain beside plain text."""

    reasoning: ReasoningFormat | None = None
    """Set if the reply may start with reasoning."""
    reasoning_opened: bool = False
    """The prompt ends inside the reasoning."""
    tools: ToolFormat | None = None
    """Set if the reply may call tools."""
    functions: Mapping[str, Any] = field(default_factory=dict)
    """The definitions of the functions that it may call, by name."""
    one_call: bool = False
    """The reply ends after its first call."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.reasoning.markers if self.reasoning else ()) + (self.tools.markers if self.tools else ())
