import asyncio

import pytest

from tests.support.vision import file_of, noise_image, tiny_vision_checkpoint
from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire_backend.build import build_backend
from tokenwire_backend.engine.request import Tenant
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.server.image_encoder import ImageEncoder

IMAGES = [pb.Image(data=file_of(noise_image(32, 32, seed))) for seed in range(3)]
IMAGE_BYTES = 16 * 64 * 4  # 16 tokens of the tiny model's width


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    tiny_vision_checkpoint(folder, "idefics3")
    return build_backend(EngineOptions(str(folder), threads=1))


@pytest.fixture
def encoder(backend):
    encoder = ImageEncoder(backend.vision, backend.worker.runner.device, threads=1, cache_bytes=2 * IMAGE_BYTES)
    yield encoder
    encoder.close()


async def test_an_image_is_encoded_once_for_each_salt(encoder):
    results = await asyncio.gather(*(encoder.encode(IMAGES[:1] * 2, Tenant(key), "") for key in "aab"))
    assert encoder.num_encoded == 1 and len({image.digest for result in results for image in result}) == 1
    [salted] = await encoder.encode(IMAGES[:1], Tenant(), "salt")
    assert encoder.num_encoded == 2 and salted.digest != results[0][0].digest


async def test_the_least_recently_used_image_leaves_a_full_cache(encoder):
    counts = []
    for index in (0, 1, 0, 2, 0, 1):
        await encoder.encode([IMAGES[index]], Tenant(), "")
        await asyncio.sleep(0)  # the finished future lets go of its result
        counts.append(encoder.num_encoded)
    assert counts == [1, 2, 2, 3, 3, 4]
