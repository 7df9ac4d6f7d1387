"""Turns structured outputs and tool_choice into the grammar that the backend enforces."""

import json
from collections.abc import Mapping
from typing import Any

from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.formats.base import HERMES_CLOSE, MISTRAL_ARGS, CallFormat, ReplyFormat
from tokenwire_frontend.prompt import limits
from tokenwire_frontend.prompt.conversation import ToolUse
from tokenwire_frontend.prompt.options import PromptOptions

_FIELD = "structured_outputs"
# The spacing of the calls in the model's own history. Free whitespace lets a small model pad for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


def answer_forms(sampling: pb.Sampling, options: PromptOptions) -> list[engine_pb2.Constraint]:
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
        limits.read_object(given.json, _FIELD)
        return [engine_pb2.Constraint(json_schema=given.json)]
    return [engine_pb2.Constraint(regex=given.regex) if given.regex else engine_pb2.Constraint(grammar=given.grammar)]


def build_grammar(
    answers: list[engine_pb2.Constraint], tools: ToolUse | None, markup: ReplyFormat, added_ids: Mapping[str, int]
) -> engine_pb2.Grammar | None:
    """A required call leaves no room for an answer. A free one is constrained if the answer is, or a tool is strict."""
    grammar = engine_pb2.Grammar(any_of=answers, field=_FIELD)
    if tools and markup.calls and (tools.required or answers or any(each.get("strict") for each in tools.functions)):
        calls = engine_pb2.Constraint(
            grammar=_calls_grammar(tools, markup.calls, added_ids, or_text=not (tools.required or answers))
        )
        if answers and not tools.required:
            grammar = engine_pb2.Grammar(any_of=[*answers, calls], field=f"{_FIELD} or tools")
        else:
            grammar = engine_pb2.Grammar(any_of=[calls], field="tools")
    if not grammar.any_of:
        return None
    if markers := markup.reasoning:
        grammar.reasoning.opened = markup.reasoning_opened
        grammar.reasoning.open.CopyFrom(engine_pb2.Marker(text=markers.open, token_id=added_ids.get(markers.open)))
        grammar.reasoning.close.CopyFrom(engine_pb2.Marker(text=markers.close, token_id=added_ids.get(markers.close)))
    return grammar


def _calls_grammar(tools: ToolUse, form: CallFormat, added_ids: Mapping[str, int], *, or_text: bool) -> str:
    """In llguidance's Lark. `calls` is all that follows the first opening marker."""

    def marker(text: str) -> str:
        return f"<[{added_ids[text]}]>" if text in added_ids else _literal(text)

    def repeated(one: str, between: str) -> str:
        return one if tools.one_call else f"{one} ({between} {one})*"

    calls, rules = [], []
    for index, function in enumerate(tools.functions):
        name = function["name"]
        if form is CallFormat.MISTRAL_NAMED:
            calls.append(f"{_literal(name)} {marker(MISTRAL_ARGS)} arguments_{index}")
        else:
            key = "parameters" if form is CallFormat.LLAMA else "arguments"
            head = _literal(f'{{"name": "{name}", "{key}": ')
            calls.append(f'{head} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: %json {json.dumps(_arguments_schema(function))}")

    opening = form.markers[0]
    shape = {
        CallFormat.HERMES: repeated(rf'"\n" call "\n" {marker(HERMES_CLOSE)}', rf'"\n" {marker(opening)}'),
        CallFormat.LLAMA: repeated("call", '"; "'),
        CallFormat.MISTRAL_LIST: '"[" ' + repeated("call", '", "') + ' "]"',
        CallFormat.MISTRAL_NAMED: repeated("call", marker(opening)),
    }[form]
    rules += [f"calls: {shape}", f"call: {' | '.join(calls)}"]

    if form is CallFormat.LLAMA:
        start = r"start: calls | /\s*[^{\s](?s:.*)/" if or_text else "start: calls"
    elif not or_text:
        start = f"start: {marker(opening)} calls"
    else:
        start = "start: TEXT | lead calls" + (f" | TEXT? {marker(opening)} calls" if opening in added_ids else "")
        rules += [f"lead[lazy]: TEXT {_literal(opening)}", "TEXT: /(?s:.*)/"]
    return "\n".join([start, *rules])


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = dict(function.get("parameters") or {"properties": {}})
    if schema.setdefault("type", "object") != "object":
        raise RequestError(f'the parameters of the tool {function["name"]!r} must have type "object"', field="tools")
    # JSON Schema allows keys that are not listed, but a function cannot take them.
    listed, required = schema.get("properties"), schema.get("required", [])
    plain = schema.keys() <= _PLAIN_OBJECT_KEYS and isinstance(listed, dict) and isinstance(required, list)
    if plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        schema["additionalProperties"] = False
    return schema | {"x-guidance": _SPACING}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
