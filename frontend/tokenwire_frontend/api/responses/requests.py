"""A Responses body, translated to `tokenwire.v1`. These are pure functions, which batch files use too."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenwire._common.json_reader import JsonReader, refuse, shown
from tokenwire._common.messages import is_data, spaced_json
from tokenwire._common.notes import NoteKind
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.agents.request import AgentRequest
from tokenwire_frontend.api.agents.transcript import NO_FILES, Json, Part, Transcript, read_typed, unpack_reasoning
from tokenwire_frontend.api.openai.requests import Body
from tokenwire_frontend.api.responses import bodies
from tokenwire_frontend.api.responses.tools import (
    CUSTOM_INPUT,
    TOOL_SEARCH,
    CallTarget,
    ToolTable,
    flat_tool,
    function_name,
)

_ITEMS: Mapping[str, type[bodies.InputItem]] = {
    "message": bodies.MessageItem,
    "reasoning": bodies.ReasoningItem,
    "function_call": bodies.FunctionCallItem,
    "function_call_output": bodies.CallOutputItem,
    "custom_tool_call": bodies.CustomCallItem,
    "custom_tool_call_output": bodies.CallOutputItem,
    "tool_search_call": bodies.ToolSearchCallItem,
    "tool_search_output": bodies.ToolSearchOutputItem,
    "additional_tools": bodies.AdditionalToolsItem,
}
_WHY_NO_ITEM = {
    "item_reference": f"{bodies.STATELESS}. Most clients do that when store is false",
    "compaction": "only the server that made it can read it, so send a summary as a message",
    "compaction_trigger": "ask for a summary in a message",
}
_ITEM_ADVICE = f"an item is one of {', '.join(_ITEMS)}"
_PARTS: Mapping[str, type[bodies.TextContent | bodies.RefusalContent]] = {
    **dict.fromkeys(("input_text", "output_text", "text", "reasoning_text", "summary_text"), bodies.TextContent),
    "refusal": bodies.RefusalContent,
}
_MEDIA = {"input_file": "a file", "input_audio": "audio"}
_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_LOGPROBS, _ENCRYPTED = "message.output_text.logprobs", "reasoning.encrypted_content"
_LABELS = ("user", "safety_identifier", "prompt_cache_key")


@dataclass(frozen=True)
class ResponsesRequest:
    agent: AgentRequest
    targets: Mapping[str, CallTarget]
    """By the name of the function that the model calls."""
    packs_reasoning: bool
    settings: Json
    """The fields that a response repeats from its request."""


def read_responses(body: Body) -> ResponsesRequest:
    reader = JsonReader()
    value = reader.parse_object(body)
    fields = reader.read(value, bodies.ResponsesBody)
    transcript = Transcript(reader)
    tools = ToolTable(transcript, fields.tools)
    if fields.instructions:
        transcript.add_message("instructions", "system", [fields.instructions])
    if isinstance(fields.input, str):
        transcript.add_message("input", "user", [fields.input])
    else:
        for at, item in enumerate(fields.input):
            _read_item(transcript, tools, item, f"input[{at}]")
    if not transcript.messages:
        refuse("input", "is required: a string, or a list with at least one message")
    _read_settings(reader, fields)
    agent = AgentRequest.of(
        transcript,
        fields,
        _NAMES,
        tool_choice=tools.chat_tool_choice(fields.tool_choice),
        parallel_tool_calls=fields.parallel_tool_calls,
        prewarm=fields.prompt_cache_options.get("prewarm") is True,
    )
    return ResponsesRequest(agent, tools.targets, _ENCRYPTED in fields.include, _repeated_settings(fields, value))


def _read_settings(reader: JsonReader, fields: bodies.ResponsesBody) -> None:
    """Moves this API's settings to the fields that a chat has for them."""
    fields.set_format(fields.text.format, "text.format")
    fields.reasoning_effort = fields.reasoning.effort or fields.reasoning_effort
    if fields.max_output_tokens is not None:
        fields.max_tokens, fields.max_completion_tokens = fields.max_output_tokens, None
    for at, wanted in enumerate(fields.include):
        if wanted == _LOGPROBS:
            fields.logprobs = True
        elif wanted != _ENCRYPTED:
            reader.leave_out(f"include[{at}]", f"no reply of this server has {shown(wanted)}")


def _repeated_settings(fields: bodies.ResponsesBody, sent: Json) -> Json:
    choice = fields.tool_choice or "auto"
    return {
        "instructions": fields.instructions,
        "tools": [{"type": "function"} | flat_tool(tool) for tool in fields.tools],
        "tool_choice": flat_tool(choice) if isinstance(choice, dict) else choice,
        "parallel_tool_calls": fields.parallel_tool_calls is not False,
        "temperature": fields.temperature,
        "top_p": fields.top_p,
        "top_logprobs": fields.top_logprobs,
        "max_output_tokens": fields.max_tokens,
        "reasoning": {"effort": fields.reasoning_effort, "summary": None},
        "text": {"format": sent["text"]["format"] if fields.text.format else {"type": "text"}},
        "metadata": fields.metadata,
        **{name: label for name in _LABELS if isinstance(label := sent.get(name), str)},
        "previous_response_id": None,
        "store": False,
        "background": False,
        "truncation": "disabled",
    }


def _read_item(transcript: Transcript, tools: ToolTable, value: Any, path: str) -> None:
    if isinstance(value, dict) and value.keys() == {"id"}:
        value = {"type": "item_reference"}  # which may come without its type
    item = read_typed(transcript.reader, value, path, _ITEMS, _WHY_NO_ITEM, _ITEM_ADVICE)
    match item:
        case bodies.MessageItem(role="assistant"):
            transcript.add_answer(path, _texts(transcript, item.content, f"{path}.content"))
        case bodies.MessageItem():
            transcript.add_message(path, item.role, _parts(transcript, item.content, f"{path}.content"))
        case bodies.ReasoningItem():
            _read_reasoning(transcript, item, path)
        case bodies.FunctionCallItem():
            transcript.add_call(path, item.call_id, function_name(item.namespace, item.name), item.arguments)
        case bodies.CustomCallItem():
            arguments = {CUSTOM_INPUT: item.input}
            transcript.add_call(path, item.call_id, function_name(item.namespace, item.name), arguments)
        case bodies.ToolSearchCallItem():
            transcript.add_call(path, item.call_id, TOOL_SEARCH, item.arguments)
        case bodies.CallOutputItem():
            transcript.add_result(path, item.call_id, _output_parts(transcript, item.output, f"{path}.output"))
        case bodies.ToolSearchOutputItem():
            names = ", ".join(tools.load(item.tools, f"{path}.tools"))
            result = f"These tools are now available: {names}" if names else "No tools were found."
            transcript.add_result(path, item.call_id, [result])
        case bodies.AdditionalToolsItem():
            tools.load(item.tools, f"{path}.tools")


def _read_reasoning(transcript: Transcript, item: bodies.ReasoningItem, path: str) -> None:
    """Takes the fullest form that the item has."""
    text = (
        "\n\n".join(_texts(transcript, item.content, f"{path}.content"))
        or unpack_reasoning(item.encrypted_content)
        or "\n\n".join(_texts(transcript, item.summary, f"{path}.summary"))
    )
    if text:
        transcript.add_reasoning(path, text)
    elif item.encrypted_content:
        transcript.reader.leave_out(f"{path}.encrypted_content", "only the server that made it can read it")


def _output_parts(transcript: Transcript, output: Any, path: str) -> list[Part]:
    if is_data(output):
        transcript.reader.notes.add(NoteKind.ADAPTED_MESSAGE, path, f"{path} was written as JSON text")
        return [spaced_json(output, path)]
    return _parts(transcript, [output] if isinstance(output, dict) else output, path, from_tool=True)


def _parts(transcript: Transcript, content: bodies.Content, path: str, *, from_tool: bool = False) -> list[Part]:
    def read(part: Any, path: str) -> Part:
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        if kind == "input_image":
            return pb.Image(
                url=read_typed(transcript.reader, part, path, {kind: bodies.ImageContent}, {}, "").image_url
            )
        if from_tool and kind in _MEDIA:
            return transcript.placeholder(path, _MEDIA[kind])
        return _text(transcript, part, path)

    return [content] if isinstance(content, str) else [read(part, f"{path}[{at}]") for at, part in enumerate(content)]


def _texts(transcript: Transcript, content: bodies.Content, path: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_text(transcript, part, f"{path}[{at}]") for at, part in enumerate(content)]


def _text(transcript: Transcript, part: Any, path: str) -> str:
    if isinstance(part, str):
        return part
    read = read_typed(transcript.reader, part, path, _PARTS, {}, f"{NO_FILES}, in input_text and input_image parts")
    return read.text if isinstance(read, bodies.TextContent) else read.refusal
