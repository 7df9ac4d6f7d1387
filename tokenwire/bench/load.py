"""Decides when requests are sent. Nothing is retried: a failure is a result.

Under Poisson arrivals or a trace, a request's clock starts when it was due, not when it could be sent. Otherwise
a server that falls behind would hide its own queue by slowing the arrivals down.
"""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tokenwire.bench.options import LoadPattern
from tokenwire.bench.targets import BenchTarget, RequestFailure, RequestResult


@dataclass(frozen=True)
class RunResult:
    load: LoadPattern
    samples: list[RequestResult]  # in the order of sending
    cpu_share: float  # of one core, used by this process

    @property
    def start(self) -> float:
        return self.samples[0].start

    @property
    def seconds(self) -> float:
        return max(sample.end for sample in self.samples) - self.start


async def run_load(
    target: BenchTarget,
    requests: Sequence[Any],
    load: LoadPattern,
    rng: random.Random,
    timeout: float,
    on_end: Callable[[], object] = lambda: None,
    arrivals: Sequence[float] | None = None,
) -> RunResult:
    """`arrivals` are a trace's, in seconds from the start."""
    if load.rate:
        arrivals = list(itertools.accumulate((rng.expovariate(load.rate) for _ in requests[1:]), initial=0.0))
    slots = asyncio.Semaphore(load.concurrency or len(requests))

    async def send(request: Any, sample: RequestResult) -> None:
        try:
            async with asyncio.timeout(timeout):
                await target.send(request, sample)
        except TimeoutError:
            sample.failure = RequestFailure("timeout", f"no whole reply within --timeout {timeout:g}")
        except RequestFailure as failure:
            sample.failure = failure.with_traceback(None)
        sample.end = time.perf_counter()
        slots.release()
        on_end()

    samples = []
    began, cpu = time.perf_counter(), time.process_time()
    async with asyncio.TaskGroup() as tasks:
        for index, request in enumerate(requests):
            due = began + arrivals[index] if arrivals else None
            if due is not None:
                await asyncio.sleep(due - time.perf_counter())
            await slots.acquire()
            samples.append(RequestResult(start=time.perf_counter() if due is None else due))
            tasks.create_task(send(request, samples[-1]))
    return RunResult(load, samples, (time.process_time() - cpu) / (time.perf_counter() - began))
