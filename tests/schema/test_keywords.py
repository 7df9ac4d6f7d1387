"""Each schema's grammar is compared with the jsonschema library, on listed values and on random walks through it."""

import itertools
import json
import random
import re

import jsonschema
import pytest

from tests.support.schemas import SchemaGrammar
from tokenwire.errors import RequestError
from tokenwire_frontend.prompt.schema.lexemes import integer_lexeme

INT, TEXT, FLAG = {"type": "integer"}, {"type": "string"}, {"type": "boolean"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
VALUES = [
    *(None, True, False, -1, 0, 1, 2, 5, 6, 1.5, 2**53, 2**53 + 1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1),
    *("", "a", "b", "ab", "aa", "a1", "A1", ".", "-1.5", 'a"\\\n', "é"),
    *([], [1], [1, 1], [1, 2], [2, 1, 2], ["a"], ["a", 1], ["a", 1, 2], [True, False], [[]]),
    *({}, {"a": 1}, {"a": "a"}, {"b": 1}, {"b": "b"}, {"a": 1, "b": 2}, {"a": "a", "b": 1}, {"a": {"a": {}}}),
    *({"ab": 1}, {"x-a": "a"}, {"x-a": 1, "a": 1}, {"a": 1, "b": 2, "c": 3}, {"a": 2**53 + 1}),
]


def closed(*required, **properties):
    return {"type": "object", "properties": properties, "required": [*required], "additionalProperties": False}


ENFORCED = {
    "a large constant": {"enum": [2**53 + 1, "a", {"a": 2**53 + 1}, [1, 2]]},
    "int64": INT | {"minimum": -(2**63), "maximum": 2**63 - 1},
    "a large exclusive bound": INT | {"exclusiveMinimum": 2**53},
    "draft 4's bounds": DRAFT_4 | INT | {"minimum": 0, "exclusiveMinimum": True, "maximum": 5},
    "draft 4's tuple": DRAFT_4 | {"type": "array", "items": [TEXT], "additionalItems": INT},
    "draft 4's dependencies": DRAFT_4 | closed(a=INT, b=INT, c=INT) | {"dependencies": {"a": ["b"]}},
    "multiples": {"allOf": [INT, {"multipleOf": 1.5}, {"multipleOf": 2}], "minimum": 1, "maximum": 99},
    "pydantic's Decimal": TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"},
    "a password": TEXT | {"pattern": r"^(?=.*[A-Z])(?=.*\d).+$", "maxLength": 4},
    "look-ahead inside": TEXT | {"pattern": r'a(?!a)["\\\n1b]+$', "maxLength": 5},
    "anchors in branches": TEXT | {"pattern": "(^|a)b|^$", "maxLength": 3},
    "a tagged union": {"oneOf": [closed("a", a={"const": "a"}, b=INT), closed("a", a={"const": 1})]},
    "one of two names": closed(a=INT, b=INT) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "overlapping ranges": INT | {"oneOf": [{"minimum": 1}, {"maximum": 2}]},
    "zod's undefined": closed(a={"anyOf": [{"not": {}}, INT]}, b={"not": {}}),
    "not some values": {"type": ["integer", "string", "boolean"], "not": {"enum": ["a", 1, 5, True]}},
    "a condition": closed("a", a={"enum": ["a", 1]}, b=INT)
    | {"if": {"properties": {"a": {"const": "a"}}}, "then": {"required": ["b"]}, "else": {"maxProperties": 1}},
    "listed names": {"type": "object", "propertyNames": {"enum": ["a", "ab"]}, "additionalProperties": INT},
    "short names": {"type": "object", "properties": {"a": INT, "ab": INT}, "propertyNames": {"maxLength": 1}},
    "a pattern for a listed name": closed("a", a=INT) | {"patternProperties": {"^a$": {"maximum": 5}}},
    "two patterns": closed(a=INT) | {"patternProperties": {"^x-": TEXT, "^a": {"minimum": 1}}},
    "a pattern and the rest": {"type": "object", "patternProperties": {"^x-": TEXT}, "additionalProperties": INT},
    "a count of optional names": closed(a=INT, b=INT, c=INT) | {"minProperties": 1, "maxProperties": 2},
    "a count with free names": {"type": "object", "properties": {"a": INT}, "minProperties": 1, "maxProperties": 2},
    "a set of few values": {"type": "array", "items": {"enum": [1, 2, True]}, "uniqueItems": True, "minItems": 1},
    "a long array": {"type": "array", "prefixItems": [TEXT], "items": INT, "minItems": 2, "maxItems": 10**6},
    "unevaluated names": {"type": "object", "allOf": [{"properties": {"a": INT}}], "unevaluatedProperties": False},
    "unevaluated items": {"type": "array", "allOf": [{"prefixItems": [TEXT]}], "unevaluatedItems": INT},
    "recursion beside keywords": closed(a={"$ref": "#", "maxProperties": 1}, b=INT),
    "an impossible definition": closed(a={"$ref": "#/$defs/no"}, b=INT) | {"$defs": {"no": False}},
    "an impossible string": closed(a=TEXT | {"pattern": "^.?$", "minLength": 2}, b={"const": 2**53 + 1}),
    "an anchor": {"type": "array", "items": {"$ref": "#it"}, "$defs": {"x": INT | {"$anchor": "it"}}},
}
CHECKED = {
    "#/uniqueItems": {"type": "array", "items": INT, "uniqueItems": True},
    "#/contains": {"type": "array", "items": INT, "contains": {"const": 2}, "maxContains": 1},
    "#/oneOf": {"oneOf": [closed(a=INT), closed(b=INT)]},
    "#/not": {"type": "array", "not": {"items": INT}},
    "#/pattern": TEXT | {"pattern": r"^(.)\1$"},
    "#/properties/a/maximum": closed(a={"type": "number", "maximum": 3.4e38}),
    "#/multipleOf": INT | {"multipleOf": 2**53},
    "#/patternProperties": {"type": "object", "patternProperties": {"a": INT, "b": TEXT}},
    "#/minProperties": {"type": "object", "minProperties": 2},
    "#/unevaluatedProperties": {
        "anyOf": [{"properties": {"a": INT}}, {"required": ["b"]}],
        "unevaluatedProperties": False,
    },
}


def oracle(schema):
    return jsonschema.validators.validator_for(schema)(schema).is_valid


@pytest.mark.parametrize("name", ENFORCED)
def test_the_grammar_allows_exactly_what_the_schema_does(name):
    grammar, is_valid, rng = SchemaGrammar(ENFORCED[name]), oracle(ENFORCED[name]), random.Random(0)
    assert not grammar.compiled.notes
    assert [value for value in VALUES if grammar.allows(value)] == [value for value in VALUES if is_valid(value)] != []
    texts = [text for _ in range(10) if (text := grammar.sample(rng, 150))]
    assert texts and all(is_valid(json.loads(text)) for text in texts)


@pytest.mark.parametrize("path", CHECKED)
def test_what_the_grammar_leaves_out_is_told_and_checked(path):
    grammar, is_valid = SchemaGrammar(CHECKED[path]), oracle(CHECKED[path])
    assert grammar.unenforced == [path]
    for value in [*VALUES, {"a": 1e39}]:
        assert grammar.passes_check(json.dumps(value)) == is_valid(value), value
        assert grammar.allows(value) or not is_valid(value), value


@pytest.mark.parametrize(
    ("schema", "good", "bad", "note"),
    [
        (TEXT | {"enum": ["a"], "nullable": True}, [None, "a"], ["b"], ""),
        ({"format": "uint8", "x-order": 1, "minimum": None} | INT, [0, 255], [-1, 256], ""),
        (closed(a=INT | {"required": True}), [{"a": 1}], [{}], ""),
        (TEXT | {"pattern": r"^\p{Lu}[\w-.]\d{,1}[^]\uD83C\uDF36$"}, ["É-1\n🌶"], ["é-1\n🌶", "É-٣\n🌶"], ""),
        (TEXT | {"pattern": r"(?i)^(?!no$)(?P<word>[^a])o\Z"}, ["Go", '"O'], ["NO", "Ao"], ""),
        ({"type": "STRING"}, ["a"], [1], '#/type is "STRING"'),
        (TEXT | {"format": "colour"}, ["a"], [1], "#/format is 'colour'"),
        (TEXT | {"maxlength": 1}, ["aa"], [1], "#/maxlength is no keyword"),
        (
            TEXT | {"x-guidance": {"lenient": True}, "not": {"const": "a"}},
            ["b"],
            ["a"],
            "#/x-guidance/lenient was left",
        ),
    ],
)
def test_other_dialects(schema, good, bad, note):
    grammar = SchemaGrammar(schema)
    assert [value for value in good + bad if grammar.allows(value)] == good
    assert [text[: len(note)] for _, text in grammar.compiled.notes] == ([note] if note else [])


def test_the_check_reads_decimals_and_javascripts_patterns():
    grammar = SchemaGrammar({"multipleOf": 0.07, "pattern": r"(?<=a+)\p{Lu}\b$"})
    assert all(map(grammar.passes_check, ["0.21", '"aaB"'])) and grammar.unenforced
    assert not any(map(grammar.passes_check, ["0.2", "1e999", '"aaB\\n"', '"B"', '"aaB']))


def test_integer_ranges():
    ends = [None, -1000, -101, -19, -1, 0, 1, 9, 10, 99, 120, 999]
    for low, high in itertools.product(ends, ends):
        if None in (low, high) or low <= high:
            pattern = re.compile(integer_lexeme(low, high)[1:-1])
            expected = range(-1100 if low is None else low, 1101 if high is None else high + 1)
            assert [number for number in range(-1100, 1101) if pattern.fullmatch(str(number))] == list(expected)
            assert not any(map(pattern.fullmatch, ["-0", "01", ""]))


def doubling(count):
    """Telling its values apart takes a shape for each subset of `count` definitions."""
    step = [{"$ref": f"#/$defs/{n}"} for n in range(count + 1)]
    definitions = {str(n): {"additionalProperties": step[n + 1]} for n in range(1, count)}
    first = {"properties": {"a": {"allOf": step[:2]}, "b": step[0]}}
    return step[0] | {"$defs": definitions | {"0": first, str(count): {"minProperties": 1}}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (closed(a={"type": "text"}), "#/properties/a/type must be one of"),
        (closed(**{"a/b": {"minLength": -1}}), "#/properties/a~1b/minLength must be a whole number"),
        ({"items": {"pattern": "(a"}}, "#/items/pattern is not a valid regular expression"),
        ({"anyOf": [3]}, "#/anyOf/0 must be a schema"),
        (closed("a", a=INT | {"minimum": 2, "maximum": 1}), "#/properties/a allows no value"),
        (closed("a", a={"$ref": "#"}), "# allows no value"),
        ({"items": {"$ref": "other.json"}}, r"#/items/\$ref points to 'other.json'.*never fetched"),
        ({"$ref": "#/$defs/a"}, r"#/\$ref points to '#/\$defs/a'"),
        ({"allOf": [{"$ref": "#"}]}, "refers to itself without end"),
        (doubling(30), "too many combinations"),
        ({"enum": ["a" * 300], "pattern": "^" + "(" * 20 + "a" + "*a?)" * 20 + "{9}b"}, "too many combinations"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_path(schema, message):
    with pytest.raises(RequestError, match=message):
        SchemaGrammar(schema)
