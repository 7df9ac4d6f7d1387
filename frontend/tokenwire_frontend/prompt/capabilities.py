"""Finds out what a template can do by rendering small conversations and looking for their words in the result.

The findings are kept for the life of the server, so no clock has a part in them: a probe is limited by its steps, and
the date that it shows the template is fixed.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from tokenwire_frontend.formats.base import ReasoningFormat, ToolFormat
from tokenwire_frontend.formats.registry import detect_reasoning_format, detect_tool_format
from tokenwire_frontend.prompt.budget import RenderError, RenderLimitError
from tokenwire_frontend.prompt.sandbox import SandboxedTemplate

TemplateMessage = dict[str, Any]

# One step may run all of a template, so a large one gets fewer.
_MAX_STEPS, _MAX_NODES_RUN = 50_000, 50_000_000
_NOW = datetime(2025, 1, 1)
_ROLES = ("user", "assistant", "system", "developer", "tool")
_USER: TemplateMessage = {"role": "user", "content": "probeuser"}
_ASSISTANT: TemplateMessage = {"role": "assistant", "content": "probeassistant"}
_NEXT_USER: TemplateMessage = {"role": "user", "content": "probenext"}
_SYSTEM: TemplateMessage = {"role": "system", "content": "probesystem"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "An x."}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": "probecall", "description": "A tool.", "parameters": _PARAMETERS}}
_ARGUMENTS, _ARGUMENTS_TEXT = {"probekey": "probevalue"}, '{"probekey":"probevalue"}'
_CONSTANTS: dict[str, Any] = {"probeflag": True, "probenothing": None}
_NULLS: tuple[TemplateMessage, ...] = ({}, {"content": None}, {"content": ""})


@dataclass(frozen=True)
class TemplateCapabilities:
    failure: str | None
    """Why a lone user message cannot be rendered, if so."""
    no_tools: list[Any] | None
    """What `tools` must be in a request that has none."""
    system: bool
    """A leading system message reaches the prompt."""
    system_goes_last: bool
    """The template puts the system text with the last user message."""
    developer: bool
    """The template knows the developer role."""
    parts: frozenset[str]
    """The roles whose content may be a list of parts."""
    only_parts: frozenset[str]
    """The roles whose content must be one."""
    tools: bool
    """Tool definitions reach the prompt."""
    calls: bool
    """Earlier tool calls reach the prompt."""
    object_arguments: bool
    """A call's arguments are passed as a dict."""
    string_arguments: bool
    """A call's arguments also render correctly as JSON text."""
    null_content: TemplateMessage
    """How to spell the content of a message that has only calls: no key, None or an empty string."""
    short_ids: bool
    """Call ids must have nine characters."""
    parallel_calls: bool
    """One message may hold several calls."""
    tool_format: ToolFormat | None
    reasoning: ReasoningFormat | None
    generation_prompt: Literal["follows", "always", "never"]
    """Whether the opening of the assistant's turn follows `add_generation_prompt`."""
    turn_end: str | None
    """What comes after an assistant's text."""
    sample: str
    """Prompts with every role, to show the markup that the template writes."""


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


class _Prober:
    def __init__(self, program: SandboxedTemplate, special_tokens: Mapping[str, Any]) -> None:
        self._program = program
        self._constants = {**special_tokens, "strftime_now": _NOW.strftime}
        self._steps = min(_MAX_STEPS, _MAX_NODES_RUN // max(program.num_nodes, 1))
        self.error = ""
        self.no_tools: list[Any] | None = None
        self.tools: list[Any] | None = None
        self.only_parts: set[str] = set()

    def render(self, *messages: TemplateMessage, tools: bool = False, prompt: bool = True) -> str:
        """Returns an empty string if the template raises."""
        shaped = [
            each | {"content": _parts(each["content"])}
            if each["role"] in self.only_parts and isinstance(each.get("content"), str)
            else each
            for each in messages
        ]
        variables = {"messages": shaped, "documents": None, "add_generation_prompt": prompt}
        self.error = "the message is not in the prompt"
        variables["tools"] = (self.tools if tools else None) or self.no_tools
        try:
            return self._program.render(self._constants | variables, seconds=math.inf, steps=self._steps)
        except RenderLimitError:
            raise
        except RenderError as error:
            self.error = str(error)
            return ""

    def calls(self, arguments: Any, content: TemplateMessage, ids: tuple[str, ...] = ("abcdef123",)) -> str:
        """What follows the user's message in a conversation with a call and its result for each id."""
        calls = [
            {"id": id, "type": "function", "function": {"name": "probecall", "arguments": arguments}} for id in ids
        ]
        results = [{"role": "tool", "content": "proberesult", "tool_call_id": id} for id in ids]
        text = self.render(_USER, {"role": "assistant", **content, "tool_calls": calls}, *results, tools=True)
        return text.partition("probeuser")[2] if "probevalue" in text else ""

    def shows(self, role: str, content: Any) -> bool:
        """Whether content with the words "probeone" and "probetwo" comes through, and not as a printed list."""
        message = {"role": role, "content": content}
        call = {"id": "abcdef123", "type": "function", "function": {"name": "probecall", "arguments": _ARGUMENTS}}
        around = {
            "user": [message],
            "assistant": [_USER, message, _NEXT_USER],
            "tool": [_USER, _ASSISTANT | {"content": "", "tool_calls": [call]}, message | {"tool_call_id": call["id"]}],
        }
        text = self.render(*around.get(role, [message, _USER]), tools=role == "tool")
        return "probeone" in text and "probetwo" in text and not re.search(r"""['"]text['"]:\s*['"]probe""", text)

    def renders_a_user(self) -> bool:
        return self.shows("user", "probeone probetwo") or self.shows("user", _parts("probeone probetwo"))

    def generation_prompt(self) -> Literal["follows", "always", "never"]:
        prompt = self.render(_USER)
        if not prompt or prompt != self.render(_USER, prompt=False):
            return "follows"
        before_reply = self.render(_USER, _ASSISTANT, prompt=False).partition("probeassistant")[0]
        return "always" if prompt.startswith(before_reply.rstrip()) else "never"

    def turn_end(self) -> str | None:
        _, found, last = self.render(_USER, _ASSISTANT, prompt=False).partition("probeassistant")
        # In some formats nothing closes a turn, and the model stops at the opening of the next.
        between = self.render(_USER, _ASSISTANT, _NEXT_USER).partition("probeassistant")[2].partition("probenext")[0]
        return (last.strip() or between.strip()) if found else None


def probe(program: SandboxedTemplate, special_tokens: Mapping[str, Any]) -> TemplateCapabilities:
    """Raises RenderLimitError for a template that passes a limit on these small inputs."""
    prober = _Prober(program, special_tokens)
    if not prober.renders_a_user():
        prober.no_tools = []
        if not prober.renders_a_user():
            prober.no_tools = None
    prober.tools = [_TOOL]
    for role in _ROLES:
        if not prober.shows(role, "probeone probetwo") and prober.shows(role, _parts("probeone probetwo")):
            prober.only_parts.add(role)
    failure = None if "probeuser" in prober.render(_USER) else prober.error

    with_tools = prober.render(_USER, tools=True)
    if "probecall" not in with_tools:
        prober.tools = None

    def clean(text: str) -> bool:
        """The arguments are in the text, neither JSON-encoded twice nor as a Python repr."""
        return "probevalue" in text and '\\"probekey' not in text and "'probekey'" not in text

    tried = [(null, prober.calls(_ARGUMENTS, null), prober.calls(_ARGUMENTS_TEXT, null)) for null in _NULLS]
    working = [each for each in tried if (each[1] or each[2]) and not re.search(r"\bNone\b", each[1] + each[2])]
    null, as_object, as_string = (working or tried)[0]
    takes_object = clean(as_object) or not as_string or (bool(as_object) and not clean(as_string))
    arguments, shown = (_ARGUMENTS, as_object) if takes_object else (_ARGUMENTS_TEXT, as_string)

    with_system = prober.render(_SYSTEM, _USER, _ASSISTANT, _NEXT_USER)
    literals = "\0".join(program.literals)
    return TemplateCapabilities(
        failure=failure,
        no_tools=prober.no_tools,
        system="probesystem" in prober.render(_SYSTEM, _USER),
        system_goes_last=with_system.find("probesystem") > with_system.find("probeassistant") >= 0,
        # A template that prints any role's name passes the second test, though its model never saw this role.
        developer="developer" in program.literals
        and "probesystem" in prober.render(_SYSTEM | {"role": "developer"}, _USER),
        parts=frozenset(role for role in _ROLES if prober.shows(role, _parts("probeone", "probetwo"))),
        only_parts=frozenset(prober.only_parts),
        tools=prober.tools is not None,
        calls=bool(shown),
        object_arguments=takes_object,
        string_arguments=clean(as_string),
        null_content=null,
        short_ids=bool(shown) and not prober.calls(arguments, null, ("call_0123456789abcdef",)),
        parallel_calls=not shown or prober.calls(arguments, null, ("abcdef123", "abcdef456")).count("probevalue") > 1,
        # A template that renders no calls may still tell the model how to write them, or have their markup.
        tool_format=detect_tool_format(
            shown or with_tools + (literals if prober.tools else ""), prober.calls(_ARGUMENTS | _CONSTANTS, null)
        ),
        reasoning=detect_reasoning_format(literals),
        generation_prompt=prober.generation_prompt(),
        turn_end=prober.turn_end(),
        sample=prober.render(_USER, _ASSISTANT, _NEXT_USER) + with_system + with_tools + shown,
    )
