"""What every API calls: `tokenwire.v1` requests in, `tokenwire.v1` replies or a RequestError out.

A request is accepted, prepared for one model, and run as a RoutedRequest on the pool. Its outputs are fed to its
ReplyBuilder as they arrive, whether or not the client reads; the client takes whatever is new, merged.
"""

import asyncio
import logging
import random
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self

from google.protobuf import text_format

from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import ErrorCode, RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.core import metrics
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.core.executor import SizeTieredExecutor
from tokenwire_frontend.core.served_model import PreparedRequest
from tokenwire_frontend.options import FrontendOptions
from tokenwire_frontend.output.reply import ReplyBuilder
from tokenwire_frontend.routing.balancer import affinity_key
from tokenwire_frontend.routing.catalog import Model
from tokenwire_frontend.routing.pacer import StreamPacer
from tokenwire_frontend.routing.pool import BackendPool
from tokenwire_frontend.routing.routed_request import RoutedRequest, RoutingPlan, W

log = logging.getLogger(__name__)

# Seeds stay exact in a JSON number.
_SEED_BITS = 48


class ResponseStream:
    """An admitted request's stream of replies. Leaving its `async with` block, or its RequestContext, cancels it."""

    def __init__(self, job: RoutedRequest[ReplyBuilder], call: RequestContext, pacer: StreamPacer) -> None:
        self._job, self._call, self._pacer = job, call, pacer
        self._ahead: pb.GenerateResponse | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._job.stop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.GenerateResponse:
        job, response = self._job, self._ahead
        self._pacer.wrote()
        while response is None:
            if not job.ended:
                await job.news.wait()
                job.news.clear()
            # Before the first output the job may still change models, and with them its ReplyBuilder.
            response = job.plan.work.take() if job.has_output else None
            if response is None:
                job.caught_up()
                if job.ended:
                    raise job.error or StopAsyncIteration
        # What did not fit goes out next. What arrives from now on waits for the pacer.
        self._ahead = job.plan.work.take()
        if self._ahead is None:
            job.caught_up()
        response.id, response.digest = self._call.request_id, job.plan.model.engine.digest
        return response


class _EmbeddingGroup:
    """The work of an embedding request."""

    def __init__(self, submits: list[engine_pb2.Submit]) -> None:
        self.submits = submits
        self.vectors: list[Sequence[float]] = [() for _ in submits]

    def submit(self, index: int) -> engine_pb2.Submit:
        return self.submits[index]

    def feed(self, index: int, output: engine_pb2.Output) -> bool:
        self.vectors[index] = output.embedding
        return bool(output.finish)


class Service:
    def __init__(self, options: FrontendOptions, pool: BackendPool, worker: int = 0) -> None:
        self.draining = False
        self.offload = SizeTieredExecutor().run
        """`await offload(size, function, *arguments)` runs CPU-bound work on `size` bytes without stalling streams."""
        self._options, self._pool = options, pool
        self._seeds = random.Random(None if options.seed is None else f"{options.seed} {socket.gethostname()} {worker}")
        self._calls: set[RequestContext] = set()
        self._jobs: set[RoutedRequest[Any]] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        self._halted: RequestError | None = None
        metrics.in_flight.set_function(lambda: len(self._calls))
        metrics.ready_backends.set_function(lambda: len(pool.ready))
        metrics.known_backends.set_function(lambda: len(pool.links))

    @property
    def ready(self) -> bool:
        return bool(self._pool.ready) and not self.draining

    @property
    def has_lost_backends(self) -> bool:
        return self._pool.newest is not None and not self._pool.ready and not self.draining

    def accept(self, call: RequestContext) -> None:
        """Counts a call as in flight until it ends, or refuses it. The first step of every request."""
        if self.draining:
            raise RequestError("this server is shutting down: try again", code=ErrorCode.UNAVAILABLE)
        if len(self._calls) >= self._options.max_concurrent_requests:
            raise RequestError("too many requests are in flight: try again shortly", code=ErrorCode.OVERLOADED)
        self._calls.add(call)
        self._idle.clear()
        call.on_end.append(lambda: self._release(call))

    async def wait_until_idle(self) -> None:
        await self._idle.wait()

    def halt(self, why: str) -> None:
        """Ends all work, present and future, in an error."""
        self.draining = True
        self._halted = RequestError(f"{why}: send the request again", code=ErrorCode.UNAVAILABLE)
        for job in list(self._jobs):
            job.stop(RequestError(self._halted.message, code=ErrorCode.UNAVAILABLE))

    def model_info(self) -> pb.GetModelInfoResponse:
        return self._model("").info

    async def generate(self, request: pb.GenerateRequest, call: RequestContext) -> ResponseStream:
        """Returns once a backend has admitted the request, so that any refusal comes before a stream begins."""
        seed = self._seeds.getrandbits(_SEED_BITS)

        async def plan(model: Model) -> RoutingPlan[ReplyBuilder]:
            return await self.offload(request.ByteSize(), self._plan, model, request, seed, call)

        return ResponseStream(await self._start(call, request.model, plan), call, self._pool.pacer)

    async def embed(self, request: pb.EmbedRequest, call: RequestContext) -> pb.EmbedResponse:
        async def plan(model: Model) -> RoutingPlan[_EmbeddingGroup]:
            submits = await self.offload(request.ByteSize(), model.served.prepare_embed, request)
            lengths = [len(submit.prompt_token_ids) for submit in submits]
            return RoutingPlan(model, _EmbeddingGroup(submits), len(submits), sum(lengths), max(lengths))

        job = await self._start(call, request.model, plan)
        try:
            while not job.ended:
                job.news.clear()
                await job.news.wait()
        finally:
            job.stop()
        if job.error:
            raise job.error
        model, work = job.plan.model, job.plan.work
        size = 4 * len(work.vectors) * model.engine.embedding_size
        response = await self.offload(size, model.served.finish_embed, request, work.submits, work.vectors)
        response.digest = model.engine.digest
        return response

    async def render(self, request: pb.GenerateRequest, call: RequestContext) -> pb.RenderResponse:
        model, seed = self._model(request.model), self._seeds.getrandbits(_SEED_BITS)
        return await self.offload(request.ByteSize(), lambda: self._prepare(model, request, seed, call).render())

    async def tokenize(self, request: pb.TokenizeRequest, call: RequestContext) -> pb.TokenizeResponse:
        return await self.offload(request.ByteSize(), self._model(request.model).served.tokenize, request)

    async def detokenize(self, request: pb.DetokenizeRequest, call: RequestContext) -> pb.DetokenizeResponse:
        return await self.offload(request.ByteSize(), self._model(request.model).served.detokenize, request)

    def _release(self, call: RequestContext) -> None:
        self._calls.remove(call)
        if not self._calls:
            self._idle.set()

    def _model(self, name: str) -> Model:
        newest = self._pool.newest
        if newest is None:
            raise RequestError("no backend is ready: try again shortly", code=ErrorCode.UNAVAILABLE)
        models = (newest, *(link.model for link in self._pool.ready))
        return next((model for model in models if model and model.answers_to(name)), newest)

    async def _start(
        self, call: RequestContext, name: str, plan: Callable[[Model], Awaitable[RoutingPlan[W]]]
    ) -> RoutedRequest[W]:
        if self._halted:
            raise RequestError(self._halted.message, code=ErrorCode.UNAVAILABLE)
        job = RoutedRequest(self._pool, call, name, plan)
        self._jobs.add(job)
        call.on_end += [lambda: self._jobs.remove(job), job.stop]
        try:
            await job.admission()
        except asyncio.CancelledError:
            job.stop()
            raise
        return job

    def _prepare(self, model: Model, request: pb.GenerateRequest, seed: int, call: RequestContext) -> PreparedRequest:
        began = time.perf_counter()
        prepared = model.served.prepare(request, seed)
        metrics.render_time.observe(time.perf_counter() - began)
        if self._options.enable_log_requests:
            settings = text_format.MessageToString(prepared.sampling, as_one_line=True)
            log.info("Prompt %r with %s", prepared.prompt, settings, extra={"request_id": call.request_id})
        return prepared

    def _plan(
        self, model: Model, request: pb.GenerateRequest, seed: int, call: RequestContext
    ) -> RoutingPlan[ReplyBuilder]:
        prepared = self._prepare(model, request, seed, call)
        ids, sampling = prepared.token_ids, prepared.sampling
        return RoutingPlan(
            model,
            prepared.reply(),
            sequences=sampling.n,
            prompt_tokens=len(ids),
            context=min(len(ids) + sampling.max_tokens, model.engine.max_model_len),
            key=affinity_key(request, ids, model.engine.block_size),
            token_weight=1 + sampling.HasField("logprobs") + sampling.logprobs,
        )
