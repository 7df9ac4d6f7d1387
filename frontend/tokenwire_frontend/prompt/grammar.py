"""Turns structured outputs and tool_choice into the grammar that the backend enforces."""

from collections.abc import Mapping
from dataclasses import replace

from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.formats.base import ReplyFormat
from tokenwire_frontend.formats.lark import CallGrammarBuilder
from tokenwire_frontend.prompt import limits
from tokenwire_frontend.prompt.conversation import ToolUse
from tokenwire_frontend.prompt.options import PromptOptions
from tokenwire_frontend.prompt.request_schemas import RequestSchemas

_FIELD = "structured_outputs"


def answer_forms(sampling: pb.Sampling, options: PromptOptions, schemas: RequestSchemas) -> list[engine_pb2.Constraint]:
    """The forms that `structured_outputs` allows. Empty if it is unset."""
    if not sampling.HasField("structured_outputs"):
        return []
    given = sampling.structured_outputs
    kinds = [field.name for field, value in given.ListFields() if value is not False]
    if len(kinds) != 1:
        raise RequestError(
            f"{_FIELD} must have exactly one of json, json_object, regex, choice and grammar, "
            f"and has {' and '.join(kinds) or 'none'}",
            field=_FIELD,
        )
    limits.at_most(given.ByteSize(), options.max_schema_bytes, "bytes", _FIELD, "--max-schema-bytes")
    limits.at_most(len(given.choice), limits.MAX_CHOICES, "choices", _FIELD)
    if given.choice:
        return [engine_pb2.Constraint(literal=choice) for choice in dict.fromkeys(given.choice)]
    if given.json_object:
        return [engine_pb2.Constraint(json_schema='{"type": "object"}')]
    if not getattr(given, kinds[0]):
        raise RequestError(f"{_FIELD} has an empty {kinds[0]}", field=_FIELD)
    if given.json:
        return [schemas.for_answer(given.json, _FIELD)]
    return [engine_pb2.Constraint(regex=given.regex) if given.regex else engine_pb2.Constraint(grammar=given.grammar)]


def build_grammar(
    answers: list[engine_pb2.Constraint],
    tools: ToolUse | None,
    reply_format: ReplyFormat,
    added_ids: Mapping[str, int],
    request_schemas: RequestSchemas,
) -> engine_pb2.Grammar | None:
    """The grammar for the whole reply, or None if it is unconstrained.

    Required calls replace the answer's forms. Optional calls are constrained if the answer is, if a tool is strict,
    or if only some of the tools are allowed.
    """
    reasoning, calls = reply_format.reasoning, None
    builder = CallGrammarBuilder({}, False, False, added_ids, after_reasoning=reasoning is not None)
    strict = tools is not None and any(function.get("strict") for function in tools.functions)
    if tools and reply_format.tools and (tools.required or tools.narrowed or answers or strict):
        as_json = reply_format.tools.arguments_are_json
        schemas = {each["name"]: request_schemas.for_arguments(each, as_json=as_json) for each in tools.functions}
        builder = replace(builder, schemas=schemas, one_call=tools.one_call, or_text=not (tools.required or answers))
        calls = reply_format.tools.grammar(builder)
        answers = [] if tools.required else answers
        if reply_format.tools.includes_reasoning and not answers:
            reasoning = None
    if not (answers or calls):
        return None
    field = f"{_FIELD} or tools" if answers and calls else "tools" if calls else _FIELD
    if reasoning and answers and (frame := reasoning.frame(builder, calls)):
        return engine_pb2.Grammar(any_of=answers, field=field, frame=frame)
    grammar = engine_pb2.Grammar(any_of=answers, field=field)
    if calls:
        grammar.any_of.add(grammar=calls)
    if markers := reasoning:
        grammar.reasoning.opened = reply_format.reasoning_opened
        grammar.reasoning.open.CopyFrom(engine_pb2.Marker(text=markers.open, token_id=added_ids.get(markers.open)))
        grammar.reasoning.close.CopyFrom(engine_pb2.Marker(text=markers.close, token_id=added_ids.get(markers.close)))
    return grammar
