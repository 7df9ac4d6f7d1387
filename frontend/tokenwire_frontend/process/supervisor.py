"""Keeps the backends of `serve` running, for as long as any of them is left."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Callable, Sequence

from tokenwire.errors import SetupError
from tokenwire_frontend.process.catch_up import CatchUp
from tokenwire_frontend.process.replica import Replica, is_listening, link_address
from tokenwire_frontend.routing.pool import BackendPool

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_STEADY_SECONDS = 60.0  # after serving this long, a backend is back to the first pause
_TICK = 0.5
_HUNG_TIMEOUTS = 3  # a backend that is lost or stalled for this many times --backend-timeout is killed


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    hint = ", which often means too little memory" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


class Supervisor:
    def __init__(
        self,
        replicas: Sequence[Replica],
        pool: BackendPool,
        folder: str,
        stopping: asyncio.Event,
        give_up: Callable[[int], None],
    ) -> None:
        """`give_up` is called with the exit code of a backend that the server cannot do without."""
        self._replicas, self._pool, self._stopping, self._give_up = replicas, pool, stopping, give_up
        self._catch_up = CatchUp(pool, folder)
        self._started = False
        self._gave_up = False

    async def run(self) -> None:
        await asyncio.gather(*map(self._keep_running, self._replicas))

    async def _keep_running(self, replica: Replica) -> None:
        pause, is_restart = _FIRST_PAUSE, False
        while True:
            code, served, killed = await self._until_exit(replica, is_restart)
            if self._gave_up:
                return
            replica.print_error()
            if not self._can_go_on_without(replica):
                self._gave_up = True
                self._give_up(code)
                return
            replica.withdraw()
            if self._stopping.is_set():
                return
            pause = _FIRST_PAUSE if served > _STEADY_SECONDS else pause
            how = "has ended" if killed else describe_exit(code)
            log.error("Backend %d %s. It starts again in %g s", replica.index, how, pause)
            await asyncio.sleep(pause)
            if self._stopping.is_set():
                return
            replica.start()
            pause, is_restart = min(2 * pause, _LONGEST_PAUSE), True

    def _can_go_on_without(self, ended: Replica) -> bool:
        # What keeps one backend from starting at first is most likely a flag, which a restart would not mend.
        self._started = self._started or all(is_listening(each.public_folder) for each in self._replicas)
        # One that is loading is waited for only in place of one that served. Else two could fail in turn for ever.
        had_served = is_listening(ended.public_folder)
        return self._started and any(each.running if had_served else each.serving for each in self._replicas)

    async def _until_exit(self, replica: Replica, is_restart: bool) -> tuple[int, float, bool]:
        """The exit code, the seconds for which it served, and whether it was killed here."""
        loop = asyncio.get_running_loop()
        exited: asyncio.Future[int] = loop.create_future()
        serving_since = float("inf")

        def on_exit(code: int) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(exited.set_result, code)

        async def watch() -> None:
            nonlocal serving_since
            try:
                if is_restart:
                    await self._catch_up.rejoin(replica)
                    log.info("Backend %d is back", replica.index)
                while not self._is_ready(replica):
                    await self._pool.wait_for_change(_TICK)
                serving_since = time.monotonic()
                await self._until_hung(replica)
                log.error("Backend %d does not respond, so it is killed", replica.index)
            except SetupError as error:
                log.error("Backend %d cannot serve beside the others, so it is killed: %s", replica.index, error)
            except Exception:
                log.exception("Internal error while watching backend %d, so it is killed", replica.index)
            replica.child.kill()

        replica.child.on_exit(on_exit)
        watching = asyncio.create_task(watch())
        try:
            code = await asyncio.shield(exited)
        finally:
            killed = not watching.cancel()
        replica.child.request_exit()  # closes the pipe
        return code, time.monotonic() - serving_since, killed

    async def _until_hung(self, replica: Replica) -> None:
        """Counts only while another backend is ready: otherwise the fault may be the machine's, and /live tells."""
        ticks = 0
        while ticks * _TICK < _HUNG_TIMEOUTS * self._pool.options.backend_timeout:
            await asyncio.sleep(_TICK)
            link = self._pool.links[link_address(replica.public_folder)]
            is_hung = not link.ready and not link.draining and any(map(self._is_ready, self._replicas))
            ticks = ticks + 1 if is_hung else 0

    def _is_ready(self, replica: Replica) -> bool:
        link = self._pool.links.get(link_address(replica.public_folder))
        return link is not None and link.ready
