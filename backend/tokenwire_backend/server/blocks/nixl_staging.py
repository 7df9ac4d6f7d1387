"""Carries batches over NIXL, through slots of host memory that are registered once.

The sender fills a slot and names it. The receiver reads it into a slot of its own, and checks the sender's CRC-32.
"""

import asyncio
import contextlib
import importlib
import os
import uuid
import zlib
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire_backend.runtime.block_copy import Rows
from tokenwire_backend.server.blocks.mover import TransferFailed
from tokenwire_backend.server.blocks.settings import nixl_package

_SLOTS = 2  # for each direction
_POLL_SECONDS = 0.0005


class NixlStaging:
    def __init__(self, slot_bytes: int) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        os.environ.setdefault("NIXL_TELEMETRY_ENABLE", "n")
        api = importlib.import_module(f"{nixl_package()}._api")
        self._agent: Any = api.nixl_agent(f"tokenwire-{uuid.uuid4()}", api.nixl_agent_config(backends=["UCX"]))
        self._memory = np.empty((2, _SLOTS, slot_bytes), np.uint8)
        self._agent.register_memory([(self._memory.ctypes.data, self._memory.nbytes, 0, "")], "DRAM")
        self._metadata: bytes = self._agent.get_agent_metadata()
        self._sending, self._receiving = (_free_slots(slots) for slots in self._memory)
        self._peers: dict[bytes, Any] = {}  # their agents' names, by their metadata

    @contextlib.asynccontextmanager
    async def offer(self, rows: Rows) -> AsyncIterator[pb.NixlRegion]:
        """The region holds the rows until the block ends."""
        async with _taken(self._sending) as slot:
            slot[: rows.size] = rows.reshape(-1)
            crc = await asyncio.to_thread(zlib.crc32, rows.data)
            yield pb.NixlRegion(agent=self._metadata, address=slot.ctypes.data, size=rows.size, crc32=crc)

    async def fetch(self, region: pb.NixlRegion) -> bytearray:
        async with _taken(self._receiving) as slot:
            if not 0 < region.size <= len(slot):
                raise TransferFailed("its reply is malformed")
            try:
                await self._read(region, slot)
            except Exception as error:  # NIXL's exceptions have no base class of their own
                if name := self._peers.pop(region.agent, None):
                    with contextlib.suppress(Exception):
                        self._agent.remove_remote_agent(name)
                raise TransferFailed(f"NIXL failed: {error}") from None
            data = bytearray(slot[: region.size].data)
        if await asyncio.to_thread(zlib.crc32, data) != region.crc32:
            raise TransferFailed("a batch arrived damaged")
        return data

    async def _read(self, region: pb.NixlRegion, slot: Rows) -> None:
        agent = self._agent
        if region.agent not in self._peers:
            self._peers[region.agent] = agent.add_remote_agent(region.agent)
        ours, theirs = (
            agent.get_xfer_descs([(at, region.size, 0)], "DRAM") for at in (slot.ctypes.data, region.address)
        )
        handle = agent.initialize_xfer("READ", ours, theirs, self._peers[region.agent])
        try:
            state = agent.transfer(handle)
            while state == "PROC":
                await asyncio.sleep(_POLL_SECONDS)
                state = agent.check_xfer_state(handle)
        finally:
            with contextlib.suppress(Exception):  # a read that cannot be cancelled is caught by the next one's CRC
                agent.release_xfer_handle(handle)
        if state != "DONE":
            raise RuntimeError("the read did not complete")


def _free_slots(slots: Rows) -> asyncio.Queue[Rows]:
    free: asyncio.Queue[Rows] = asyncio.Queue()
    for slot in slots:
        free.put_nowait(slot)
    return free


@contextlib.asynccontextmanager
async def _taken(free: asyncio.Queue[Rows]) -> AsyncIterator[Rows]:
    slot = await free.get()
    try:
        yield slot
    finally:
        free.put_nowait(slot)
