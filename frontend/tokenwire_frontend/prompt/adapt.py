"""Puts a conversation into the shape that a template wants. Text is moved or joined here, never changed or left out."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tokenwire.errors import RequestError
from tokenwire_frontend.prompt.capabilities import TemplateCapabilities, TemplateMessage
from tokenwire_frontend.prompt.conversation import Conversation, PastToolCall, Turn, function_of

Repair = Callable[[Conversation], Conversation]
_INSTRUCTIONS = ("system", "developer")


def template_variables(conversation: Conversation, capabilities: TemplateCapabilities) -> dict[str, Any]:
    return {
        "documents": None,
        **conversation.variables,
        "messages": [_message(turn, capabilities) for turn in conversation.turns],
        "tools": list(conversation.tools) or capabilities.no_tools,
        "add_generation_prompt": conversation.add_generation_prompt,
    }


def check_arguments(conversation: Conversation, capabilities: TemplateCapabilities) -> None:
    if capabilities.string_arguments or not capabilities.calls:
        return
    for index, turn in enumerate(conversation.turns):
        for at, call in enumerate(turn.calls):
            if call.arguments is None:
                where = f"messages[{index}].tool_calls[{at}]"
                raise RequestError(
                    f"{where} has arguments that are not a valid JSON object, which this chat template needs",
                    field=where,
                )


def repairs(conversation: Conversation, capabilities: TemplateCapabilities) -> Iterator[Repair]:
    """Ways to present a conversation, the most faithful first. The first that the template renders whole is used."""
    yield lambda given: given
    if any("description" not in each or "parameters" not in each for each in map(function_of, conversation.tools)):
        yield _with_complete_tools
    leading = _count_instructions(conversation)
    if leading > 1:
        yield lambda given: _with_one_system_message(_with_complete_tools(given))
    if leading and (not capabilities.system or capabilities.system_goes_last):
        yield lambda given: _with_system_in_user_message(_with_complete_tools(given), capabilities.system_goes_last)


def _count_instructions(conversation: Conversation) -> int:
    turns = conversation.turns
    return next((at for at, turn in enumerate(turns) if turn.role not in _INSTRUCTIONS or turn.name), len(turns))


def _with_complete_tools(conversation: Conversation) -> Conversation:
    tools = []
    for tool in conversation.tools:
        function = dict(function_of(tool))
        function.setdefault("description", "")
        function.setdefault("parameters", {"type": "object", "properties": {}})
        tools.append(tool | {"function": function} if "function" in tool else function)
    return replace(conversation, tools=tools)


def _with_one_system_message(conversation: Conversation) -> Conversation:
    count = _count_instructions(conversation)
    text = "\n\n".join("\n".join(turn.parts) for turn in conversation.turns[:count])
    return replace(conversation, turns=[Turn("system", [text]), *conversation.turns[count:]])


def _with_system_in_user_message(conversation: Conversation, last: bool) -> Conversation:
    system, *turns = _with_one_system_message(conversation).turns
    users = [at for at, turn in enumerate(turns) if turn.role == "user"]
    if not users:
        return conversation
    at = users[-1 if last else 0]
    first, *others = turns[at].parts
    turns[at] = replace(turns[at], parts=[f"{system.parts[0]}\n\n{first}", *others])
    return replace(conversation, turns=turns)


def _message(turn: Turn, capabilities: TemplateCapabilities) -> TemplateMessage:
    role = "system" if turn.role == "developer" and not capabilities.developer else turn.role
    message: TemplateMessage = {"role": role}
    if written := _calls_as_content(turn, capabilities):
        message["content"] = "\n".join([*filter(None, turn.parts), *written])
    else:
        if len(turn.parts) > 1 and role in capabilities.parts:
            message["content"] = [{"type": "text", "text": part} for part in turn.parts]
        elif turn.parts:
            message["content"] = "\n".join(turn.parts)
        else:
            message.update(capabilities.null_content if capabilities.calls else {"content": ""})
        if turn.calls:
            message["tool_calls"] = [_call(call, capabilities) for call in turn.calls]
    if role in capabilities.only_parts and isinstance(message.get("content"), str):
        message["content"] = [{"type": "text", "text": message["content"]}]
    if turn.name is not None:
        message["name"] = turn.name
    if turn.call_id is not None or (role == "tool" and capabilities.short_ids):
        message["tool_call_id"] = _call_id(turn.call_id or "", capabilities)
    if turn.reasoning is not None:
        message["reasoning_content"] = message["thinking"] = turn.reasoning
    return message


def _call(call: PastToolCall, capabilities: TemplateCapabilities) -> dict[str, Any]:
    arguments = call.arguments if capabilities.object_arguments and call.arguments is not None else call.text
    function = {"name": call.name, "arguments": arguments}
    id = _call_id(call.id, capabilities)
    return ({"id": id} if id else {}) | {"type": "function", "function": function}


def _call_id(id: str, capabilities: TemplateCapabilities) -> str:
    if not capabilities.short_ids or len(id) == 9:
        return id
    return hashlib.sha256(id.encode()).hexdigest()[:9]


def _calls_as_content(turn: Turn, capabilities: TemplateCapabilities) -> list[str]:
    """For a template that tells the model to write calls in a known format, but ignores `tool_calls`."""
    if capabilities.calls or capabilities.tool_format is None:
        return []
    return [text for call in turn.calls if (text := capabilities.tool_format.call_as_content(call.name, call.text))]
