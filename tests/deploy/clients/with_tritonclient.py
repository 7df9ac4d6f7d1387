"""Run with the clients' own Python: HTTP_ADDRESS GRPC_ADDRESS MODEL. The server always generates " wörld"."""

import json
import queue
import sys

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

http_address, grpc_address, model = sys.argv[1:]


def inputs(module, text, settings="{}", stream=False, **options):
    tensors = []
    for name, value in {"text_input": text, "sampling_parameters": settings, "stream": stream}.items():
        is_flag = isinstance(value, bool)
        tensors.append(module.InferInput(name, [1], "BOOL" if is_flag else "BYTES"))
        tensors[-1].set_data_from_numpy(np.array([value], dtype=bool if is_flag else object), **options)
    return tensors


for module, address in ((tritonclient.http, http_address), (tritonclient.grpc, grpc_address)):
    client = module.InferenceServerClient(address)
    plain = {"as_json": True} if module is tritonclient.grpc else {}
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready(model) and client.is_model_ready(model, "1") and not client.is_model_ready("other")
    assert client.get_server_metadata(**plain)["name"] == "tokenwire"
    assert client.get_model_metadata(model, **plain)["inputs"][0]["name"] == "text_input"

    result = client.infer(model, inputs(module, "héllo", '{"n": 2}'), priority=1)
    assert result.as_numpy("text_output").tolist() == ["héllo wörld".encode()] * 2
    settings = {"temperature": "0.1", "max_tokens": "2"}  # strings, as in Triton's sample client
    result = client.infer(model, inputs(module, "a", json.dumps(settings)), parameters=settings, timeout=60)
    assert result.as_numpy("text_output").tolist() == [b"a w"]
    wanted = [module.InferRequestedOutput("finish_reason")]
    result = client.infer(model, inputs(module, "a"), outputs=wanted, parameters={"max_tokens": 2, "top_p": 0.5})
    assert (result.as_numpy("finish_reason").tolist(), result.as_numpy("text_output")) == ([b"length"], None)
    try:
        client.infer(model, inputs(module, "a", '{"top_p": 7}'))
    except InferenceServerException as error:
        assert "top_p must be" in error.message(), error
    else:
        raise AssertionError("top_p 7 was accepted")

client = tritonclient.http.InferenceServerClient(http_address)
wanted = [tritonclient.http.InferRequestedOutput("text_output", binary_data=False)]
result = client.infer(model, inputs(tritonclient.http, "a", binary_data=False), outputs=wanted)
assert result.as_numpy("text_output").tolist() == ["a wörld"]

client, arrivals = tritonclient.grpc.InferenceServerClient(grpc_address), queue.SimpleQueue()
client.start_stream(lambda result, error: arrivals.put(error or result))
client.async_stream_infer("other", inputs(tritonclient.grpc, "a"))
assert "other" in arrivals.get(timeout=120).message()
for name in "ab":
    tensors = inputs(tritonclient.grpc, name, stream=True)
    client.async_stream_infer(model, tensors, request_id=name, enable_empty_final_response=True)
deltas, running = {"a": [], "b": []}, {"a", "b"}
while running:
    result = arrivals.get(timeout=120)
    response = result.get_response()
    if response.parameters["triton_final_response"].bool_param:
        running.remove(response.id)
    else:
        deltas[response.id] += result.as_numpy("text_output").tolist()
client.close()  # left to the interpreter's exit, it can wait for ever on a thread that no longer runs
assert [b"".join(pieces).decode() for pieces in deltas.values()] == [" wörld"] * 2, deltas
