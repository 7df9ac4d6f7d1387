"""A Responses request, as declarations, with a decision for each field of OpenAI's that is not one of ours."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tokenwire._common.json_reader import FieldRule, Harmless, JsonObject, LeftOut, Refused
from tokenwire._common.messages import IMAGE_HINTS
from tokenwire_frontend.api.agents.request import AgentFields
from tokenwire_frontend.api.openai.bodies import Limit, ReasoningOptions, ResponseFormat
from tokenwire_frontend.api.openai.other_fields import ON_CHAT

Content = Annotated[str | list[Any], Meta(description="a string or a list of content parts")]
Arguments = Annotated[str | dict[str, Any], Meta(description="a JSON object, or its text")]

STATELESS = "this server stores nothing, so send the whole conversation in input, with the output of earlier responses"

# What an item had in the reply that it came from, and what the openai package added to it.
_ITEM_LABELS: dict[str, FieldRule] = dict.fromkeys(
    ("id", "status", "phase", "caller", "async", "async_", "created_by", "execution", "parsed_arguments"), Harmless()
)
_TOOL_OPTIONS: dict[str, FieldRule] = {
    "allowed_callers": LeftOut("only the model itself calls tools", off=(["direct"],)),
    "async": LeftOut("a reply ends with its calls"),
    "output_schema": LeftOut("describe the tool's result in its description"),
}


class InputItem(JsonObject):
    other_fields = _ITEM_LABELS


class MessageItem(InputItem):
    role: str
    content: Content

    other_fields = {
        **_ITEM_LABELS,
        "tool_calls": Refused("is a chat's form: send function_call items, or use /v1/chat/completions"),
        "tool_call_id": Refused("is a chat's form: send a function_call_output item, or use /v1/chat/completions"),
    }


class TextContent(JsonObject):
    text: str

    other_fields = dict.fromkeys(("annotations", "logprobs", "parsed", "prompt_cache_breakpoint"), Harmless())


class ImageContent(JsonObject):
    image_url: str

    other_fields = {
        **IMAGE_HINTS,
        "file_id": Refused("is not supported: this server stores no files, so send image_url"),
    }


class RefusalContent(JsonObject):
    refusal: str


class ReasoningItem(InputItem):
    content: Content = []
    summary: Content = []
    encrypted_content: str = ""


class FunctionCallItem(InputItem):
    call_id: str
    name: str
    arguments: Arguments = ""
    namespace: str = ""


class CustomCallItem(InputItem):
    call_id: str
    name: str
    input: str = ""
    namespace: str = ""


class CallOutputItem(InputItem):
    call_id: str = ""
    output: Any = ""

    other_fields = {**_ITEM_LABELS, "name": Harmless(), "namespace": Harmless()}  # the call has them


class ToolSearchCallItem(InputItem):
    call_id: str = ""
    arguments: Arguments = ""


class ToolSearchOutputItem(InputItem):
    tools: list[dict[str, Any]]
    call_id: str = ""


class AdditionalToolsItem(InputItem):
    tools: list[dict[str, Any]]

    other_fields = {**_ITEM_LABELS, "role": Harmless()}


class ToolDeclaration(JsonObject):
    description: str | None = None

    other_fields = _TOOL_OPTIONS


class FunctionTool(ToolDeclaration, kw_only=True):
    name: str
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool = False


class CustomInputFormat(JsonObject):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(ToolDeclaration, kw_only=True):
    name: str
    format: CustomInputFormat = msgspec.field(default_factory=CustomInputFormat)
    defer_loading: bool = False


class NamespaceTool(ToolDeclaration, kw_only=True):
    name: Annotated[str, Meta(max_length=128, description="a string of at most 128 characters")]
    tools: list[dict[str, Any]]


class ToolSearchTool(ToolDeclaration):
    execution: Literal["server", "client"] = "server"
    parameters: dict[str, Any] | None = None


class ChosenTool(JsonObject):
    """`tool_choice` as an object, or an entry in its list of allowed tools."""

    name: str = ""
    namespace: str = ""


class AllowedToolsChoice(JsonObject):
    tools: list[dict[str, Any]]
    mode: Literal["auto", "required"] = "auto"


class ReasoningConfig(JsonObject):
    effort: str | None = None

    other_fields = {
        **ReasoningOptions.other_fields,
        **dict.fromkeys(
            ("summary", "generate_summary"), LeftOut("the whole reasoning comes as reasoning_text", off=("none",))
        ),
        "context": LeftOut("the chat template decides which earlier reasoning the model sees", off=("auto",)),
        "mode": LeftOut("the model has one mode", off=("standard",)),
        "experimental": LeftOut("this server stores nothing"),
    }


class TextConfig(JsonObject):
    format: ResponseFormat | None = None

    other_fields = {"verbosity": ON_CHAT["verbosity"]}


class ResponsesBody(AgentFields, kw_only=True):
    input: Annotated[str | list[Any], Meta(description="a string or a list of items")] = []
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | dict[str, Any] | None,
        Meta(description='"auto", "none", "required" or {"type": "function", "name": ...}'),
    ] = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningConfig = msgspec.field(default_factory=ReasoningConfig)
    text: TextConfig = msgspec.field(default_factory=TextConfig)
    include: list[str] = []
    metadata: Annotated[dict[str, str | int | float | bool | None], Meta(description="an object of strings")] = {}
    prompt_cache_options: dict[str, Any] = {}

    other_fields = {
        **ON_CHAT,
        **dict.fromkeys(("client_metadata", "access_programs", "storage_routing", "background_options"), Harmless()),
        "max_tool_calls": Harmless(),  # it limits only hosted tools
        **dict.fromkeys(("previous_response_id", "conversation"), Refused(f"is not supported: {STATELESS}")),
        "background": Refused("is not supported: this server stores nothing, so wait for the reply or stream it"),
        "prompt": Refused("is not supported: this server stores no prompts, so send its text in instructions"),
        "messages": Refused("is a chat's field: send input, or use /v1/chat/completions"),
        "system": Refused("is not a field of this API: send instructions"),
        "image": Refused("is not supported: replies are text"),
        "truncation": LeftOut("input that does not fit is refused, never dropped", off=("disabled",)),
        "context_management": LeftOut("this server never compacts the history"),
        "personality": LeftOut("describe it in instructions"),
    }
