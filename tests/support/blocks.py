"""A whole server on the test's event loop, and requests that show any wrong bit in a cached block."""

import asyncio
import contextlib
import random

from tokenwire._common.replies import join
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_backend.build import build_backend
from tokenwire_backend.options import BackendOptions
from tokenwire_backend.server.link_service import LinkService
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.core.service import Service
from tokenwire_frontend.options import FrontendOptions
from tokenwire_frontend.routing.pool import BackendPool


def request_for(seed, length=100, salt="", model="", **sampling):
    """Logprobs make any wrong bit in a block show."""
    ids = random.Random(seed).choices(range(40, 280), k=300)[:length]
    settings = {"max_tokens": 6, "seed": 1, "logprobs": 3, "ignore_eos": True, "return_token_ids": True} | sampling
    return pb.GenerateRequest(token_ids={"ids": ids}, cache_salt=salt, model=model, sampling=settings)


class LocalServer:
    def __init__(self, backend, link, service):
        self.backend, self.link, self.service, self.mover = backend, link, service, link.mover

    async def generate(self, request):
        with RequestContext("grpc") as ctx:
            return join([response async for response in await self.service.generate(request, ctx)])


@contextlib.asynccontextmanager
async def local_server(folder, device=None, **settings):
    """A frontend and a backend on this event loop."""
    defaults = {"threads": 1, "num_gpu_blocks_override": 40, "max_model_len": 400, "max_num_seqs": 4}
    options = BackendOptions(model=str(folder), in_process=True, **defaults | settings)
    backend = build_backend(options, device)
    link, frontend = LinkService(backend, options), FrontendOptions(enable_admin_api=True)
    pool = BackendPool(frontend, link)
    routing, service = asyncio.create_task(pool.run()), Service(frontend, pool)
    try:
        while not pool.ready:
            await pool.wait_for_change(1)
        yield LocalServer(backend, link, service)
    finally:
        routing.cancel()
        await asyncio.wait([routing])
        service.close()
        assert link.dispatcher.close(timeout=60) and not link.dispatcher.crashed.done()
        backend.worker.runner.group.close()
