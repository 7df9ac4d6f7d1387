"""/v1/responses, as the openai package, the Agents SDK and Codex use it."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import response_create_params

from tests.support.agents import (
    HI,
    KEY,
    MODEL,
    RESPONSES,
    RESPONSES_TOOL,
    called,
    kinds,
    prompt_of,
    rendered,
    response_both_ways,
)
from tokenwire_frontend.api.responses.bodies import ResponsesBody
from tokenwire_frontend.api.responses.requests import read_responses

ASK = {"input": "Hi", "tools": [RESPONSES_TOOL]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "+"'}}
CRM = {"type": "namespace", "name": "crm", "description": "Customers.", "tools": [{"type": "function", "name": "find"}]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}}


class Weather(pydantic.BaseModel):
    degrees: int


def test_every_field_of_the_openai_package_has_a_decision():
    known = {*ResponsesBody.__struct_fields__, *ResponsesBody.other_fields}
    assert set(response_create_params.ResponseCreateParamsStreaming.__annotations__) - known == set()


@pytest.mark.parametrize("tokens_per_step", [1, 7, 1000])
def test_the_events_come_in_order_wherever_the_reply_is_cut(http, backend, say, tokens_per_step):
    backend.tokens_per_step = tokens_per_step
    say(f"<think>Hmm é</think>Sure.{called(city='Zürich')}{called(city='Paris')}Done.")
    whole, events = response_both_ways(http, ASK)

    def text(kind):
        inside = ["content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done"]
        return ["output_item.added", *inside, "output_item.done"]

    call = ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"]
    items = [*text("reasoning_text"), *text("output_text"), *call, *call, *text("output_text")]
    assert kinds(events) == ["created", "in_progress", *items, "completed"]
    said = [item.get("arguments") or item["content"][0]["text"] for item in whole["output"]]
    assert said == ["Hmm é", "Sure.", '{"city": "Zürich"}', '{"city": "Paris"}', "Done."]
    assert whole["usage"]["output_tokens_details"]["reasoning_tokens"] == len("<think>Hmm é".encode())


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_package_runs_a_loop_and_each_turn_extends_the_last_prompt(responses, backend, say, stream):
    turns = [f"<think>One.</think>{called(city='Paris')}", f"Also:{called(city='Zurich')}", '{"degrees": 21}']
    say(*turns)
    history, settings = list(HI), {"model": MODEL, "tools": [RESPONSES_TOOL | {"strict": True}]}
    for turn in turns:
        settings |= {"input": history} | ({"text_format": Weather} if turn is turns[-1] else {})
        if stream:
            with responses.stream(**settings) as events:
                response = events.get_final_response()
        else:
            response = responses.parse(**settings)
        history += response.output
        calls = [item for item in response.output if item.type == "function_call"]
        history += [{"type": "function_call_output", "call_id": call.call_id, "output": "21"} for call in calls]
    assert response.output_parsed == Weather(degrees=21)
    assert response.usage.input_tokens_details.cached_tokens > 0
    prompts = [prompt_of(submit) for submit in backend.submits]
    assert all(prompts[at + 1].startswith(prompts[at] + turns[at]) for at in range(2))
    again = responses.with_raw_response.create(model=MODEL, input=[*history, *HI], tools=[RESPONSES_TOOL])
    assert "x-tokenwire-notes" not in again.headers


@pytest.mark.parametrize("stream", [False, True])
async def test_the_agents_sdk_calls_tools_hands_off_and_gets_a_typed_answer(server, backend, say, stream):
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def wx(city: str) -> str:
        """The weather."""
        return f"21 degrees in {city}"

    say(f"<think>Both.</think>{called(city='Paris')}{called(city='Bern')}", called("transfer_to_b"), '{"degrees": 21}')
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        model = agents.OpenAIResponsesModel(MODEL, client)
        second = agents.Agent("b", instructions="Report.", model=model, output_type=Weather)
        first = agents.Agent("a", instructions="Look.", model=model, tools=[wx], handoffs=[second])
        result = agents.Runner.run_streamed(first, "Hi") if stream else await agents.Runner.run(first, "Hi")
        if stream:
            assert [event async for event in result.stream_events()]
    assert (result.final_output, result.last_agent) == (Weather(degrees=21), second)
    last = prompt_of(backend.submits[-1])
    assert all(text in last for text in ("Report.", "<think>Both.</think>", "degrees in Paris", "degrees in Bern"))
    assert "degrees" in backend.submits[-1].sampling.grammar.any_of[0].json_schema


@pytest.mark.parametrize(
    ("tool", "written", "item"),
    [
        (PATCH, called("patch", input='+a\n"é"'), {"type": "custom_tool_call", "name": "patch", "input": '+a\n"é"'}),
        (CRM, called("crm__find", id=1), {"type": "function_call", "name": "find", "namespace": "crm"}),
        (SEARCH, called("tool_search", q="x"), {"type": "tool_search_call", "arguments": {"q": "x"}}),
    ],
    ids=["custom", "namespace", "search"],
)
def test_each_kind_of_tool_gets_its_own_item_which_renders_back_as_written(http, say, tool, written, item):
    say(written)
    body = {"input": HI, "tools": [tool]}
    (output,) = response_both_ways(http, body)[0]["output"]
    assert item.items() <= output.items()
    assert rendered(http, body)["prompt"] + written in rendered(http, body | {"input": [*HI, output]})["prompt"]


@pytest.mark.parametrize("chosen", [{"name": "find"}, {"name": "crm.find"}, {"name": "find", "namespace": "crm"}])
def test_tool_choice_finds_a_tool_in_a_namespace(chosen):
    body = {"input": "Hi", "tools": [RESPONSES_TOOL, CRM], "tool_choice": {"type": "function", **chosen}}
    assert read_responses(body).agent.request.chat.tool_choice.name == "crm__find"


def test_a_deferred_tool_is_shown_once_a_search_has_found_it(http):
    deferred = RESPONSES_TOOL | {"defer_loading": True}
    found = [
        {"type": "tool_search_call", "call_id": "a", "execution": "client", "arguments": {"q": "weather"}},
        {"type": "tool_search_output", "call_id": "a", "execution": "client", "tools": [deferred, CRM]},
    ]
    assert '"wx"' not in rendered(http, {"input": HI, "tools": [SEARCH, deferred]})["prompt"]
    prompt = rendered(http, {"input": [*HI, *found], "tools": [SEARCH, deferred]})["prompt"]
    assert (prompt.count('"wx"'), "now available: wx, crm__find" in prompt, "Customers." in prompt) == (1, True, True)
    hosted = rendered(http, {"input": HI, "tools": [{"type": "tool_search"}, deferred]})
    assert ('"wx"' in hosted["prompt"], hosted["notes"]) == (True, [("ignored_field", "tools[0]")])


def test_a_request_as_codex_sends_it(http, say):
    def message(role, *texts):
        return {
            "type": "message",
            "id": "m",
            "role": role,
            "content": [{"type": "input_text", "text": t} for t in texts],
        }

    body = {
        "model": MODEL,
        "input": [message("developer", "Code."), message("developer", "Skills.", "Rules."), message("user", "Hi")],
        "tools": [RESPONSES_TOOL | {"strict": False}, PATCH, CRM, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "text": {"verbosity": "low"},
        "client_metadata": {"turn_id": "b"},
    }
    say(f"<think>Look é.</think>{called(city='Paris')}")
    reasoning, call = response_both_ways(http, body)[0]["output"]
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": [image]}
    body["input"] += [reasoning | {"content": None}, call, result]
    again = rendered(http, body)
    assert "<think>Look é.</think>" in again["prompt"] and "returned an image" in again["prompt"]
    told = {"reasoning.summary", "text.verbosity", "tools[1].format", "tools[3]", "input[5]"}
    assert {field for _, field in again["notes"]} == told


def test_a_call_that_was_cut_off_is_incomplete_and_is_accepted_back(http, say):
    say(called(city="Paris"))
    whole, _ = response_both_ways(http, ASK | {"max_output_tokens": 52})
    assert (whole["status"], whole["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [(item["status"], item["arguments"]) for item in whole["output"]] == [("incomplete", '{"city": "Pa')]
    assert "Pa" in rendered(http, ASK | {"input": [*HI, *whole["output"], *HI]})["prompt"]


def test_an_empty_reply_has_a_message_and_a_prewarm_has_none(http, backend, say):
    say("")
    assert [item["content"][0]["text"] for item in response_both_ways(http, ASK)[0]["output"]] == [""]
    say("Hello")
    whole, _ = response_both_ways(http, ASK | {"prompt_cache_options": {"prewarm": True}})
    assert (whole["status"], whole["output"], backend.submits[-1].sampling.max_tokens) == ("completed", [], 1)


def test_logprobs_cover_the_text(http, say):
    say(f"<think>a</think>Yes{called(city='Paris')}")
    whole, events = response_both_ways(http, ASK | {"include": ["message.output_text.logprobs"], "top_logprobs": 2})
    entries = whole["output"][1]["content"][0]["logprobs"]
    assert [(entry["token"], len(entry["top_logprobs"])) for entry in entries] == [("Y", 2), ("e", 2), ("s", 2)]
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [entry for event in deltas for entry in event["logprobs"]] == entries


def test_a_response_repeats_its_settings_and_store_is_told(http, say):
    say("{}")
    settings = {"instructions": "Be brief.", "temperature": 0.5, "metadata": {"a": "b"}, "max_output_tokens": 9}
    settings |= {"tool_choice": "none", "text": {"format": {"type": "json_object"}}, "tools": [RESPONSES_TOOL]}
    response = http.post("/openai" + RESPONSES, json={"input": "Hi", "store": True, **settings})
    assert (settings | {"store": False}).items() <= response.json().items()
    assert response.headers["x-tokenwire-notes"] == "ignored_field"


def test_input_tokens_counts_the_prompt(http, responses):
    assert responses.input_tokens.count(**ASK).input_tokens == len(rendered(http, ASK)["token_ids"])


def after_hi(item):
    return {"input": [*HI, item]}


@pytest.mark.parametrize(
    ("body", "field", "advice"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation in input"),
        ({"conversation": {"id": "c"}}, "conversation", "send the whole conversation in input"),
        ({"background": True}, "background", "stream it"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", '"type": "function"'),
        ({"tools": [{"type": "code_interpreter"}]}, "tools[0].type", '"type": "function"'),
        ({"tools": [{"type": "mcp"}]}, "tools[0].type", "declare its tools as functions"),
        ({"tools": [RESPONSES_TOOL] * 2}, "tools[1]", "same name"),
        ({"tools": [CRM | {"tools": [{"name": "a"}, {"name": "b c"}]}]}, "tools[0].tools[1]", "needs a name"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "no hosted"),
        ({"tool_choice": {"type": "function", "name": "other"}}, "tool_choice", "not among the tools"),
        (after_hi({"id": "msg_1"}), "input[1].type", "store is false"),
        (after_hi({"type": "web_search_call"}), "input[1].type", "function_call_output"),
        (after_hi({"type": "function_call", "name": "wx"}), "input[1].call_id", "is required"),
        (after_hi(5), "input[1]", "must be a JSON object"),
        (after_hi({"role": "user", "content": [{"type": "input_file"}]}), "input[1].content[0].type", "only text"),
        ({"instructions": "a"} | after_hi({"role": "usre", "content": "a"}), "input[1]", "must be one of"),
        ({"input": []}, "input", "is required"),
        ({"input": "a" * 5000}, "input", "context_length_exceeded"),
        ({"max_output_tokens": 4000}, "max_output_tokens", "context_length_exceeded"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1 or more"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "is required"),
        ({"instruction": "a"}, "instruction", "Did you mean instructions?"),
        ({"n": 2}, "n", "must be 1"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_a_refusal_names_the_field_as_sent_and_says_what_to_send(http, body, field, advice):
    for path, more in ((RESPONSES, {}), (RESPONSES, {"stream": True}), ("/v1/render", {})):
        response = http.post(path, json=ASK | body | more)
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, field) and advice in error["message"], error
