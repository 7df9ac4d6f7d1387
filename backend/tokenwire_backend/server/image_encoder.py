"""Encodes requests' images on a thread of its own, and keeps the results in a cache of bounded size.

An image is encoded once, however many requests bring it. Tenants take turns, an image at a time.
"""

import asyncio
import hashlib
import logging
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from PIL import Image

from tokenwire._common.images import MAX_IMAGE_PIXELS, decode_image
from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire.errors import ErrorCode, RequestError
from tokenwire_backend.engine.prompt_images import EncodedImage
from tokenwire_backend.engine.request import Tenant
from tokenwire_backend.runtime.device import Device
from tokenwire_backend.vision.setup import Vision

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.05


class ImageEncoder:
    def __init__(self, vision: Vision, device: Device, threads: int, cache_bytes: int) -> None:
        """Requests may hold as much again as the cache does. Past that, new ones wait for them to end."""
        self.num_encoded = 0
        self._vision = vision
        self._cache_bytes = cache_bytes
        self._tower_thread = ThreadPoolExecutor(1, "vision", _prepare_thread, (device, threads))
        self._processor_thread = ThreadPoolExecutor(1, "image-sizes")
        self._alive: weakref.WeakValueDictionary[bytes, EncodedImage] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[bytes, EncodedImage] = OrderedDict()  # least recently used first
        self._turns: weakref.WeakValueDictionary[Tenant, asyncio.Lock] = weakref.WeakValueDictionary()
        self._tower = asyncio.Lock()

    async def text_for(self, size: pb.ImageSize) -> str:
        if not 0 < size.width * size.height <= MAX_IMAGE_PIXELS:
            raise RequestError("has too many pixels, or none")
        return await asyncio.wrap_future(self._processor_thread.submit(self._text_for, size.width, size.height))

    async def check(self, images: Sequence[pb.Image]) -> None:
        """Raises what `encode` would for a broken file."""
        for image in images:
            await asyncio.wrap_future(self._processor_thread.submit(decode_image, image.data, image.field))

    async def encode(self, images: Sequence[pb.Image], tenant: Tenant, cache_salt: str) -> list[EncodedImage]:
        """Requests with different salts share nothing, so that none can tell by its speed what another has sent."""
        keys = await asyncio.to_thread(
            lambda: [
                hashlib.sha256(hashlib.sha256(each.data).digest() + cache_salt.encode()).digest() for each in images
            ]
        )
        encoded = {key: known for key in keys if (known := self._alive.get(key))}
        if len(encoded) < len(set(keys)):
            encoded.clear()  # a request that waits holds nothing, so no two can wait for each other
            async with self._turns.setdefault(tenant, asyncio.Lock()):
                while _size_of(list(self._alive.values())) > 2 * self._cache_bytes:
                    await asyncio.sleep(_PAUSE_SECONDS)
                for key, image in zip(keys, images, strict=True):
                    encoded[key] = self._alive.get(key) or await self._encode(key, image)
        self._remember(encoded)
        return [encoded[key] for key in keys]

    def close(self) -> None:
        for threads in (self._tower_thread, self._processor_thread):
            threads.shutdown(wait=False, cancel_futures=True)

    async def _encode(self, key: bytes, image: pb.Image) -> EncodedImage:
        async with self._tower:
            if (encoded := self._alive.get(key)) is None:  # another request may have brought it meanwhile
                encoded = self._alive[key] = await asyncio.wrap_future(
                    self._tower_thread.submit(self._run_tower, key, image)
                )
                self.num_encoded += 1
        return encoded

    def _remember(self, images: dict[bytes, EncodedImage]) -> None:
        for key, image in images.items():
            self._recent[key] = image
            self._recent.move_to_end(key)
        excess = _size_of(list(self._recent.values())) - self._cache_bytes
        while excess > 0:
            excess -= self._recent.popitem(last=False)[1].states.nbytes

    def _text_for(self, width: int, height: int) -> str:
        try:
            return self._vision.processor.text(Image.new("RGB", (width, height)))
        except ValueError as error:
            raise RequestError(f"the model's processor refuses: {str(error)[:200]}") from None

    def _run_tower(self, key: bytes, image: pb.Image) -> EncodedImage:
        pixels = decode_image(image.data, image.field)
        try:
            tensors = self._vision.processor.tensors(pixels)
            states = self._vision.tower.encode(tensors)
        except Exception as error:  # most likely, memory ran out
            log.exception("An image could not be encoded")
            message = f"{image.field} has an image that could not be encoded: {type(error).__name__}"
            raise RequestError(message, field=image.field, code=ErrorCode.FAILED) from None
        return EncodedImage(key, states, self._vision.processor.grid(tensors))


def _prepare_thread(device: Device, threads: int) -> None:
    device.bind()
    torch.set_num_threads(threads)


def _size_of(images: Sequence[EncodedImage]) -> int:
    return sum(image.states.nbytes for image in images)
