"""A Messages request, as declarations, with a decision for each field of Anthropic's that is not one of ours."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tokenwire._common.json_reader import FieldRule, Harmless, JsonObject, LeftOut, Refused
from tokenwire_frontend.api.agents.request import AgentFields
from tokenwire_frontend.api.openai.bodies import ReasoningOptions, ResponseFormat
from tokenwire_frontend.api.openai.other_fields import ON_CHAT

Content = Annotated[str | list[Any], Meta(description="a string or a list of content blocks")]

_CACHE_HINT: dict[str, FieldRule] = {"cache_control": Harmless()}  # every prefix is cached anyway
_CITATIONS: dict[str, FieldRule] = {"citations": LeftOut("replies have no citations", off=({}, {"enabled": False}))}
_STATELESS = "is not supported: this server stores nothing, so send the whole conversation in messages"
_NO_EDITS: tuple[Any, ...] = ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]})


class ContentBlock(JsonObject):
    other_fields = _CACHE_HINT


class TextBlock(ContentBlock):
    text: str

    # The anthropic package adds `parsed_output` to a reply, which then comes back as history.
    other_fields = {**_CACHE_HINT, "parsed_output": Harmless(), "citations": LeftOut("the model sees only the text")}


class ImageSource(JsonObject):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""

    other_fields = {"media_type": Harmless()}  # the file shows it


class ImageBlock(ContentBlock):
    source: ImageSource


class ThinkingBlock(ContentBlock):
    thinking: str = ""
    signature: str = ""


class RedactedThinkingBlock(ContentBlock):
    data: str = ""


class ToolUseBlock(ContentBlock):
    id: str
    name: str
    input: Annotated[dict[str, Any] | str, Meta(description="an object")] = {}

    other_fields = {**_CACHE_HINT, "caller": Harmless(), "toolset_name": Harmless()}


class ToolResultBlock(ContentBlock):
    tool_use_id: str
    content: Content = ""
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"

    other_fields = {**_CACHE_HINT, "toolset_name": Harmless()}


class ToolReferenceBlock(ContentBlock):
    tool_name: str


class ToolAdditionBlock(ContentBlock):
    tool: dict[str, Any]


class ToolRemovalBlock(ContentBlock):
    tool: dict[str, Any]


class ChangedTool(JsonObject):
    """What a ToolAdditionBlock or a ToolRemovalBlock is about: a tool's name, or a new tool."""

    name: str = ""
    definition: dict[str, Any] | None = None


class DocumentSource(JsonObject):
    type: Literal["text", "content"]
    data: str = ""
    content: Content = []

    other_fields = {"media_type": Harmless()}


class DocumentBlock(ContentBlock):
    source: DocumentSource
    title: str = ""
    context: str = ""

    other_fields = {**_CACHE_HINT, **_CITATIONS}


class SearchResultBlock(ContentBlock):
    content: Content
    title: str = ""
    source: str = ""

    other_fields = {**_CACHE_HINT, **_CITATIONS}


class OutputConfig(JsonObject):
    effort: str | None = None
    format: ResponseFormat | None = None

    other_fields = {"task_budget": LeftOut("only max_tokens limits the reply")}


class InputMessage(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: Content = []
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: OutputConfig | None = None

    other_fields = {
        **_CACHE_HINT,
        "tool_calls": Refused("is OpenAI's form: send tool_use blocks in content, or use /v1/chat/completions"),
    }


class ClientTool(JsonObject):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] = []
    strict: bool | None = None
    defer_loading: bool = False

    other_fields = {
        **_CACHE_HINT,
        "eager_input_streaming": Harmless(),  # arguments always stream as they are written
        "allowed_callers": LeftOut("only the model itself calls tools", off=(["direct"],)),
        "parameters": Refused("is OpenAI's name: send input_schema"),
    }


class ToolChoiceFields(JsonObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(JsonObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"

    other_fields = {**ReasoningOptions.other_fields, "block_binding": Harmless()}


class MessagesBody(AgentFields, kw_only=True):
    messages: list[InputMessage]
    system: Content = ""
    tools: list[dict[str, Any]] = []
    tool_choice: ToolChoiceFields | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: ResponseFormat | None = None
    metadata: Any = None

    other_fields = {
        **ON_CHAT,
        **_CACHE_HINT,
        # Labels and billing, and what cloud providers put in the body in place of headers.
        **dict.fromkeys(("user_profile_id", "workspace_id", "billing_policy", "fallback_credit_token"), Harmless()),
        **dict.fromkeys(("betas", "anthropic_beta", "anthropic_version"), Harmless()),
        "speed": LeftOut("this server has one speed", off=("standard",)),
        "inference_geo": LeftOut("the model runs where this server's backends are", off=("global",)),
        "diagnostics": LeftOut("usage.cache_read_input_tokens shows what came from the cache"),
        "fallbacks": LeftOut("no other model takes over a request"),
        "server_timeout_minutes": LeftOut("close the connection to stop a reply"),
        "resumption": LeftOut("a stream ends with its connection", off=({"type": "disabled"},)),
        "context_management": LeftOut("this server never edits the history", off=_NO_EDITS),
        "compaction": Refused("is not supported: ask for a summary in a user message"),
        "thread": Refused(_STATELESS),
        "container": Refused("is not supported: this server runs no code"),
        "mcp_servers": Refused(
            "is not supported: connect to the servers in your client, and list their tools in tools"
        ),
    }
