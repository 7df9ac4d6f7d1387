"""Publishes what the device's cache holds, as vLLM's cache events over ZeroMQ, for routers such as llm-d's."""

import contextlib
import itertools
import queue
import re
import threading
import time
from collections import deque
from typing import Any

import msgspec
import zmq

from tokenwire.errors import SetupError
from tokenwire_backend.cache.hashing import block_hash
from tokenwire_backend.cache.listener import CacheListener
from tokenwire_backend.cache.manager import CacheManager
from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.server.blocks.settings import EventsConfig

Event = dict[str, Any]

_MEDIUM = "GPU"  # the routers' word for the device, whatever it is
_POLL_SECONDS = 0.05  # how soon a replay is answered while there are no events
_END_OF_REPLAY = (-1).to_bytes(8, signed=True)


class EventRecorder(CacheListener):
    """Routers hash a prompt's tokens themselves, so blocks that also depend on a salt or an image are not told."""

    def __init__(self, cache: CacheManager, publisher: "EventPublisher") -> None:
        self._cache, self._publisher = cache, publisher
        self._told: set[bytes] = set()
        self._events: list[Event] = []

    def on_computed(self, sequence: Sequence, indices: range) -> None:
        if sequence.request.cache_salt or sequence.images:
            return
        size = self._cache.block_size
        hashes = {index: block_hash(sequence, index, size) for index in indices}

        def is_new(index: int) -> bool:
            return hashes[index] not in self._told and self._cache.holds(hashes[index])

        for new, group in itertools.groupby(indices, is_new):
            if new and (run := list(group)):
                self._told.update(hashes[index] for index in run)
                stored = {
                    "type": "BlockStored",
                    "block_hashes": [_number(hashes[index]) for index in run],
                    "parent_block_hash": _number(block_hash(sequence, run[0] - 1, size)) if run[0] else None,
                    "token_ids": sequence.tokens[run[0] * size : (run[-1] + 1) * size],
                    "block_size": size,
                    "lora_id": None,
                    "medium": _MEDIUM,
                    "lora_name": sequence.request.adapter or None,
                }
                self._events.append(stored)

    def on_reused(self, sequence: Sequence, num_blocks: int) -> None:
        self.on_computed(sequence, range(num_blocks))  # some may have come from the store or from a peer

    def on_evicted(self, key: bytes) -> None:
        if key in self._told:
            self._told.remove(key)
            if not self._events or self._events[-1]["type"] != "BlockRemoved":
                self._events.append({"type": "BlockRemoved", "block_hashes": [], "medium": _MEDIUM})
            self._events[-1]["block_hashes"].append(_number(key))

    def on_cleared(self) -> None:
        self._told.clear()
        self._events.append({"type": "AllBlocksCleared"})

    def publish(self) -> None:
        if self._events:
            self._publisher.send(self._events)
            self._events = []


class EventPublisher:
    """Its own thread has the sockets. A message is the topic, a sequence number and a batch in msgpack."""

    def __init__(self, config: EventsConfig, rank: int) -> None:
        self._config, self._rank = config, rank
        self._batches: queue.Queue[tuple[float, list[Event]]] = queue.Queue(config.max_queue_size)
        self._sent: deque[list[bytes]] = deque(maxlen=config.buffer_steps if config.replay_endpoint else 0)
        self._closed = threading.Event()
        self._context = zmq.Context()
        binds = "*" in config.endpoint or "::" in config.endpoint or config.endpoint.startswith(("ipc:", "inproc:"))
        self._socket = self._open(zmq.PUB, config.endpoint, binds=binds)
        self._replays = self._open(zmq.ROUTER, config.replay_endpoint, binds=True) if config.replay_endpoint else None
        self._thread = threading.Thread(target=self._run, name="cache-events", daemon=True)
        self._thread.start()

    def send(self, events: list[Event]) -> None:
        with contextlib.suppress(queue.Full):  # the engine never waits for a router
            self._batches.put_nowait((time.time(), events))

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._context.destroy(linger=100)

    def _open(self, kind: int, endpoint: str, *, binds: bool) -> "zmq.Socket[bytes]":
        if binds and self._rank:  # each of a machine's backends needs an address of its own
            moved = re.sub(r"(?<=:)\d+$", lambda port: str(int(port[0]) + self._rank), endpoint)
            endpoint = moved if endpoint.startswith("tcp:") else f"{endpoint}_dp{self._rank}"
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.set_hwm(self._config.hwm)
        socket.ipv6 = "[" in endpoint
        try:
            socket.bind(endpoint) if binds else socket.connect(endpoint)
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise SetupError(f"--kv-events-config cannot use {endpoint}: {error.strerror}") from None
        return socket

    def _run(self) -> None:
        numbers, topic = itertools.count(), self._config.topic.encode()
        while not (self._closed.is_set() and self._batches.empty()):
            if self._replays and self._replays.poll(0):
                self._replay(self._replays)
            with contextlib.suppress(queue.Empty):
                stamp, events = self._batches.get(timeout=_POLL_SECONDS)
                shaped = events if self._config.encoding == "map" else [list(event.values()) for event in events]
                message = [topic, next(numbers).to_bytes(8), msgspec.msgpack.encode([stamp, shaped, self._rank])]
                self._socket.send_multipart(message)
                self._sent.append(message)

    def _replay(self, socket: "zmq.Socket[bytes]") -> None:
        """Answers a sequence number with every message that is still kept from there on."""
        client, *_, first = socket.recv_multipart()
        for message in self._sent:
            if int.from_bytes(message[1]) >= int.from_bytes(first[:8]):
                socket.send_multipart([client, b"", *message])
        socket.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])


def _number(block_hash: bytes) -> int:
    """The top bit is set, so that msgpack always writes it as the 64-bit number that routers expect."""
    return int.from_bytes(block_hash[-8:]) | 1 << 63
