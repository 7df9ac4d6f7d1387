"""The collectives between ranks. All ranks must make the same calls in the same order.

Collectives on device tensors allocate nothing and never wait on the host, so a CUDA graph can capture them.
"""

import atexit
import contextlib
import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from tokenwire_backend.parallel.monitor import RankMonitor

# A rank may wait any time for work, or for another to load. `RankMonitor` detects a rank that has died.
FOREVER = timedelta(days=3650)

_FRAME = 4096  # bytes; most steps fit, and then take one broadcast
_HEADER = 8

# torch 2.13 renamed it, and warns of the old name.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


class TensorParallelGroup:
    """The group of a single rank, whose collectives do nothing. `DistributedGroup` is the group of several."""

    rank = 0
    size = 1
    local_rank = 0
    before_close: Callable[[], None] | None = None
    """Must free the CUDA graphs that hold collectives, or NCCL waits for them for ever."""

    def send_to_followers(self, message: object) -> None:
        """On rank 0: sends anything but None that can be pickled to the other ranks."""

    def receive_from_driver(self) -> Any:
        """On the other ranks: sleeps until the next message, which is None once rank 0 has closed."""
        return None

    def scatter_from_driver(self, parts: list[bytes] | None) -> bytes:
        """Rank 0 gives a part for every process of this backend, in rank order, and each gets its own."""
        assert parts
        return parts[0]

    def gather_to_driver(self, part: bytes) -> list[bytes]:
        """On rank 0, the part of every process of this backend, in rank order. The others get an empty list."""
        return [part]

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrites `tensor` with rank 0's."""

    def all_reduce_min(self, value: int) -> int:
        return value

    def barrier(self) -> None:
        """Waits on the host for every rank, however long that takes. A collective on a GPU gives up after minutes."""
        self.all_reduce_min(0)

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums over ranks in place, in an order that may depend on the tensor's size."""

    def all_gather(self, tensor: Tensor, scratch: Tensor) -> Tensor:
        """Every rank's tensor, stacked, as a view of flat `scratch`."""
        return tensor[None]

    def close(self) -> None:
        """On rank 0, ends the other ranks."""


class DistributedGroup(TensorParallelGroup):
    def __init__(self, local_rank: int, device_kind: str, monitor: RankMonitor) -> None:
        """The default process group, on gloo, must exist already."""
        self.rank, self.size, self.local_rank = distributed.get_rank(), distributed.get_world_size(), local_rank
        self._monitor = monitor
        self._host = distributed.new_group(backend="gloo", timeout=FOREVER)
        self._device = distributed.new_group(backend="nccl") if device_kind == "cuda" else self._host
        # Messages have their own channel, so that closing can't be mistaken for part of a step.
        self._messages = distributed.new_group(backend="gloo", timeout=FOREVER)
        self._frame = torch.zeros(_FRAME, dtype=torch.uint8)
        self._closed = False
        monitor.start()
        atexit.register(self.close)

    def send_to_followers(self, message: object) -> None:
        with self._monitor.guard():
            self._send(message)

    def receive_from_driver(self) -> Any:
        if self._closed:
            return None
        with self._monitor.guard():
            distributed.broadcast(self._frame, 0, self._messages)
            frame = self._frame.numpy().tobytes()
            size, payload = int.from_bytes(frame[:_HEADER]), frame[_HEADER:]
            if size > len(payload):
                rest = torch.empty(size - len(payload), dtype=torch.uint8)
                distributed.broadcast(rest, 0, self._messages)
                payload += rest.numpy().tobytes()
        message = pickle.loads(payload[:size])
        if message is None:
            self.close()
        return message

    def scatter_from_driver(self, parts: list[bytes] | None) -> bytes:
        own = [b""]
        with self._monitor.guard():
            distributed.scatter_object_list(own, parts, 0, self._host)
        return own[0]

    def gather_to_driver(self, part: bytes) -> list[bytes]:
        parts = [b""] * self.size if self.rank == 0 else None
        with self._monitor.guard():
            distributed.gather_object(part, parts, 0, self._host)
        return parts or []

    def broadcast(self, tensor: Tensor) -> None:
        self._run(distributed.broadcast, tensor, 0)

    def all_reduce_min(self, value: int) -> int:
        least = torch.tensor([value])
        self._run(distributed.all_reduce, least, distributed.ReduceOp.MIN)
        return int(least)

    def all_reduce(self, tensor: Tensor) -> None:
        self._run(distributed.all_reduce, tensor)

    def all_gather(self, tensor: Tensor, scratch: Tensor) -> Tensor:
        parts = scratch[: self.size * tensor.numel()]
        self._run(_all_gather, parts, tensor.view(-1))
        return parts.view(self.size, *tensor.shape)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        self._monitor.stop()
        if self.rank == 0:
            with contextlib.suppress(RuntimeError):  # a rank that was busy is ended by its monitor instead
                self._send(None)
        if self.before_close:
            self.before_close()
        distributed.destroy_process_group()
        self._monitor.reap()

    def _send(self, message: object) -> None:
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        framed = bytearray((len(payload).to_bytes(_HEADER) + payload).ljust(_FRAME, b"\0"))
        data = torch.frombuffer(framed, dtype=torch.uint8)
        distributed.broadcast(data[:_FRAME], 0, self._messages)
        if len(data) > _FRAME:
            distributed.broadcast(data[_FRAME:], 0, self._messages)

    def _run(self, collective: Callable[..., object], tensor: Tensor, *arguments: object) -> None:
        if tensor.is_cpu:
            with self._monitor.guard():
                collective(tensor, *arguments, group=self._host)
        else:
            collective(tensor, *arguments, group=self._device)
