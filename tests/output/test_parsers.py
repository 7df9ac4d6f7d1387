"""Reasoning and tool calls. Every case runs with whole tokens and byte by byte, at once and token by token."""

import json
import random

import pytest

from tests.support import shared_data
from tests.support.text import (
    CLOCK,
    KINDS,
    WEATHER,
    answer,
    assistant,
    bytewise,
    calling,
    ids_of,
    play,
    prepare,
    served,
    small,
    stream,
    user,
)
from tokenwire._common.replies import join
from tokenwire.backend.v1 import engine_pb2
from tokenwire.v1 import inference_pb2 as pb

ZURICH = '{"city":"Zurich"}'
CALL = '{"name":"wx","arguments":{"city":"Zurich"}}'
TRICKY = r'{"a": "}\"</tool_call> 你\\", "b": [{"c": []}]}'
WX, NOW = ("wx", ZURICH), ("now", "{}")
LLAMA = CALL.replace("arguments", "parameters")


def summary(choice):
    return choice.reasoning_content, choice.text, [(call.name, call.arguments) for call in choice.tool_calls]


def read(model, prepared, text):
    choice = answer(model, prepared, text)
    by_bytes = play(prepared, [*bytewise(model, text), model.info.eos_token_ids[0]], engine_pb2.FINISH_STOP)
    assert summary(by_bytes.choices[0]) == summary(choice)
    return choice


def with_tools(kind, parser="auto", **fields):
    model = small(kind, tool_call_parser=parser)
    return model, prepare(model, user("Hi"), tools=[WEATHER, CLOCK], **fields)


SAME = object()
CALLS = [
    ("hermes", f"<tool_call>{CALL}</tool_call>", "", [WX]),
    (
        "hermes",
        f"One moment.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>\n",
        "One moment.",
        [WX, WX],
    ),
    ("hermes", f"<tool_call>{CALL}</tool_call>\nDone. ", "Done. ", [WX]),
    ("hermes", f'<tool_call>{{"name": "wx", "arguments": {TRICKY}}}</tool_call>', "", [("wx", TRICKY)]),
    (
        "hermes",
        '<tool_call>{"arguments": {"city": "Zürich"}, "name": "wx"}</tool_call>',
        "",
        [("wx", '{"city": "Zürich"}')],
    ),
    ("hermes", '<tool_call>{"name": "now"}</tool_call>', "", [NOW]),
    ("hermes", '<tool_call>{"name": "now", "arguments": "{}"}</tool_call>', "", [NOW]),
    ("hermes", f"<tool_call>{CALL}", "", [WX]),
    ("hermes", f"<tool_call>{CALL[:-1]}</tool_call>", "", [WX]),
    (
        "hermes",
        f"a < b <tool <tool_call> oops </tool_call> <tool_call>{CALL}",
        "a < b <tool <tool_call> oops </tool_call>",
        [WX],
    ),
    ("hermes", '<tool_call>{"name": 5}</tool_call>', SAME, []),
    ("hermes", r'<tool_call>{"name": "\ud800", "arguments": {}}</tool_call>', SAME, []),
    ("hermes", '<tool_call>{"name": "wx", "arguments": [1]}</tool_call>', SAME, []),
    ("hermes", "  Just text <tool_\n", SAME, []),
    ("llama3_json", LLAMA, "", [WX]),
    ("llama3_json", f'<|python_tag|>{LLAMA}; {{"name": "now", "parameters": {{}}}}', "", [WX, NOW]),
    ("llama3_json", '\n{"type": "function", "name": "now", "parameters": {}}', "", [NOW]),
    ("llama3_json", '{"name": "Bob", "parameters": {}}', SAME, []),
    ("llama3_json", '{"name": "wx", "age": 3}', SAME, []),
    ("llama3_json", ' {"answer": 42}', SAME, []),
    ("llama3_json", f"Like this: {LLAMA}", SAME, []),
    ("mistral", f"[TOOL_CALLS][{CALL}]", "", [WX]),
    (
        "mistral",
        f'Wait.[TOOL_CALLS] [{CALL[:-1]}, "id": "abcdef123"}}, {{"name": "now", "arguments": {{}}}}]',
        "Wait.",
        [WX, NOW],
    ),
    ("mistral", f"[TOOL_CALLS]wx[ARGS]{ZURICH}[TOOL_CALLS]now[CALL_ID]abc[ARGS]{{}}", "", [WX, NOW]),
    ("mistral", f"[TOOL_CALLS]wx{ZURICH}", "", [WX]),
    ("mistral", "[1] and [TOOL_CALLS][oops]", SAME, []),
    ("none", f"<tool_call>{CALL}</tool_call>", SAME, []),
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("parser", "script", "text", "calls"), CALLS)
def test_tool_calls(kind, parser, script, text, calls):
    choice = read(*with_tools(kind, parser), script)
    assert summary(choice) == ("", script if text is SAME else text, calls)
    assert choice.finish_reason == (pb.FINISH_REASON_TOOL_CALLS if calls else pb.FINISH_REASON_STOP)
    assert [call.index for call in choice.tool_calls] == list(range(len(calls)))
    assert len({call.id for call in choice.tool_calls}) == len(calls)


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_is_the_same_for_every_cut_and_its_arguments_stream(kind):
    model, prepared = with_tools(kind)
    ids = ids_of(model, f"<tool_call>{CALL}</tool_call>")
    for cut in range(len(ids)):
        assert summary(join(stream(prepared, ids, [cut])).choices[0]) == ("", "", [WX])
    pieces = [call for message in stream(prepared, ids, range(len(ids))) for call in message.choices[0].tool_calls]
    assert len(pieces) > 5
    assert (
        [bool(piece.id) for piece in pieces] == [bool(piece.name) for piece in pieces] == [1] + [0] * (len(pieces) - 1)
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize(
    ("parser", "script"),
    [("hermes", f"<tool_call>{CALL}"), ("llama3_json", LLAMA), ("mistral", f"[TOOL_CALLS][{CALL}")],
)
def test_a_call_that_is_cut_off_loses_nothing(kind, parser, script, parallel):
    model, prepared = with_tools(kind, parser, parallel_tool_calls=parallel)
    for length in range(1, len(script)):
        (choice,) = play(prepared, bytewise(model, script[:length])).choices
        arguments = ZURICH[: max(0, length - script.index(ZURICH))]
        assert summary(choice) == (("", "", [("wx", arguments)]) if arguments else ("", script[:length], []))
        assert choice.finish_reason == pb.FINISH_REASON_LENGTH


@pytest.mark.parametrize("kind", KINDS)
def test_tool_choice_none_and_serial_calls(kind):
    script = f"<tool_call>{CALL}</tool_call>" * 2
    assert summary(read(*with_tools(kind, tool_choice="none"), script)) == ("", script, [])
    choice = read(*with_tools(kind, parallel_tool_calls=False), script)
    assert (summary(choice), choice.finish_reason) == (("", "", [WX]), pb.FINISH_REASON_TOOL_CALLS)


def test_call_ids_repeat_with_the_seed_and_differ_between_turns():
    model = small()

    def id_for(question, seed):
        prepared = prepare(model, user(question), tools=[WEATHER], sampling={"seed": seed})
        return answer(model, prepared, f"<tool_call>{CALL}").tool_calls[0].id

    assert id_for("a", 1) == id_for("a", 1)
    assert len({id_for("a", 1), id_for("b", 1), id_for("a", 2)}) == 3
    mistral = read(*with_tools(KINDS[0], "mistral"), f"[TOOL_CALLS][{CALL}]").tool_calls[0].id
    assert len(mistral) == 9 and mistral.isalnum()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("thinking", "script", "reasoning", "text"),
    [
        (None, "<think>\nHm.\n\nSo.\n</think>\n\nYes </think>", "Hm.\n\nSo.", "Yes </think>"),
        (None, " Yes <think>no</think>", "", " Yes <think>no</think>"),
        (None, "<thin", "", "<thin"),
        (None, "<think>cut </thi", "cut </thi", ""),
        (True, "x</think>y", "x", "y"),
        (True, "<think>x</think>y", "x", "y"),
        (True, "never closed", "never closed", ""),
        (False, "y", "", "y"),
    ],
)
def test_reasoning_starts_as_the_prompt_left_it(kind, thinking, script, reasoning, text):
    model, variables = small(kind), {} if thinking is None else {"thinking": thinking}
    prepared = prepare(model, user("What is <think>"), chat_template_kwargs=variables)
    assert summary(read(model, prepared, script)) == (reasoning, text, [])


@pytest.mark.parametrize(
    ("template", "variables", "script", "reasoning"),
    [
        ("qwen3_5_think", {}, "x</think>y", "x"),
        ("qwen3_5_think", {"enable_thinking": False}, "y", ""),
        ("qwen3", {"enable_thinking": False}, "y", ""),
        ("qwen3", {}, "<think>\nx\n</think>\n\ny", "x"),
        ("deepseek_v3", {}, "x</think>y", "x"),
        ("deepseek_r1_distill_qwen", {}, "y", ""),
        ("ministral3_reasoning", {}, "[THINK]x[/THINK]y", "x"),
    ],
)
def test_reasoning_with_real_templates(template, variables, script, reasoning):
    model = small(chat_template=str(shared_data(f"templates/{template}.jinja")))
    assert summary(read(model, prepare(model, user("Hi"), chat_template_kwargs=variables), script)) == (
        reasoning,
        "y",
        [],
    )


@pytest.mark.parametrize(
    "template",
    ["qwen2_5", "qwen3", "hermes3_tool_use", "granite4_0", "llama3_1", "mistral_nemo", "ministral3_reasoning"],
)
def test_the_chosen_parser_reads_what_a_real_template_writes(template):
    model = small(chat_template=str(shared_data(f"templates/{template}.jinja")))
    prepared = prepare(model, user("Hi"), tools=[WEATHER])
    finished = prepare(model, user("Hi"), calling(), tools=[WEATHER], add_generation_prompt=False).prompt
    ((name, arguments),) = summary(answer(model, prepared, finished.removeprefix(prepared.prompt)))[2]
    assert (name, json.loads(arguments)) == ("wx", {"city": "Zurich"})


def test_a_continued_message_goes_on_where_it_was():
    model = small()
    for start, expected in [("<think>a", ("b", "c", [])), ("<think>a</think>", ("", "b</think>c", []))]:
        prepared = prepare(model, user("Hi"), assistant(start), continue_final_message=True)
        assert summary(read(model, prepared, "b</think>c")) == expected


def test_the_flag_overrides_the_template():
    model = small(reasoning_parser="none")
    assert read(model, prepare(model, user("Hi")), "<think>x</think>y").text == "<think>x</think>y"
    model = small(template="strict", reasoning_parser="mistral")
    assert summary(read(model, prepare(model, user("Hi")), "[THINK]x[/THINK]y")) == ("x", "y", [])


@pytest.mark.parametrize("kind", KINDS)
def test_stop_strings_apply_to_the_answer_alone(kind):
    model, prepared = with_tools(kind, sampling={"stop": ["9.8", "Zur"]})
    assert summary(read(model, prepared, "<think>9.8 is</think>A")) == ("9.8 is", "A", [])
    assert summary(read(model, prepared, f"Z<tool_call>{CALL}</tool_call>ur 9.8!")) == ("", "Zur ", [WX])
    assert summary(read(model, prepared, f"A 9.8<tool_call>{CALL}</tool_call>")) == ("", "A ", [])


def test_the_split_call_of_a_real_tokenizer(smol_files):
    model = served(smol_files, chat_template=small().chat.formats["default"].template.text)
    assert summary(read(model, prepare(model, user("Hi"), tools=[WEATHER]), f"<tool_call>{CALL}</tool_call>"))[2] == [
        WX
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("parser", ["hermes", "llama3_json", "mistral"])
def test_any_jumble_of_markup_gives_one_result_wherever_it_is_cut(kind, parser):
    pieces = [
        CALL,
        LLAMA,
        CALL[:25],
        ZURICH,
        "<tool_call>",
        "</tool_call>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "<think>",
        "</think>",
    ]
    pieces += ["<|python_tag|>"] * (parser == "llama3_json") + [
        *'<[]{}",;: \n\\',
        "wx",
        '"name"',
        "你",
        " Paris",
        "</to",
    ]
    pieces = [piece for piece in pieces if parser == "mistral" or piece not in ("[TOOL_CALLS]", "[ARGS]")]
    opening = {"hermes": "<tool_call>", "llama3_json": "", "mistral": "[TOOL_CALLS]["}[parser]
    rng, with_calls = random.Random(2), 0
    for _ in range(150):
        model, prepared = with_tools(kind, parser, sampling={"stop": rng.choice([[], ["\n"], ["is", "x{"]])})
        script = "".join(rng.choices([*pieces, *[opening + CALL] * 4], k=rng.randrange(1, 10)))
        ids = ids_of(model, script)
        script = b"".join(model.detokenizer[id] for id in ids).decode()  # some tokens swallow whitespace
        whole = join(stream(prepared, ids))
        assert join(stream(prepared, ids, rng.choices(range(len(ids)), k=4))) == whole, script
        assert summary(play(prepared, bytewise(model, script)).choices[0]) == summary(whole.choices[0]), script
        with_calls += bool(whole.choices[0].tool_calls)
    assert with_calls > 15
