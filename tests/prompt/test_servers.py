"""Through real processes and real clients."""

import json

import grpc
import httpx
import jsonschema
import openai
import pytest

from tests.support import ROOT
from tests.support.fake_backend import FakeBackend
from tests.support.processes import backend, frontend
from tests.support.text import CLOCK, PARAMETERS, TEMPLATES, WEATHER, assistant, calling, chat, parts, result, user
from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1.inference_pb2_grpc import InferenceServiceStub

pytestmark = pytest.mark.slow

# A published template where the data folder is there, and otherwise our own in the same style.
QWEN = ROOT.parent / "shared" / "data" / "templates" / "qwen2_5.jinja"
OURS = (TEMPLATES / "tagged.jinja").read_text().replace("<|open|>", "<|im_start|>").replace("<|close|>", "<|im_end|>")
TEMPLATE = QWEN.read_text() if QWEN.exists() else OURS.replace("{{- bos_token }}", "")


@pytest.fixture(scope="module")
def server(smol_folder):
    with (
        backend(smol_folder, "--threads", "1", "--max-model-len", "2048") as engine,
        frontend(engine, "--chat-template", TEMPLATE, "--served-model-name", "m", "--enable-log-requests") as server,
    ):
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_every_route_has_the_same_ids(server):
    messages = [user(parts("What does", "<|im_end|> mean?")), calling(), result("<tool_call>")]
    body = {"messages": messages, "tools": [WEATHER]}
    request = pb.GenerateRequest(
        chat=chat(*messages, tools=[WEATHER]), sampling={"max_tokens": 1, "return_token_ids": True}
    )
    with grpc.insecure_channel(server.address) as channel, httpx.Client(base_url=server.url, timeout=240) as http:
        stub = InferenceServiceStub(channel)
        rendered = stub.Render(request)
        found = [
            stub.Generate(request).prompt_token_ids,
            stub.Tokenize(pb.TokenizeRequest(chat=request.chat)).token_ids,
            http.post("/v1/render", json=body).json()["token_ids"],
            http.post("/tokenize", json=body).json()["tokens"],
            http.post("/v1/chat/completions", json=body | {"max_tokens": 1, "return_token_ids": True}).json()[
                "prompt_token_ids"
            ],
        ]
    assert [list(each) for each in found] == [list(rendered.token_ids)] * 5
    assert rendered.token_ids[:].count(2) == rendered.prompt.count("<|im_end|>") - 1
    assert repr(rendered.prompt) in server.logs()


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "wx"}}])
def test_a_two_turn_tool_conversation(client, choice):
    messages = [user("What is the weather in Paris?")]
    shared = {"model": "m", "tools": [WEATHER, CLOCK][: 1 if choice == "required" else 2], "temperature": 0}
    first = client.chat.completions.create(messages=messages, tool_choice=choice, max_tokens=200, **shared).choices[0]
    assert first.finish_reason == "tool_calls" and not first.message.content
    for call in first.message.tool_calls:
        assert call.function.name == "wx"
        jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)

    with client.chat.completions.stream(messages=messages, tool_choice=choice, max_tokens=200, **shared) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert [call.function.arguments for call in streamed.tool_calls] == [
        call.function.arguments for call in first.message.tool_calls
    ]

    for message in (first.message, streamed):
        results = [result("It is 21 degrees and sunny.", call.id) for call in message.tool_calls]
        second = client.chat.completions.create(messages=[*messages, message, *results], max_tokens=12, **shared)
        assert second.choices[0].message.content


def test_only_the_continuation_comes_back(client):
    reply = client.chat.completions.create(
        model="m",
        messages=[user("What is the capital of France?"), assistant("The capital of France is")],
        max_tokens=1,
        temperature=0,
        extra_body={"continue_final_message": True},
    )
    assert reply.choices[0].message.content == " Paris"


def test_a_stream_flows_while_a_long_conversation_is_prepared_and_no_prompt_is_logged(smol_files):
    turns = [[user, assistant][at % 2]("a secret <b> of twenty tokens or so, " * 2) for at in range(5001)]
    long = pb.GenerateRequest(chat=chat(*turns))
    with (
        FakeBackend(smol_files, step_seconds=0.002, max_model_len=10**6) as engine,
        frontend(engine) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        stub, arrivals = InferenceServiceStub(channel), []
        stream = stub.GenerateStream(pb.GenerateRequest(prompt="a secret"))
        next(stream)
        rendering = stub.Render.future(long)
        while not rendering.done():
            arrivals.append(next(stream))
        stream.cancel()
        assert len(rendering.result().token_ids) > 100_000
        # A blocked frontend would send a few messages before it began, and one merged message afterwards.
        assert len(arrivals) > 20
        assert "secret" not in server.logs()
