"""The grammars that requests get, compiled by the backend. Whatever they allow, the parser must read back."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest

from tests.support import shared_data
from tests.support.text import (
    CLOCK,
    KINDS,
    PARAMETERS,
    WEATHER,
    bytewise,
    ids_of,
    play,
    prepare,
    small,
    tokenizer_json,
    user,
)
from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_backend.sampling.grammar import GrammarCompiler
from tokenwire_backend.sampling.processors import LogitEdits
from tokenwire_backend.server.messages import _read_grammar

STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
CALL = '<tool_call>\n{"name": "wx", "arguments": {"city": "Paris"}}\n</tool_call>'
FORMATS = {
    "hermes": {},
    "llama3_json": {"tool_call_parser": "llama3_json"},
    "unknown": {"tool_call_parser": "none"},
    "mistral-named": {"tool_call_parser": "mistral"},
    "mistral-list": {"template": "brackets"},
}


@functools.cache
def compiler(kind):
    info = small(kind).info
    return GrammarCompiler(tokenizer_json(kind), info.vocab_size, info.eos_token_ids)


def compiled(kind, prepared):
    return compiler(kind).compile(_read_grammar(prepared.reply().submit(0).sampling.grammar), 0)


def allowed(mask):
    edits = LogitEdits()
    mask.emit(edits, 0)
    return np.flatnonzero(np.unpackbits(np.frombuffer(edits.masks[0][1], np.uint8), bitorder="little")).tolist()


def walk(kind, prepared, rng):
    """The reply of a model that picks any allowed token."""
    mask, ids, (eos,) = compiled(kind, prepared), [], small(kind).info.eos_token_ids
    while ids[-1:] != [eos]:
        options = allowed(mask)
        ids.append(eos if eos in options and rng.random() < 0.5 else rng.choice(options))
        mask.advance(ids[-1])
    return play(prepared, ids, engine_pb2.FINISH_STOP).choices[0]


def accepts(kind, prepared, ids):
    ids = [*ids, *small(kind).info.eos_token_ids]
    mask = compiled(kind, prepared)
    for id in ids:
        if id not in allowed(mask):
            return False
        mask.advance(id)
    return True


def check_calls(choice):
    assert choice.finish_reason == pb.FINISH_REASON_TOOL_CALLS and not choice.text
    for call in choice.tool_calls:
        jsonschema.validate(json.loads(call.arguments), {"wx": PARAMETERS, "now": {"const": {}}}[call.name])
    return [call.name for call in choice.tool_calls]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", FORMATS)
def test_required_and_named_tools(kind, form):
    model, rng = small(kind, reasoning_parser="none", **FORMATS[form]), random.Random(0)

    def replies(count, **fields):
        prepared = prepare(model, user("Hi"), tools=[WEATHER, CLOCK], **fields)
        return [check_calls(walk(kind, prepared, rng)) for _ in range(count)]

    required = replies(12, tool_choice="required")
    assert {name for names in required for name in names} == {"wx", "now"} and max(map(len, required)) > 1
    assert replies(5, tool_choice=CLOCK) == [["now"]] * 5
    assert list(map(len, replies(5, tool_choice="required", parallel_tool_calls=False))) == [1] * 5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    "outputs", [{"choice": ["true", "false"]}, {"json": '{"type": "boolean"}'}, {"regex": "true|false"}]
)
def test_free_tools_with_a_response_format_give_either(kind, form, outputs):
    model, rng = small(kind, reasoning_parser="none", **FORMATS[form]), random.Random(1)
    prepared = prepare(model, user("Hi"), tools=[WEATHER], sampling={"structured_outputs": outputs})
    choices = [walk(kind, prepared, rng) for _ in range(20)]
    assert {check_calls(choice)[0] if choice.tool_calls else choice.text for choice in choices} == {
        "wx",
        "true",
        "false",
    }


@pytest.mark.parametrize("kind", KINDS)
def test_the_constraint_starts_after_the_reasoning(kind):
    model = small(kind)
    for thinking, good, bad in [
        (True, ["Hm.</think>\n\n%s"], ["%s"]),
        (False, ["%s"], ["<think>Hm.</think>%s"]),
        (None, ["%s", "<think>Hm.</think>%s"], ["Hm.</think>%s"]),
    ]:
        fields = {"chat_template_kwargs": {} if thinking is None else {"thinking": thinking}}
        choice = prepare(model, user("Hi"), sampling={"structured_outputs": {"choice": ["yes"]}}, **fields)
        tool = prepare(model, user("Hi"), tools=[WEATHER], tool_choice="required", **fields)
        for prepared, text in ((choice, "yes"), (tool, CALL)):
            for script in good + bad:
                assert accepts(kind, prepared, ids_of(model, script % text)) == (script in good), (thinking, script)


@pytest.mark.parametrize("kind", KINDS)
def test_a_strict_tool_constrains_calls_and_leaves_text_free(kind):
    model = small(kind)
    assert not prepare(model, user("Hi"), tools=[WEATHER]).reply().submit(0).sampling.HasField("grammar")
    prepared = prepare(model, user("Hi"), tools=[STRICT])
    for text in ("", "Any <b>text", CALL, f"Wait.\n{CALL}\n{CALL}", f"<think>a</think>{CALL}"):
        assert accepts(kind, prepared, ids_of(model, text)), text
    wrong = "Wait. " + CALL.replace("Paris", "Rome")
    assert not accepts(kind, prepared, ids_of(model, wrong)) and not accepts(kind, prepared, bytewise(model, wrong))

    model = small(kind, tool_call_parser="llama3_json")
    prepared = prepare(model, user("Hi"), tools=[STRICT])
    for text, good in [
        ("Any {text}", True),
        ('{"name": "wx", "parameters": {"city": "Paris"}}', True),
        ('{"name": "wx"}', False),
    ]:
        assert accepts(kind, prepared, ids_of(model, text)) == good, text


def test_a_template_that_takes_back_one_call_gets_one():
    model = small(chat_template=str(shared_data("templates/llama3_1.jinja")))
    prepared, rng = prepare(model, user("Hi"), tools=[WEATHER], tool_choice="required"), random.Random(2)
    assert [check_calls(walk(KINDS[0], prepared, rng)) for _ in range(8)] == [["wx"]] * 8


def test_tool_schemas_keep_their_references_and_exact_parts():
    def required(parameters):
        tool = {"name": "f", "parameters": parameters}
        return prepare(
            small(), user("Hi"), tools=[tool], tool_choice="required", chat_template_kwargs={"thinking": False}
        )

    schema = {"$defs": {"one": {"const": 1}}, "properties": {"a": {"$ref": "#/$defs/one"}}, "required": ["a"]}
    assert walk(KINDS[0], required(schema), random.Random(3)).tool_calls[0].arguments == '{"a": 1}'
    schema = {"properties": {"a": {"const": 2**53 + 1}, "b": {"const": [None]}}, "required": ["a", "b"]}
    [call] = walk(KINDS[0], required(schema), random.Random(3)).tool_calls[:1]
    assert call.arguments == '{"a": 9007199254740993, "b": [null]}'
    with pytest.raises(RequestError, match='type "object"'):
        required({"type": "string"})
