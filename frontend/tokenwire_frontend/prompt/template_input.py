"""A conversation as the variables of a chat template, with messages spelt the way that the template expects."""

import hashlib
from typing import Any

from tokenwire_frontend.prompt.capabilities import TemplateCapabilities, TemplateMessage
from tokenwire_frontend.prompt.conversation import Conversation, PastToolCall, Turn
from tokenwire_frontend.prompt.images import has_image, template_parts


def template_variables(conversation: Conversation, capabilities: TemplateCapabilities) -> dict[str, Any]:
    return {
        "documents": None,
        **conversation.variables,
        "messages": [_message(turn, capabilities) for turn in conversation.turns],
        "tools": list(conversation.tools) or capabilities.no_tools,
        "add_generation_prompt": conversation.add_generation_prompt,
    }


def _message(turn: Turn, capabilities: TemplateCapabilities) -> TemplateMessage:
    role = "system" if turn.role == "developer" and not capabilities.developer else turn.role
    message: TemplateMessage = {"role": role}
    if written := _calls_as_content(turn, capabilities):
        message["content"] = "\n".join([*filter(None, turn.parts), *written])
    else:
        if has_image(turn.parts):
            message["content"] = template_parts(turn.parts)
        elif len(turn.parts) > 1 and role in capabilities.parts:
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
