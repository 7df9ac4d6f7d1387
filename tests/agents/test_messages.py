"""/v1/messages, as the anthropic package and Claude Code use it."""

import json
import re

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse
from anthropic.types.beta import message_count_tokens_params, message_create_params

from tests.support.agents import (
    HI,
    MESSAGES,
    MESSAGES_TOOL,
    MODEL,
    called,
    kinds,
    message_both_ways,
    prompt_of,
    rendered,
    validated,
)
from tokenwire_frontend.api.anthropic.bodies import MessagesBody

ASK = {"model": MODEL, "messages": HI, "tools": [MESSAGES_TOOL]}
CACHED = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


class Weather(pydantic.BaseModel):
    degrees: int


def text(text):
    return {"type": "text", "text": text}


def with_result(**result):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "wx", "input": {}}]}
    return [*HI, call, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", **result}]}]


def test_every_field_of_the_anthropic_package_has_a_decision():
    fields = {
        *message_create_params.MessageCreateParamsStreaming.__annotations__,
        *message_count_tokens_params.MessageCountTokensParams.__annotations__,
    }
    assert fields - {*MessagesBody.__struct_fields__, *MessagesBody.other_fields} == set()


@pytest.mark.parametrize("tokens_per_step", [1, 7, 1000])
def test_the_events_come_in_order_wherever_the_reply_is_cut(http, backend, say, tokens_per_step):
    backend.tokens_per_step = tokens_per_step
    say(f"<think>Hmm é</think>Sure.{called(city='Zürich')}{called(city='Paris')}Done.")
    whole, events = message_both_ways(http, ASK)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert kinds(events) == ["message_start", *block * 5, "message_delta", "message_stop"]
    said = [each.get("thinking") or each.get("text") or each["input"] for each in whole["content"]]
    assert said == ["Hmm é", "Sure.", {"city": "Zürich"}, {"city": "Paris"}, "Done."]
    assert whole["stop_reason"] == "tool_use" and whole["content"][0]["signature"]
    usage = events[0]["message"]["usage"]
    assert usage["cache_read_input_tokens"] > 0
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == len(backend.submits[-1].prompt_token_ids)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
@pytest.mark.parametrize("stream", [False, True])
def test_the_anthropic_package_runs_a_loop_and_each_turn_extends_the_last_prompt(
    anthropic_client, backend, say, stream, display
):
    turns = [f"<think>One.</think>{called(city='Paris')}", f"Also:{called(city='Zurich')}", '{"degrees": 21}']
    say(*turns)
    history, messages = list(HI), anthropic_client.messages
    settings = ASK | {"messages": history, "max_tokens": 500, "thinking": {"type": "adaptive", "display": display}}
    for turn in turns:
        more = {"output_format": Weather} if turn is turns[-1] else {}
        if stream:
            with messages.stream(**settings, **more) as events:
                message = events.get_final_message()
        else:
            message = messages.parse(**settings, **more)
        calls = [block for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "21"} for call in calls]
        history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results or "Bye"}]
    assert (message.parsed_output, message.stop_reason) == (Weather(degrees=21), "end_turn")
    assert history[1]["content"][0].thinking == ("" if display == "omitted" else "One.")
    prompts = [prompt_of(submit) for submit in backend.submits]
    assert all(prompts[at + 1].startswith(prompts[at] + turns[at]) for at in range(2))
    assert "x-tokenwire-notes" not in messages.with_raw_response.create(**settings).headers


def test_the_tool_runner_works_through_the_beta_route(anthropic_client, backend, say):
    @anthropic.beta_tool
    def wx(city: str) -> str:
        """The weather."""
        return f"21 degrees in {city}"

    say(called(city="Paris"), "Warm.")
    runner = anthropic_client.beta.messages.tool_runner(model=MODEL, max_tokens=500, messages=HI, tools=[wx])
    assert runner.until_done().content[0].text == "Warm."
    assert "21 degrees in Paris" in prompt_of(backend.submits[-1])


def test_a_request_as_claude_code_sends_it_keeps_its_prefix(http, say):
    def body(version):
        return {
            "model": MODEL,
            "system": [text(f"x-anthropic-billing-header: cc_version={version}; cch=1;"), text("Code.") | CACHED],
            "messages": [
                {"role": "user", "content": [text("Remember."), text("Hi")]},
                {"role": "system", "content": [text("Linux.") | CACHED]},
            ],
            "tools": [MESSAGES_TOOL, {"name": "later", "input_schema": {}, "defer_loading": True}],
            "metadata": {"user_id": "a"},
            "max_tokens": 32000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
        }

    first, second = rendered(http, body(1)), rendered(http, body(2))
    assert first["token_ids"] == second["token_ids"]
    assert first["notes"] == [("adapted_message", "system[0]"), ("adapted_value", "max_tokens")]
    assert all(words in first["prompt"] for words in ("system\nCode.<", "system\nLinux.<", "Effort: high"))
    say("Hello")
    response = http.post(MESSAGES + "?beta=true", json=body(3), headers={"anthropic-beta": "claude-code-20250219"})
    assert response.json()["content"] == [text("Hello")]


def test_the_conversation_decides_which_tools_the_model_sees(http):
    def shown(messages, *more):
        tools = [MESSAGES_TOOL, {"name": "later", "input_schema": {}, "defer_loading": True}, *more]
        prompt = rendered(http, {"messages": messages, "tools": tools})["prompt"]
        return re.findall(r'"function": \{"name": "(\w+)"', prompt)

    def changing(kind, **tool):
        return [*HI, {"role": "system", "content": [{"type": kind, "tool": tool}]}]

    assert shown(HI) == ["wx"]
    assert shown(with_result(content=[{"type": "tool_reference", "tool_name": "later"}])) == ["wx", "later"]
    assert shown(changing("tool_addition", type="tool_reference", name="later")) == ["wx", "later"]
    assert shown(changing("tool_addition", type="tool_definition", definition={"name": "new"})) == ["wx", "new"]
    assert shown(changing("tool_removal", type="tool_reference", name="wx")) == []
    assert shown(HI, {"type": "tool_search_tool_regex_20251119", "name": "search"}) == ["wx", "later"]


@pytest.mark.parametrize(
    ("result", "seen", "told"),
    [
        ({}, "", None),
        ({"content": [text("a"), text("b") | CACHED], "is_error": False}, "a\nb", None),
        ({"content": "no such city", "is_error": True}, "Error: no such city", ".is_error"),
        (
            {"content": "<tool_use_error>No</tool_use_error>", "is_error": True},
            "<tool_use_error>No</tool_use_error>",
            None,
        ),
        ({"content": [IMAGE]}, "[The tool returned an image, which you cannot read.]", ""),
        (
            {"content": [{"type": "search_result", "title": "T", "source": "S", "content": [text("a")]}]},
            "T\nS\na",
            None,
        ),
        ({"content": [{"type": "document", "title": "T", "source": {"type": "text", "data": "a"}}]}, "T\na", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_the_model_sees_of_a_result(http, result, seen, told):
    reply = rendered(http, ASK | {"messages": with_result(**result)})
    assert reply["prompt"].endswith(f"tool\n{seen}<|im_end|>\n<|im_start|>assistant\n")
    assert reply["notes"] == ([("adapted_message", f"messages[2].content[0]{told}")] if told is not None else [])


def test_a_system_message_that_clears_is_shown_for_one_turn(http):
    messages = [*HI, {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]
    assert "Hurry." in rendered(http, ASK | {"messages": messages})["prompt"]
    later = [*messages, {"role": "assistant", "content": "Yes."}, *HI]
    assert "Hurry." not in rendered(http, ASK | {"messages": later})["prompt"]


@pytest.mark.parametrize(
    ("body", "reason", "said"),
    [
        ({"stop_sequences": ["lo w"]}, "stop_sequence", ["Hel"]),
        ({"max_tokens": 2}, "max_tokens", ["He"]),
        ({"max_tokens": 0}, "max_tokens", []),
        ({"messages": [{"role": "user", "content": "a" * 4074}]}, "model_context_window_exceeded", ["Hel"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_why_a_message_ended(http, say, body, reason, said):
    say("Hello world")
    whole, _ = message_both_ways(http, {"messages": HI} | body)
    assert (whole["stop_reason"], [block["text"] for block in whole["content"]]) == (reason, said)
    assert whole["stop_sequence"] == ("lo w" if reason == "stop_sequence" else None)


def test_a_call_that_was_cut_off_keeps_its_text_and_is_accepted_back(http, say):
    say(called(city="Paris"))
    whole, _ = message_both_ways(http, ASK | {"max_tokens": 52})
    assert (whole["stop_reason"], whole["content"][0]["input"]) == ("max_tokens", {"raw_arguments": '{"city": "Pa'})
    history = [*HI, {"role": "assistant", "content": whole["content"]}, *HI]
    assert "Pa" in rendered(http, ASK | {"messages": history})["prompt"]


def test_count_tokens_equals_the_prompt_and_goes_past_the_context(http, anthropic_client):
    count = anthropic_client.messages.count_tokens
    assert count(**ASK, system="Be brief.").input_tokens == len(
        rendered(http, ASK | {"system": "Be brief."})["token_ids"]
    )
    assert count(model=MODEL, messages=[{"role": "user", "content": "a" * 5000}]).input_tokens > 5000


def test_errors_have_anthropics_shape(http, server, anthropic_client):
    with pytest.raises(anthropic.AuthenticationError) as raised:
        anthropic_client.with_options(api_key="wrong").messages.create(**ASK, max_tokens=1)
    assert raised.value.body["error"]["type"] == "authentication_error" and raised.value.request_id
    with pytest.raises(anthropic.NotFoundError, match="use one of org/fake"):
        anthropic_client.messages.create(**ASK | {"model": "claude"}, max_tokens=1)
    assert [model.id for model in anthropic_client.models.list()] == [MODEL]
    for response, status, kind in (
        (http.post(MESSAGES, content="{"), 400, "invalid_request_error"),
        (http.post(MESSAGES + "/batches", json={}), 404, "not_found_error"),
        (http.get(MESSAGES), 405, "invalid_request_error"),
        (http.post(MESSAGES, content=" " * (1 << 20) + "{}"), 413, "request_too_large"),
    ):
        assert (response.status_code, response.json()["type"], response.json()["error"]["type"]) == (
            status,
            "error",
            kind,
        )


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            {"messages": [{"role": "user", "content": "a" * 5000}], "tools": []},
            "prompt is too long: 5019 tokens > 4095",
        ),
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role must be"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0] has an image"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, "a block here is one of text,"),
        ({"messages": with_result(tool_use_id=None)}, "messages[2].content[0].tool_use_id is required"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "with a name and an input_schema"),
        ({"tools": [{"name": "a", "defer_loading": True}, {"name": "b c"}]}, "tools[1] needs a name"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name is required"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is not supported"),
        ({"stop_sequences": ["a" * 2000]}, "stop_sequences has 2000 characters"),
        ({"max_tokens": -5}, "max_tokens must be 1 or more"),
        ({"sytem": "a"}, "Did you mean system?"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_a_refusal_names_the_field_as_sent(http, body, words):
    for stream in (False, True):
        response = http.post(MESSAGES, json=ASK | {"max_tokens": 5, "stream": stream} | body)
        error = validated(ErrorResponse, response.json())["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error") and words in error["message"]
