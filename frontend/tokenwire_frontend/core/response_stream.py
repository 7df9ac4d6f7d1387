"""A generation's replies as its API reads them."""

from collections.abc import Iterable
from typing import Self

from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.core.kv_transfer import transfer_params_of
from tokenwire_frontend.core.validator_pool import ValidatorPool
from tokenwire_frontend.output.reply import ReplyBuilder
from tokenwire_frontend.output.schema_check import SchemaCheck
from tokenwire_frontend.routing.pacer import StreamPacer
from tokenwire_frontend.routing.routed_request import RoutedRequest


class ResponseStream:
    """An admitted request's stream of replies. Leaving its `async with` block, or its RequestContext, cancels it."""

    def __init__(
        self, routed: RoutedRequest[ReplyBuilder], ctx: RequestContext, pacer: StreamPacer, validators: ValidatorPool
    ) -> None:
        self._routed, self._ctx, self._pacer, self._validators = routed, ctx, pacer, validators
        if routed.plan.group.collector:
            validators.warm_up()
        self._ahead: pb.GenerateResponse | None = None
        self._owes_transfer_params = routed.plan.is_prefill

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._routed.stop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.GenerateResponse:
        routed, response = self._routed, self._ahead
        self._pacer.wrote()
        while response is None:
            if not routed.ended:
                await routed.readable.wait()
                routed.readable.clear()
            # Before its first output the request may still change models, and with them its ReplyBuilder.
            response = routed.plan.group.take() if routed.has_output else None
            if response is None:
                routed.caught_up()
                if routed.ended:
                    raise routed.error or StopAsyncIteration
        # Whatever did not fit in this message goes out next. Output that arrives later waits for the pacer.
        self._ahead = routed.plan.group.take()
        if self._ahead is None:
            routed.caught_up()
        response.id, response.digest = self._ctx.request_id, routed.plan.model.engine.digest
        self._ctx.record_digest(response.digest)
        if self._owes_transfer_params and routed.first_backend:
            self._owes_transfer_params = False
            if params := transfer_params_of(routed.first_backend):
                response.kv_transfer_params.CopyFrom(params)
        if collector := routed.plan.group.collector:
            await self._check(collector.finished(response))
        return response

    async def _check(self, outputs: Iterable[tuple[SchemaCheck, str]]) -> None:
        """A choice's finish reason is sent only once its output has passed."""
        try:
            for check, output in outputs:
                await self._validators.require_fit(check, output)
        except RequestError as error:
            self._ctx.error = error
            self._routed.stop(error)
            raise
