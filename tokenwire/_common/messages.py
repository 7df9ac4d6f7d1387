"""OpenAI-style messages and tool choices, read into `tokenwire.v1`. HTTP and the Python client share it."""

from typing import Annotated, Any, Literal

import msgspec

from tokenwire._common.json_reader import (
    Alias,
    FieldRule,
    Harmless,
    JsonObject,
    JsonReader,
    LeftOut,
    Refused,
    json_text,
    refuse,
    shown,
)
from tokenwire._common.notes import NoteKind
from tokenwire.v1 import inference_pb2 as pb

_CACHE_HINTS = dict.fromkeys(("cache_control", "prompt_cache_breakpoint"), Harmless())  # every prefix is cached anyway
_MODES = {
    "auto": pb.TOOL_MODE_AUTO,
    "none": pb.TOOL_MODE_NONE,
    "required": pb.TOOL_MODE_REQUIRED,
    "any": pb.TOOL_MODE_REQUIRED,
}
_TOOL_CHOICES = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'


class TextPart(JsonObject, tag_field="type", tag="text"):
    text: str

    other_fields = {**_CACHE_HINTS, "annotations": Harmless(), "logprobs": Harmless()}


class InputTextPart(TextPart, tag="input_text"):
    pass


class OutputTextPart(TextPart, tag="output_text"):
    pass


class RefusalPart(JsonObject, tag_field="type", tag="refusal"):
    refusal: str


class ThinkingPart(JsonObject, tag_field="type", tag="thinking"):
    thinking: str

    other_fields = {**_CACHE_HINTS, "signature": Harmless(), "closed": Harmless()}


IMAGE_HINTS: dict[str, FieldRule] = {
    **_CACHE_HINTS,
    "detail": LeftOut("the model's processor decides an image's resolution", off=("auto", "high", "original")),
    "uuid": Harmless(),  # an image is known by its content
}


class ImageUrl(JsonObject):
    url: str

    other_fields = IMAGE_HINTS


class ImageUrlPart(JsonObject, tag_field="type", tag="image_url"):
    image_url: ImageUrl | str

    other_fields = IMAGE_HINTS


class InputImagePart(ImageUrlPart, tag="input_image"):
    pass


AnyPart = TextPart | InputTextPart | OutputTextPart | RefusalPart | ThinkingPart | ImageUrlPart | InputImagePart


class CalledFunction(JsonObject):
    name: str = ""
    arguments: Any = ""

    other_fields = {"parsed_arguments": Harmless()}


class JsonToolCall(CalledFunction):
    """Data sets give `name` and `arguments` with no `function` around them."""

    id: str | int = ""
    type: Literal["function", ""] = "function"
    function: CalledFunction | None = None

    other_fields = {"index": Harmless()}


class JsonMessage(JsonObject):
    role: str
    content: Annotated[
        str | list[str | AnyPart] | AnyPart | None,
        msgspec.Meta(description="a string or a list of text and image parts"),
    ] = None
    name: str | None = None
    tool_calls: list[JsonToolCall] = []
    function_call: CalledFunction | None = None
    tool_call_id: str | int | None = None
    reasoning_content: str | None = None
    refusal: str = ""

    other_fields = {
        "reasoning": Alias("reasoning_content"),
        "thinking": Alias("reasoning_content"),
        "tool_name": Alias("name"),
        "context": LeftOut("only content reaches the model"),  # Azure's citations, and no misspelling of content
        # A reply that is sent back as history brings the client library's own views of its content.
        **dict.fromkeys(("annotations", "parsed"), Harmless()),
        **_CACHE_HINTS,
        "audio": Refused("is not supported: this server reads only text and images"),
        "images": Refused("is not supported: put each image in content, as an image_url part"),
    }


class _FunctionName(JsonObject):
    name: str = ""

    other_fields = dict.fromkeys(("description", "parameters", "strict"), Harmless())  # a whole tool may stand here


class _NamedTool(_FunctionName):
    type: str = "function"
    function: _FunctionName | None = None


class _AllowedTools(JsonObject):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_NamedTool] = []


class _ToolChoiceObject(_NamedTool):
    allowed_tools: _AllowedTools | None = None


def read_message(reader: JsonReader, value: Any, path: str) -> pb.Message:
    if isinstance(value, dict) and value.get("role") in ("tool", "function") and is_data(value.get("content")):
        value = value | {"content": spaced_json(value["content"], path)}
        reader.notes.add(NoteKind.ADAPTED_MESSAGE, f"{path}.content", f"{path}.content was written as JSON text")
    given = reader.read(value, JsonMessage, path)
    calls = [_tool_call(call.function or call, str(call.id), path) for call in given.tool_calls]
    if given.function_call and given.function_call.name and not calls:
        calls = [_tool_call(given.function_call, "", path)]
    message = pb.Message(
        role=given.role,
        name=given.name,
        tool_calls=calls,
        tool_call_id=None if given.tool_call_id is None else str(given.tool_call_id),
        reasoning_content=given.reasoning_content or None,
    )
    if isinstance(given.content, str) or given.content == []:
        message.content = given.content if isinstance(given.content, str) else ""
    elif given.content is not None:
        for part in given.content if isinstance(given.content, list) else [given.content]:
            _add_part(message, part)
    if given.refusal and message.content_parts:
        message.content_parts.add(text=given.refusal)
    elif given.refusal and given.refusal != message.content:
        message.content = "\n".join(filter(None, (message.content, given.refusal)))
    return message


def read_tool_choice(reader: JsonReader, value: Any, path: str = "tool_choice") -> pb.ToolChoice:
    if not isinstance(value, dict):
        if not isinstance(value, str) or value not in _MODES:
            refuse(path, f"must be {_TOOL_CHOICES}; got {shown(value)}")
        return pb.ToolChoice(mode=_MODES[value])
    choice = reader.read(value, _ToolChoiceObject, path)
    if choice.type in _MODES:
        return pb.ToolChoice(mode=_MODES[choice.type])
    if choice.type == "allowed_tools":
        if choice.allowed_tools is None:
            refuse(f"{path}.allowed_tools", 'is required: {"mode": ..., "tools": [...]}')
        names = [(tool.function or tool).name for tool in choice.allowed_tools.tools]
        if not names and choice.allowed_tools.mode == "required":
            refuse(f"{path}.allowed_tools.tools", "is empty, so no call can be required")
        return pb.ToolChoice(mode=_MODES[choice.allowed_tools.mode if names else "none"], allowed=names)
    if choice.type not in ("function", "tool"):
        refuse(f"{path}.type", f'must be "function" or "allowed_tools"; got {shown(choice.type)}')
    if not (name := (choice.function or choice).name):
        refuse(f"{path}.function.name", "is required: the name of one of the tools")
    return pb.ToolChoice(mode=pb.TOOL_MODE_REQUIRED, name=name)


def is_data(content: Any) -> bool:
    """Whether a tool's result is a JSON value of its own, and not text or content parts."""
    if isinstance(content, list):
        return not all(isinstance(part, str) or (isinstance(part, dict) and "type" in part) for part in content)
    return not isinstance(content, str | None) and not (isinstance(content, dict) and content.get("type") == "text")


def _add_part(message: pb.Message, part: str | AnyPart) -> None:
    if isinstance(part, ThinkingPart):
        message.reasoning_content += "" if part.thinking == message.reasoning_content else part.thinking
    elif isinstance(part, ImageUrlPart):
        url = part.image_url
        message.content_parts.add(image=pb.Image(url=url if isinstance(url, str) else url.url))
    elif isinstance(part, RefusalPart):
        message.content_parts.add(text=part.refusal)
    else:
        message.content_parts.add(text=part if isinstance(part, str) else part.text)


def _tool_call(function: CalledFunction, id: str, path: str) -> pb.ToolCall:
    arguments = function.arguments
    text = arguments if isinstance(arguments, str) else spaced_json(arguments, path)
    return pb.ToolCall(id=id, name=function.name, arguments=text)


def spaced_json(value: Any, path: str) -> str:
    """With a space after each comma and colon, as chat templates write JSON."""
    return msgspec.json.format(json_text(value, path), indent=0)
