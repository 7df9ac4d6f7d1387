"""Histories that strict templates refuse are merged or split, with a note, and no text is lost."""

import random

import pytest

from tests.support import shared_data
from tests.support.text import WEATHER, assistant, call, calling, prepare, result, small, system, user
from tokenwire.errors import RequestError

TWO_CALLS = calling(call('{"city": "Paris"}', "call_0001"), call('{"city": "Zurich"}', "call_0002"))
REAL = (
    *("command_r", "deepseek_v3", "gemma3", "glm4_6", "gpt_oss", "granite4_0", "llama2", "llama3_1"),
    *("ministral3_reasoning", "mistral_nemo", "phi3", "qwen3", "qwen3_5_think", "qwen3_coder", "smollm3"),
)


def real(name):
    return small(chat_template=str(shared_data(f"templates/{name}.jinja")))


def told(prepared):
    return [(note.kind, note.field) for note in prepared.notes]


@pytest.mark.parametrize(
    ("template", "messages", "equal", "field"),
    [
        ("strict", [user("a"), user("b")], [user("a\n\nb")], "messages[1]"),
        ("strict", [assistant("a"), user("b")], [user(" "), assistant("a"), user("b")], "messages[0]"),
        ("strict", [{"role": "context", "content": "a"}], [user("a")], "messages[0]"),
        ("brackets", [user("a"), system("b")], [user("a\n\nb")], "messages[1]"),
        (
            "brackets",
            [user("a"), assistant("b"), system("c"), user("d")],
            [user("a"), assistant("b"), user("c\n\nd")],
            "messages[2]",
        ),
        ("tagged", [{"role": "Human", "content": "a"}], [user("a")], "messages[0].role"),
        ("tagged", [user("a"), calling(), result(None)], [user("a"), calling(), result("")], "messages[2].content"),
        (
            "tagged",
            [user("a"), calling(call('{"ci')), result()],
            [user("a"), calling(call('{"raw_arguments": "{\\"ci"}')), result()],
            "messages[1]",
        ),
    ],
)
def test_a_repair_gives_the_prompt_of_the_clean_history_and_one_note(template, messages, equal, field):
    model = small(template=template)
    repaired, clean = prepare(model, *messages), prepare(model, *equal)
    assert (repaired.token_ids, told(repaired), told(clean)) == (clean.token_ids, [("adapted_message", field)], [])
    with pytest.raises(RequestError, match="--strict-requests") as caught:
        prepare(small(template=template, strict_requests=True), *messages)
    assert caught.value.field == field


def test_a_template_that_takes_a_history_gets_it_unchanged():
    history = [user("a"), user("b"), system("c"), {"role": "ipython", "content": "d"}]
    prepared = prepare(small(template="{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"), *history)
    assert (prepared.prompt, told(prepared)) == ("user:a;user:b;system:c;ipython:d;", [])
    cut_off = prepare(small(template="brackets"), user("Hi"), calling(call('{"city": "Zu')), result())
    assert '{"city": "Zu,' in cut_off.prompt and not told(cut_off)


def test_calls_are_split_with_their_own_results_and_nothing_else_changes():
    model, start = real("llama3_1"), [user("a"), user("b")]
    paris, zurich = TWO_CALLS["tool_calls"]
    both = prepare(model, *start, TWO_CALLS | {"content": "Wait."}, result("2", "call_0002"), result("1", "call_0001"))
    apart = [assistant("Wait."), calling(paris), result("1", "call_0001"), calling(zurich), result("2", "call_0002")]
    assert both.token_ids == prepare(model, *start, *apart).token_ids
    assert told(both) == [("adapted_message", "messages[2]")] * 2


def test_what_a_template_has_no_place_for_is_told():
    prepared = prepare(
        small(template="strict"),
        user("a") | {"name": "ann"},
        assistant("b") | {"reasoning_content": "c"},
        tools=[WEATHER],
        tool_choice="none",
        reasoning_effort="low",
    )
    fields = ["reasoning_effort", "tools", "messages[0].name", "messages[1].reasoning_content"]
    assert told(prepared) == [("ignored_field", field) for field in fields]


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"enable_thinking": False},
        {"think": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none"}},
    ],
    ids=str,
)
def test_every_way_to_turn_thinking_off_reaches_the_templates_own_switch(switch, fields):
    model = small(template="{{ messages[0].content }} {{ " + switch + " }}")
    prepared = prepare(model, user("a"), **fields)
    assert (prepared.prompt, told(prepared)) == ("a False", [])
    assert prepare(model, user("a"), reasoning_effort="high").prompt == "a True"


def test_a_role_cannot_complete_a_control_token():
    model = small(template="{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|close|>{% endfor %}")
    prepared = prepare(model, {"role": "close", "content": "a"})
    assert prepared.token_ids.count(model.info.eos_token_ids[0]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_any_order_of_messages_gives_a_prompt_with_every_text(name):
    model, rng = real(name), random.Random(name)
    for _ in range(40):
        messages, words = [], []
        for at in range(rng.randint(1, 5)):
            one, two, three = (f"word{at}{letter}" for letter in "abc")
            calls = [call(f'{{"city": "{word}"}}', f"call{word}"[:9]) for word in (one, two)]
            calls[1]["id"] = "other0001"
            added, texts = rng.choice(
                [
                    ([user(one)], [one]),
                    ([system(one)], [one]),
                    ([assistant(one)], [one]),
                    ([assistant(None)], []),
                    ([{"role": "context", "content": one}], [one]),
                    ([calling(calls[0], content=two), result(three, calls[0]["id"])], [one, two, three]),
                    ([calling(*calls), result(three, calls[0]["id"]), result(None, "other0001")], [one, two, three]),
                    ([calling(call(f'{{"city": "{one}')), result(two)], [one, two]),
                ]
            )
            messages, words = messages + added, words + texts
        messages.append(user("last"))
        try:
            prompt = prepare(model, *messages).prompt
        except RequestError as error:
            pytest.fail(f"{error.message}: {messages}")
        assert all(word in prompt for word in words), messages
