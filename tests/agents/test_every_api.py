"""What holds on chat completions holds on the Responses and Messages APIs."""

import asyncio
import contextlib
import copy
import itertools
import json

import httpx
import jsonschema
import pytest

from tests.support import SMOL, shared_data
from tests.support.agents import (
    CHAT,
    HI,
    MESSAGES,
    MESSAGES_TOOL,
    RESPONSES,
    RESPONSES_TOOL,
    agent_files,
    kinds,
    message_both_ways,
    message_events,
    rendered,
    response_both_ways,
    response_events,
)
from tests.support.fake_backend import FakeBackend
from tests.support.processes import frontend, serve, wait_until
from tests.support.text import PARAMETERS, WEATHER, assistant, call, calling, result, small, system, user
from tokenwire.errors import ErrorCode, RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.agents import serving
from tokenwire_frontend.api.anthropic.replies import MessageWriter
from tokenwire_frontend.api.anthropic.requests import read_messages
from tokenwire_frontend.api.openai.requests import read_chat_completion
from tokenwire_frontend.api.responses.requests import read_responses

IDS = ("abcDEF123", "abcDEF456")
CONVERSATIONS = {
    CHAT: {
        "tools": [WEATHER],
        "messages": [
            system("Be brief."),
            user("Weather?"),
            calling(*(call('{"city": "Zürich"}', id) for id in IDS), content="Sure.") | {"reasoning_content": "Hmm."},
            *(result("21", id) for id in IDS),
            assistant("Warm."),
            user("Thanks."),
        ],
    },
    RESPONSES: {
        "tools": [RESPONSES_TOOL],
        "instructions": "Be brief.",
        "input": [
            user("Weather?"),
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hmm."}]},
            assistant([{"type": "output_text", "text": "Sure.", "annotations": []}]),
            *({"type": "function_call", "call_id": id, "name": "wx", "arguments": '{"city": "Zürich"}'} for id in IDS),
            *({"type": "function_call_output", "call_id": id, "output": "21"} for id in IDS),
            assistant("Warm."),
            user([{"type": "input_text", "text": "Thanks."}]),
        ],
    },
    MESSAGES: {
        "tools": [MESSAGES_TOOL],
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            user("Weather?"),
            assistant(
                [
                    {"type": "thinking", "thinking": "Hmm.", "signature": "another server's"},
                    {"type": "text", "text": "Sure."},
                    *({"type": "tool_use", "id": id, "name": "wx", "input": {"city": "Zürich"}} for id in IDS),
                ]
            ),
            user([{"type": "tool_result", "tool_use_id": id, "content": "21"} for id in IDS]),
            assistant("Warm."),
            user([{"type": "text", "text": "Thanks."}]),
        ],
    },
}
READERS = {
    CHAT: lambda body: read_chat_completion(body).requests[0],
    RESPONSES: lambda body: read_responses(body).agent.request,
    MESSAGES: lambda body: read_messages(body).agent.request,
}
SHORT = {RESPONSES: {"input": "Hi", "max_output_tokens": 20}, MESSAGES: {"messages": HI, "max_tokens": 20}}
EVENTS = {RESPONSES: response_events, MESSAGES: message_events}
SCHEMA = {"type": "json_schema", "schema": PARAMETERS}


@pytest.mark.parametrize(
    "settings",
    [
        ({}, {}, {}),
        (
            {"max_tokens": 5, "stop": "x"},
            {"max_output_tokens": 5, "stop": "x"},
            {"max_tokens": 5, "stop_sequences": ["x"]},
        ),
        ({"top_k": 3, "temperature": 0.5, "priority": 2, "cache_salt": "a"},) * 3,
        ({"user": "a"}, {"safety_identifier": "a"}, {"metadata": {"user_id": "a"}}),
        ({"tool_choice": "required"}, {"tool_choice": "required"}, {"tool_choice": {"type": "any"}}),
        ({"tool_choice": "none"}, {"tool_choice": "none"}, {"tool_choice": {"type": "none"}}),
        (
            {"tool_choice": {"type": "function", "function": {"name": "wx"}}},
            {"tool_choice": {"type": "function", "name": "wx"}},
            {"tool_choice": {"type": "tool", "name": "wx"}},
        ),
        (
            {"tool_choice": "required", "parallel_tool_calls": False},
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "mode": "required",
                    "tools": [{"type": "function", "name": "wx"}],
                },
                "parallel_tool_calls": False,
            },
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        ),
        ({"response_format": SCHEMA}, {"text": {"format": SCHEMA}}, {"output_config": {"format": SCHEMA}}),
        ({"reasoning_effort": "low"}, {"reasoning": {"effort": "low"}}, {"output_config": {"effort": "low"}}),
        ({"enable_thinking": False}, {"enable_thinking": False}, {"thinking": {"type": "disabled"}}),
    ],
    ids=lambda settings: str(settings[0])[:40],
)
def test_one_conversation_gives_the_backend_the_same_work(http, backend, say, settings):
    say("")
    submits, renderings = [], []
    for (path, body), more in zip(CONVERSATIONS.items(), settings, strict=True):
        body = body | more | {"seed": 1}
        assert http.post(path, json=body).status_code == 200
        submits.append(copy.deepcopy(backend.submits[-1]))
        for field in {"id", "request_id", "traceparent"} & set(submits[-1].DESCRIPTOR.fields_by_name):
            submits[-1].ClearField(field)
        renderings.append(rendered(http, body))
    assert submits == [submits[0]] * 3
    assert renderings == [renderings[0]] * 3 and renderings[0]["notes"] == []


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gpt_oss", "glm4_6", "mistral_nemo", "llama3_1"])
def test_one_conversation_gives_the_same_tokens_with_published_templates(name):
    model = small(template=shared_data(f"templates/{name}.jinja").read_text())
    prompts = [model.prepare(READERS[path](body), seed=0).token_ids for path, body in CONVERSATIONS.items()]
    assert prompts == [prompts[0]] * 3


def test_render_takes_an_ambiguous_body_as_a_chat_unless_told(http):
    prefill = {"messages": [*HI, assistant("Hel")]}
    assert rendered(http, prefill)["prompt"].endswith("Hel<|im_end|>\n<|im_start|>assistant\n")
    assert rendered(http, prefill, api="anthropic")["prompt"].endswith("assistant\nHel")
    by_header = http.post("/v1/render", json=prefill, headers={"anthropic-version": "2023-06-01"})
    assert by_header.json()["prompt"].endswith("assistant\nHel")
    assert http.post("/v1/render?api=other", json=prefill).json()["error"]["param"] == "api"


def test_a_repair_is_told_at_the_place_that_was_sent():
    agent = read_responses({"instructions": "a", "input": [user("b"), user("c")]}).agent
    notes = small(template="strict").prepare(agent.request, seed=0).notes
    assert "input[1]" in [agent.note_as_sent(note).field for note in notes]


def test_an_error_that_is_not_about_the_request_passes_unchanged():
    error = RequestError("try again in 7 s", code=ErrorCode.OVERLOADED, retry_after=7)
    assert read_responses(SHORT[RESPONSES]).agent.as_sent(error) is error


@pytest.mark.parametrize("path", SHORT)
def test_an_output_that_only_a_chat_has_is_told(http, path):
    reply = rendered(
        http, SHORT[path] | {"prompt_logprobs": 0, "echo": False, "system" if path == MESSAGES else "user": "a"}
    )
    assert reply["notes"] == [("ignored_field", "prompt_logprobs")] and "prompt_logprobs" not in reply["sampling"]


@pytest.mark.parametrize(("path", "api"), [(RESPONSES, "responses"), (MESSAGES, "anthropic")])
def test_keys_metrics_and_cancellation(http, server, backend, path, api):
    def counts():
        return [server.metric("requests_total", api=api, outcome=each) for each in ("invalid_api_key", "aborted")]

    expected = [count + 1 for count in counts()]
    assert http.post(path, json=SHORT[path], headers={"authorization": ""}).status_code == 401
    backend.hold_at = 3
    with http.stream("POST", path, json=SHORT[path] | {"stream": True}, headers={"x-request-id": "mine"}) as response:
        assert "_mine" in next(line for line in response.iter_lines() if line.startswith("data:"))
    wait_until(lambda: not backend.sequences and counts() == expected)


@pytest.mark.slow
def test_a_stream_outlives_its_backend_or_ends_in_its_own_error_event():
    def read_while(path, fault):
        with http.stream("POST", path, json=SHORT[path] | {"stream": True}) as response:
            chunks = response.iter_text()
            first = next(chunks)
            fault(wait_until(lambda: next((each for each in live if each.sequences), None)))
            return EVENTS[path](first + "".join(chunks))

    def lose(backend):
        live.remove(backend)
        backend.stop()
        heir = wait_until(lambda: next((each for each in live if each.sequences), None))
        heir.hold_at = 100

    with contextlib.ExitStack() as stack:
        live = [stack.enter_context(FakeBackend(agent_files(), lambda _: b"Hello world")) for _ in range(3)]
        server = stack.enter_context(frontend(*live, "--strict-requests"))
        http = stack.enter_context(httpx.Client(base_url=server.url, timeout=120, trust_env=False))
        wait_until(lambda: server.metric("ready_backends") == 3)
        outcomes = []
        for fault, path in itertools.product((lose, FakeBackend.fail), SHORT):
            for backend in live:
                backend.hold_at = 3
            outcomes.append(read_while(path, fault))
        strict = http.post(MESSAGES, json={"system": "a", "messages": [HI[0] | {"mood": 1}]})
    assert "".join(event.get("delta", "") for event in outcomes[0]) == "Hello world"
    assert "".join(event.get("delta", {}).get("text", "") for event in outcomes[1]) == "Hello world"
    assert kinds(outcomes[2])[-3:] == ["output_text.delta", "error", "failed"]
    assert (kinds(outcomes[3])[-2:], outcomes[3][-1]["error"]["type"]) == (
        ["content_block_delta", "error"],
        "api_error",
    )
    assert strict.status_code == 400 and "messages[0].mood" in strict.json()["error"]["message"]


async def test_a_silent_stream_gets_pings(monkeypatch):
    class Inline:
        async def offload(self, size, work, *arguments):
            return work(*arguments)

    class Silent:
        async def __anext__(self):
            await asyncio.Event().wait()

    monkeypatch.setattr(serving, "KEEP_ALIVE_SECONDS", 0.001)
    events = serving.stream_events(Inline(), MessageWriter(read_messages(SHORT[MESSAGES])), Silent(), None)
    async with contextlib.aclosing(events):
        assert [await anext(events), await anext(events)] == [b'event: ping\ndata: {"type":"ping"}\n\n'] * 2


def _places(value, path=()):
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        yield (*path, key)
        if isinstance(each, dict | list) and key not in ("parameters", "input_schema"):
            yield from _places(each, (*path, key))


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_any_value_in_any_place_is_read_or_refused(path):
    extras = {"tool_choice": {"type": "auto"}, "thinking": {"type": "adaptive"}}
    if path == RESPONSES:
        extras = {"tool_choice": {"type": "function", "name": "wx"}, "text": {"format": SCHEMA}, "include": ["a"]}
    whole, refused = CONVERSATIONS[path] | extras, 0
    for (*parents, key), odd in itertools.product(
        _places(whole), (None, "", 5, True, [], [[]], [None], {}, {"type": []})
    ):
        holder = body = json.loads(json.dumps(whole))
        for parent in parents:
            holder = holder[parent]
        holder[key] = odd
        try:
            assert isinstance(READERS[path](body), pb.GenerateRequest)
        except RequestError as error:
            refused += 1
            assert error.field and error.field in error.message
    assert refused > 100


@pytest.mark.slow
def test_a_real_model_makes_the_same_forced_call_on_every_api(tmp_path):
    template = tmp_path / "tools.jinja"
    template.write_text(agent_files().chat_templates["default"])
    settings = {"temperature": 0, "max_tokens": 60}
    question = [user("What is the weather in Paris?")]
    with (
        serve(SMOL, "--threads", 1, "--max-model-len", 1024, "--chat-template", template) as server,
        httpx.Client(base_url=server.url, timeout=240, trust_env=False) as http,
    ):
        chat = {"messages": question, "tools": [WEATHER], "tool_choice": WEATHER} | settings
        responses = {
            "input": question,
            "tools": [RESPONSES_TOOL],
            "tool_choice": {"type": "function", "name": "wx"},
        } | settings
        messages = {
            "messages": question,
            "tools": [MESSAGES_TOOL],
            "tool_choice": {"type": "tool", "name": "wx"},
        } | settings
        said = http.post(CHAT, json=chat).json()["choices"][0]["message"]
        (item,) = response_both_ways(http, responses)[0]["output"]
        (block,) = message_both_ways(http, messages)[0]["content"]
        arguments = said["tool_calls"][0]["function"]["arguments"]
        assert item["arguments"] == arguments and block["input"] == json.loads(arguments)
        jsonschema.validate(block["input"], PARAMETERS)

        chat |= {"messages": [*question, said, result("21", said["tool_calls"][0]["id"])], "tool_choice": "none"}
        output = {"type": "function_call_output", "call_id": item["call_id"], "output": "21"}
        responses |= {"input": [*question, item, output], "tool_choice": "none"}
        results = user([{"type": "tool_result", "tool_use_id": block["id"], "content": "21"}])
        messages |= {"messages": [*question, assistant([block]), results], "tool_choice": {"type": "none"}}
        answer = http.post(CHAT, json=chat).json()["choices"][0]["message"]["content"]
        assert response_both_ways(http, responses)[0]["output"][0]["content"][0]["text"] == answer
        message, _ = message_both_ways(http, messages)
        assert message["content"][0]["text"] == answer and message["usage"]["cache_read_input_tokens"] > 0
