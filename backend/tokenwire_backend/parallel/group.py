"""The collectives between ranks. All ranks must make the same calls in the same order.

Collectives on device tensors allocate nothing and never wait on the host, so a CUDA graph can capture them.
"""

import atexit
import contextlib
import pickle
import queue
import threading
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

    rank = 0  # among all the processes of this backend
    size = 1
    local_rank = 0
    num_stages = 1
    before_close: Callable[[], None] | None = None
    """Must free the CUDA graphs that hold collectives, or NCCL waits for them for ever."""

    @property
    def stage_size(self) -> int:
        return self.size // self.num_stages

    @property
    def stage(self) -> int:
        return self.num_stages - 1 - self.rank // self.stage_size

    @property
    def rank_in_stage(self) -> int:
        return self.rank % self.stage_size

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

    def all_reduce_max(self, value: int) -> int:
        return -self.all_reduce_min(-value)

    def barrier(self) -> None:
        """Waits on the host for every rank, however long that takes. A collective on a GPU gives up after minutes."""
        self.all_reduce_min(0)

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums over the ranks of this stage in place, in an order that may depend on the tensor's size."""

    def all_gather(self, tensor: Tensor, scratch: Tensor) -> Tensor:
        """The tensor of every rank of this stage, stacked, as a view of flat `scratch`."""
        return tensor[None]

    def send_to_next_stage(self, tensor: Tensor) -> None:
        """To the rank that has the same place there. On a CPU, it waits until that rank receives it."""

    def receive_from_previous_stage(self, tensor: Tensor) -> None:
        """Overwrites `tensor`."""

    def close(self) -> None:
        """On rank 0, ends the other ranks."""


class _Channels:
    """Between some ranks: one for tensors on the host, and one for those on their devices."""

    def __init__(self, ranks: list[int], device_kind: str) -> None:
        self.host = distributed.new_group(ranks, backend="gloo", timeout=FOREVER)
        self.device = distributed.new_group(ranks, backend="nccl") if device_kind == "cuda" else self.host


class DistributedGroup(TensorParallelGroup):
    def __init__(self, local_rank: int, device_kind: str, monitor: RankMonitor, num_stages: int = 1) -> None:
        """The default process group, on gloo, must exist already."""
        self.rank, self.size, self.local_rank = distributed.get_rank(), distributed.get_world_size(), local_rank
        self.num_stages = num_stages
        self._monitor = monitor
        self._everyone = self._stage = _Channels(list(range(self.size)), device_kind)
        for first in range(0, self.size, self.stage_size) if 1 < num_stages < self.size else ():
            channels = _Channels(list(range(first, first + self.stage_size)), device_kind)  # every rank makes each
            if first == self.rank - self.rank_in_stage:
                self._stage = channels
        # Messages have their own channel, so that closing can't be mistaken for part of a step.
        self._messages = distributed.new_group(backend="gloo", timeout=FOREVER)
        self._frame = torch.zeros(_FRAME, dtype=torch.uint8)
        self._closed = False
        # The driver must not wait for a stage that is computing, so in a pipeline a thread takes each message at once.
        self._inbox: queue.SimpleQueue[bytes] | None = None
        if self.rank and num_stages > 1:
            self._inbox = queue.SimpleQueue()
            threading.Thread(target=self._fill_inbox, args=(self._inbox,), name="rank-inbox", daemon=True).start()
        monitor.start()
        atexit.register(self.close)

    def send_to_followers(self, message: object) -> None:
        self._monitor.serving = True
        with self._monitor.guard():
            self._send(message)

    def receive_from_driver(self) -> Any:
        if self._closed:
            return None
        message = pickle.loads(self._inbox.get() if self._inbox else self._receive())
        self._monitor.serving = True
        if message is None:
            self.close()
        return message

    def scatter_from_driver(self, parts: list[bytes] | None) -> bytes:
        own = [b""]
        with self._monitor.guard():
            distributed.scatter_object_list(own, parts, 0, self._everyone.host)
        return own[0]

    def gather_to_driver(self, part: bytes) -> list[bytes]:
        parts = [b""] * self.size if self.rank == 0 else None
        with self._monitor.guard():
            distributed.gather_object(part, parts, 0, self._everyone.host)
        return parts or []

    def broadcast(self, tensor: Tensor) -> None:
        self._run(self._everyone, distributed.broadcast, tensor, 0)

    def all_reduce_min(self, value: int) -> int:
        least = torch.tensor([value])
        self._run(self._everyone, distributed.all_reduce, least, distributed.ReduceOp.MIN)
        return int(least)

    def all_reduce(self, tensor: Tensor) -> None:
        if self.stage_size > 1:
            self._run(self._stage, distributed.all_reduce, tensor)

    def all_gather(self, tensor: Tensor, scratch: Tensor) -> Tensor:
        if self.stage_size == 1:
            return tensor[None]
        parts = scratch[: self.stage_size * tensor.numel()]
        self._run(self._stage, _all_gather, parts, tensor.view(-1))
        return parts.view(self.stage_size, *tensor.shape)

    def send_to_next_stage(self, tensor: Tensor) -> None:
        self._run(self._everyone, distributed.send, tensor, self.rank - self.stage_size)

    def receive_from_previous_stage(self, tensor: Tensor) -> None:
        self._run(self._everyone, distributed.recv, tensor, self.rank + self.stage_size)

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

    def _receive(self) -> bytes:
        with self._monitor.guard():
            distributed.broadcast(self._frame, 0, self._messages)
            frame = self._frame.numpy().tobytes()
            size, payload = int.from_bytes(frame[:_HEADER]), frame[_HEADER:]
            if size > len(payload):
                rest = torch.empty(size - len(payload), dtype=torch.uint8)
                distributed.broadcast(rest, 0, self._messages)
                payload += rest.numpy().tobytes()
        return payload[:size]

    def _fill_inbox(self, inbox: queue.SimpleQueue[bytes]) -> None:
        last, payload = pickle.dumps(None, pickle.HIGHEST_PROTOCOL), b""
        while payload != last:
            inbox.put(payload := self._receive())

    def _run(self, channels: _Channels, collective: Callable[..., object], tensor: Tensor, *arguments: object) -> None:
        if tensor.is_cpu:
            with self._monitor.guard():
                collective(tensor, *arguments, group=channels.host)
        else:
            collective(tensor, *arguments, group=channels.device)
