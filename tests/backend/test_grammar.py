"""A random model has no idea of JSON, so whatever is valid here is the grammar's doing."""

import json
import re

import jsonschema
import pytest
from tokenizers import Tokenizer

from tests.support.engines import request, run
from tests.support.tiny import EOS
from tokenwire.errors import RequestError
from tokenwire_backend.build import build_engine
from tokenwire_backend.engine.request import Constraint, Grammar, ReasoningBlock, ReasoningMarker
from tokenwire_backend.options import EngineOptions

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "size": {"$ref": "#/$defs/size"},
        "tags": {"type": "array", "items": {"enum": ["é", None, 3]}, "maxItems": 3},
    },
    "$defs": {"size": {"type": "integer", "minimum": -5, "maximum": 40}},
    "required": ["name", "size", "tags"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def engine(tiny):
    return build_engine(EngineOptions(tiny, device="cpu", threads=1, num_speculative_tokens=4))


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer.from_file(f"{tiny}/tokenizer.json")


@pytest.fixture(scope="module")
def answers(engine, tokenizer):
    def answers(*any_of, reasoning=None, prompt=(40, 41), count=30, **settings):
        grammar = Grammar(tuple(Constraint(*each) for each in any_of), reasoning)
        asks = [request(seed, prompt, 400, 3.0, seed=seed, grammar=grammar, **settings) for seed in range(count)]
        results = run(engine, *asks)
        assert {(result.end, result.tokens[-1]) for result in results} == {("stop", EOS)}
        return [tokenizer.decode(result.tokens[:-1], skip_special_tokens=False) for result in results]

    return answers


def test_a_schema_holds_while_drafts_that_break_it_are_offered(answers, engine, tokenizer):
    # The prompt offers the drafter a continuation of the forced key that is not JSON.
    prompt = tokenizer.encode('{"name" is no key, {"name": ]]], "size" is none either').ids
    texts = answers(("json_schema", json.dumps(SCHEMA)), prompt=prompt)
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(texts)) == 30 and engine.stats.draft_tokens > 0


def test_whitespace_cannot_run_on(answers, tokenizer):
    for text in answers(("json_schema", json.dumps(SCHEMA)), count=3, logit_bias={tokenizer.encode("\n").ids[0]: 100}):
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("any_of", "pattern"),
    [
        ([("regex", r"\+[0-9]{2}/[a-f]{1,3}")], r"\+[0-9]{2}/[a-f]{1,3}"),
        ([("literal", 'a "b"'), ("literal", "a"), ("literal", "ü\n\\🌶")], r'a "b"|a|ü\n\\🌶'),
        ([("literal", ""), ("literal", "x")], "|x"),
        ([("literal", f"item {number}") for number in range(5000)], r"item \d+"),
        ([("grammar", 'start: "(" PET ")"\nPET: "cat" | "dog"')], r"\((cat|dog)\)"),
        ([("grammar", 'root ::= "SELECT " column\ncolumn ::= "a" | "b"')], "SELECT [ab]"),
        ([("json_schema", '{"type": "boolean"}'), ("grammar", 'start: <[1]> "!"')], r"true|false|<\|im_start\|>!"),
        ([("literal", "a\x7f"), ("literal", "b\0")], "a\x7f|b\0"),
        ([("grammar", '?start: "SELECT " column\n?column: "a" | "b"')], "SELECT [ab]"),
        # Quadratic work on these lines would not end.
        ([("grammar", "\n" * 500_000 + '// none\nstart: "a" | "b"')], "[ab]"),
        pytest.param([("grammar", "\n" * 500_000 + '# none\nroot ::= "a" | "b"')], "[ab]", marks=pytest.mark.slow),
    ],
    ids=[
        *("regex", "choice", "empty choice", "many choices", "lark", "gbnf", "alternatives"),
        *("control characters", "lark with inlined rules", "lark after blank lines", "gbnf after blank lines"),
    ],
)
def test_each_kind_of_constraint(answers, any_of, pattern):
    texts = answers(*any_of)
    assert all(re.fullmatch(pattern, text) for text in texts) and len(set(texts)) > 1


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("literal", '"a<|im_end|>b"'),
        ("regex", r'"a<\|im_end\|>b"'),
        ("json_schema", '{"const": "a<|im_end|>b"}'),
        ("grammar", r'start: "\"a<|im_end|>b\""'),
    ],
)
def test_the_text_of_a_special_token_is_spelt_out(answers, tokenizer, kind, text):
    assert tokenizer.token_to_id("<|im_end|>") == EOS
    assert set(answers((kind, text), count=3)) == {'"a<|im_end|>b"'}


@pytest.mark.parametrize("attribute", ['stop="."', "max_tokens=30"])
def test_a_grammar_that_cannot_be_undone_works_with_speculation(engine, tokenizer, attribute):
    grammar = Grammar((Constraint("grammar", f"start: text\ntext[{attribute}]: /.*/"),))
    token = tokenizer.token_to_id("a")
    [result] = run(engine, request(0, [token] * 8, 12, grammar=grammar, logit_bias={token: 100}))
    assert (result.tokens, result.end) == ([token] * 12, "length")


@pytest.mark.parametrize("settings", [{"min_tokens": 64}, {"ignore_eos": True}], ids=str)
def test_eos_is_put_off_only_while_the_grammar_allows_more(answers, settings):
    assert set(answers(("json_schema", '{"type": "boolean"}'), **settings)) == {"true", "false"}
    assert {len(text) for text in answers(("regex", "[0-9]{1,9}"), logit_bias={EOS: 100}, **settings)} == {9}


@pytest.mark.parametrize(
    "close",
    [ReasoningMarker("]]"), ReasoningMarker("<|im_start|>", 1), ReasoningMarker("]]", 0)],
    ids=["text", "token", "token spelt out"],
)
@pytest.mark.parametrize("opened", [True, False])
def test_the_grammar_starts_after_the_reasoning(answers, tokenizer, close, opened):
    [closer] = set(tokenizer.encode(close.text).ids)
    bias = {0: -100, closer: 14, tokenizer.token_to_id("#"): 7}
    texts = answers(
        ("regex", "[0-9]{3}"), reasoning=ReasoningBlock(ReasoningMarker("#"), close, opened), logit_bias=bias
    )
    thought = f"(.*?){re.escape(close.text)}\n?\n?"
    found = [re.fullmatch(f"{thought if opened else f'(?:#{thought})?'}[0-9]{{3}}", text, re.DOTALL) for text in texts]
    assert all(found) and any(match[1] for match in found)
    assert opened or any(match[1] is None for match in found)


@pytest.mark.parametrize(
    ("kind", "text", "named"),
    [
        ("json_schema", '{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ("json_schema", '{"properties": {"a": {"not": {}}}}', '"not"'),
        ("json_schema", '{"if": {}, "then": {}}', '"if"'),
        ("json_schema", '{"type": "string", "pattern": "(?=a)b"}', "look-around"),
        ("json_schema", '{"type": "string", "format": "colour"}', "format"),
        ("json_schema", '{"oneOf": [{"type": "integer"}, {"type": "number"}]}', "oneOf"),
        ("json_schema", '{"type": "integer", "minimum": 2, "maximum": 1}', "minimum"),
        ("json_schema", "[1]", "must be an object"),
        ("json_schema", "{", "Expecting"),
        ("regex", "(a", "unclosed group"),
        ("grammar", "start: missing", "missing"),
        ("grammar", "{}", "Lark or GBNF"),
        ("grammar", "root ::= missing", "GBNF.*missing"),
        ("grammar", "start: start", "no text satisfies it"),
        ("grammar", "start: <[99999]>", "99999"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(engine, kind, text, named):
    with pytest.raises(RequestError, match=f"response_format cannot be enforced: .*{named}") as caught:
        engine.input_processor.prepare(
            request(0, [5], grammar=Grammar((Constraint(kind, text),), field="response_format"))
        )
    assert caught.value.field == "response_format"
