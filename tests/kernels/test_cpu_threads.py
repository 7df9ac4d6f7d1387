"""The pool of threads, and how many of them a process should have."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.support.kernel_cases import noise
from tokenwire_kernels.cpu import CpuKernels
from tokenwire_kernels.cpu.threads import numa_placement, usable_cores
from tokenwire_kernels.weight import Weight

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def product(kernels):
    """Returns a function that computes one fixed product of many small pieces."""
    generator = torch.Generator().manual_seed(0)
    matrix, x = kernels.pack(Weight(torch.randn(700, 48, generator=generator))), torch.randn(2, 48, generator=generator)

    def compute():
        out = torch.full((2, 700), torch.nan)
        kernels.linear(out, x, matrix)
        return out

    return compute


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_no_piece_is_lost_with_more_threads_than_cores_and_several_callers():
    expected, compute = product(CpuKernels(1))(), product(CpuKernels(4 * usable_cores()))
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(lambda _: torch.equal(compute(), expected), range(600)))


@linux_only
def test_workers_sleep_when_idle_and_end_with_the_kernels():
    product(CpuKernels(1))()  # lets torch start any threads of its own
    before = thread_ids()
    kernels = CpuKernels(3)
    workers = thread_ids() - before
    assert len(workers) == 2
    product(kernels)()

    def statuses():
        lines = "".join(Path(f"/proc/self/task/{worker}/status").read_text() for worker in workers).splitlines()
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    def asleep():
        first = statuses()
        time.sleep(0.2)
        return first == statuses() and sum("sleeping" in line for line in first) == 2

    wait_until(asleep)
    del kernels
    wait_until(lambda: not workers & thread_ids())


def test_a_replay_lets_other_python_threads_run():
    kernels = CpuKernels(1)
    matrix, x, first, last = (
        kernels.pack(Weight(noise(512, 512))),
        noise(96, 512),
        torch.zeros(96, 512),
        torch.zeros(96, 512),
    )

    def step():
        for out in [first] * 100 + [last]:
            kernels.linear(out, x, matrix)

    replay, ends = kernels.record(step), (first.numpy(), last.numpy())

    def seen_under_way():
        first.zero_()
        last.zero_()
        thread = threading.Thread(target=replay)
        thread.start()
        while not ends[0][0, 0]:
            pass
        unfinished = not ends[1][0, 0]
        thread.join()
        return unfinished

    wait_until(seen_under_way)


def test_the_callers_floating_point_mode_is_left_as_it_was():
    product(CpuKernels(2))()
    assert sys.float_info.min / 2 > 0


@pytest.mark.parametrize("threads", [0, -1, 10**6])
def test_a_senseless_number_of_threads_is_refused(threads):
    with pytest.raises(ValueError, match="threads must be from 1"):
        CpuKernels(threads)


@linux_only
def test_workers_are_bound_to_their_processors_and_the_caller_is_not():
    product(CpuKernels(1))()
    allowed, before = os.sched_getaffinity(0), thread_ids()
    kernels = CpuKernels(3)
    kernels.bind_threads([{min(allowed)}, {max(allowed)}, {min(allowed)}])
    masks = [os.sched_getaffinity(int(worker)) for worker in thread_ids() - before]
    assert sorted(masks, key=min) == [{min(allowed)}, {max(allowed)}] and os.sched_getaffinity(0) == allowed
    assert torch.equal(product(kernels)(), product(CpuKernels(1))())
    assert kernels.shared_work()[0] == 2  # packing, and the product


@pytest.mark.parametrize(
    ("allowed", "threads", "rank", "ranks", "expected"),
    [
        (range(8), 4, 0, 1, [{0, 1, 4, 5}] * 2 + [{2, 3, 6, 7}] * 2),
        (range(8), 3, 1, 2, [{2, 3, 6, 7}] * 3),
        ([0, 1, 4, 7], 4, 0, 1, [{0, 1, 4}] * 3 + [{7}]),
        ([0, 1, 4], 3, 0, 1, []),
    ],
)
def test_threads_and_ranks_are_spread_over_numa_nodes(tmp_path, monkeypatch, allowed, threads, rank, ranks, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    for node, processors in {2: [0, 1, 4, 5], 3: [], 10: [2, 3, 6, 7]}.items():
        for name in ["list", "map", *processors]:
            (tmp_path / f"sys/devices/system/node/node{node}/cpu{name}").mkdir(parents=True)
    assert numa_placement(threads, rank, ranks, tmp_path) == expected


V1 = "sys/fs/cgroup/cpu/docker/cpu.cfs_"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("", {}, 8),
        ("0::/\n", {"sys/fs/cgroup/cpu.max": "max 100000\n"}, 8),
        ("0::/\n", {"sys/fs/cgroup/cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", {"sys/fs/cgroup/cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"sys/fs/cgroup/cpu.max": "6400000 100000\n"}, 8),
        ("0::/a/b:c\n", {"sys/fs/cgroup/a/b:c/cpu.max": "600 100", "sys/fs/cgroup/a/cpu.max": "300 100"}, 3),
        ("0::/seen/from/the/host\n", {"sys/fs/cgroup/cpu.max": "400 100"}, 4),
        ("5:cpuset:/\n4:cpu,cpuacct:/docker/x\n", {V1 + "quota_us": "500\n", V1 + "period_us": "100\n"}, 5),
        ("4:cpu,cpuacct:/docker\n", {V1 + "quota_us": "-1\n", V1 + "period_us": "100\n"}, 8),
    ],
)
def test_usable_cores_follows_affinity_and_cgroup_quotas(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == expected


def test_usable_cores_needs_neither_torch_nor_the_extension():
    script = """
import sys
sys.modules["torch"] = sys.modules["tokenwire_kernels.cpu._native"] = None
from tokenwire_kernels.cpu.threads import usable_cores
assert usable_cores() >= 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
