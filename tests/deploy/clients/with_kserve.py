"""Run with the clients' own Python: HTTP_ADDRESS GRPC_ADDRESS MODEL. The server always generates " wörld"."""

import asyncio
import sys

import httpx
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

http_address, grpc_address, model = sys.argv[1:]


def request(binary, **parameters):
    tensor = InferInput("text_input", [2], "BYTES")
    tensor.set_data_from_numpy(np.array(["héllo", "b"], dtype=object), binary_data=binary)
    return InferRequest(model, [tensor], request_id="7", parameters=parameters)


def texts(response):
    assert response.id == "7"
    elements = response.get_output_by_name("text_output").as_numpy().tolist()
    return [each.decode() if isinstance(each, bytes) else each for each in elements]


async def main():
    url = f"http://{http_address}"
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as rest, InferenceGRPCClient(grpc_address) as grpc:
        assert await rest.is_server_live(url) and await rest.is_server_ready(url)
        assert await grpc.is_server_live() and await grpc.is_server_ready()
        assert await rest.is_model_ready(url, model) and not await rest.is_model_ready(url, "other")
        assert await grpc.is_model_ready(model) and not await grpc.is_model_ready("other")
        for binary in (False, True):
            assert texts(await rest.infer(url, request(binary), model)) == ["héllo wörld", "b wörld"]
            assert texts(await grpc.infer(request(binary, max_tokens=2))) == ["héllo w", "b w"]
        try:
            await rest.infer(url, request(False, top_p=7), model)
        except httpx.HTTPStatusError as error:
            assert "top_p must be" in str(error), error
        else:
            raise AssertionError("top_p 7 was accepted")
    async with InferenceRESTClient(RESTConfig(protocol="v1")) as old:
        assert await old.is_server_live(url) and await old.is_model_ready(url, model)
        assert await old.infer(url, {"instances": ["a"]}, model) == {"predictions": [" wörld"]}


asyncio.run(main())
