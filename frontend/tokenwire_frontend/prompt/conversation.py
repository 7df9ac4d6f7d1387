"""A chat request, checked and parsed. Nothing here depends on the chat template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenwire._common.notes import NoteKind, Notes, misspelling_of
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.prompt import limits
from tokenwire_frontend.prompt.images import ChatImages, ImagePlace, image_as_text
from tokenwire_frontend.prompt.limits import at_most, read_object
from tokenwire_frontend.prompt.options import PromptOptions

ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_ROLE_NAMES = {"function": "tool", "human": "user", "ai": "assistant", "bot": "assistant", "model": "assistant"}
_CUSTOM_ROLE = re.compile(r"[A-Za-z][\w-]{0,63}", re.ASCII)
_FUNCTION_NAME = re.compile(r"[\w.:/-]{1,128}")
RESERVED_VARIABLES = (
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
    "raise_exception",
    "strftime_now",
    "namespace",
    "range",
    "dict",
)


@dataclass(slots=True)
class PastToolCall:
    """A call in an earlier assistant message."""

    id: str
    name: str
    text: str
    """The arguments as they were sent."""
    arguments: dict[str, Any] | None
    """None if `text` is not a JSON object."""


@dataclass(slots=True)
class Turn:
    """One message."""

    index: int
    """Its place in the request's `messages`."""
    role: str
    parts: Sequence[str]
    """The content. Empty for null content."""
    name: str | None = None
    calls: Sequence[PastToolCall] = ()
    call_id: str | None = None
    reasoning: str | None = None


@dataclass(slots=True)
class Conversation:
    turns: Sequence[Turn]
    tools: Sequence[dict[str, Any]] = ()
    variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@dataclass(frozen=True)
class ToolUse:
    """The calls that a reply may make."""

    functions: Sequence[dict[str, Any]]
    required: bool
    one_call: bool
    narrowed: bool
    """The prompt shows more tools than `functions`, so only a grammar can keep the model to these."""


def read_conversation(
    chat: pb.Chat, options: PromptOptions, notes: Notes, images: ChatImages | None = None
) -> Conversation:
    if not chat.messages:
        raise RequestError("messages is empty: give at least one message", field="messages")
    at_most(len(chat.messages), options.max_messages, "entries", "messages", "--max-messages")
    turns = [_read_turn(message, index, notes, images) for index, message in enumerate(chat.messages)]

    variables = read_object(chat.chat_template_kwargs, "chat_template_kwargs") if chat.chat_template_kwargs else {}
    for name in variables:
        if name in RESERVED_VARIABLES:
            fix = "only the server's --chat-template can" if name == "chat_template" else "the name is reserved"
            raise RequestError(f"chat_template_kwargs cannot set {name}: {fix}", field="chat_template_kwargs")

    continues = chat.continue_final_message
    if continues and chat.add_generation_prompt:
        raise RequestError(
            "continue_final_message and add_generation_prompt cannot both be true: the first continues the last "
            "message, and the second starts a new one",
            field="continue_final_message",
        )
    if continues and turns[-1].calls:
        raise RequestError(
            "continue_final_message cannot continue a message that has tool calls", field="continue_final_message"
        )
    add_prompt = chat.add_generation_prompt if chat.HasField("add_generation_prompt") else not continues
    return Conversation(turns, _read_tools(chat.tools, options, notes), variables, add_prompt, continues)


def read_tool_use(chat: pb.Chat, tools: Sequence[dict[str, Any]], options: PromptOptions) -> ToolUse | None:
    mode, name = chat.tool_choice.mode, chat.tool_choice.name
    if mode not in pb.ToolMode.values():
        raise RequestError(f"tool_choice has the unknown mode {mode}", field="tool_choice")
    if name and mode in (pb.TOOL_MODE_AUTO, pb.TOOL_MODE_NONE):
        raise RequestError("tool_choice names a function, so its mode cannot be auto or none", field="tool_choice")
    required = bool(name) or mode == pb.TOOL_MODE_REQUIRED
    if required and not tools:
        raise RequestError("tool_choice requires a call, and the request has no tools", field="tool_choice")
    if not tools or mode == pb.TOOL_MODE_NONE:
        return None
    if not required and not options.enable_auto_tool_choice:
        raise RequestError(
            "tool_choice must be required, none or a function: the server has --no-enable-auto-tool-choice",
            field="tool_choice",
        )
    chosen = {name} if name else set(chat.tool_choice.allowed)
    functions = [function for function in map(function_of, tools) if not chosen or function["name"] in chosen]
    if unknown := chosen - {function["name"] for function in functions}:
        message = f"tool_choice names {min(unknown)[:200]!r}, which is not among the tools"
        raise RequestError(message, field="tool_choice")
    serial = chat.HasField("parallel_tool_calls") and not chat.parallel_tool_calls
    return ToolUse(functions, required, one_call=serial or bool(name), narrowed=len(functions) < len(tools))


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    """Data sets, and transformers, also take a function without OpenAI's wrapper around it."""
    function: dict[str, Any] = tool.get("function", tool)
    return function


def _read_turn(message: pb.Message, index: int, notes: Notes, images: ChatImages | None) -> Turn:
    where = f"messages[{index}]"
    role = _read_role(message.role, f"{where}.role", notes)
    parts = []
    for at, part in enumerate(message.content_parts):
        if part.text and part.HasField("image"):
            raise RequestError(
                f"{where} has a part with both text and an image: give two parts", field=f"{where}.content"
            )
        parts.append(image_as_text(ImagePlace(index, at), role, images, notes) if part.HasField("image") else part.text)
    turn = Turn(index, role, parts, message.name or None)
    if message.HasField("content"):
        if turn.parts:
            raise RequestError(f"{where} has both content and content_parts: give one", field=f"{where}.content")
        turn.parts = [message.content]
    elif not turn.parts and role == "user":
        raise RequestError(f"{where}.content is missing: a user message needs it", field=f"{where}.content")
    elif not turn.parts and role != "assistant":
        notes.add(NoteKind.ADAPTED_MESSAGE, f"{where}.content", f"{where}.content is null, and became an empty string")

    if role == "assistant":
        turn.calls = [_read_call(call, f"{where}.tool_calls[{at}]") for at, call in enumerate(message.tool_calls)]
        turn.reasoning = message.reasoning_content if message.HasField("reasoning_content") else None
    elif message.tool_calls:
        raise RequestError(
            f"{where}.tool_calls is only for assistant messages, not {role}", field=f"{where}.tool_calls"
        )
    elif role == "tool" or role not in ROLES:
        turn.call_id = message.tool_call_id or None
    for name, kept in (("reasoning_content", turn.reasoning), ("tool_call_id", turn.call_id)):
        if getattr(message, name) and not kept:
            field = f"{where}.{name}"
            notes.add(NoteKind.IGNORED_FIELD, field, f"{field} was left out: a {role} message has no use for it")
    if not turn.parts and not turn.calls:
        turn.parts = [""]  # a reply that was cut off in its reasoning also comes back with null content
    return turn


def _read_role(given: str, field: str, notes: Notes) -> str:
    """Any other plain word is a role of the model's own, such as "ipython", and goes to the template."""
    if given in ROLES:
        return given
    if (role := _OTHER_ROLE_NAMES.get(given.lower(), given.lower())) in ROLES:
        if given != "function":
            notes.add(NoteKind.ADAPTED_MESSAGE, field, f"{field} is {given}, and was read as {role}")
        return role
    if not _CUSTOM_ROLE.fullmatch(given) or misspelling_of(given, ROLES):
        raise RequestError(f"{field} must be one of {', '.join(ROLES)}, not {given[:50]!r}", field=field)
    return given


def _read_call(call: pb.ToolCall, where: str) -> PastToolCall:
    if not call.name:
        raise RequestError(f"{where} has no function name", field=where)
    text = call.arguments if call.arguments.strip() else "{}"
    try:
        return PastToolCall(call.id, call.name, text, read_object(text, where))
    except RequestError:
        return PastToolCall(call.id, call.name, text, None)


def _read_tools(texts: Sequence[str], options: PromptOptions, notes: Notes) -> list[dict[str, Any]]:
    at_most(len(texts), limits.MAX_TOOLS, "entries", "tools")
    at_most(sum(len(text.encode()) for text in texts), options.max_schema_bytes, "bytes", "tools", "--max-schema-bytes")
    tools: dict[str, dict[str, Any]] = {}
    for index, text in enumerate(texts):
        where = f"tools[{index}]"
        tool = read_object(text, where)
        function = function_of(tool)
        if tool.get("type", "function") != "function" or not isinstance(function, dict):
            raise RequestError(f'{where} must look like {{"type": "function", "function": {{...}}}}', field=where)
        name = function.get("name")
        if not isinstance(name, str) or not _FUNCTION_NAME.fullmatch(name):
            raise RequestError(f"{where} needs a name of 1 to 128 letters, digits and _ - . : /", field=where)
        for key, kind, words in (("description", str, "a string"), ("parameters", dict, "a JSON schema object")):
            if key in function and function[key] is None:
                del function[key]
            elif not isinstance(function.get(key, kind()), kind):
                raise RequestError(f"{where}: {key} must be {words}", field=where)
        if tools.setdefault(name, tool) != tool:
            raise RequestError(f"{where} has the same name as an earlier tool, {name!r}", field=where)
        if tools[name] is not tool:
            notes.add(NoteKind.IGNORED_FIELD, where, f"{where} was left out: it repeats an earlier tool")
    return list(tools.values())
