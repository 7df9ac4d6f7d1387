"""What the block store and split prefill give: `python -m benchmarks.blocks [store] [split]`.

store: the first token for a prompt of 4,096 tokens, when it is computed and when its blocks come from the disk of an
earlier server. The files are dropped from the page cache first.
split: the longest gap in four streams while long prompts arrive, on two plain backends and on a prefill and a decode
backend. Each backend has half of the cores.
"""

import argparse
import contextlib
import os
import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.processes import backend, frontend, serve, wait_until
from tokenwire.client import Client
from tokenwire_kernels.cpu.threads import usable_cores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFIX_TOKENS, LONG_TOKENS, STREAMS, REPEATS = 4096, 2048, 4, 5


def _tokens(count: int) -> list[int]:
    return random.choices(range(1000, 30_000), k=count)


def _first_token(client: Client, prompt: list[int], cached: int | None = None) -> float:
    started = time.perf_counter()
    reply = client.generate(prompt, max_tokens=1)
    assert cached in (None, reply.usage.cached_tokens), reply.usage
    return time.perf_counter() - started


def _drop_from_page_cache(folder: str) -> None:
    os.sync()
    for path in Path(folder).glob("*/*/*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _from_disk(model: str) -> None:
    prompts = [_tokens(PREFIX_TOKENS + 1) for _ in range(REPEATS)]

    def median(cached: int, *flags: str) -> float:
        with serve(model, *flags) as server, Client(server.address) as client:
            _first_token(client, _tokens(64))
            return statistics.median(_first_token(client, prompt, cached) for prompt in prompts)

    with tempfile.TemporaryDirectory() as folder:
        computed, storing = median(0), median(0, "--kv-cache-dir", folder)
        _drop_from_page_cache(folder)
        cold, warm = (median(PREFIX_TOKENS, "--kv-cache-dir", folder) for _ in range(2))
    print(f"computed: {computed:.3f} s, or {storing:.3f} s while storing")
    for name, seconds in (("the disk", cold), ("the page cache", warm)):
        print(f"from {name}: {seconds:.3f} s, {computed / seconds:.1f} times sooner")


def _gaps(client: Client) -> str:
    done, started = threading.Event(), threading.Semaphore(0)

    def longest_gap(prompt: list[int]) -> float:
        with client.stream(prompt, max_tokens=4000, ignore_eos=True, return_token_ids=True) as stream:
            next(stream)
            started.release()
            longest, last = 0.0, time.perf_counter()
            while not done.is_set() and next(stream, None):
                longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
            return longest

    with ThreadPoolExecutor(STREAMS) as threads:
        gaps = [threads.submit(longest_gap, _tokens(8)) for _ in range(STREAMS)]
        for _ in gaps:
            started.acquire()
        try:
            first = statistics.median(_first_token(client, _tokens(LONG_TOKENS)) for _ in range(REPEATS))
        finally:
            done.set()
        return f"longest gap {max(gap.result() for gap in gaps):.3f} s; a long prompt's first token {first:.2f} s"


def _split(model: str) -> None:
    cores = sorted(os.sched_getaffinity(0))[: usable_cores()]
    halves = cores[: len(cores) // 2], cores[len(cores) // 2 :]
    for roles in (("both", "both"), ("prefill", "decode")):
        with contextlib.ExitStack() as stack:
            backends = []
            for role, half in zip(roles, halves, strict=True):
                backends.append(backend(model, "--role", role, "--threads", len(half)))
                os.sched_setaffinity(backends[-1].process.pid, half)
                stack.enter_context(backends[-1])
            server = stack.enter_context(frontend(*backends))
            wait_until(lambda: server.metric("ready_backends") == 2)  # noqa: B023
            print(f"{' and '.join(roles)}: {_gaps(stack.enter_context(Client(server.address)))}", flush=True)


def main() -> None:
    parts = {"store": _from_disk, "split": _split}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--model", default=MODEL)
    args = parser.parse_args()
    random.seed(0)
    for name in args.parts:
        parts[name](args.model)


if __name__ == "__main__":
    main()
