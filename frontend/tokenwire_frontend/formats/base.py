"""What a reasoning format and a tool format must provide."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from tokenwire_frontend.formats.cursor import Parsing, TextCursor, discard
from tokenwire_frontend.formats.lark import CallGrammarBuilder
from tokenwire_frontend.formats.literals import Constants

Functions = Mapping[str, Mapping[str, Any]]
"""A request's function definitions, by name."""

_NEWLINES = "\r\n"
_NEWLINE_RUN = re.compile(f"[{_NEWLINES}]*")


class ReplyListener(Protocol):
    """Receives the parts of a reply as a format parses them. Each text may come in any number of pieces."""

    def on_reasoning(self, text: str) -> None: ...
    def on_text(self, text: str) -> None: ...
    def on_call(self, name: str, id: str | None = None) -> None: ...
    def on_arguments(self, text: str) -> None: ...
    def on_call_end(self) -> None: ...


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning between two markers at the start of a reply. A subclass may override any method."""

    names: tuple[str, ...]
    """The values of --reasoning-parser that select it."""
    open: str
    close: str
    label: str = ""
    """A word that follows the opening marker and is not part of the reasoning."""

    @property
    def markers(self) -> tuple[str, ...]:
        """Its markup. These stay in the text for `parse` even if they are special tokens."""
        return self.open, self.close

    def is_used_by(self, template_text: str) -> bool:
        """`template_text` holds the string literals of a chat template."""
        return self.open in template_text or self.close in template_text

    def is_opened_by(self, prompt_end: str) -> bool:
        return prompt_end.rstrip().removesuffix(self.label.rstrip()).endswith(self.open)

    def parse(self, cursor: TextCursor, listener: ReplyListener, reply: "ReplyFormat") -> Parsing[None]:
        """Consumes the reasoning, if there is any."""
        # Some models write the opening marker although the prompt already has it.
        if not (yield from cursor.follows(self.open)) and not reply.reasoning_opened:
            return
        yield from cursor.accept(self.label)
        yield from cursor.run(_NEWLINE_RUN, discard)
        stops = (self.close, reply.tools.opening) if reply.tools and reply.tools.opening else (self.close,)
        if (yield from cursor.until(stops, listener.on_reasoning, _NEWLINES)) not in (self.close, None):
            # Models mention calls while they reason. They also start one without closing their reasoning.
            start = cursor.position
            if not (yield from cursor.until((self.close,), discard, _NEWLINES)) and not cursor.cut_off:
                cursor.move_to(start)
                return
            listener.on_reasoning(cursor.since(start))
        yield from cursor.follows(self.close)
        yield from cursor.run(_NEWLINE_RUN, discard)

    def frame(self, builder: CallGrammarBuilder, calls: str | None) -> str | None:
        """A Lark grammar for a whole reply: a structured answer, as the undefined rule `answer`, or else `calls`.

        None if the answer simply follows the closing marker. The backend then builds this grammar from the markers.
        """
        return None


class ToolFormat(ABC):
    """One syntax for tool calls: how to recognise it in a template, parse it, and force it with a grammar."""

    names: tuple[str, ...]
    """The values of --tool-call-parser that select it. Logs show the first."""
    signature: str
    """A regular expression that finds this syntax in a template's rendering of a call to a tool named `probecall`."""
    markers: tuple[str, ...]
    """Its markup. These stay in the text for `parse` even if they are special tokens, and users cannot forge them."""
    opening = ""
    """The marker that its calls start with, if they have one."""
    constants = Constants()
    """How its grammar spells true, false and null, where the arguments are not JSON."""
    arguments_are_json = True
    """If not, its grammar follows a schema less closely, so every constrained call is checked once it is finished."""
    includes_reasoning = False
    """Its grammar has the reasoning that may come before the calls."""

    @abstractmethod
    def parse(self, cursor: TextCursor, listener: ReplyListener, functions: Functions) -> Parsing[None]:
        """Parses the reply after its reasoning.

        Text that is not a well-formed call goes to `listener.on_text`, and so does whatever is left on return.
        """

    @abstractmethod
    def grammar(self, builder: CallGrammarBuilder) -> str:
        """A Lark grammar for the calls that `builder` allows."""

    def fitted_to(self, rendered_constants: str) -> Self:
        """This format as one template writes it, given its rendering of a call with the arguments true and null."""
        fitted = copy.copy(self)
        fitted.constants = self.constants.as_in(rendered_constants)
        return fitted

    def fits_tokenizer(self, has_token: Callable[[str], bool]) -> bool:
        """Chooses between formats that share a name, when the template does not show which is meant."""
        return True

    def call_id(self, digest: str) -> str:
        """An id for a call that the model gave none. `digest` is a SHA-256 in hexadecimal, unique to the call."""
        return f"call_{digest[:24]}"

    def id_with_name(self, id: str, name: str, index: int) -> str:
        """The id of a conversation's call number `index`, changed if the format needs it to hold the name."""
        return id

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
    functions: Functions = field(default_factory=dict)
    """The functions that it may call."""
    one_call: bool = False
    """The reply ends after its first call."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.reasoning.markers if self.reasoning else ()) + (self.tools.markers if self.tools else ())
