"""Each format's grammar, compiled by the backend. What it allows fits the schema, and is what the template writes."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest

from tests.support.families import PYTHONIC, TAGGED, TEMPLATES, family, files, parsed_calls, reply, tool, written
from tests.support.text import bytewise, ids_of, play, prepare, user
from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import RequestError
from tokenwire_backend.sampling.grammar import GrammarCompiler
from tokenwire_backend.sampling.processors import LogitEdits
from tokenwire_backend.server.messages import _read_grammar

NODE = {
    "type": "object",
    "properties": {"id": {"type": "integer", "minimum": 1, "maximum": 9}, "next": {"$ref": "#/$defs/node"}},
    "required": ["id"],
    "additionalProperties": False,
}
PROPERTIES = {
    "city": {"type": "string", "enum": ["Oslo", "Oslo 2", 'a"b']},
    "code": {"type": "string", "pattern": r"^[A-Z]\d/$"},
    "day": {"type": "string", "format": "date"},
    "dry-run": {"type": "boolean"},
    "list": {"type": "array", "items": {"enum": ["a", 1, None]}, "minItems": 1, "maxItems": 3},
    "node": {"$ref": "#/$defs/node"},
    "note": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 4}, {"type": "null"}]},
    "pair": {"const": {"a": [True, "b"]}},
}
TOOLS = [tool("wx", PROPERTIES, ["day"], **{"$defs": {"node": NODE}}), tool("wx.now", {})]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
GOOD = {
    "city": "Oslo",
    "code": "A1/",
    "day": "2024-02-29",
    "dry-run": False,
    "list": ["a", None],
    "node": {"id": 1, "next": {"id": 2}},
    "note": None,
    "pair": {"a": [True, "b"]},
}
BAD = [{"city": "Rome"}, {"code": "A1"}, {"day": "today"}, {"list": []}, {"node": {"id": 0}}, {"note": "x"}, {"z": 1}]
every_family = pytest.mark.parametrize("name", TEMPLATES)
one_of_each_notation = pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "deepseek_v32", "gemma4", "pythonic"])


@functools.cache
def compiler(with_tokens):
    info = family("glm45", with_tokens).info
    return GrammarCompiler(files(with_tokens).tokenizer_json, info.vocab_size, info.eos_token_ids)


class Constrained:
    """One request to a family's model."""

    def __init__(self, name, tools=TOOLS, with_tokens=True, **fields):
        self.model = family(name, with_tokens)
        self.prepared = prepare(self.model, user("Hi"), tools=tools, **fields)
        self.eos = self.model.info.eos_token_ids[0]
        grammar = _read_grammar(self.prepared.reply().submit(0).sampling.grammar)
        self.mask, self.length = compiler(with_tokens).compile(grammar, 0), 0

    def allowed(self):
        edits = LogitEdits()
        self.mask.emit(edits, 0)
        return np.flatnonzero(np.unpackbits(np.frombuffer(edits.masks[0][1], np.uint8), bitorder="little")).tolist()

    def follow(self, choose):
        """The tokens that `choose` picks up to EOS, or None if it picks one that is not allowed."""
        ids = []
        while (id := choose(options := self.allowed())) in options and id != self.eos:
            ids.append(id)
            self.mask.advance(id)
        self.mask.rewind(len(ids))
        return ids if id in options else None

    def accepts(self, text, encode=ids_of):
        ids = iter([*encode(self.model, text), self.eos])
        return self.follow(lambda _: next(ids)) is not None

    def walk(self, rng):
        """The text and the reply of a model that picks any allowed token, and leans towards markup."""

        def choose(options):
            added = [id for id in options if id in self.model.detokenizer.added_ids.values()]
            return rng.choice(added if added and rng.random() < 0.3 else options)

        ids = self.follow(choose)
        return self.model.detokenizer.decode(ids), play(
            self.prepared, [*ids, self.eos], engine_pb2.FINISH_STOP
        ).choices[0]


def without_reasoning(name):
    return name if name == "openai" else TEMPLATES[name].replace("think>", "t>").replace("channel", "c")


@every_family
@pytest.mark.parametrize("with_tokens", [True, False])
def test_a_required_call_is_in_the_models_own_syntax_and_fits_its_schema(name, with_tokens):
    request = Constrained(name, with_tokens=with_tokens, tool_choice="required")
    calls = [("wx", GOOD), ("wx.now", {}), ("wx", {"day": GOOD["day"], "note": "a\nb"})][
        : 1 if name == "openai" else None
    ]
    for reasoning in ({}, {"reasoning_content": "Hm."}):
        assert request.accepts(written(request.model, TOOLS, *calls, **reasoning))
    assert not request.accepts("Hello") and not request.accepts(written(request.model, TOOLS, ("wx", {})))
    for change in BAD:
        assert not request.accepts(written(request.model, TOOLS, ("wx", GOOD | change))), change


@every_family
def test_whatever_the_grammar_allows_is_parsed_and_renders_back(name):
    request, rng, seen = Constrained(without_reasoning(name), tool_choice="required"), random.Random(0), set()
    for _ in range(6):
        text, choice = request.walk(rng)
        assert choice.tool_calls and not choice.text, text
        for function, arguments in parsed_calls(choice):
            jsonschema.validate(arguments, SCHEMAS[function] | {"additionalProperties": False})
            seen.add(function)
        again = [(each.name, json.loads(each.arguments), each.id) for each in choice.tool_calls]
        # JSON and Python have several spellings of a string, and Harmony of a header. Kimi's ids are renumbered.
        if name in (*TAGGED, "gemma4") or (name != "openai" and not {"\\", "'"} & set(text) and len(again) == 1):
            assert written(request.model, TOOLS, *again) == text.lstrip()
    assert "wx" in seen


@every_family
def test_a_named_function_is_called_once(name):
    request = Constrained(name, tool_choice={"type": "function", "function": {"name": "wx.now"}})
    now, other = ("wx.now", {}), ("wx", GOOD)
    for calls in ([now], [now, now], [other]):
        assert request.accepts(written(request.model, TOOLS, *calls)) == (calls == [now])


@every_family
def test_a_strict_tool_constrains_calls_and_leaves_text_free(name):
    request = Constrained(name, [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}])
    text = "<|channel|>final<|message|>a < b" if name == "openai" else "a < b"
    before = {"openai": "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant", "pythonic": ""}.get(
        name, "So <"
    )
    good, bad = (written(request.model, TOOLS, ("wx", GOOD | change)) for change in ({}, BAD[0]))
    assert request.accepts(text) and request.accepts(good) and request.accepts(before + good)
    assert not request.accepts(before + bad) and not request.accepts(before + bad, bytewise)
    if name == "qwen3_coder":
        assert not request.accepts(bad.removeprefix("<tool_call>").removesuffix("</tool_call>"))


@every_family
def test_a_response_format_allows_an_answer_or_a_call(name):
    request = Constrained(name, sampling={"structured_outputs": {"json": '{"type": "array", "maxItems": 0}'}})
    for reasoning in ({}, {"reasoning_content": "Hm."}):
        assert request.accepts(written(request.model, TOOLS, ("wx", GOOD), **reasoning))
        for content in ("[]", "[1]"):
            text = written(request.model, TOOLS, content=content, tool_calls=[], **reasoning)
            assert request.accepts(text) == (content == "[]")


def test_a_constrained_string_may_hold_markup_that_does_not_end_it():
    tools = [tool("f", {"a": {"type": "string"}, "b": {"type": "string"}})]
    request = Constrained("qwen3_coder", tools, tool_choice="required")
    for value in ("<parameter=b>x</parameter>", "</parameter>\n</a>\n</function>", "<function=f>"):
        calls = [("f", {"a": value, "b": value})] * 2
        text = written(request.model, tools, *calls)
        assert request.accepts(text)
        assert parsed_calls(reply(request.model, request.prepared, text)) == calls


def test_python_strings_may_have_either_quote():
    request = Constrained("pythonic", tool_choice="required")
    assert request.accepts("[wx(city='Oslo', day=\"2024-02-29\")]") and not request.accepts("[wx(day='today')]")


def test_harmony_takes_the_header_that_its_models_write_and_puts_an_answer_in_the_final_channel():
    request = Constrained("openai", tool_choice="required")
    assert request.accepts("<|channel|>commentary to=functions.wx.now <|constrain|>json<|message|>{}")
    request, rng = Constrained("openai", [], sampling={"structured_outputs": {"choice": ["a", "b"]}}), random.Random(0)
    choices = [request.walk(rng)[1] for _ in range(10)]
    assert {choice.text for choice in choices} == {"a", "b"} and any(choice.reasoning_content for choice in choices)


@one_of_each_notation
@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        ({"properties": {"a": {}}}, [{}, {"a": 'x\n"y" <b>'}, {"a": [1, {"b c": None}]}], [{"b": 1}]),
        ({"additionalProperties": {"type": "integer"}}, [{}, {"x": 1, "y": 2}], [{"x": "one"}]),
        (
            {"properties": {"a": {"type": "boolean"}}, "additionalProperties": True},
            [{"a": True, "ab": "x"}, {"b": 1}],
            [{"a": "x"}],
        ),
        (
            {"anyOf": [{"properties": {key: {"type": "integer"}}, "required": [key]} for key in "ab"]},
            [{"a": 1}, {"b": 1}],
            [{}, {"a": "x"}],
        ),
        (
            {"properties": {"a": {"allOf": [{"type": "number", "minimum": 1}, {"type": "integer", "minimum": 3}]}}},
            [{"a": 3}],
            [{"a": 2}, {"a": 3.5}],
        ),
        (
            {"properties": {"a": {"type": "array", "prefixItems": [{"const": 1}, {"const": "x"}], "items": False}}},
            [{"a": [1, "x"]}, {"a": [1]}, {"a": []}],
            [{"a": [1, "x", 1]}, {"a": ["x", 1]}],
        ),
        ({"properties": {"a": {"type": "string", "pattern": "b+c"}}}, [{"a": "abbcd"}], [{"a": "ac"}]),
        ({"properties": {"a": {"const": 2**53 + 1}}}, [{"a": 2**53 + 1}], [{"a": 2**53}]),
        ({"properties": {"a": {"type": "integer", "not": {"const": 1}}}, "minProperties": 1}, [{"a": 2}], [{"a": 1}]),
    ],
)
def test_schemas(name, parameters, good, bad):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    request = Constrained(name, tools, tool_choice="required")
    for arguments in good + bad:
        assert request.accepts(written(request.model, tools, ("f", arguments))) == (arguments in good), arguments


@pytest.mark.parametrize("name", ["glm47", "gemma4", PYTHONIC[0]])
def test_a_schema_that_no_value_fits_is_refused(name):
    with pytest.raises(RequestError, match="the tool 'f', #/properties/a allows no value"):
        Constrained(name, [tool("f", {"a": False}, ["a"])], tool_choice="required")
