"""The backends of one frontend process: a link for each address that the targets resolve to."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from tokenwire._common.link import LinkEndpoint
from tokenwire._common.network import read_tls
from tokenwire.errors import SetupError
from tokenwire_frontend.options import FrontendOptions
from tokenwire_frontend.routing.catalog import CatalogEntry, ModelCatalog
from tokenwire_frontend.routing.discovery import BackendTarget, read_targets
from tokenwire_frontend.routing.link import BackendLink
from tokenwire_frontend.routing.pacer import StreamPacer
from tokenwire_frontend.routing.peers import KnownPeers
from tokenwire_frontend.routing.transport import GrpcTransport, MemoryTransport

log = logging.getLogger(__name__)


class BackendPool:
    def __init__(self, options: FrontendOptions, local: LinkEndpoint | None = None) -> None:
        """`local` is a backend on this event loop, to use in place of --backend."""
        self.options = options
        self.catalog = ModelCatalog(options)
        self.pacer = StreamPacer()
        self.links: dict[str, BackendLink] = {}
        self.peers = KnownPeers(options, self.links)
        self.ready: list[BackendLink] = []
        self.newest: CatalogEntry | None = None
        """The model that appeared most recently. It outlives its backends, so that rendering and tokenizing go on."""
        self.listeners: list[Callable[[], None]] = []
        self._tls = read_tls("--link", options.link_certfile, options.link_keyfile, options.link_ca_certs)
        self._addresses: dict[BackendTarget, set[str]] = {}
        if local is None:
            self._addresses = {target: set() for target in read_targets(options)}
        else:
            self.links["memory:"] = BackendLink("memory:", MemoryTransport(local), self, options.backend_timeout)
        self._unlisted: set[BackendLink] = set()
        self._change = asyncio.Event()
        self._unusable: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Follows the targets until cancelled. Raises SetupError if the flags don't suit the first model found."""
        followers = [asyncio.create_task(self._follow(target)) for target in self._addresses]
        try:
            await asyncio.gather(self._unusable, *followers)
        finally:
            for follower in followers:
                follower.cancel()
            await asyncio.gather(*(link.close() for link in (*self.links.values(), *self._unlisted)))

    async def wait_for_change(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._change.wait()

    def on_link_changed(self) -> None:
        before = {link.model for link in self.ready}
        self.ready = [link for link in self.links.values() if link.ready]
        models = [link.model for link in self.ready]
        if models:
            self.newest = next((model for model in models if model not in before), self.newest)
            self.newest = self.newest if self.newest in models else models[0]
        self._change.set()
        self._change.clear()
        for listener in self.listeners:
            listener()

    def on_delivered(self) -> None:
        self.pacer.release()

    def on_unusable_model(self, link: BackendLink, error: SetupError) -> None:
        if self.newest is not None:
            log.error("Backend %s gets no requests, since its model cannot be served: %s", link.address, error)
        elif not self._unusable.done():
            self._unusable.set_exception(error)

    async def _follow(self, target: BackendTarget) -> None:
        failing = False
        while True:
            try:
                self._addresses[target] = await target.resolve()
                failing = False
            except OSError as error:
                # Keep the last answer, so that a DNS outage does not take away backends that work.
                if not failing:
                    log.warning("Waiting for %s to resolve: %s", target, error.strerror)
                failing = True
            await self._reconcile()
            interval = self.options.discovery_interval
            await asyncio.sleep(interval if self.ready else min(interval, 1.0))

    async def _reconcile(self) -> None:
        names = {address: target.host for target, addresses in self._addresses.items() for address in addresses}
        for address in names.keys() - self.links.keys():
            timeout = self.options.backend_timeout
            transport = GrpcTransport(address, names[address], self._tls, fetch_timeout=6 * timeout)
            self.links[address] = BackendLink(address, transport, self, timeout, names[address])
        # Kubernetes takes a pod out of DNS as it starts to drain, so its link stays open until it is idle.
        for address in self.links.keys() - names.keys():
            log.info("Backend %s is no longer listed, and gets no new requests", address)
            self._unlisted.add(self.links.pop(address))
        self.on_link_changed()
        finished = {link for link in self._unlisted if link.idle}
        self._unlisted -= finished
        for link in finished:
            await link.close()
