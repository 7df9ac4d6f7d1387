"""Split prefill: a prefill backend computes a long prompt, and the backend that then gets the request pulls its blocks.

The prefill generates nothing, so the request itself is as on any backend. If the prefill fails, the request goes on
without it.
"""

import asyncio
from collections.abc import Sequence

from tokenwire.backend.v1 import engine_pb2
from tokenwire_frontend.routing.link import BackendLink


def with_role(links: Sequence[BackendLink], *, prefill: bool) -> list[BackendLink]:
    return [link for link in links if (link.engine.role == engine_pb2.ROLE_PREFILL) == prefill]


def prefill_submit(submit: engine_pb2.Submit) -> engine_pb2.Submit:
    """Changes a request's submit into one that only computes its prompt."""
    submit.sampling.CopyFrom(engine_pb2.Sampling(top_p=1, repetition_penalty=1))
    return submit


class _Prefill:
    """The owner of one sequence on a link."""

    def __init__(self) -> None:
        self.succeeded: asyncio.Future[bool] = asyncio.Future()

    def on_admitted(self) -> None:
        pass

    def on_output(self, index: int, output: engine_pb2.Output) -> None:
        if output.finish or output.HasField("error"):
            self._end(bool(output.finish))

    def on_backend_failed(self, reason: str) -> None:
        self._end(False)

    def _end(self, succeeded: bool) -> None:
        if not self.succeeded.done():
            self.succeeded.set_result(succeeded)


async def run_prefill(link: BackendLink, submit: engine_pb2.Submit, key: bytes) -> bool:
    """Returns whether the backend now has the prompt's blocks. Cancelling it stops the work there."""
    prefill = _Prefill()
    ids = link.submit(prefill, {0: submit}, alone=True)
    link.enter_key(key)
    try:
        return await prefill.succeeded
    finally:
        link.cancel(ids.values())
        link.leave_key(key)
