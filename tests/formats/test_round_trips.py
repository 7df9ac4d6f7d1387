"""Every format against its template: what that writes is parsed back, whole, cut, or jumbled."""

import json
import random
import re
import sys

import pytest

from tests.support import shared_data
from tests.support.families import (
    PYTHONIC,
    TAGGED,
    TEMPLATES,
    family,
    parsed_calls,
    reply,
    summary,
    tool,
    written,
)
from tests.support.text import call, calling, prepare, result, user
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.formats.base import ReplyFormat
from tokenwire_frontend.output.parser import ReplyParser

PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": "integer"},
    "deep": {"type": "object"},
    "dry-run": {"type": "boolean"},
    "from": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "list": {"type": "array", "items": {"type": "number"}},
    "zip": {"type": "string"},
}
TOOLS = [tool("edit", PROPERTIES), tool("mcp.clock", {})]
ARGUMENTS = {
    "code": "\n  if a < b:\n\tprint(\"\\n\", 'é 🌶')  \n",
    "count": -3,
    "deep": {"a": [{"b": None}, "x, y: {z}"], "c": {}, "d": False},
    "dry-run": True,
    "from": None,
    "list": [1.5, 2, 1e-07],
    "zip": "01234",
}
CALLS = [("edit", ARGUMENTS), ("mcp.clock", {}), ("edit", {"code": "", "from": "nowhere", "zip": "true"})]
every_family = pytest.mark.parametrize("name", TEMPLATES)


def asked(name, **fields):
    return family(name), prepare(family(name), user("Hi"), tools=TOOLS, **fields)


class Recorder:
    """A listener that joins the pieces of each part."""

    def __init__(self):
        self.parts = []

    def __getattr__(self, event):
        def record(*given):
            if event in ("on_call", "on_call_end"):
                self.parts.append((event, list(given)))
            elif self.parts and self.parts[-1][0] == event:
                self.parts[-1][1].append(given[0])
            elif given[0]:
                self.parts.append((event, [given[0]]))

        return record


def parse(name, pieces, cut_off=False):
    formats, recorder = family(name).chat.formats["default"], Recorder()
    functions = {each["function"]["name"]: each["function"] for each in TOOLS}
    parser = ReplyParser(ReplyFormat(formats.reasoning, tools=formats.tools, functions=functions), recorder)
    for piece in pieces:
        parser.push(piece)
    parser.end(cut_off=cut_off)
    return [(event, "".join(filter(None, texts))) for event, texts in recorder.parts]


@every_family
def test_the_format_is_found_from_the_template_and_by_its_name(name):
    assert family(name).chat.formats["default"].tools.names[0] == name
    plain = family("{% for message in messages %}{{ message.content }}{% endfor %}", tool_call_parser=name)
    assert plain.chat.formats["default"].tools.names[0] == name


@every_family
def test_parsed_calls_render_back_to_what_the_model_wrote(name):
    model, prepared = asked(name)
    text = written(model, TOOLS, *CALLS, reasoning_content="Hm.")
    choice = reply(model, prepared, text)
    assert (choice.reasoning_content, choice.text, parsed_calls(choice)) == ("Hm.", "", CALLS)
    assert choice.finish_reason == pb.FINISH_REASON_TOOL_CALLS
    again = [(each.name, json.loads(each.arguments), each.id) for each in choice.tool_calls]
    assert written(model, TOOLS, *again, reasoning_content=choice.reasoning_content) == text


@every_family
def test_one_call_ends_the_reply_if_the_request_says_so(name):
    model, prepared = asked(name, parallel_tool_calls=False)
    for after in ("", "Done."):
        choice = reply(model, prepared, written(model, TOOLS, *CALLS) + after)
        assert (choice.text, parsed_calls(choice)) == ("", CALLS[:1])


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in ("pythonic", "openai")])
def test_text_around_calls_is_kept(name):
    model, prepared = asked(name)
    first, second = written(model, TOOLS, CALLS[0]), written(model, TOOLS, CALLS[2])
    choice = reply(model, prepared, f"a < b.\n\n{first}\nThen {second} done.")
    assert (choice.text, parsed_calls(choice)) == ("a < b.Thendone.", [CALLS[0], CALLS[2]])


@every_family
def test_markup_inside_a_value_stays_a_value(name):
    model = family(name)
    markers = model.chat.formats["default"].tools.markers
    values = [*markers, "\nand\n".join(markers), " ".join(markers), "</think>", '")], f(a="']
    if name != "gemma4":  # its strings have no escapes, and nothing but a quote and a comma between them
        example = written(model, TOOLS, ("edit", {"code": "x", "count": 1}))
        values += [example, f"Write:\n{example}\n{example}\nThat is all."]
    for value in values:
        calls = [("edit", {"code": value, "zip": value}), ("edit", {"code": value})]
        parts = parse(name, written(model, TOOLS, *calls))
        assert [json.loads(text) for event, text in parts if event == "on_arguments"] == [each for _, each in calls]
        assert "on_text" not in dict(parts), value


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in PYTHONIC])
def test_a_string_is_streamed_as_it_is_written(name):
    model = family(name)
    for key in ("code", "from"):
        text = written(model, TOOLS, ("edit", {key: "a <b> and on"}))
        recorder = Recorder()
        formats = model.chat.formats["default"]
        functions = {"edit": TOOLS[0]["function"]}
        ReplyParser(ReplyFormat(tools=formats.tools, functions=functions), recorder).push(text[: text.index(" on")])
        assert "".join(recorder.parts[-1][1]) == f'{{"{key}": "a <b> and'


@every_family
def test_a_reply_that_is_cut_off_loses_no_value_and_completes_no_call(name):
    arguments = {"code": "Zürich", "count": 42, "zip": "end"}
    text = written(family(name), TOOLS, ("edit", arguments))
    for length in range(1, len(text)):
        parts = parse(name, [text[:length]], cut_off=True)
        everything = "".join(said for _, said in parts)
        assert all(word in everything for word in ("edit", "Zürich", "42") if word in text[:length]), length
        said = dict(parts).get("on_arguments", "")
        assert not said.endswith("}") or json.loads(said) == arguments, length


@every_family
def test_any_jumble_of_markup_gives_one_result_wherever_it_is_cut(name):
    text = written(family(name), TOOLS, ("edit", {"code": "x", "list": [1]}), CALLS[1], reasoning_content="Hm.")
    pieces = [*re.split(r"(?=[<\[(])|(?<=[>\]),])", text), "WORD"]
    rng, with_calls = random.Random(0), 0
    for _ in range(60):
        jumble = pieces[:-1]
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(jumble) + 1)
            jumble[at : at + rng.randrange(3)] = rng.choices([*pieces, " ", "\n", '"'], k=rng.randrange(3))
        script, cut_off = "".join(jumble), rng.random() < 0.3
        whole = parse(name, [script], cut_off)
        assert parse(name, script, cut_off) == parse(name, jumble, cut_off) == whole, script
        events = [event for event, _ in whole if event.startswith("on_call")]
        assert events == ["on_call", "on_call_end"] * (len(events) // 2), script
        if name != "openai":  # a word in a header names a channel
            assert sum(text.count("WORD") for _, text in whole) >= min(1, script.count("WORD")), script
        with_calls += bool(events)
    assert with_calls > 10


def characters_handled(name, text, size):
    """The work of a parse, as function calls plus the characters that the cursor hands out or moves back over."""
    work = 0

    def count(frame, event, value):
        nonlocal work
        work += 1
        if event == "call" and frame.f_code.co_name in ("move_to", "since"):
            cursor = frame.f_locals["self"]
            work += abs(cursor.position - frame.f_locals.get("position", frame.f_locals.get("start")))

    sys.setprofile(count)
    try:
        parse(name, [text[at : at + size] for at in range(0, len(text), size)])
    finally:
        sys.setprofile(None)
    return work


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "deepseek_v3", "kimi_k2", "openai", "gemma4", "olmo3"])
def test_work_grows_in_proportion_to_the_output(name):
    one = written(family(name), TOOLS, ("edit", {"code": "VALUE"}))
    head, _, tail = one.partition("VALUE")
    for before, repeated in [("", one + "text"), ("", head), (head, tail[:-2]), (head, " "), ("<think>", one)]:
        small, large = (characters_handled(name, before + repeated * count, 7) for count in (8, 32))
        assert large < 5 * small, (before, repeated)


@pytest.mark.parametrize("name", TAGGED)
def test_a_call_ends_well_without_its_last_tags(name):
    model, prepared = asked(name)
    calls = [("edit", {"count": 1, "zip": "x"})]
    text, tags = written(model, TOOLS, *calls), model.chat.formats["default"].tools.tags
    head, _, tail = text.rpartition(tags.padding + tags.value_close + tags.gap)
    for broken in (text.removesuffix(tags.block_close), head + tags.value_close, head + tags.padding + tail):
        choice = reply(model, prepared, broken)
        assert (choice.text, parsed_calls(choice)) == ("", calls), broken


@pytest.mark.parametrize(
    ("template", "name", "message"),
    [
        ("qwen3_coder", "qwen3_coder", {}),
        ("qwen3_coder", "qwen3_coder", {"content": "One moment."}),
        ("qwen3_5_think", "qwen3_coder", {"reasoning_content": "Hm.", "content": "One moment."}),
        ("glm4_6", "glm45", {"reasoning_content": "Hm.", "content": "One moment."}),
        ("gpt_oss", "openai", {"reasoning_content": "Hm."}),
    ],
)
def test_the_next_prompt_of_a_real_template_extends_what_the_model_wrote(template, name, message):
    model = family(shared_data(f"templates/{template}.jinja").read_text())
    assert model.chat.formats["default"].tools.names[0] == name
    calls, prepared = CALLS[: 1 if name == "openai" else None], prepare(model, user("Hi"), tools=TOOLS)
    text = written(model, TOOLS, *calls, **message).removesuffix("<|im_end|>\n")
    choice = reply(model, prepared, text)
    assert (*summary(choice)[:2], parsed_calls(choice)) == (
        message.get("reasoning_content", ""),
        message.get("content", ""),
        calls,
    )
    said = calling(
        *(call(each.arguments, each.id, each.name) for each in choice.tool_calls), content=choice.text or None
    )
    said |= {"reasoning_content": choice.reasoning_content} if choice.reasoning_content else {}
    results = [result(id=each.id) for each in choice.tool_calls]
    assert prepare(model, user("Hi"), said, *results, tools=TOOLS).prompt.startswith(prepared.prompt + text)


@pytest.mark.parametrize("template", ["deepseek_v3", "deepseek_r1_distill_qwen"])
def test_the_calls_that_deepseeks_real_templates_write_are_parsed(template):
    model = family(shared_data(f"templates/{template}.jinja").read_text())
    assert model.chat.formats["default"].tools.names[0] == "deepseek_v3"
    past = calling(*(call(json.dumps(arguments), name=name) for name, arguments in CALLS))
    whole = prepare(model, user("Hi"), past, add_generation_prompt=False).prompt
    text = whole.partition("<｜Assistant｜>")[2].partition("<｜end▁of▁sentence｜>")[0]
    assert parsed_calls(reply(*asked("deepseek_v3"), text)) == CALLS
