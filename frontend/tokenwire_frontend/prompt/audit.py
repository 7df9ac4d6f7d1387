"""Finds what a template would leave out of a prompt.

What a template drops depends on the whole conversation: a second system message, text beside a tool call, the second
call of two. Searching the prompt for each text is not enough, since a short one may be there by chance. So the
conversation is rendered again with a unique tag appended to each part, and every tag must be in the result.
"""

import json
import re
import secrets
from dataclasses import replace
from typing import Any, NamedTuple

from tokenwire_frontend.prompt.conversation import Conversation, PastToolCall, Turn, function_of
from tokenwire_frontend.prompt.images import has_image

_PREFIX = f"t{secrets.token_hex(4)}n"
_TAG = re.compile(rf"{_PREFIX}(\d+)x")


class DroppedFields(NamedTuple):
    essential: list[str]
    """Content, calls and tools. A prompt without one of these is not the request."""
    incidental: list[str]
    """A speaker's name, or the last message's reasoning."""


class DropDetector:
    def __init__(self, conversation: Conversation, *, functions: bool = True) -> None:
        """With `functions` false, function names and parameters get no tags: some templates look a call's tool up."""
        self._functions = functions
        self._fields: list[tuple[str, bool]] = []
        last = conversation.turns[-1].index
        self.tagged = replace(
            conversation,
            tools=[self._tool(tool, f"tools[{index}]") for index, tool in enumerate(conversation.tools)],
            turns=[self._turn(turn, turn.index == last) for turn in conversation.turns],
        )

    def dropped(self, prompt: str) -> DroppedFields:
        """The request's fields whose tags are not in the prompt of `tagged`."""
        found, dropped = set(map(int, _TAG.findall(prompt))), DroppedFields([], [])
        for number, (field, essential) in enumerate(self._fields):
            if number not in found:
                (dropped.essential if essential else dropped.incidental).append(field)
        return dropped

    def _tag(self, text: str, field: str, *, essential: bool = True) -> str:
        if not text or text.isspace() or has_image([text]):  # images are counted once they are placeholders
            return text
        self._fields.append((field, essential))
        return f"{text}{_PREFIX}{len(self._fields) - 1}x"

    def _turn(self, turn: Turn, last: bool) -> Turn:
        where, name, reasoning = f"messages[{turn.index}]", turn.name, turn.reasoning
        parts = [self._tag(part, f"{where}.content") for part in turn.parts]
        calls = [self._call(call, f"{where}.tool_calls[{at}]") for at, call in enumerate(turn.calls)]
        # Templates rightly drop a tool result's name, which its call has too, and the reasoning of earlier turns.
        if name and turn.role != "tool":
            name = self._tag(name, f"{where}.name", essential=False)
        if reasoning and last:
            reasoning = self._tag(reasoning, f"{where}.reasoning_content", essential=False)
        return Turn(turn.index, turn.role, parts, name, calls, turn.call_id, reasoning)

    def _call(self, call: PastToolCall, where: str) -> PastToolCall:
        # Kimi's template prints only a call's id, which holds the name.
        name = self._tag(call.name, where) if self._functions and f".{call.name}:" not in call.id else call.name
        if not call.arguments:
            return PastToolCall(call.id, name, call.text, call.arguments)
        arguments = call.arguments | {"tag": self._tag("tag", f"{where}.arguments")}
        return PastToolCall(call.id, name, json.dumps(arguments), arguments)

    def _tool(self, tool: dict[str, Any], where: str) -> dict[str, Any]:
        function = dict(function_of(tool))
        if self._functions:
            function["name"] = self._tag(function["name"], where)
            schema = function.get("parameters", {})
            if isinstance(listed := schema.get("properties"), dict) and listed:
                extra = {self._tag("tag", f"{where}.parameters"): {"type": "string", "description": "A tag."}}
                function["parameters"] = schema | {"properties": listed | extra}
        if "description" in function:
            function["description"] = self._tag(function["description"], f"{where}.description")
        return tool | {"function": function} if "function" in tool else function
