"""What every API calls: `tokenwire.v1` requests in, `tokenwire.v1` replies or a RequestError out.

A request is accepted, prepared for one model, and run as a RoutedRequest on the pool. Its outputs are fed to its
ReplyBuilder as they arrive, whether or not the client reads; each read returns everything new as one message.
"""

import asyncio
import logging
import random
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from google.protobuf import text_format

from tokenwire._common.notes import Notes
from tokenwire._common.pooling import PoolingRequest, PoolingResponse
from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import ErrorCode, RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.core import metrics
from tokenwire_frontend.core.admin import FleetAdmin
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.core.executor import SizeTieredExecutor, size_to_pool, size_to_prepare
from tokenwire_frontend.core.image_loader import ImageLoader
from tokenwire_frontend.core.key_limits import KeyLimits
from tokenwire_frontend.core.kv_transfer import read_transfer_params
from tokenwire_frontend.core.response_stream import ResponseStream
from tokenwire_frontend.core.served_model import PreparedRequest
from tokenwire_frontend.core.validator_pool import ValidatorPool
from tokenwire_frontend.options import FrontendOptions
from tokenwire_frontend.output.beam_search import BeamSearch
from tokenwire_frontend.output.pooled import best_first
from tokenwire_frontend.output.reply import ReplyBuilder
from tokenwire_frontend.output.timer import ChoiceTimer
from tokenwire_frontend.prompt.images import ChatImages
from tokenwire_frontend.routing.balancer import affinity_key
from tokenwire_frontend.routing.catalog import CatalogEntry
from tokenwire_frontend.routing.link import BackendLink
from tokenwire_frontend.routing.plan import G, RoutingPlan
from tokenwire_frontend.routing.pool import BackendPool
from tokenwire_frontend.routing.routed_request import RoutedRequest

log = logging.getLogger(__name__)

# Seeds stay exact in a JSON number.
_SEED_BITS = 48


class _PoolingGroup:
    """The sequences of a request that generates nothing."""

    def __init__(self, submits: list[engine_pb2.Submit]) -> None:
        self.submits = submits
        self.vectors: list[Sequence[float]] = [() for _ in submits]

    def submit(self, index: int, may_share: bool) -> engine_pb2.Submit:
        return self.submits[index]

    def feed(self, index: int, output: engine_pb2.Output) -> bool:
        self.vectors[index] = output.embedding
        return bool(output.finish)


class _CheckGroup:
    """Asks a backend whether it would admit a request, without running it."""

    def __init__(self, prepared: PreparedRequest) -> None:
        self.prepared = prepared

    def submit(self, index: int, may_share: bool) -> engine_pb2.Submit:
        submit = engine_pb2.Submit(check_only=True)
        submit.MergeFrom(self.prepared.submit)
        return submit

    def feed(self, index: int, output: engine_pb2.Output) -> bool:
        return True


class Service:
    def __init__(
        self, options: FrontendOptions, pool: BackendPool, worker: int = 0, *, owns_backend: bool = False
    ) -> None:
        self.draining = False
        executor = SizeTieredExecutor()
        self._images = ImageLoader(pool, executor)
        self.offload = executor.run
        """`await offload(size, function, *arguments)` runs CPU-bound work on `size` bytes without stalling streams."""
        self.options, self._pool = options, pool
        self.admin = FleetAdmin(pool)
        self._owns_backend = owns_backend
        self._validators = ValidatorPool()
        self._seeds = random.Random(None if options.seed is None else f"{options.seed} {socket.gethostname()} {worker}")
        self._in_flight: set[RequestContext] = set()
        self._key_limits = KeyLimits(options)
        self._routed: set[RoutedRequest[Any]] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        self._halted: RequestError | None = None
        metrics.in_flight.set_function(lambda: len(self._in_flight))
        metrics.ready_backends.set_function(lambda: len(pool.ready))
        metrics.known_backends.set_function(lambda: len(pool.links))

    @property
    def ready(self) -> bool:
        return bool(self._pool.ready) and not self.draining

    @property
    def live(self) -> bool:
        """Under `serve`, only a restart can replace a backend that hangs, so this asks for one."""
        has_lost_backends = self._pool.newest is not None and not self._pool.ready and not self.draining
        return not (self._owns_backend and has_lost_backends)

    @property
    def ready_backends(self) -> Sequence[BackendLink]:
        return self._pool.ready

    @property
    def model_name(self) -> str | None:
        """None until a backend has told it."""
        return self._pool.newest.info.model if self._pool.newest else None

    def accept(self, ctx: RequestContext) -> None:
        """The first step of every request: counts it as in flight until it ends, or refuses it."""
        if self.draining:
            raise RequestError("this server is shutting down: try again", code=ErrorCode.UNAVAILABLE)
        self._key_limits.accept(ctx)
        self._in_flight.add(ctx)
        self._idle.clear()
        ctx.on_end.append(lambda: self._release(ctx))

    async def wait_until_idle(self) -> None:
        await self._idle.wait()

    def halt(self, why: str) -> None:
        """Fails every request in flight, and every later one."""
        self.draining = True
        self._halted = RequestError(f"{why}: send the request again", code=ErrorCode.UNAVAILABLE)
        for routed in list(self._routed):
            routed.stop(RequestError(self._halted.message, code=ErrorCode.UNAVAILABLE))

    def close(self) -> None:
        """For a service that ends before its process does."""
        self._validators.close()
        for gauge in (metrics.in_flight, metrics.ready_backends, metrics.known_backends):
            gauge.set_function(lambda: 0)

    def model_info(self) -> pb.GetModelInfoResponse:
        """Its adapters are those of any ready backend with the same name or the same weights."""
        newest, info = self._model(""), pb.GetModelInfoResponse()
        info.CopyFrom(newest.info)
        for other in {link.model for link in self._pool.ready}:
            if other and other is not newest and (other.info.model == info.model or other.info.digest == info.digest):
                info.adapters[:] = dict.fromkeys([*info.adapters, *other.info.adapters])
                info.adapter_paths.update({**other.info.adapter_paths, **info.adapter_paths})
        return info

    def check(self, request: pb.GenerateRequest) -> None:
        """Raises what `generate` would, short of what only a backend can find."""
        self._model(request.model).served.prepare(request, seed=0)

    def tokenizer_info(self) -> pb.GetTokenizerInfoResponse:
        return self._model("").served.tokenizer_info()

    async def generate(self, request: pb.GenerateRequest, ctx: RequestContext) -> ResponseStream:
        """Returns once a backend has admitted the request, so that any refusal comes before a stream begins."""
        seed = self._seeds.getrandbits(_SEED_BITS)
        peer = await read_transfer_params(request, self._pool) if request.HasField("kv_transfer_params") else None

        async def plan(model: CatalogEntry) -> RoutingPlan[ReplyBuilder]:
            images = await self._images.load(request.chat, model, request.model)
            planned = await self.offload(
                size_to_prepare(request, images), self._plan, model, request, images, seed, ctx
            )
            return replace(planned, blocks_from=peer, may_split=False) if peer else planned

        return ResponseStream(await self._start(ctx, request.model, plan), ctx, self._pool.pacer, self._validators)

    async def embed(self, request: pb.EmbedRequest, ctx: RequestContext) -> pb.EmbedResponse:
        return cast(pb.EmbedResponse, await self.run_pooling(request, ctx))

    async def score(self, request: pb.ScoreRequest, ctx: RequestContext) -> pb.ScoreResponse:
        if request.top_n:
            raise RequestError("top_n is for reranking: a score request returns every score", field="top_n")
        return cast(pb.ScoreResponse, await self.run_pooling(request, ctx))

    async def rerank(self, request: pb.ScoreRequest, ctx: RequestContext) -> pb.ScoreResponse:
        return best_first(cast(pb.ScoreResponse, await self.run_pooling(request, ctx)), request.top_n)

    async def classify(self, request: pb.ClassifyRequest, ctx: RequestContext) -> pb.ClassifyResponse:
        return cast(pb.ClassifyResponse, await self.run_pooling(request, ctx))

    async def run_pooling(self, request: PoolingRequest, ctx: RequestContext) -> PoolingResponse:
        notes = Notes(request.notes)

        async def plan(model: CatalogEntry) -> RoutingPlan[_PoolingGroup]:
            submits = await self.offload(size_to_pool(request), model.served.prepare_pooling, request, notes)
            ctx.notes.extend(notes)
            lengths = [len(submit.prompt_token_ids) for submit in submits]
            return RoutingPlan(model, _PoolingGroup(submits), len(submits), sum(lengths), max(lengths))

        routed = await self._start(ctx, request.model, plan)
        await routed.completion()
        model, group = routed.plan.model, routed.plan.group
        size = 4 * (routed.plan.prompt_tokens + sum(map(len, group.vectors)))
        response = await self.offload(size, model.served.finish_pooling, request, group.submits, group.vectors)
        response.notes.extend(notes)
        ctx.record_digest(response.digest)
        return response

    async def render(self, request: pb.GenerateRequest, ctx: RequestContext) -> pb.RenderResponse:
        """Refuses what `generate` would. Only a backend can check a grammar, a logits processor or an image."""
        seed = self._seeds.getrandbits(_SEED_BITS)
        prepared_for: dict[CatalogEntry, PreparedRequest] = {}

        async def plan(model: CatalogEntry) -> RoutingPlan[_CheckGroup]:
            if model not in prepared_for:
                images = await self._images.load(request.chat, model, request.model)
                size = size_to_prepare(request, images)
                prepared_for[model] = await self.offload(size, self._prepare, model, request, images, seed, ctx)
            prepared = prepared_for[model]
            return RoutingPlan(model, _CheckGroup(prepared), 1, prompt_tokens=0, context=len(prepared.token_ids))

        check = (await plan(self._model(request.model))).group
        submit = check.prepared.submit
        if submit.sampling.HasField("grammar") or submit.sampling.logits_processors or submit.images:
            try:
                await (await self._start(ctx, request.model, plan)).completion()
            except RequestError as error:
                if error.code not in (ErrorCode.UNAVAILABLE, ErrorCode.OVERLOADED):
                    raise
                ctx.error = None
        return await self.offload(request.ByteSize(), check.prepared.render)

    async def tokenize(self, request: pb.TokenizeRequest, ctx: RequestContext) -> pb.TokenizeResponse:
        model = self._model(request.model)
        images = await self._images.load(request.chat, model, request.model)
        response = await self.offload(request.ByteSize(), model.served.tokenize, request, images)
        ctx.notes.extend(response.notes)
        return response

    async def detokenize(self, request: pb.DetokenizeRequest, ctx: RequestContext) -> pb.DetokenizeResponse:
        response = await self.offload(request.ByteSize(), self._model(request.model).served.detokenize, request)
        ctx.notes.extend(response.notes)
        return response

    def _release(self, ctx: RequestContext) -> None:
        self._in_flight.remove(ctx)
        if not self._in_flight:
            self._idle.set()

    def _model(self, name: str) -> CatalogEntry:
        newest = self._pool.newest
        if newest is None:
            raise RequestError("no backend is ready: try again shortly", code=ErrorCode.UNAVAILABLE)
        models = (newest, *(link.model for link in self._pool.ready))
        return next((model for model in models if model and model.answers_to(name)), newest)

    async def _start(
        self, ctx: RequestContext, name: str, plan: Callable[[CatalogEntry], Awaitable[RoutingPlan[G]]]
    ) -> RoutedRequest[G]:
        if self._halted:
            raise RequestError(self._halted.message, code=ErrorCode.UNAVAILABLE)

        async def plan_and_pay(model: CatalogEntry) -> RoutingPlan[G]:
            planned = await plan(model)
            self._key_limits.spend_tokens(ctx, planned.prompt_tokens)
            return planned

        routed = RoutedRequest(self._pool, ctx, name, plan_and_pay)
        self._routed.add(routed)
        ctx.on_end += [lambda: self._routed.remove(routed), routed.stop]
        try:
            await routed.admission()
        except asyncio.CancelledError:
            routed.stop()
            raise
        return routed

    def _prepare(
        self, model: CatalogEntry, request: pb.GenerateRequest, images: ChatImages, seed: int, ctx: RequestContext
    ) -> PreparedRequest:
        began = time.perf_counter()
        prepared = model.served.prepare(request, seed, images)
        ctx.notes.extend(prepared.notes)
        metrics.render_time.observe(time.perf_counter() - began)
        if self.options.enable_log_requests:
            settings = text_format.MessageToString(prepared.sampling, as_one_line=True)
            prompt = prepared.prompt[: self.options.max_log_len]
            log.info("Prompt %r with %s", prompt, settings, extra={"request_id": ctx.request_id})
        return prepared

    def _plan(
        self, model: CatalogEntry, request: pb.GenerateRequest, images: ChatImages, seed: int, ctx: RequestContext
    ) -> RoutingPlan[ReplyBuilder]:
        prepared = self._prepare(model, request, images, seed, ctx)
        ids, sampling, reply = prepared.token_ids, prepared.sampling, prepared.reply()
        next_round = reply.beams_left if isinstance(reply, BeamSearch) else None
        if self.options.enable_per_request_metrics and sampling.n == 1 and not next_round:
            reply.timer = ChoiceTimer()
        return RoutingPlan(
            model,
            reply,
            sequences=next_round() if next_round else sampling.n,
            next_round=next_round,
            prompt_tokens=len(ids),
            context=min(len(ids) + sampling.max_tokens, model.engine.max_model_len),
            may_split=len(ids) >= self.options.split_prefill_tokens and not sampling.HasField("prompt_logprobs"),
            is_prefill=request.kv_transfer_params.do_remote_decode,
            key=affinity_key(request, ids, model.engine.block_size),
            token_weight=1 + sampling.HasField("logprobs") + (len(sampling.logprob_token_ids) or sampling.logprobs),
        )
