"""Frontends and backends in virtual time. The balancer, the scheduler and the cache are the real ones.

Only the model is replaced: a step computes nothing, and takes the time that `StepCost` gives it.
"""

import heapq
import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from tokenwire.backend.v1 import engine_pb2
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_backend.cache.manager import CacheManager
from tokenwire_backend.engine.request import EngineRequest
from tokenwire_backend.engine.scheduler import ScheduledChunk, Scheduler
from tokenwire_backend.engine.sequence import Sequence as EngineSequence
from tokenwire_backend.engine.stats import EngineStats
from tokenwire_frontend.routing import balancer
from tokenwire_frontend.routing.affinity import AffinityKeys
from tokenwire_frontend.routing.link import BackendLink

_MAX_NUM_SEQS = 256
_MAX_NUM_BATCHED_TOKENS = 8192


class Arrival(NamedTuple):
    seconds: float
    prompt: Sequence[int]
    output_len: int


@dataclass(frozen=True)
class StepCost:
    """In seconds. The defaults are worked out for Llama 3 8B in 16 bits, at 2.5 TB/s and 500 TFLOP/s."""

    step: float = 6.4e-3  # reads 16 GB of weights
    token: float = 32e-6  # 16 GFLOP
    context_token: float = 52e-9  # reads 128 KiB of keys and values
    pair: float = 1e-9  # 0.5 MFLOP of attention for a token and an earlier one

    def of(self, plan: list[ScheduledChunk]) -> float:
        seconds = self.step
        for chunk in plan:
            per_token = self.token + self.pair * (chunk.start + chunk.stop) / 2
            seconds += (chunk.stop - chunk.start) * per_token + chunk.stop * self.context_token
        return seconds


@dataclass(frozen=True)
class Fleet:
    backends: int
    frontends: int
    cache_tokens: int  # of each backend
    block_size: int = 16
    cost: StepCost = StepCost()


@dataclass(frozen=True)
class Outcome:
    hit_rate: float
    loads: list[float]  # for each backend, the seconds that sequences spent there, waiting or running
    computed_tokens: list[int]  # for each backend
    first_token_seconds: list[float]  # for each request


class _Backend:
    def __init__(self, address: str, fleet: Fleet) -> None:
        self.address = address
        self.stats = EngineStats()
        self.scheduler = Scheduler(
            CacheManager(fleet.cache_tokens // fleet.block_size, fleet.block_size, prefix_caching=True),
            self.stats,
            max_num_seqs=_MAX_NUM_SEQS,
            max_num_tokens=_MAX_NUM_BATCHED_TOKENS,
            attention_break_even=fleet.cost.token / fleet.cost.pair,
        )
        self.plan: list[ScheduledChunk] = []  # of the step that runs now
        self.unreported: Counter[_Link] = Counter()  # submits since its last step ended
        self.reported_load = 0
        self.sequence_seconds = 0.0
        self.computed_tokens = 0


class _Link:
    """What the balancer reads of a `BackendLink`. It learns of other frontends' requests only when a step ends."""

    quiet = False
    resident_adapters = ()
    engine = engine_pb2.EngineInfo(max_num_seqs=_MAX_NUM_SEQS)

    def __init__(self, backend: _Backend) -> None:
        self.backend, self.address = backend, backend.address
        self.keys: Counter[bytes] = Counter()

    @property
    def load(self) -> int:
        return self.backend.reported_load + self.backend.unreported[self]


Route = Callable[[list[int]], tuple[_Link, bytes]]
Policy = Callable[[list[_Link], int], Route]
"""Makes one frontend's router from its links and the block size."""


def our_router(links: list[_Link], block_size: int) -> Route:
    keys = AffinityKeys()

    def route(prompt: list[int]) -> tuple[_Link, bytes]:
        key = keys.of(pb.GenerateRequest(), prompt, block_size)
        return cast(_Link, balancer.choose(cast(list[BackendLink], links), key)), key

    return route


def round_robin(links: list[_Link], block_size: int) -> Route:
    first = random.randrange(len(links))
    turns = itertools.cycle(links[first:] + links[:first])
    return lambda prompt: (next(turns), b"")


class _Simulation:
    def __init__(self, fleet: Fleet, policy: Policy, seed: int) -> None:
        self.backends = [_Backend(f"backend-{seed}-{number}:50052", fleet) for number in range(fleet.backends)]
        self.first_token_seconds: list[float] = []
        self._fleet, self._rng = fleet, random.Random(seed)
        self._frontends = [policy(list(map(_Link, self.backends)), fleet.block_size) for _ in range(fleet.frontends)]
        self._step_ends: list[tuple[float, str, _Backend]] = []
        self._open: dict[int, tuple[float, _Link, bytes]] = {}

    def submit(self, number: int, arrival: Arrival) -> None:
        prompt, max_len = list(arrival.prompt), len(arrival.prompt) + arrival.output_len
        if max_len > self._fleet.cache_tokens - self._fleet.block_size:
            raise ValueError(f"a request of {max_len:,} tokens does not fit a cache of {self._fleet.cache_tokens:,}")
        link, key = self._rng.choice(self._frontends)(prompt)
        self._open[number] = arrival.seconds, link, key
        link.keys[key] += 1
        backend = link.backend
        backend.unreported[link] += 1
        backend.scheduler.add(EngineSequence(EngineRequest(number, prompt), max_len=max_len, stop_ids=frozenset()))
        if not backend.plan:
            self._start_step(backend, arrival.seconds)

    def run_until(self, seconds: float) -> None:
        while self._step_ends and self._step_ends[0][0] <= seconds:
            now, _, backend = heapq.heappop(self._step_ends)
            self._end_step(backend, now)
            self._start_step(backend, now)

    def _start_step(self, backend: _Backend, now: float) -> None:
        backend.plan = backend.scheduler.schedule() if backend.scheduler.running or backend.scheduler.waiting else []
        if backend.plan:
            heapq.heappush(self._step_ends, (now + self._fleet.cost.of(backend.plan), backend.address, backend))

    def _end_step(self, backend: _Backend, now: float) -> None:
        scheduler = backend.scheduler
        for chunk in backend.plan:
            backend.computed_tokens += chunk.stop - chunk.start
            if not chunk.samples:
                continue
            sequence = chunk.sequence
            arrived, link, key = self._open[sequence.id]
            if len(sequence.tokens) == sequence.prompt_len:
                self.first_token_seconds.append(now - arrived)
            sequence.tokens.append(sequence.id)
            if len(sequence.tokens) == sequence.max_len:
                scheduler.remove(sequence)
                backend.sequence_seconds += now - arrived
                link.keys[key] -= 1
                del self._open[sequence.id]
        scheduler.cache.end_step()
        backend.reported_load = len(scheduler.running) + len(scheduler.waiting)
        backend.unreported.clear()


def simulate(arrivals: Iterable[Arrival], fleet: Fleet, policy: Policy, seed: int = 0) -> Outcome:
    """The seed names the backends, and so decides what hashes where. It also picks each request's frontend."""
    random.seed(seed)  # the balancer breaks ties with it
    simulation, count = _Simulation(fleet, policy, seed), 0
    for count, arrival in enumerate(arrivals, 1):
        simulation.run_until(arrival.seconds)
        simulation.submit(count, arrival)
    simulation.run_until(float("inf"))
    backends = simulation.backends
    assert len(simulation.first_token_seconds) == count and not any(each.reported_load for each in backends)
    return Outcome(
        sum(each.stats.prefix_cache_hits for each in backends) / sum(each.stats.prompt_tokens for each in backends),
        [each.sequence_seconds for each in backends],
        [each.computed_tokens for each in backends],
        simulation.first_token_seconds,
    )


def ideal_hit_rate(arrivals: Iterable[Arrival], fleet: Fleet) -> float:
    """Of one cache as large as all the backends' together. It has each prompt at once, and keeps no replies."""
    cache = CacheManager(fleet.backends * fleet.cache_tokens // fleet.block_size, fleet.block_size, prefix_caching=True)
    hits = total = 0
    for arrival in arrivals:
        length = len(arrival.prompt)
        sequence = EngineSequence(EngineRequest(0, list(arrival.prompt)), max_len=length, stop_ids=frozenset())
        cache.reserve(sequence, length, cache.match(sequence, length - 1))
        hits, total = hits + sequence.num_computed, total + length
        sequence.num_computed = length
        cache.release(sequence)
    return hits / total


def peak_over_mean(values: Sequence[float]) -> float:
    return max(values) * len(values) / sum(values)
