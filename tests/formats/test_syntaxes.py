"""What is particular to each format: how models stray from their templates, and output that is not a call."""

import ast
import json

import pytest

from tests.support.families import TEMPLATES, family, parsed_calls, reply, summary, tool
from tests.support.text import assistant, call, calling, ids_of, play, prepare, result, user
from tokenwire_frontend.formats.literals import literal_as_json

TOOLS = [tool("wx", {"city": {"type": "string"}, "days": {"type": "integer"}}), tool("now", {})]
WX, NOW = ("wx", {"city": "Oslo"}), ("now", {})
XML = "<function=wx>\n<parameter=city>\nOslo\n</parameter>\n</function>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
OSLO = '{"city":"Oslo"}'
SAME = object()


def answer(name, script, tools=TOOLS, **fields):
    return reply(family(name), prepare(family(name), user("Hi"), tools=tools, **fields), script)


def kimi(*ids):
    calls = [f"<|tool_call_begin|> {id} <|tool_call_argument_begin|> {OSLO} <|tool_call_end|>" for id in ids]
    return f"<|tool_calls_section_begin|> {' '.join(calls)} <|tool_calls_section_end|>"


@pytest.mark.parametrize(
    ("name", "script", "text", "calls"),
    [
        ("qwen3_coder", f"Let me see.\n\n{XML}\n</tool_call>", "Let me see.", [WX]),
        ("qwen3_coder", f"<tool_call>{XML}<function=now></function></tool_call>", "", [WX, NOW]),
        ("qwen3_coder", f"<tool_call>{XML.replace(chr(10), '')}</tool_call>", "", [WX]),
        ("qwen3_coder", "<tool_call>\n" + XML.replace("Oslo\n", "Oslo") + "\n</tool_call>", "", [WX]),
        ("qwen3_coder", f"<tool_call>{XML.replace('wx', 'other')}</tool_call>", "", [("other", WX[1])]),
        ("qwen3_coder", XML.replace("wx", "other"), SAME, []),
        ("qwen3_coder", "Use <tool_call> and <function=wx> to call.", SAME, []),
        ("qwen3_coder", '<tool_call>\n{"name": "wx"}\n</tool_call>', SAME, []),
        ("qwen3_coder", "<tool_call>\n<function=>\n</function>\n</tool_call>", SAME, []),
        ("glm45", "<tool_call>now</tool_call>", "", [NOW]),
        ("glm45", "<tool_call>wx<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>", "", [WX]),
        ("glm47", "<tool_call>wx\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>", "", [WX]),
        ("glm47", "<tool_call> oops </tool_call>", SAME, []),
        ("glm47", "<tool_call>wx<arg_key>city</arg_key>Oslo</tool_call>", SAME, []),
        ("minimax_m2", "<minimax:tool_call><invoke name=wx><parameter name='city'>Oslo</parameter></invoke>", "", [WX]),
        ("minimax_m2", "<minimax:tool_call>\n</minimax:tool_call>", SAME, []),
        (
            "deepseek_v32",
            '<｜DSML｜function_calls><｜DSML｜invoke name="wx">'
            '<｜DSML｜parameter name="a" string="true">1</｜DSML｜parameter>'
            '<｜DSML｜parameter name="b" string="false">1</｜DSML｜parameter>'
            '<｜DSML｜parameter name="city">1</｜DSML｜parameter></｜DSML｜invoke></｜DSML｜function_calls>',
            "",
            [("wx", {"a": "1", "b": 1, "city": "1"})],
        ),
        ("deepseek_v3", f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>wx<｜tool▁sep｜>{OSLO}", "", [WX]),
        ("deepseek_v31", "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>{}", "", [("function", {})]),
        (
            "deepseek_v31",
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>wx<｜tool▁sep｜>Oslo<｜tool▁call▁end｜>",
            SAME,
            [],
        ),
        ("kimi_k2", "Wait. " + kimi("wx:0"), "Wait.", [WX]),
        ("kimi_k2", kimi("call_abc"), SAME, []),
        ("gemma4", '<|tool_call>call:wx{ "city": "Oslo" }<tool_call|>', "", [WX]),
        ("gemma4", '<|tool_call>call:wx{<|"|>city<|"|>:Oslo,}<tool_call|>', "", [WX]),
        ("gemma4", "<|tool_call>call:now{a:None}<tool_call|>", "", [("now", {"a": None})]),
        ("gemma4", "<|tool_call>wx(Oslo)<tool_call|>", SAME, []),
        ("pythonic", " [wx( city = 'Oslo', ),\n now()]\n", "", [WX, NOW]),
        ("pythonic", '<|python_start|>[wx(city="1", days="2")]<|python_end|>', "", [("wx", {"city": "1", "days": 2})]),
        ("pythonic", "[now(), oops] Done", " oops] Done", [NOW]),
        *(
            ("pythonic", text, SAME, [])
            for text in [
                "[1, 2]",
                "[]",
                "[other(a=1)]",
                "[wx('Oslo')]",
                "[wx(city=x)]",
                "[wx(days=1 + 1)]",
                "See [now()]",
            ]
        ),
        ("pythonic", f"[wx(days={'[' * 500}{']' * 500})]", SAME, []),
        ("olmo3", "<function_calls>print it</function_calls>", SAME, []),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_calls_and_text(name, script, text, calls):
    choice = answer(name, script)
    assert (choice.text, parsed_calls(choice)) == (script if text is SAME else text, calls)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "int"}, "007", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "array"}, "['a', (None,)]", ["a", [None]]),
        ({"type": "array"}, "['\\ud800']", ["\ud800"]),
        ({"type": "object"}, '{"a": ', '{"a": '),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"enum": ["None", 1, None]}, "None", "None"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": 1}, "1", 1),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[x]", "[x]"),
        ({"allOf": [{"$ref": "#/$defs/word"}]}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "12", 12),
        ({"$ref": "#/nowhere"}, "x", "x"),
        ({"type": {}, "anyOf": 1}, "[]", []),
        ({}, "1.10", "1.10"),
        ({}, '"quoted"', '"quoted"'),
        ({}, "[1]", [1]),
    ],
)
def test_text_is_typed_by_the_schema(schema, text, value):
    definitions = {"$defs": {"word": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}}
    script = f"<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
    (made,) = answer("glm47", script, [tool("f", {"a": schema}, **definitions)]).tool_calls
    assert repr(json.loads(made.arguments)) == repr({"a": value})


@pytest.mark.parametrize(
    "source",
    [r"'a\n\t\\\'\x41\u00e9\U0001f336\101'", '"""a\n"b" c"""', "''", "[1_000, -.5e3, +2., {'a': (1, True)}, ]", "-0"],
)
def test_literals_equal_pythons(source):
    assert json.loads(literal_as_json(source)) == json.loads(json.dumps(ast.literal_eval(source)))


def test_kimi_keeps_the_models_ids_and_makes_them_distinct():
    choice = answer("kimi_k2", kimi("functions.wx:7", "functions.wx:7", "functions.wx", "functions.a.b:c:3"))
    assert [(each.name, each.id) for each in choice.tool_calls] == [
        *(("wx", f"functions.wx:{number}") for number in (7, 8, 9)),
        ("a.b:c", "functions.a.b:c:3"),
    ]


def test_kimi_gets_names_into_the_ids_that_others_made():
    own, foreign = call(id="functions.wx:5"), call(id="call_1", name="now")
    template = TEMPLATES["kimi_k2"].replace("<|user|>", "<|user|>{{ message.tool_call_id }}")
    messages = [user("Hi"), calling(own, foreign), result(id=own["id"]), result(id="call_1")]
    prompt = prepare(family(template), *messages, tools=TOOLS).prompt
    assert prompt.count("functions.wx:5") == prompt.count("functions.now:1") == 2


@pytest.mark.parametrize(
    ("script", "reasoning", "text", "calls"),
    [
        (f"{ANALYSIS}<|channel|>final<|message|>Yes.<|return|>", "Hm.", "Yes.", []),
        (f"{ANALYSIS}{ANALYSIS}<|channel|>final <|constrain|>json<|message|>{{}}", "Hm.Hm.", "{}", []),
        (
            f"{ANALYSIS}<|channel|>commentary to=functions.wx <|constrain|>json<|message|>{OSLO}<|call|>",
            "Hm.",
            "",
            [WX],
        ),
        (f"<|channel|>analysis to=functions.wx code<|message|>{OSLO}", "", "", [WX]),
        (f"<|channel|>commentary to=wx<|channel|>commentary<|message|>{OSLO}", "", "", [WX]),
        (
            f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.wx<|message|>{OSLO}<|call|>",
            "",
            "Wait.",
            [WX],
        ),
        ("<|channel|>analysis to=python code<|message|>print(1)", "", SAME, []),
        ("<|channel|>commentary to=functions.wx<|message|>Oslo", "", SAME, []),
        ("<|channel|>final Yes.", "", SAME, []),
        (" No header.", "", SAME, []),
    ],
)
def test_harmony_channels(script, reasoning, text, calls):
    choice = answer("openai", script)
    assert (*summary(choice)[:2], parsed_calls(choice)) == (reasoning, script if text is SAME else text, calls)


def test_harmony_without_tools_and_cut_off_in_a_header():
    model = family("openai")
    prepared, called = prepare(model, user("Hi")), f" to=functions.wx<|message|>{OSLO}"
    assert summary(reply(model, prepared, f"{ANALYSIS}<|channel|>final<|message|>Yes.")) == ("Hm.", "Yes.", [])
    assert summary(reply(model, prepared, ANALYSIS + called)) == ("Hm.", f"<|start|>assistant{called}", [])
    assert summary(play(prepared, ids_of(model, f"{ANALYSIS}<|channel|>fin")).choices[0]) == ("Hm.", "", [])
    continued = prepare(model, user("Hi"), assistant("It"), continue_final_message=True, tools=TOOLS)
    assert summary(reply(model, continued, " is.<|return|>")) == ("", " is.", [])


def test_gemmas_thought_may_be_opened_by_the_prompt():
    assert summary(answer("gemma4", "<|channel>thought\nHm.\n<channel|>Yes.")) == ("Hm.", "Yes.", [])
    opened = TEMPLATES["gemma4"] + "{{ '<|channel>thought\\n' if add_generation_prompt }}"
    assert summary(answer(opened, "Hm.<channel|>Yes.")) == ("Hm.", "Yes.", [])


def test_a_call_in_reasoning_counts_only_if_the_reasoning_is_never_closed():
    block = f"<tool_call>\n{XML}\n</tool_call>"
    assert summary(answer("qwen3_coder", f"<think>Hm.\n{block}\n</think>No.")) == (f"Hm.\n{block}", "No.", [])
    choice = answer("qwen3_coder", f"<think>Hm.\n{block}")
    assert (choice.reasoning_content, parsed_calls(choice)) == ("Hm.", [WX])


def test_reasoning_can_stay_in_the_answer():
    model = family(TEMPLATES["minimax_m2"] + "<think>", reasoning_parser="minimax_m2_append_think")
    assert summary(reply(model, prepare(model, user("Hi")), "Hm.</think>\nYes.")) == (
        "",
        "<think>Hm.</think>\nYes.",
        [],
    )
