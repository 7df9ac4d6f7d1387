"""Plain gRPC calls to a frontend, made with nothing but the generated stubs."""

from collections.abc import Iterable
from typing import Any

import grpc

from tests.support.fake_backend import letters
from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1 import inference_pb2_grpc


def stub(server: Any, *options: tuple[str, Any]) -> inference_pb2_grpc.InferenceServiceStub:
    """On a connection of its own."""
    own = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    return inference_pb2_grpc.InferenceServiceStub(grpc.insecure_channel(server.address, [*own, *options]))


def ask(prompt: str = "Hi", *, salt: str = "", seed: int = 1, **sampling: Any) -> pb.GenerateRequest:
    return pb.GenerateRequest(prompt=prompt, cache_salt=salt, sampling=pb.Sampling(seed=seed, **sampling))


def text_of(pieces: Iterable[pb.GenerateResponse], index: int = 0) -> str:
    return "".join(choice.text for piece in pieces for choice in piece.choices if choice.index == index)


def fake_text(count: int, prompt: str = "Hi", seed: int = 1) -> str:
    """What a fake backend with no script answers."""
    return bytes(letters(prompt.encode(), seed, count)).decode()


def failure(action: Any, *arguments: Any, **settings: Any) -> Any:
    """The RpcError that the action must raise."""
    try:
        result = action(*arguments, **settings)
    except grpc.RpcError as error:
        return error
    raise AssertionError(f"it succeeded with {result}")
