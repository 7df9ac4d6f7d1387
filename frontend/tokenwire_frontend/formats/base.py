"""How models mark reasoning and tool calls. Grammars write this markup, and the parser reads it."""

from dataclasses import dataclass
from enum import Enum, auto


@dataclass(frozen=True)
class ReasoningMarkers:
    open: str
    close: str


THINK = ReasoningMarkers("<think>", "</think>")
MISTRAL_THINK = ReasoningMarkers("[THINK]", "[/THINK]")
REASONING_PARSERS = {"deepseek_r1": THINK, "qwen3": THINK, "mistral": MISTRAL_THINK}

HERMES_OPEN, HERMES_CLOSE = "<tool_call>", "</tool_call>"
MISTRAL_CALLS, MISTRAL_ARGS, MISTRAL_ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"
PYTHON_TAG = "<|python_tag|>"


class CallFormat(Enum):
    HERMES = auto()
    """<tool_call>{"name": ..., "arguments": {...}}</tool_call>, once for each call."""
    LLAMA = auto()
    """{"name": ..., "parameters": {...}} as the whole answer. Also forced on models whose own format is unknown."""
    MISTRAL_LIST = auto()
    """[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]"""
    MISTRAL_NAMED = auto()
    """[TOOL_CALLS]name[ARGS]{...}, once for each call."""

    @property
    def parser(self) -> str:
        """Its name for --tool-call-parser."""
        return {CallFormat.HERMES: "hermes", CallFormat.LLAMA: "llama3_json"}.get(self, "mistral")

    @property
    def markers(self) -> tuple[str, ...]:
        """The first one opens a call."""
        others = {CallFormat.HERMES: (HERMES_OPEN, HERMES_CLOSE), CallFormat.LLAMA: (PYTHON_TAG,)}
        return others.get(self, (MISTRAL_CALLS, MISTRAL_ARGS, MISTRAL_ID))


@dataclass(frozen=True)
class ReplyFormat:
    """What to look for in one request's replies."""

    reasoning: ReasoningMarkers | None = None
    """Set if the reply may start with reasoning."""
    reasoning_opened: bool = False
    """The prompt ends inside the reasoning."""
    calls: CallFormat | None = None
    """Set if the reply may call tools."""
    tool_names: frozenset[str] = frozenset()
    one_call: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        reasoning = (self.reasoning.open, self.reasoning.close) if self.reasoning else ()
        return reasoning + (self.calls.markers if self.calls else ())
