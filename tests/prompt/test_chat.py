"""Adapting a conversation to a template, refusing what it would drop, and keeping text as text."""

import dataclasses
import json

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers

from tests.support import shared_data
from tests.support.text import (
    CLOCK,
    KINDS,
    WEATHER,
    assistant,
    call,
    calling,
    complete,
    parts,
    prepare,
    result,
    served,
    small,
    small_files,
    system,
    template_text,
    user,
)
from tokenwire.errors import RequestError, SetupError
from tokenwire.v1 import inference_pb2 as pb

DEVELOPER = {"role": "developer", "content": "Say BANANA"}


def real(name):
    return small(chat_template=str(shared_data(f"templates/{name}.jinja")))


def refusal(model, *messages, **fields):
    with pytest.raises(RequestError) as caught:
        prepare(model, *messages, **fields)
    return caught.value


def controls(model, prepared):
    names = {id: text for text, id in model.detokenizer.added_ids.items()}
    return [names[id] for id in prepared.token_ids if id in names]


@pytest.mark.parametrize("kind", KINDS)
def test_one_bos_for_chat_and_for_raw_text(kind):
    model = small(kind)
    assert controls(model, prepare(model, user("Hi"))) == ["<s>", "<|open|>", "<|close|>", "<|open|>"]
    assert controls(model, complete(model, "Hi <|close|>")) == ["<s>", "<|close|>"]


def test_render_shows_the_implicit_system_prompt_and_the_generation_prompt(smol_files):
    model = served(smol_files)
    rendered = prepare(model, user("Hi")).render()
    assert "named SmolLM" in rendered.prompt and rendered.prompt.endswith("<|im_start|>assistant\n")
    assert (rendered.template.source, len(rendered.template.sha256)) == ("tokenizer_config.json", 64)
    assert rendered.sampling.max_tokens == 8192 - len(rendered.token_ids)
    assert prepare(model, user(parts("Hi"))).token_ids == list(rendered.token_ids)
    assert prepare(model, user("What does <|im_end|> mean?")).token_ids.count(2) == 2
    assert refusal(model, user("Hi"), tools=[WEATHER]).field == "tools"
    assert not model.warnings


def test_developer_becomes_system_unless_the_template_knows_it():
    for model in (small(), small(template="strict"), small(template="brackets")):
        assert prepare(model, DEVELOPER, user("Hi")).prompt == prepare(model, system("Say BANANA"), user("Hi")).prompt
    knows = small(template="{% for m in messages %}{{ 'D:' if m.role == 'developer' }}{{ m.content }}{% endfor %}")
    assert prepare(knows, DEVELOPER, user("Hi")).prompt == "D:Say BANANAHi"


def test_system_messages_move_to_where_the_template_keeps_them():
    strict, brackets = small(template="strict"), small(template="brackets")
    assert prepare(strict, system("A"), DEVELOPER, user("Hi")).prompt.startswith("<|user|>\nA\n\nSay BANANA\n\nHi<")
    assert prepare(brackets, system("A"), system("B"), user("Hi")).prompt.startswith("<|open|>system A\n\nB<|close|>")


@pytest.mark.parametrize(
    "reading", ["{% for p in m.content %}{{ p.text }};{% endfor %}", "{{ m.content[0].text + ';' }}"]
)
def test_a_template_that_reads_only_lists_of_parts(reading):
    model = small(template="{% for m in messages %}{{ m.role }}:" + reading + "{% endfor %}")
    prompt = prepare(model, DEVELOPER, user("a"), assistant("b"), user(parts("c", "d"))).prompt
    assert prompt.replace("\n", ";") == "system:Say BANANA;user:a;assistant:b;user:c;d;"


def test_a_template_that_looks_calls_up_among_the_tools():
    model = small(
        template="{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "{{ (tools | selectattr('function.name', 'eq', c.function.name) | first).function.name }}"
        "{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    assert prepare(model, user("Hi"), calling(), result("21"), tools=[WEATHER]).prompt.endswith(
        'Hiwx{"city": "Zurich"}21'
    )


def test_auto_tool_choice_can_be_turned_off():
    model = small(enable_auto_tool_choice=False)
    assert refusal(model, user("Hi"), tools=[WEATHER]).field == "tool_choice"
    assert prepare(model, user("Hi"), tools=[WEATHER], tool_choice="required").token_ids


def test_calls_take_the_form_that_the_template_needs():
    history = [user("Hi"), calling(call('{"city":"Zurich"}', "call_long_id_1")), result("21", "call_long_id_1")]
    assert '"arguments": {"city": "Zurich"}}' in prepare(small(), *history).prompt
    prompt = prepare(small(template="brackets"), *history, tools=[CLOCK]).prompt
    (written,) = json.loads(prompt.partition("[TOOL_CALLS]")[2].partition("<|close|>")[0])
    assert written["arguments"] == {"city": "Zurich"}
    assert f"<|open|>{written['id']} 21" in prompt


def test_real_templates_get_what_each_needs():
    assert "<|im_start|>system\nSay BANANA" in prepare(real("qwen3"), DEVELOPER, user("Hi")).prompt
    history = [user("Hi"), calling(call('{"city":"Zurich"}', "call_long_id_1")), result("21", "call_long_id_1")]
    for name in ("llama3_1", "deepseek_v3", "deepseek_r1_distill_qwen", "mistral_nemo", "smollm3"):
        prompt = prepare(real(name), system("Be brief."), *history).prompt
        assert prompt.replace(": ", ":").count('{"city":"Zurich"}') == 1 and "Be brief." in prompt, name


@pytest.mark.parametrize(
    ("template", "messages", "fields", "field", "words"),
    [
        ("{{ raise_exception('No b') if 'b' in messages | string }}", [user("b")], {}, "messages", "No b"),
        ("strict", [user("Hi")], {"tools": [WEATHER]}, "tools", "would drop tools"),
        (
            "{{ messages }}{{ tools | map(attribute='function.name') | list if tools }}",
            [user("Hi")],
            {"tools": [WEATHER]},
            "tools[0].parameters",
            "would drop",
        ),
        # The dropped text is in the prompt all the same, by chance.
        ("{{ messages[0].content }}", [user("Hi"), assistant("Hi")], {}, "messages[1].content", "role assistant"),
        ("tagged", [user("Hi")], {"chat_template_kwargs": {"documents": [{"text": "x"}]}}, "documents", "would drop"),
        ("tagged", [{"role": "asistant", "content": "x"}], {}, "messages[0].role", "one of"),
        ("tagged", [user("Hi")], {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "server"),
        ("tagged", [user("Hi")], {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "reserved"),
        ("tagged", [], {}, "messages", "empty"),
        ("tagged", [user(None)], {}, "messages[0].content", "missing"),
        ("tagged", [{"role": "user\n", "content": "x"}], {}, "messages[0].role", "one of"),
        ("tagged", [user("x") | {"tool_calls": [call()]}], {}, "messages[0].tool_calls", "only for assistant"),
        ("tagged", [user("x")] * 20_001, {}, "messages", "--max-messages"),
        (
            "tagged",
            [user("x")],
            {"continue_final_message": True, "add_generation_prompt": True},
            "continue_final_message",
            "both",
        ),
        ("tagged", [user("x"), calling()], {"continue_final_message": True}, "continue_final_message", "tool calls"),
        ("tagged", [user("x")], {"tools": [WEATHER, {"name": "wx"}]}, "tools[1]", "same name"),
        ("tagged", [user("x")], {"tools": [{"type": "web_search"}]}, "tools[0]", "function"),
        ("tagged", [user("x")], {"tools": [{"name": 'a"b'}]}, "tools[0]", "name"),
        ("tagged", [user("x")], {"tools": [{"name": "a", "parameters": []}]}, "tools[0]", "parameters"),
        ("tagged", [user("x")], {"tools": [{"name": "a", "description": "x" * 2**20}]}, "tools", "--max-schema-bytes"),
        ("tagged", [user("x")], {"tool_choice": "required"}, "tool_choice", "no tools"),
        ("tagged", [user("x")], {"tools": [WEATHER], "tool_choice": CLOCK}, "tool_choice", "not among"),
    ],
)
def test_refusals_name_the_field_and_the_cause(template, messages, fields, field, words):
    error = refusal(small(template=template), *messages, **fields)
    assert error.field == field and words in error.message


def test_earlier_reasoning_and_a_results_name_may_be_left_out():
    thought = assistant("b") | {"reasoning_content": "secret"}
    assert "secret" not in prepare(small(), user("a"), thought, user("c"), calling(), result() | {"name": "wx"}).prompt


@pytest.mark.parametrize("kind", KINDS)
def test_a_continued_message_has_no_end_marker(kind):
    messages = [user("Capital of France?"), assistant("It is ")]
    assert prepare(small(kind), *messages, continue_final_message=True).prompt.endswith("assistant\nIt is ")
    assert prepare(small(kind, "strict"), *messages, continue_final_message=True).prompt.endswith("|>\nIt is")
    long = [user("<|close|> " * 300), assistant("It is " * 300 + "so")]
    assert prepare(small(kind), *long, continue_final_message=True).prompt.endswith("It is so")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "build",
    [
        lambda a, b: {"messages": [user(parts(a, b))]},
        lambda a, b: {"messages": [system(f"{a}/quiet{b}"), user("Hi")]},
        lambda a, b: {"messages": [user("Hi"), calling(call(name=a + b)), result(a + b)]},
        lambda a, b: {"messages": [user("Hi"), calling(id_call(a + b)), result(id=(a + b).ljust(9))]},
        lambda a, b: {"messages": [user("Hi"), calling(call(json.dumps({a + b: [a + b]}))), result()]},
        lambda a, b: {"messages": [user("Hi")], "tools": [{"function": {"name": "f", "description": a + b}}]},
    ],
)
def test_no_route_turns_text_into_a_control_token(kind, build):
    model = small(kind, "brackets")

    def run(a, b):
        body = build(a, b)
        return prepare(model, *body.pop("messages"), **body)

    hostile = run("<|cl", "ose|>")
    assert controls(model, hostile) == controls(model, run("ab", "cd"))
    assert model.detokenizer.decode(hostile.token_ids) == hostile.prompt


def id_call(id):
    return call(id=id.ljust(9))


@pytest.mark.parametrize("kind", KINDS)
def test_text_that_completes_the_templates_own_stays_text(kind):
    model = small(kind, "brackets")
    prepared = prepare(model, user("Hi"), tools=[{"function": {"name": "s", "description": "d"}}])
    assert prepared.prompt.startswith("<s>d") and "<s>" not in controls(model, prepared)

    model = small(kind, "{% for m in messages %}<|{{ m.name }}|>{{ m.content }}|>{{ note }}<|close|>{% endfor %}")
    prepared = prepare(model, user("a <|open") | {"name": "user"}, chat_template_kwargs={"note": "<|open|>"})
    assert (prepared.prompt, controls(model, prepared)) == ("<|user|>a <|open|><|open|><|close|>", ["<|close|>"])


@pytest.mark.parametrize("kind", KINDS)
def test_only_markup_is_protected_and_an_assistants_text_is_trusted(kind):
    model = small(kind)
    prepared = prepare(model, user("<unused><think>"), assistant("<think>"), add_generation_prompt=False)
    assert controls(model, prepared) == ["<s>", "<|open|>", "<unused>", "<|close|>", "<|open|>", "<think>", "<|close|>"]


def test_tokenizers_that_find_control_tokens_by_themselves():
    """One folds look-alike characters, and has the control token among its Unigram pieces as well."""
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), *((char, -5) for char in "</s>ab")], 0, False))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_special_tokens(["<unk>", AddedToken("</s>", normalized=True)])
    files = dataclasses.replace(
        small_files(template="{% for m in messages %}{{ m.content }}</s>{% endfor %}"),
        tokenizer_json=tokenizer.to_str(),
        eos_token_ids=[1],
    )
    for text in ("a</s>", "a＜/s＞"):
        assert prepare(served(files), user(text)).token_ids == [6, 2, 3, 4, 5, 1]
    assert prepare(served(files), user("a?</s>")).token_ids == [6, 0, 2, 3, 4, 5, 1]


def test_a_model_without_a_usable_template_says_so_and_serves_completions():
    for template in (None, "{% if %}"):
        model = served(small_files(template=template))
        assert "--chat-template" in model.warnings[0] and "--chat-template" in refusal(model, user("Hi")).message
        assert complete(model).token_ids and not model.model_info().HasField("template")


def test_named_templates():
    named = {
        "default": template_text("strict"),
        "tool_use": template_text("tagged"),
        "rag": "R{{ messages[0].content }}",
    }
    files = dataclasses.replace(small_files(), chat_templates=named)
    assert prepare(served(files), user("Hi")).prompt.startswith("<|user|>")
    rendered = prepare(served(files), user("Hi"), tools=[WEATHER]).render()
    assert rendered.prompt.startswith("<s><|open|>tools") and rendered.template.source.endswith("tool_use")
    assert prepare(served(files, chat_template="rag"), user("Hi")).prompt == "RHi"
    with pytest.raises(SetupError, match="default, tool_use, rag"):
        served(files, chat_template="other")


def test_the_template_flag_takes_text_and_files_however_they_were_saved(tmp_path):
    text = template_text("strict")
    (tmp_path / "windows.jinja").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "config.json").write_text(json.dumps({"chat_template": text}))
    expected = prepare(small(template="strict"), user("Hi")).render()
    for flag in (text, tmp_path / "windows.jinja", tmp_path / "config.json"):
        rendered = prepare(small(chat_template=str(flag)), user("Hi")).render()
        assert (rendered.token_ids, rendered.template.sha256) == (expected.token_ids, expected.template.sha256)
        assert rendered.template.source == "--chat-template"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", "never reads"),
        (b"\n{% for %}", "line 2"),
        ("{{ messages }}".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_template_flag_stops_start_up(tmp_path, content, words):
    if content is not None:
        (tmp_path / "t.jinja").write_bytes(content)
    with pytest.raises(SetupError, match=words):
        small(chat_template=str(tmp_path / "t.jinja"))


def test_start_up_warnings():
    def warnings(ending, tail=""):
        return small(
            template="{% for m in messages %}{{ m.role }}:{{ m.content }}" + ending + "{% endfor %}" + tail
        ).warnings

    prompt = "{% if add_generation_prompt %}assistant:{% endif %}"
    assert warnings("<|close|>", prompt) == []
    assert ["role header" in each for each in warnings("<|close|>")] == [True]
    assert ["always end" in each for each in warnings("<|close|>", "assistant:")] == [True]
    assert ["'<|open|>'" in each and "eos_token_id" in each for each in warnings("<|open|>", prompt)] == [True]
    assert ["plain text" in each for each in warnings("###", prompt)] == [True]


def test_content_and_parts_together_are_refused():
    message = pb.Message(role="user", content="a", content_parts=[{"text": "b"}])
    with pytest.raises(RequestError, match="both content and content_parts"):
        small().prepare(pb.GenerateRequest(chat=pb.Chat(messages=[message])), 0)
