"""The service over the in-memory transport: no process, no socket, and the same routing as over gRPC."""

import asyncio
import contextlib

import pytest

from tests.support.calls import ask, fake_text
from tests.support.fake_backend import FakeBackend, task_of
from tokenwire._common.replies import join
from tokenwire.backend.v1 import engine_pb2 as link
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.core.service import Service
from tokenwire_frontend.options import FrontendOptions
from tokenwire_frontend.routing.pool import BackendPool

EMBED = pb.EmbedRequest(inputs=[{"text": "Hi"}])


@contextlib.asynccontextmanager
async def serving(endpoint):
    options = FrontendOptions()
    pool = BackendPool(options, endpoint)
    routing = asyncio.create_task(pool.run())
    try:
        while not pool.ready:
            await pool.wait_for_change(1)
        yield Service(options, pool)
    finally:
        routing.cancel()
        await asyncio.wait([routing])


async def generate(service, request):
    with RequestContext("grpc") as ctx:
        return join([response async for response in await service.generate(request, ctx)])


async def answer(method, request):
    with RequestContext("grpc") as ctx:
        return await method(request, ctx)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def test_each_request_reaches_the_backend_as_its_own_task():
    with FakeBackend() as backend:
        async with serving(backend) as service:
            assert (await generate(service, ask(max_tokens=9))).choices[0].text == fake_text(9)
            assert len((await answer(service.embed, EMBED)).embeddings[0].values) == 8
            assert (await answer(service.render, ask())).token_ids == list(b"Hi")
    assert [task_of(submit) for submit in backend.submits] == ["generate", "pool"]


async def test_render_is_refused_just_as_generation_is():
    refusal = link.Error(code=link.ERROR_CODE_INVALID, message="no such rule", field="structured_outputs")
    guided = ask(structured_outputs={"regex": "a+"})  # only a backend can check a grammar
    with FakeBackend(tasks=["pool"]) as backend:
        async with serving(backend) as service:
            assert (await answer(service.embed, EMBED)).embeddings
            for words in ("cannot generate", "no such rule"):
                with pytest.raises(RequestError, match=words):
                    await generate(service, guided)
                with pytest.raises(RequestError, match=words):
                    await answer(service.render, guided)
                backend.tasks, backend.script = ["generate"], lambda _: refusal
            backend.script = lambda _: link.Error(code=link.ERROR_CODE_OVERLOADED)
            assert (await answer(service.render, guided)).prompt == "Hi"


async def test_leaving_a_request_cancels_it_and_leaving_the_link_cancels_the_rest():
    with FakeBackend() as backend:
        backend.frozen = True
        with RequestContext("grpc") as outer:
            async with serving(backend) as service:
                await service.generate(ask(), outer)
                with RequestContext("grpc") as ctx:
                    await service.generate(ask(n=2), ctx)
                    assert len(backend.sequences) == 3
                await until(lambda: len(backend.sequences) == 1)
            assert not backend.sequences


async def test_a_stream_resumes_after_its_link_breaks():
    class BreaksOnce:
        def __init__(self, backend):
            self.backend, self.fetch_files, self.broke = backend, backend.fetch_files, False

        async def exchange(self, requests, write):
            async def write_or_break(response):
                await write(response)
                if response.outputs and not self.broke:
                    self.broke, self.backend.hold_at = True, 100
                    raise RuntimeError("the engine failed")

            await self.backend.exchange(requests, write_or_break)

    with FakeBackend() as backend:
        backend.hold_at = 1
        async with serving(BreaksOnce(backend)) as service:
            assert (await generate(service, ask(max_tokens=9))).choices[0].text == fake_text(9)
    assert [len(submit.output_token_ids) for submit in backend.submits] == [0, 1]


@pytest.mark.slow
async def test_a_real_engine_serves_in_memory(tiny_folder):
    from tokenwire_backend.build import build_backend
    from tokenwire_backend.options import BackendOptions
    from tokenwire_backend.server.link_service import LinkService

    options = BackendOptions(model=str(tiny_folder), device="cpu", threads=1, num_gpu_blocks_override=64)
    backend = build_backend(options)
    endpoint = LinkService(backend, options)
    dispatcher = endpoint.dispatcher
    try:
        async with serving(endpoint) as service:
            allowed = (
                await answer(service.tokenize, pb.TokenizeRequest(prompt="b", add_special_tokens=False))
            ).token_ids
            request = ask(max_tokens=4, allowed_token_ids=allowed, structured_outputs={"regex": "[a-c]+"})
            assert (await generate(service, request)).choices[0].text == "bbbb"
            assert (await answer(service.render, request)).prompt == "Hi"
            with pytest.raises(RequestError, match="structured_outputs"):
                await answer(service.render, ask(structured_outputs={"regex": "[a-"}))
            assert dispatcher.idle
    finally:
        dispatcher.close(timeout=10)
