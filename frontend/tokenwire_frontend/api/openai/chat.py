"""A body's conversation, tools and template variables, translated to `pb.Chat`."""

from typing import Any

from tokenwire._common.json_reader import JsonReader, json_text, refuse
from tokenwire._common.messages import read_message, read_tool_choice
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai.bodies import ChatFields, ReasoningOptions
from tokenwire_frontend.prompt.variables import THINKING_SWITCHES


def to_chat(reader: JsonReader, fields: ChatFields) -> pb.Chat:
    tools = [*fields.tools, *({"type": "function", "function": function} for function in fields.functions)]
    variables = _template_variables(fields)
    chat = pb.Chat(
        messages=[read_message(reader, message, f"messages[{at}]") for at, message in enumerate(fields.messages)],
        tools=[json_text(tool, f"tools[{at}]") for at, tool in enumerate(tools)],
        parallel_tool_calls=False if uses_functions(fields) else fields.parallel_tool_calls,
        add_generation_prompt=fields.add_generation_prompt,
        continue_final_message=bool(fields.continue_final_message),
        chat_template_kwargs=json_text(variables, "chat_template_kwargs") if variables else "",
    )
    if fields.tool_choice not in (None, "", {}):
        chat.tool_choice.CopyFrom(read_tool_choice(reader, fields.tool_choice))
    elif fields.function_call not in (None, "", {}):
        chat.tool_choice.CopyFrom(read_tool_choice(reader, fields.function_call, "function_call"))
    return chat


def uses_functions(fields: ChatFields) -> bool:
    """The request is in the form that came before `tools`, whose reply has a single `function_call`."""
    return bool(fields.functions) and not fields.tools


def _template_variables(fields: ChatFields) -> dict[str, Any]:
    """chat_template_kwargs, with the fields that are short for one of its keys."""
    variables = dict(fields.chat_template_kwargs)
    reasoning = fields.reasoning
    if isinstance(reasoning, str):
        reasoning = ReasoningOptions(effort=reasoning or None)
    elif not isinstance(reasoning, ReasoningOptions):
        reasoning = ReasoningOptions(enabled=reasoning)
    enabled = reasoning.type != "disabled" if reasoning.type else reasoning.enabled
    for field, variable, value in (
        ("documents", "documents", fields.documents or None),
        ("reasoning_effort", "reasoning_effort", fields.reasoning_effort or None),
        *(("enable_thinking", switch, fields.enable_thinking) for switch in THINKING_SWITCHES),
        ("reasoning", "reasoning_effort", reasoning.effort),
        *(("reasoning", switch, enabled) for switch in THINKING_SWITCHES),
    ):
        if value is not None and variables.setdefault(variable, value) != value:
            refuse(field, f"differs from another setting of {variable}, in chat_template_kwargs or beside it; keep one")
    return variables
