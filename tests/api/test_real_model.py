"""The HTTP routes over a real model, where the backend's part of a field's meaning shows."""

import json
import math

import grpc
import httpx
import pytest

from tests.support import SMOL
from tests.support.processes import serve
from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1 import inference_pb2_grpc

pytestmark = pytest.mark.slow

FRANCE = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 8}
PARIS = FRANCE | {"logit_bias": {"7042": 100}}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server():
    with serve(SMOL, "--threads", 1, "--max-model-len", 512) as server:
        yield server


@pytest.fixture
def post(server):
    def post(path, body):
        response = httpx.post(server.url + path, json=body, timeout=240, trust_env=False)
        assert response.status_code == 200, response.text
        if body.get("stream"):
            return [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
        return response.json()

    return post


@pytest.mark.parametrize(("stop", "text"), [(["Pari"], " "), (["is Pa"], " Par"), (["ris", "Pa"], " ")])
def test_a_stop_string_gives_the_same_text_streamed_or_not(post, stop, text):
    (choice,) = post("/v1/completions", PARIS | {"stop": stop})["choices"]
    pieces = [chunk["choices"][0] for chunk in post("/v1/completions", PARIS | {"stop": stop, "stream": True})]
    assert (choice["text"], choice["finish_reason"]) == (text, "stop")
    assert ("".join(piece["text"] for piece in pieces), pieces[-1]["finish_reason"]) == (text, "stop")


def test_echoed_logprobs_are_finite_and_line_up_with_the_text(post):
    (choice,) = post("/v1/completions", FRANCE | {"echo": True, "logprobs": 5, "top_k": 1, "temperature": 1})["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"].startswith("The capital of France is Paris")
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert choice["text"].startswith(token, offset) or token == "<|im_end|>"
    for token, logprob, top in list(zip(*map(logprobs.get, ["tokens", "token_logprobs", "top_logprobs"]), strict=True))[
        1:
    ]:
        assert top[token] == logprob and len(top) in (5, 6)
        assert 0 < sum(map(math.exp, top.values())) <= 1.001


def test_every_route_gives_the_same_chat_reply_with_no_role_header(post, server):
    settings = {"seed": 7, "max_tokens": 12, "temperature": 0.7}
    prompt = post("/openai/v1/render", {"messages": HI})["prompt"]
    assert prompt.endswith("<|im_start|>assistant\n")
    with grpc.insecure_channel(server.address) as channel:
        request = pb.GenerateRequest(chat={"messages": HI}, sampling=settings)
        text = inference_pb2_grpc.InferenceServiceStub(channel).Generate(request).choices[0].text
    assert text and "assistant" not in text[:20]
    for path in ("/v1/chat/completions", "/openai/v1/chat/completions"):
        assert post(path, {"messages": HI, **settings})["choices"][0]["message"]["content"] == text
    assert post("/v1/completions", {"prompt": prompt, **settings})["choices"][0]["text"] == text
    assert post(f"/v2/models/{SMOL}/generate", {"text_input": prompt, **settings})["text_output"] == prompt + text


def test_a_response_format_shapes_the_answer(post):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    form = {
        "type": "json_schema",
        "json_schema": {"name": "answer", "schema": schema | {"additionalProperties": False}},
    }
    reply = post("/v1/chat/completions", {"messages": HI, "response_format": form, "temperature": 0, "max_tokens": 40})
    assert json.loads(reply["choices"][0]["message"]["content"]) in ({"ok": True}, {"ok": False})


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_only_the_backend_can_refuse_is_a_400_under_the_requests_own_name(server, stream):
    body = {"messages": HI, "guided_grammar": "start: undefined_rule", "stream": stream}
    response = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=240, trust_env=False)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "guided_grammar")
    assert "undefined_rule" in error["message"]
