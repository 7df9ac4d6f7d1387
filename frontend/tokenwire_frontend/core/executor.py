"""Where CPU-bound work runs, by the size of its input.

Small inputs are handled on the event loop, since a trip to a thread would cost more than the work. Moderate and large
inputs have one thread each, so a huge prompt delays neither the streams nor a moderate prompt.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from tokenwire._common.pooling import PoolingRequest
from tokenwire.errors import ErrorCode, RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.prompt.images import ChatImages

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_SMALL = 4 << 10
_MODERATE = 64 << 10
_MAX_WAITING_BYTES = 256 << 20
_SMALL_SCHEMAS = 256


def size_to_prepare(request: pb.GenerateRequest, images: ChatImages) -> int:
    """Its size, except that a request with schemas is not small: a few of their bytes can mean much work."""
    schemas = len(request.sampling.structured_outputs.json) + sum(map(len, request.chat.tools))
    size = request.ByteSize() + sum(len(image.data) + len(image.text) for image in images.values())
    return max(size, _SMALL + 1 if schemas > _SMALL_SCHEMAS else 0)


def size_to_pool(request: PoolingRequest) -> int:
    """Its size, with a lone query counted once for each document."""
    if isinstance(request, pb.ScoreRequest) and len(request.queries) == 1:
        return request.ByteSize() + min(len(request.queries[0]) * len(request.documents), 2 * _MODERATE)
    return request.ByteSize()


class SizeTieredExecutor:
    def __init__(self) -> None:
        self._moderate = ThreadPoolExecutor(1, "moderate-inputs")
        self._large = ThreadPoolExecutor(1, "large-inputs")
        self._waiting_bytes = 0

    async def run(self, size: int, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if size <= _SMALL:
            return work(*arguments)
        if size > _MODERATE and self._waiting_bytes > _MAX_WAITING_BYTES:
            raise RequestError("too many large requests are waiting: try again shortly", code=ErrorCode.OVERLOADED)
        self._waiting_bytes += size
        try:
            executor = self._moderate if size <= _MODERATE else self._large
            return await asyncio.get_running_loop().run_in_executor(executor, work, *arguments)
        finally:
            self._waiting_bytes -= size
