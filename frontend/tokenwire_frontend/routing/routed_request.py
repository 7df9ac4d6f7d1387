"""One request's sequences, on whichever backend has them now.

They move together, because they share a prompt. Every move is the same operation: cancel on the old backend, and submit
to a new one with the tokens received so far. Failover, drains, full queues and clients that stop reading all use it.
Before its first output a request may move to another model. After that it needs the same digest, and it prefers the
same fingerprint, which gives the same tokens. It also needs the same content under its adapter's name.

A request that loses its backend resumes on probation, which finds one that crashes backends. Where probation proves
nothing, two limits apply: --max-failovers in all, and three losses in a row. After two in a row, the request is not
sent to the only backend that has survived so far.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Generic

from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import ErrorCode, RequestError
from tokenwire_frontend.core import metrics
from tokenwire_frontend.core.choice_metrics import ChoiceMetrics
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.routing.balancer import choose
from tokenwire_frontend.routing.catalog import CatalogEntry
from tokenwire_frontend.routing.link import BackendLink, request_error
from tokenwire_frontend.routing.plan import G, RoutingPlan
from tokenwire_frontend.routing.pool import BackendPool
from tokenwire_frontend.routing.probation import Probation
from tokenwire_frontend.routing.split import prefill_submit, run_prefill, with_role

log = logging.getLogger(__name__)

MAX_UNREAD = 1 << 16
"""Tokens and logprobs that may wait for a client before its request is paused."""

_BULK_SEQUENCES = 16
_LOSSES_IN_A_ROW = 3
_RETRY_PAUSE = 0.25
_SETTLING_TIME = 0.1


class RoutedRequest(Generic[G]):
    plan: RoutingPlan[G]

    def __init__(
        self,
        pool: BackendPool,
        ctx: RequestContext,
        name: str,
        prepare: Callable[[CatalogEntry], Awaitable[RoutingPlan[G]]],
    ) -> None:
        """`name` is the model that the request asks for."""
        self.readable = asyncio.Event()
        """Set when there is something to read, and at the end. The reader clears it."""
        self.ended = False
        self.error: RequestError | None = None
        self.unread = 0
        self._pool, self._ctx, self._name, self._prepare = pool, ctx, name, prepare
        self._open: set[int] = set()
        self._link: BackendLink | None = None
        self._ids: dict[int, int] = {}
        self._unadmitted = 0
        self._alone = False
        self._was_admitted = False
        self.has_output = False
        self._adapter_source: BackendLink | None = None
        """Where it last ran. That backend keeps an unloaded adapter for the requests that began with it."""
        self.first_backend: BackendLink | None = None
        """The one that gave the first output, which has the prompt's blocks."""
        self._may_split = True
        self._prefilled_on: BackendLink | None = None
        self._fingerprint = ""
        """Of the backend that gave the first output."""
        self._metrics = ChoiceMetrics(ctx)
        self._left = asyncio.Event()
        self._reason = ""
        self._losses = 0
        self._losses_in_a_row = 0
        self._first_of_row = 0.0
        self._probation: Probation | None = None
        self._is_culprit = False
        self._caught_up = asyncio.Event()
        self._driver = asyncio.create_task(self._drive())

    async def admission(self) -> None:
        """Returns once a backend has accepted every sequence, or raises why none would."""
        await self.readable.wait()
        if self.error and not self.has_output:
            raise self.error

    async def completion(self) -> None:
        """Returns once every sequence has ended, or raises why the request failed."""
        try:
            while not self.ended:
                self.readable.clear()
                await self.readable.wait()
        finally:
            self.stop()
        if self.error:
            raise self.error

    def caught_up(self) -> None:
        self.unread = 0
        if self._reason == "paused":
            self._caught_up.set()

    def stop(self, error: RequestError | None = None) -> None:
        """Ends the request now. No error means that the client has gone."""
        if not self.ended:
            if error is None:
                self._ctx.aborted = True
            else:
                self.error = self._ctx.error = error
            self._end()

    def on_admitted(self) -> None:
        self._unadmitted -= 1
        if not self._unadmitted and not self._was_admitted:
            self._was_admitted = True
            self._ctx.prompt_tokens += self.plan.prompt_tokens
            self._ctx.admitted_digest = self.plan.model.engine.digest
            self.readable.set()

    def on_output(self, index: int, output: engine_pb2.Output) -> None:
        """Runs for every token, so it must stay cheap."""
        if output.HasField("error"):
            self._refused(output.error)
            return
        try:
            ended = self.plan.group.feed(index, output)
        except Exception as raised:
            self.stop(self._ctx.explain(raised))
            return
        if not self.has_output and self._link is not None:
            self.has_output, self.first_backend, self._fingerprint = True, self._link, self._link.engine.fingerprint
        urgent = ended
        if count := len(output.token_ids):
            urgent |= self._metrics.add_tokens(index, count)
            self._ctx.generated_tokens += count
            self.unread += count * self.plan.token_weight
        if self._probation and count and self._probation.clears(len(self._open)):
            self._losses_in_a_row = 0
            self._end_probation()
        if ended and self._link is not None:
            self._open.remove(index)
            self._link.cancel([self._ids.pop(index)])
            next_round = self.plan.next_round
            following = next_round() if next_round else 0
            if not following:
                self._count_end(index, "length" if output.finish == engine_pb2.FINISH_LENGTH else "stop")
            if not self._open and following:
                self._open = set(range(following))
                self._leave("next round")
            elif not self._open:
                self._end()
        if self.unread > MAX_UNREAD and self._was_admitted:
            self._leave("paused")
            urgent = True
        if urgent and self._was_admitted:
            self.readable.set()
        elif self._was_admitted:
            self._pool.pacer.due.add(self.readable)

    def on_backend_failed(self, reason: str) -> None:
        self._leave(reason)

    def _refused(self, error: engine_pb2.Error) -> None:
        if error.code == engine_pb2.ERROR_CODE_OVERLOADED:
            self._leave("full")
        elif error.code == engine_pb2.ERROR_CODE_UNAVAILABLE:
            # A backend that drops a sequence without shutting down has failed, and the request may be why.
            self._leave("drained" if self._link and self._link.draining else "lost")
        elif error.code == engine_pb2.ERROR_CODE_STALE:
            self._adapter_source = None
            self._leave("stale")
        else:
            self.stop(request_error(error))

    def _count_end(self, index: int, reason: str) -> None:
        # A plan with no prompt tokens only asks the backend to check a request.
        if (self._was_admitted or self.has_output) and self.plan.prompt_tokens:
            self._metrics.finish(index, reason)

    def _end(self) -> None:
        self.ended = True
        for index in self._open:
            self._count_end(index, "error" if self.error else "abort")
        self._metrics.end_request()
        if self._link is None:
            self._driver.cancel()
        self._leave("ended")
        self.readable.set()

    def _leave(self, reason: str) -> None:
        if (link := self._link) is not None:
            link.cancel(self._ids.values())
            link.leave_key(self.plan.key)
            # A backend that went silent may have been cut off together with the first one, so it proves nothing.
            failed = reason in ("lost", "stalled") and not link.quiet
            self._is_culprit = failed and self._probation is not None and self._probation.alone
            self._end_probation()
            self._link, self._reason = None, reason
            self._caught_up.clear()
            self._left.set()

    async def _drive(self) -> None:
        try:
            refused: set[BackendLink] = set()
            since = time.monotonic()
            while not self.ended:
                link = await self._find_backend(refused, since + self._pool.options.failover_timeout)
                if self._may_split and await self._prefill_for(link):
                    since = time.monotonic()
                    continue
                if self._losses_in_a_row:
                    self._probation = await link.probation.enter()
                    if link not in self._pool.ready or not self._fits(link):
                        self._end_probation()
                        since = time.monotonic()
                        continue
                self._submit(link)
                await self._left.wait()
                if self._reason == "stale":
                    since = time.monotonic()
                elif self._reason == "full" and not self._alone:
                    self._alone = True
                elif self._reason in ("full", "drained") and self._unadmitted:
                    refused.add(link)
                elif not self.ended:
                    await self._after_leaving(link)
                    refused, since = set(), time.monotonic()
        except Exception as raised:
            self.stop(self._ctx.explain(raised))
        finally:
            self._end_probation()

    async def _prefill_for(self, link: BackendLink) -> bool:
        """Has a prefill backend compute a long prompt, if `link` could use its blocks. Returns whether one tried."""
        self._may_split, identity = False, link.engine.cache_identity
        if not (self.plan.may_split and identity) or link.engine.role == engine_pb2.ROLE_PREFILL:
            return False
        usable = (each for each in with_role(self._pool.ready, prefill=True) if not (each.quiet or each.updating))
        if not (fitting := [each for each in usable if each.engine.cache_identity == identity and self._fits(each)]):
            return False
        prefiller = choose(fitting, self.plan.key, self._adapter_digest)
        submit = self._labelled(prefill_submit(self.plan.group.submit(0, False)), prefiller)
        if await run_prefill(prefiller, submit, self.plan.key):
            self._prefilled_on = prefiller
        self._ctx.span.event("prefill", {"backend": prefiller.address, "succeeded": self._prefilled_on is not None})
        return True

    def _end_probation(self) -> None:
        if self._probation:
            self._probation.end()
            self._probation = None

    async def _find_backend(self, refused: set[BackendLink], deadline: float) -> BackendLink:
        while True:
            candidates = [link for link in self._pool.ready if link not in refused]
            links = [link for link in candidates if not link.updating or self._continues_on(link)]
            awaits_update = len(links) < len(candidates)
            if self._losses_in_a_row == _LOSSES_IN_A_ROW - 1 and len(self._pool.ready) == 1:
                links = [link for link in links if link.ready_since > self._first_of_row]
            if self._open and (fitting := [link for link in links if self._fits(link)]):
                fitting = self._best_suited(fitting)
                same = [link for link in fitting if link.engine.fingerprint == self._fingerprint and not link.quiet]
                return choose((same if self.has_output else None) or fitting, self.plan.key, self._adapter_digest)
            if not self.has_output and (model := self._model_among(links, by_name_only=awaits_update)):
                self.plan = await self._prepare(model)
                self._open = set(range(self.plan.sequences))
                continue
            if awaits_update:
                await self._pool.wait_for_change(1.0)
                deadline = time.monotonic() + self._pool.options.failover_timeout
                continue
            if not self._was_admitted:
                if self._reason == "full":
                    raise RequestError("the queue is full: try again shortly", code=ErrorCode.OVERLOADED)
                raise RequestError("no backend is ready: try again shortly", code=ErrorCode.UNAVAILABLE)
            if (left := deadline - time.monotonic()) <= 0:
                raise RequestError(
                    "the request lost its backend, and no other with the same model could take it "
                    f"within {self._pool.options.failover_timeout:g} s (--failover-timeout): send it again",
                    code=ErrorCode.UNAVAILABLE,
                )
            await self._pool.wait_for_change(min(left, _RETRY_PAUSE) if refused else left)
            refused.clear()

    def _best_suited(self, links: list[BackendLink]) -> list[BackendLink]:
        """By role. Any backend can run a whole request, so one of the other role stands in where none is left."""
        links = with_role(links, prefill=self.plan.is_prefill) or links
        return [link for link in links if self._can_pull(link)] or links

    def _can_pull(self, link: BackendLink) -> bool:
        source = self._prefilled_on
        return source is not None and source is not link and source.engine.cache_identity == link.engine.cache_identity

    @property
    def _adapter_digest(self) -> str:
        return self.plan.model.adapter_digest(self._name)

    def _fits(self, link: BackendLink) -> bool:
        has_adapter = link.model is not None and link.model.adapter_digest(self._name) == self._adapter_digest
        return self.plan.fits(link) and (has_adapter or (self.has_output and link is self._adapter_source))

    def _continues_on(self, link: BackendLink) -> bool:
        """Whether it, or another prompt of the same request, has begun on the weights that the backend has now."""
        return self._ctx.admitted_digest == link.engine.digest

    def _model_among(self, links: list[BackendLink], *, by_name_only: bool) -> CatalogEntry | None:
        """Chooses by load, so that both models' backends stay in use during a rollout."""
        named = [link for link in links if link.model and link.model.answers_to(self._name)]
        # If no model has the name, any will do: preparing the request for it raises the right error.
        may_be_unknown = not by_name_only and (not self._open or self._reason == "stale")
        candidates = list(filter(self._continues_on, named)) or named or (links if may_be_unknown else [])
        return choose(candidates, b"").model if candidates else None

    def _submit(self, link: BackendLink) -> None:
        indices, shares = sorted(self._open), link.engine.takes_choices
        submits = {at: self._labelled(self.plan.group.submit(at, shares and at != indices[0]), link) for at in indices}
        source = self._prefilled_on
        if peer := source.peer if source and source.model and self._can_pull(link) else self.plan.blocks_from:
            submits[indices[0]].blocks_from.CopyFrom(peer)
        alone = self._alone or any(submit.images for submit in submits.values())  # which keeps messages small
        self._left.clear()
        self._adapter_source = link
        self._link, self._ids, self._unadmitted = link, link.submit(self, submits, alone=alone), len(submits)
        link.enter_key(self.plan.key)

    def _labelled(self, submit: engine_pb2.Submit, link: BackendLink) -> engine_pb2.Submit:
        submit.request_id, submit.traceparent = self._ctx.request_id, self._ctx.span.traceparent
        submit.tenant_key, submit.lost_backend = self._ctx.key_id, self._losses > 0
        submit.digest, submit.continues = link.engine.digest, self._continues_on(link)
        submit.is_bulk = self._ctx.is_bulk or self.plan.sequences >= _BULK_SEQUENCES
        return submit

    async def _after_leaving(self, link: BackendLink) -> None:
        if self._reason == "next round":
            return
        if self._reason == "paused":
            metrics.pauses.inc()
            await self._caught_up.wait()
            return
        reason = "drained" if self._reason == "full" else self._reason
        metrics.failovers.labels(reason).inc()
        self._ctx.span.event("failover", {"backend": link.address, "reason": reason})
        log.info("Leaving backend %s (%s)", link.address, reason, extra={"request_id": self._ctx.request_id})
        if self._is_culprit:
            log.error(
                "This request crashes backends, so it is not tried again", extra={"request_id": self._ctx.request_id}
            )
            raise RequestError(
                "this request crashes backends: one failed while running it, and so did the next, "
                "at the same point. So it is not tried again",
                code=ErrorCode.FAILED,
            )
        if reason != "drained":
            self._losses += 1
            self._losses_in_a_row += 1
            if self._losses_in_a_row == 1:
                self._first_of_row = time.monotonic()
            if self._losses > self._pool.options.max_failovers or self._losses_in_a_row == _LOSSES_IN_A_ROW:
                raise RequestError(
                    f"{self._losses} backend(s) failed while running this request, so it is not tried again",
                    code=ErrorCode.FAILED,
                )
            # Backends often die together. Trying a dead one before its loss is noticed would count as another loss.
            await asyncio.sleep(_SETTLING_TIME)
