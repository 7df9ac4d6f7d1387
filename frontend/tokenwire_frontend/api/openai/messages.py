"""A conversation and its tools, read into `pb.Chat`."""

from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai.fields import BOOL, LIST, OBJECT, TEXT, Fields, Kind, checked, json_text, shown

_CONTENT = Kind(str | list, "a string or a list of text parts")
_ARGUMENTS = Kind(str | dict, "a JSON object, or its text")
_TOOL_CHOICE = Kind(str | dict, '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}')
_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}
_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")  # every prefix is cached anyway


def read_chat(fields: Fields) -> pb.Chat:
    if "messages" not in fields:
        fields.refuse("messages", "is required: a list of messages")
    if "chat_template" in fields:
        fields.refuse("chat_template", "cannot come with a request; start the server with --chat-template")
    if fields.take("functions", LIST):
        fields.refuse("functions", "is not supported; use tools")
    fields.one_of("function_call", "none", "auto")
    fields.only_defaults({"add_special_tokens": False})  # the template writes them

    variables = fields.take("chat_template_kwargs", OBJECT) or {}
    effort = fields.take("reasoning_effort", TEXT)
    if effort is not None and variables.setdefault("reasoning_effort", effort) != effort:
        fields.refuse("reasoning_effort", "differs from chat_template_kwargs.reasoning_effort; keep one")
    return pb.Chat(
        messages=[_read_message(message) for message in fields.children("messages")],
        tools=[
            json_text(checked(tool, OBJECT, f"tools[{index}]"), f"tools[{index}]")
            for index, tool in enumerate(fields.take("tools", LIST) or ())
        ],
        tool_choice=_read_tool_choice(fields),
        parallel_tool_calls=fields.take("parallel_tool_calls", BOOL),
        add_generation_prompt=fields.take("add_generation_prompt", BOOL),
        continue_final_message=fields.take("continue_final_message", BOOL),
        chat_template_kwargs=json_text(variables, "chat_template_kwargs") if variables else "",
    )


def _read_message(fields: Fields) -> pb.Message:
    reasoning, alias = fields.take("reasoning_content", TEXT), fields.take("reasoning", TEXT)
    if reasoning and alias and reasoning != alias:
        fields.refuse("reasoning", "differs from reasoning_content; keep one")
    message = pb.Message(
        role=fields.need("role", TEXT),
        name=fields.take("name", TEXT),
        tool_calls=[_read_call(call) for call in fields.children("tool_calls")],
        tool_call_id=fields.take("tool_call_id", TEXT),
        reasoning_content=reasoning or alias,
    )
    content = fields.take("content", _CONTENT)
    if isinstance(content, list) and content:
        for index, part in enumerate(content):
            text = part if isinstance(part, str) else _read_part(Fields(part, f"{fields.path('content')}[{index}]"))
            message.content_parts.add(text=text)
    elif content is not None:
        message.content = content or ""
    # A reply that is sent back as history brings the client library's own views of its content.
    fields.skip("annotations", "parsed", *_CACHE_HINTS)
    fields.only_defaults({"refusal": ""})
    fields.finish()
    return message


def _read_part(fields: Fields) -> str:
    kind = fields.need("type", TEXT)
    if kind not in ("text", "refusal"):
        fields.refuse("type", f'is {shown(kind)}, but this server reads only "text" parts')
    text: str = fields.need(kind, TEXT)
    fields.skip(*_CACHE_HINTS)
    fields.finish()
    return text


def _read_call(fields: Fields) -> pb.ToolCall:
    fields.one_of("type", "function")
    function = fields.child("function")
    arguments = function.take("arguments", _ARGUMENTS)
    call = pb.ToolCall(
        id=fields.take("id", TEXT),
        name=function.need("name", TEXT),
        arguments=json_text(arguments, function.path("arguments")) if isinstance(arguments, dict) else arguments,
    )
    function.skip("parsed_arguments")
    function.finish()
    fields.skip("index")
    fields.finish()
    return call


def _read_tool_choice(fields: Fields) -> pb.ToolChoice | None:
    choice = fields.take("tool_choice", _TOOL_CHOICE)
    if choice is None:
        return None
    if isinstance(choice, str):
        if choice not in _MODES:
            fields.refuse("tool_choice", f"must be {_TOOL_CHOICE.wanted}; got {shown(choice)}")
        return pb.ToolChoice(mode=_MODES[choice])
    named = Fields(choice, "tool_choice")
    named.one_of("type", "function")
    function = named.child("function")
    if not (name := function.take("name", TEXT)):
        function.refuse("name", "is required: the name of one of the tools")
    function.finish()
    named.finish()
    return pb.ToolChoice(mode=pb.TOOL_MODE_REQUIRED, name=name)
