"""What the `openai` client gets back, streamed and not."""

import base64
import json
import math
import struct
import subprocess
import sys

import httpx
import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support import ROOT
from tests.support.fake_backend import EOS, FakeBackend, letters
from tests.support.processes import frontend, wait_until
from tokenwire.backend.v1 import engine_pb2
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai.logprobs import CompletionLogprobs

# Both come from the client: it has deprecated /v1/completions, and its parsed messages dump with a warning.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning", "ignore:Pydantic serializer warnings")

MODEL = "org/fake"
HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'


def events(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *frames, rest = response.text.split("\n\n")
    assert rest == "" and all(frame.startswith("data: ") for frame in frames)
    return [frame[6:] if frame == "data: [DONE]" else json.loads(frame[6:]) for frame in frames]


@pytest.mark.parametrize("root", ["", "/openai"])
def test_a_chat_reply_fits_the_clients_own_types(http, say, root):
    say("Hello")
    reply = http.post(f"{root}/v1/chat/completions", json={"messages": HI, "logprobs": True, "top_logprobs": 2})
    chat = ChatCompletion.model_validate(reply.json(), strict=True)
    (choice,) = chat.choices
    assert (chat.model, chat.id) == (MODEL, f"chatcmpl-{reply.headers['x-request-id']}")
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "Hello", "stop")
    assert (chat.usage.completion_tokens, chat.usage.total_tokens) == (6, chat.usage.prompt_tokens + 6)
    first = choice.logprobs.content[0]
    assert (first.token, first.bytes, first.logprob) == ("H", [72], -0.5)
    assert [(top.token, top.logprob) for top in first.top_logprobs] == [("H", -0.5), ("I", -1.5)]


def test_a_chat_stream_has_one_role_and_one_ending_for_each_choice_and_then_usage(http, say):
    say("你好 🌶")
    body = {"messages": HI, "n": 3, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage, done = events(http.post("/v1/chat/completions", json=body))
    for chunk in [*chunks, usage]:
        ChatCompletionChunk.model_validate(chunk, strict=True)
    assert {(len(chunk["choices"]), chunk["usage"]) for chunk in chunks} == {(1, None)}
    for index in range(3):
        pieces = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        rest = [None] * (len(pieces) - 1)
        assert [piece["delta"].get("role") for piece in pieces] == ["assistant", *rest]
        assert [piece["finish_reason"] for piece in pieces] == [*rest, "stop"]
        assert "".join(piece["delta"].get("content", "") for piece in pieces) == "你好 🌶"
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 3 * 12, "[DONE]")


def test_a_stream_has_no_usage_unless_asked(http):
    *chunks, _ = events(http.post("/v1/completions", json={"prompt": "a", "stream": True}))
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)


def test_only_a_completion_is_cut_at_sixteen_tokens_by_default(client, say):
    say("x" * 100)
    assert client.completions.create(model=MODEL, prompt="a").choices[0].text == "x" * 16
    assert client.chat.completions.create(model=MODEL, messages=HI).choices[0].message.content == "x" * 100


@pytest.mark.parametrize("prompt", [["ab", "cde"], [[97, 98], [99, 100, 101]]])
def test_choices_of_several_prompts_are_numbered_in_order(client, prompt):
    request = {"model": MODEL, "prompt": prompt, "n": 2, "max_tokens": 9, "seed": 5}
    whole = client.completions.create(**request)
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (5, 36)
    for choice, text in zip(whole.choices, [b"ab", b"ab", b"cde", b"cde"], strict=True):
        assert choice.text == bytes(letters(text, choice.seed, 9)).decode()

    *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    texts = [""] * 4
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert (texts, last.usage) == ([choice.text for choice in whole.choices], whole.usage)


@pytest.mark.parametrize("stream", [False, True])
def test_one_bad_prompt_refuses_the_call_and_stops_the_others(client, backend, stream):
    backend.frozen = True
    with pytest.raises(openai.BadRequestError, match=r"9999.*at prompt 2"):
        client.completions.create(model=MODEL, prompt=[[1], [2], [9999]], stream=stream)
    wait_until(lambda: not backend.sequences)


def test_leaving_a_stream_of_several_prompts_stops_them_all(server, backend):
    backend.frozen = True
    body = {"prompt": ["a", "b", "c"], "n": 2, "stream": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, trust_env=False, timeout=120) as response:
        assert (response.status_code, len(backend.sequences)) == (200, 6)
    wait_until(lambda: not backend.sequences and server.metric("num_requests_in_flight") == 0)


@pytest.mark.parametrize("tokens_per_step", [1, 3])
def test_echoed_logprobs_cover_the_prompt_and_join_across_chunks(http, backend, say, tokens_per_step):
    say("é!")
    backend.tokens_per_step = tokens_per_step
    body = {"prompt": "aß", "echo": True, "logprobs": 2, "max_tokens": 3}
    (choice,) = http.post("/v1/completions", json=body).json()["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == "aßé!"
    assert logprobs["tokens"] == ["a", r"bytes:\xc3", r"bytes:\x9f", r"bytes:\xc3", r"bytes:\xa9", "!"]
    assert logprobs["text_offset"] == [0, 1, 1, 2, 2, 3]
    assert logprobs["token_logprobs"] == [None] + [-0.5] * 5
    assert logprobs["top_logprobs"][:2] == [None, {r"bytes:\xc3": -0.5, r"bytes:\xc4": -1.5}]

    *chunks, _ = events(http.post("/v1/completions", json=body | {"stream": True}))
    pieces = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    assert {key: [each for piece in pieces for each in piece[key]] for key in logprobs} == logprobs


def test_an_echoed_chat_starts_with_its_rendered_prompt(http, say):
    say("ok")
    reply = http.post("/v1/chat/completions", json={"messages": HI, "echo": True, "logprobs": True}).json()
    assert reply["choices"][0]["message"]["content"].endswith("Hi<|im_end|>\n<|im_start|>assistant\nok")
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]


def test_offsets_pass_over_a_bos_and_a_space_that_the_tokenizer_added():
    def entries(*texts):
        return [pb.TokenLogprobs(token={"text": text, "raw": text.encode(), "logprob": -1}) for text in texts]

    for keeps_added, offsets in [(True, [0, 0, 1, 3, 5]), (False, [0, 1, 3, 5])]:
        logprobs = CompletionLogprobs()
        logprobs.add_prompt(entries("<s>", " a", " b"), "a b", keeps_added=keeps_added)
        assert logprobs.take(entries(" c", "d"))["text_offset"] == offsets


def test_a_truncated_prompt_is_echoed_as_it_was_kept(http, say):
    say("!")
    body = {"prompt": "abcd", "truncate_prompt_tokens": 2, "echo": True, "logprobs": 0, "max_tokens": 1}
    (choice,) = http.post("/v1/completions", json=body).json()["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"], "prompt_text" in choice) == ("cd!", [0, 1, 2], False)


def test_echo_with_no_tokens_scores_a_prompt(http):
    body = {"prompt": [97, 98, 99], "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = http.post("/v1/completions", json=body).json()["choices"]
    assert (choice["text"], choice["logprobs"]["top_logprobs"]) == ("abc", [None, {"b": -0.5}, {"c": -0.5}])


@pytest.mark.parametrize("stream", [False, True])
def test_token_ids_and_prompt_logprobs_are_where_vllm_puts_them(http, say, stream):
    say("ok")
    extra = {"return_token_ids": True, "prompt_logprobs": 2, "stream": stream}

    def bodies(path, body):
        response = http.post(path, json=body | extra)
        return events(response)[:-1] if stream else [response.json()]

    completion, chat = bodies("/v1/completions", {"prompt": "ab"}), bodies("/v1/chat/completions", {"messages": HI})
    for pieces in (completion, chat):
        assert [each for piece in pieces for each in piece["choices"][0]["token_ids"]] == [111, 107, EOS]
    assert completion[0]["choices"][0]["prompt_token_ids"] == [97, 98]
    assert completion[0]["choices"][0]["prompt_logprobs"] == [
        None,
        {
            "98": {"logprob": -0.5, "rank": 1, "decoded_token": "b"},
            "99": {"logprob": -1.5, "rank": 2, "decoded_token": "c"},
        },
    ]
    ids = http.post("/v1/render", json={"messages": HI}).json()["token_ids"]
    assert (chat[0]["prompt_token_ids"], len(chat[0]["prompt_logprobs"])) == (ids, len(ids))
    assert not any("prompt_token_ids" in piece for piece in chat[1:])


def test_a_choice_says_what_stopped_it_and_how_much_was_cached(http, say):
    say("one two")
    body = {"prompt": "p" * 40, "stop": " t"}
    first, second = (http.post("/v1/completions", json=body).json() for _ in range(2))
    (choice,) = Completion.model_validate(first, strict=True).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("one", "stop", " t")
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, second)] == [0, 32]
    assert [reply["usage"]["prompt_tokens_details"]["created_cache_tokens"] for reply in (first, second)] == [32, 0]


class Weather(pydantic.BaseModel):
    city: str


@pytest.mark.parametrize("way", ["create", "parse", "stream"])
def test_a_tool_call_can_be_sent_back_as_the_client_holds_it(client, http, say, way):
    say(f"<think>Look it up.</think>{CALL}")
    request = {"model": MODEL, "messages": HI, "tools": [openai.pydantic_function_tool(Weather, name="weather")]}
    if way == "stream":
        with client.chat.completions.stream(**request) as stream:
            (choice,) = stream.get_final_completion().choices
    else:
        (choice,) = getattr(client.chat.completions, way)(**request).choices
    message, (call,) = choice.message, choice.message.tool_calls
    assert (choice.finish_reason, message.reasoning_content, message.content or "") == ("tool_calls", "Look it up.", "")
    assert (call.type, call.function.name, json.loads(call.function.arguments)) == (
        "function",
        "weather",
        {"city": "Zürich"},
    )

    say("Rain.")
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    second = client.chat.completions.create(**request | {"messages": [*HI, message, result]})
    assert second.choices[0].message.content == "Rain."
    dumped = {"messages": [*HI, message.model_dump(warnings=False), result], "tools": [WEATHER]}
    assert f"<think>Look it up.</think>{CALL}" in http.post("/v1/render", json=dumped).json()["prompt"]


def test_the_client_parses_structured_output(client, say):
    say('{"city": "Bern"}')
    message = client.chat.completions.parse(model=MODEL, messages=HI, response_format=Weather).choices[0].message
    assert message.parsed == Weather(city="Bern")
    assert client.chat.completions.create(model=MODEL, messages=[*HI, message, *HI]).choices


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("code", "raised"),
    [
        (engine_pb2.ERROR_CODE_INVALID, openai.BadRequestError),
        (engine_pb2.ERROR_CODE_OVERLOADED, openai.RateLimitError),
    ],
)
def test_a_refusal_by_the_backend_is_a_status_even_for_a_stream(client, backend, stream, code, raised):
    backend.script = lambda submit: engine_pb2.Error(code=code, message="no")
    with pytest.raises(raised):
        client.chat.completions.create(model=MODEL, messages=HI, stream=stream)


@pytest.mark.parametrize("prompt", ["a", ["a", "b"]])
def test_a_failure_after_the_first_token_is_an_error_event_and_not_an_ending(prompt):
    with FakeBackend(step_seconds=0.02) as backend, frontend(backend, "--failover-timeout", 0) as server:
        body = {"prompt": prompt, "max_tokens": 8000, "stream": True}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, trust_env=False, timeout=120) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            backend.stop()
            *chunks, last = (json.loads(line[6:]) for line in lines)
        assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
        assert (last["error"]["type"], last["error"]["code"]) == ("server_error", "unavailable")
        wait_until(lambda: server.metric("requests_total", outcome="unavailable") == 1)


def test_embeddings_are_the_same_as_floats_and_as_base64(client, http):
    plain = client.embeddings.create(model=MODEL, input=["ab", "c"], encoding_format="float")
    assert [each.embedding for each in plain.data] == [
        [value / 128 for value in letters(text, 0, 8)] for text in (b"ab", b"c")
    ]
    assert ([each.index for each in plain.data], plain.usage.prompt_tokens) == ([0, 1], 3)
    assert client.embeddings.create(model=MODEL, input=[[97, 98], [99]]).data == plain.data
    body = {"input": [97, 98], "encoding_format": "base64", "dimensions": 3}
    (short,) = http.post("/v1/embeddings", json=body).json()["data"]
    assert math.hypot(*struct.unpack("<3f", base64.b64decode(short["embedding"]))) == pytest.approx(1)


def test_models_lists_adapters_and_a_request_can_choose_one(client, backend):
    assert [(model.id, model.parent) for model in client.models.list()] == [(MODEL, None), ("pirate", MODEL)]
    assert client.models.retrieve(MODEL).max_model_len == 512
    assert client.completions.create(model="pirate", prompt="a").model == backend.submits[-1].adapter == "pirate"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("gpt-4")
    with pytest.raises(openai.NotFoundError, match=MODEL):
        client.completions.create(model="gpt-4", prompt="a")


def test_render_and_tokenize_show_what_the_backend_gets(http, backend):
    body = {"messages": HI, "seed": 2**60, "stop": "x", "logit_bias": {"7": 1}, "guided_choice": ["a"], "stream": True}
    rendered = http.post("/v1/render", json=body).json()
    assert not backend.submits
    assert rendered["prompt"] == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert (rendered["template"]["source"], len(rendered["template"]["sha256"])) == ("fake", 64)
    expected = {
        "seed": 2**60,
        "stop": ["x"],
        "logit_bias": {"7": 1},
        "structured_outputs": {"choice": ["a"]},
        "top_p": 1,
    }
    assert expected.items() <= rendered["sampling"].items()

    http.post("/v1/chat/completions", json={"messages": HI, "max_tokens": 1})
    ids = list(backend.submits[-1].prompt_token_ids)
    assert rendered["token_ids"] == ids
    for source in ({"messages": HI}, {"prompt": rendered["prompt"]}):
        assert http.post("/tokenize", json=source).json() == {
            "tokens": ids,
            "count": len(ids),
            "max_model_len": 512,
            "token_strs": None,
        }
    assert http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": rendered["prompt"]}
    assert http.post("/v1/render", json={"prompt": ids}).json()["template"] is None


def test_the_peer_neutral_load_generator_runs():
    script = ROOT.parent / "shared" / "bench" / "load.py"
    if not script.exists():
        pytest.skip("needs ../shared/bench/load.py")
    with FakeBackend(model="m", vocab_size=32000) as backend, frontend(backend) as server:
        command = [sys.executable, script, "warmup", "prefill", "prefix", "--url", server.url]
        lines = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    assert json.loads(lines[-1])["cached_tokens"] > 0
