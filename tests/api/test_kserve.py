"""The Open Inference Protocol's rules and refusals. tests/deploy/test_clients.py runs its real clients."""

import json
import queue
import random

import grpc
import httpx
import pytest
from google.protobuf.message import DecodeError

from tests.support.fake_backend import FakeBackend, letters
from tests.support.processes import frontend, wait_until
from tokenwire.kserve import inference_pb2 as oip
from tokenwire.kserve import inference_pb2_grpc

MODEL = "org/fake"
PATH = f"/v2/models/{MODEL}"


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.address) as channel:
        yield inference_pb2_grpc.GRPCInferenceServiceStub(channel)


def request(*texts, id="", **inputs):
    message = oip.ModelInferRequest(model_name=MODEL, id=id)
    contents = {"bytes_contents": [text.encode() for text in texts]}
    message.inputs.add(name="text_input", datatype="BYTES", shape=[len(texts)], contents=contents)
    for name, value in inputs.items():
        if isinstance(value, bool):
            message.inputs.add(name=name, datatype="BOOL", shape=[1], contents={"bool_contents": [value]})
        else:
            contents = {"bytes_contents": [json.dumps(value).encode()]}
            message.inputs.add(name=name, datatype="BYTES", shape=[1], contents=contents)
    return message


def outputs(response):
    found = {}
    for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=True):
        texts = found[tensor.name] = []
        while raw:
            end = 4 + int.from_bytes(raw[:4], "little")
            texts.append(raw[4:end].decode())
            raw = raw[end:]
        assert list(tensor.shape) == [len(texts)]
    return found


def is_final(message):
    return message.infer_response.parameters["triton_final_response"].bool_param


def test_a_reply_starts_with_its_prompt_unless_that_is_excluded(stub, say):
    say(" wörld")
    assert outputs(stub.ModelInfer(request("a", "b", sampling_parameters={"n": 2}))) == {
        "text_output": ["a wörld", "a wörld", "b wörld", "b wörld"],
        "finish_reason": ["stop"] * 4,
    }
    only_text = request("a", exclude_input_in_output=True)
    only_text.outputs.add(name="text_output")
    assert outputs(stub.ModelInfer(only_text)) == {"text_output": [" wörld"]}


def test_settings_reach_the_backend_from_the_tensor_and_from_parameters(stub, backend):
    message = request("a", sampling_parameters={"seed": 3, "lora_name": "pirate"})
    message.parameters["temperature"].double_param = 0.25
    message.parameters["priority"].uint64_param = 2
    message.parameters["ignore_eos"].bool_param = True
    stub.ModelInfer(message)
    (submit,) = backend.submits
    sampling = submit.sampling
    assert (submit.adapter, submit.priority) == ("pirate", 2)
    assert (sampling.seed, sampling.temperature, sampling.ignore_eos) == (3, 0.25, True)


def test_one_stream_mixes_requests_and_a_bad_one_harms_no_other(stub, backend):
    backend.step_seconds = 0.005
    settings = {"seed": 1, "max_tokens": 30}
    requests = [
        request("a", id="deltas", stream=True, sampling_parameters=settings),
        request("b", id="bad", sampling_parameters={"top_p": 7}),
        request("c", id="whole", sampling_parameters=settings),
        request("d", id="flagged", stream=True, exclude_input_in_output=False, sampling_parameters=settings),
    ]
    requests[-1].parameters["triton_enable_empty_final_response"].bool_param = True
    by_id = {}
    for message in stub.ModelStreamInfer(iter(requests)):
        by_id.setdefault(message.infer_response.id, []).append(message)

    def text(name):
        return "".join(outputs(each.infer_response).get("text_output", [""])[0] for each in by_id[name]).encode()

    for messages in by_id.values():
        assert [is_final(each) for each in messages] == [False] * (len(messages) - 1) + [True]
    assert text("deltas") == bytes(letters(b"a", 1, 30))
    assert outputs(by_id["deltas"][-1].infer_response)["finish_reason"] == ["length"]
    assert (text("whole"), len(by_id["whole"])) == (b"c" + bytes(letters(b"c", 1, 30)), 1)
    assert (text("flagged"), outputs(by_id["flagged"][-1].infer_response)) == (b"d" + bytes(letters(b"d", 1, 30)), {})
    assert "top_p" in by_id["bad"][0].error_message


@pytest.mark.parametrize("generating", [False, True])
def test_cancelling_a_stream_stops_all_of_its_requests(stub, server, backend, generating):
    backend.frozen, backend.step_seconds = not generating, 0.2
    aborted = server.metric("requests_total", api="kserve", outcome="aborted")
    waiting = queue.SimpleQueue()
    for text in "abc":
        waiting.put(request(text, stream=True, sampling_parameters={"max_tokens": 500}))
    call = stub.ModelStreamInfer(iter(waiting.get, None))
    wait_until(lambda: len(backend.sequences) == 3)
    call.cancel()
    waiting.put(None)
    wait_until(lambda: not backend.sequences and server.metric("num_requests_in_flight") == 0)
    assert server.metric("requests_total", api="kserve", outcome="aborted") == aborted + 3


def test_a_stream_answers_what_came_before_a_message_that_is_not_protobuf(server):
    with grpc.insecure_channel(server.address) as channel:
        method = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        call = method(iter([request("a").SerializeToString(), b"\xff"]))
        assert is_final(oip.ModelStreamInferResponse.FromString(next(call)))
        assert (call.code(), "protobuf" in call.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True)


def raw_request(data, **tensor):
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1]} | tensor
    return oip.ModelInferRequest(model_name=MODEL, inputs=[tensor], raw_input_contents=[data])


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (oip.ModelInferRequest(model_name=MODEL), "text_input is required"),
        (oip.ModelInferRequest(parameters={"top_p": {"double_param": float("nan")}}), '"top_p" must be a finite'),
        (request(""), "text_input is empty"),
        (request("a" * 600), "text_input has 600 tokens"),
        (request("a", stream=True), "ModelStreamInfer"),
        (request("a", image=True), "image"),
        (request("a", sampling_parameters=[1]), "sampling_parameters must be a JSON object"),
        (request("a", sampling_parameters={"logprobs": 1}), "logprobs is not supported"),
        (request("a", sampling_parameters={"temprature": 1}), "temprature"),
        (request("a", sampling_parameters={"text_input": "b"}), "twice"),
        (raw_request(b"hello"), "4-byte little-endian length"),
        (raw_request(b"\x01\0\0\0\xff"), "UTF-8"),
        (raw_request(b"\x01\0\0\0a", shape=[2]), "shape"),
        (raw_request(b"\x01\0\0\0a", shape=[-1, -1]), "shape"),
        (raw_request(b"\x01\0\0\0a", shape=[2**62, 2**62]), "shape"),
        (raw_request(b"\0\0\0\0", datatype="FP32"), "datatype"),
        (raw_request(b"\x01\0\0\0a", parameters={"shared_memory_region": {"string_param": "r"}}), "shared_memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_name(stub, message, named):
    with pytest.raises(grpc.RpcError) as raised:
        stub.ModelInfer(message)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert named in raised.value.details()


def test_no_mutation_of_a_message_is_an_internal_error(stub, backend):
    backend.tokens_per_step = 64
    good = raw_request(b"\x01\0\0\0a\x01\0\0\0b", shape=[2])
    good.inputs.add(name="sampling_parameters", datatype="BYTES", shape=[1])
    good.raw_input_contents.append(b'\x08\0\0\0{"n": 2}')
    good.parameters["top_p"].double_param = 0.5
    good.outputs.add(name="text_output")
    rng, codes = random.Random(0), []
    while len(codes) < 400:
        data = bytearray(good.SerializeToString())
        data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        try:
            message = oip.ModelInferRequest.FromString(bytes(data))
        except DecodeError:
            continue
        codes.append(stub.ModelInfer.future(message).code().name)
    assert set(codes) == {"OK", "INVALID_ARGUMENT", "NOT_FOUND"}


def test_numbers_as_strings_and_a_timeout_as_tritons_sample_client_sends_them(stub, http, backend):
    settings = {"temperature": "0.25", "top_p": "0.5", "max_tokens": "3"}
    message = request("a", stream=False, sampling_parameters=settings)
    for name, value in settings.items():
        message.parameters[name].string_param = value
    message.parameters["timeout"].int64_param = 60
    stub.ModelInfer(message)
    reply = http.post(f"{PATH}/generate", json={"text_input": "a", "parameters": settings | {"timeout": 60}})
    assert (reply.status_code, reply.headers["x-tokenwire-notes"]) == (200, "ignored_field")
    sent = [(each.sampling.temperature, each.sampling.top_p, each.sampling.max_tokens) for each in backend.submits]
    assert sent == [(0.25, 0.5, 3)] * 2


def test_the_v1_protocol_predicts_and_tells_its_health(http, say):
    def predict(model=MODEL, **body):
        return http.post(f"/v1/models/{model}:predict", json=body)

    say(" wörld")
    assert predict(instances=["a", "b"]).json() == {"predictions": [" wörld"] * 2}
    assert predict(instances=["a"], parameters={"n": 2, "max_tokens": 2}).json() == {"predictions": [[" w", " w"]]}
    for wrong in ({}, {"instances": []}, {"instances": [[1.5]]}, {"instances": ["a"] * 10_000}):
        reply = predict(**wrong)
        assert reply.status_code == 400 and "instances" in reply.json()["error"], reply.text
    assert predict("other", instances=["a"]).status_code == 404
    assert http.get("/").json() == {"status": "alive"}
    assert http.get(f"/v1/models/{MODEL}").json().items() >= {"name": MODEL, "ready": True}.items()


@pytest.mark.parametrize("path", [PATH, f"{PATH}/versions/1"])
def test_rest_generates_whole_and_streamed(http, say, path):
    say(" é.")
    body = {"text_input": "a", "id": "7", "parameters": {"max_tokens": 3}}
    head = {"model_name": MODEL, "model_version": "1", "id": "7"}
    whole = head | {"text_output": "a é", "finish_reason": "length"}
    assert http.post(f"{path}/generate", json=body).json() == whole

    def events(body):
        return [json.loads(line[6:]) for line in http.post(f"{path}/generate_stream", json=body).iter_lines() if line]

    pieces = events(body)
    assert ("".join(piece["text_output"] for piece in pieces), pieces[-1]["finish_reason"]) == (" é", "length")
    assert [piece["done"] for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert events(body | {"stream": False}) == [whole | {"done": True}]
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": [["a"]]}
    reply = http.post(f"{path}/infer", json={"inputs": [tensor]}).json()
    assert reply["outputs"][0] == {"name": "text_output", "datatype": "BYTES", "shape": [1], "data": ["a é."]}


@pytest.mark.parametrize("length", ["-1", "x", "99999", "2"])
def test_rest_refuses_binary_data_that_does_not_add_up(http, length):
    response = http.post(f"{PATH}/infer", content=b"{}extra", headers={"Inference-Header-Content-Length": length})
    assert (response.status_code, type(response.json()["error"])) == (400, str)


@pytest.mark.parametrize(("name", "version"), [("other", ""), (MODEL, "2")])
def test_an_unknown_model_or_version_is_not_found(http, stub, name, version):
    path = f"/v2/models/{name}" + (f"/versions/{version}" if version else "")
    for response in (
        http.get(path),
        http.get(f"{path}/ready"),
        http.post(f"{path}/generate", json={"text_input": "a"}),
    ):
        assert response.status_code == 404
    assert not stub.ModelReady(oip.ModelReadyRequest(name=name, version=version)).ready
    metadata = stub.ModelMetadata.future(oip.ModelMetadataRequest(name=name, version=version))
    assert metadata.code() == grpc.StatusCode.NOT_FOUND


def test_probes_need_no_key_and_follow_the_backend():
    with (
        FakeBackend(model=MODEL) as backend,
        frontend(backend, "--api-key", "secret") as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        stub = inference_pb2_grpc.GRPCInferenceServiceStub(channel)

        def probes():
            ready = stub.ServerReady(oip.ServerReadyRequest()), stub.ModelReady(oip.ModelReadyRequest(name=MODEL))
            statuses = [server.status(path) for path in ("/v2/health/live", "/v2/health/ready", f"{PATH}/ready")]
            return [stub.ServerLive(oip.ServerLiveRequest()).live, *(each.ready for each in ready), *statuses]

        assert probes() == [True, True, True, 200, 200, 200]
        assert stub.ModelInfer.future(request("a")).code() == grpc.StatusCode.UNAUTHENTICATED
        assert httpx.post(f"{server.url}{PATH}/generate", json={}, trust_env=False).status_code == 401
        assert server.status(PATH) == 401
        backend.stop()
        wait_until(lambda: probes() == [True, False, False, 200, 503, 503])
