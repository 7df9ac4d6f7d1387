"""Starts the other ranks on this machine, or joins the ones that torchrun started.

Ranks that we start communicate over the loopback interface only.
"""

import dataclasses
import json
import os
import socket
import subprocess
import sys

from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from tokenwire.errors import SetupError
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.parallel.group import DistributedGroup, TensorParallelGroup
from tokenwire_backend.parallel.monitor import RankMonitor, reason_of

OWN_RANK = "_TOKENWIRE_RANK"  # "RANK:PORT" in a rank that the driver started

_LOOPBACK = "127.0.0.1"
# Machines may keep files in different places and have different cores and memory.
_MAY_DIFFER = {
    "model",
    "tokenizer",
    "lora_modules",
    "speculative_model",
    "threads",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
}


def layout_flags(options: EngineOptions) -> str:
    """The flags that set the number of ranks, for a message."""
    sizes = {"tensor": options.tensor_parallel_size, "pipeline": options.pipeline_parallel_size}
    given = [f"--{kind}-parallel-size {size}" for kind, size in sizes.items() if size > 1]
    return " with ".join(given) or "--tensor-parallel-size 1"


def join_group(options: EngineOptions, device_kind: str) -> TensorParallelGroup:
    size = options.world_size
    if OWN_RANK in os.environ:
        rank, port = map(int, os.environ[OWN_RANK].split(":"))
        store = TCPStore(_LOOPBACK, port, size)
        return _join_own(store, rank, options, device_kind, RankMonitor(rank, quiet=True))
    if options.in_process and size == 1:  # under torchrun, each process of a training script has its own engine
        return TensorParallelGroup()
    if distributed.is_available() and distributed.is_torchelastic_launched():
        return _join_torchrun(options, device_kind)
    if size == 1:
        return TensorParallelGroup()

    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(_LOOPBACK, port, size, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    children = [_start(options, rank, port) for rank in range(1, size)]
    return _join_own(store, 0, options, device_kind, RankMonitor(0, children))


def _start(options: EngineOptions, rank: int, port: int) -> subprocess.Popen[bytes]:
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "tokenwire_backend.parallel.follower"],
        stdin=subprocess.PIPE,
        env=os.environ | {OWN_RANK: f"{rank}:{port}"},
        start_new_session=True,  # Ctrl-C is for the driver
    )
    assert child.stdin
    child.stdin.write(json.dumps(dataclasses.asdict(options)).encode() + b"\n")
    child.stdin.flush()
    return child


def _join_own(
    store: TCPStore, rank: int, options: EngineOptions, device_kind: str, monitor: RankMonitor
) -> TensorParallelGroup:
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    with monitor.guard():
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=options.world_size)
        return DistributedGroup(rank, device_kind, monitor, options.pipeline_parallel_size)


def _join_torchrun(options: EngineOptions, device_kind: str) -> TensorParallelGroup:
    size, started = options.world_size, int(os.environ["WORLD_SIZE"])
    if started != size:
        raise SetupError(f"torchrun started {started} ranks, but {layout_flags(options)} needs {size}: make them equal")
    if size == 1:
        return TensorParallelGroup()
    try:
        distributed.init_process_group("gloo")
        _check_same_flags(options, device_kind)
        monitor = RankMonitor(distributed.get_rank(), hasty=not options.in_process)
        return DistributedGroup(int(os.environ["LOCAL_RANK"]), device_kind, monitor, options.pipeline_parallel_size)
    except RuntimeError as error:
        raise SetupError(
            f"cannot reach the other ranks ({reason_of(error)}). Check torchrun's addresses, and set "
            "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the interface that joins the machines"
        ) from None


def _check_same_flags(options: EngineOptions, device_kind: str) -> None:
    """Each machine has its own command line. Ranks that disagree would hang, or add up parts of different models."""
    names = [field.name for field in dataclasses.fields(EngineOptions) if field.name not in _MAY_DIFFER]
    own = {name: getattr(options, name) for name in names}
    own |= {"device": device_kind, "lora_modules": [entry.partition("=")[0] for entry in options.lora_modules]}
    everyone = [own] * options.world_size
    distributed.all_gather_object(everyone, own)
    for rank, flags in enumerate(everyone):
        for name, value in everyone[0].items():
            if flags.get(name) != value:
                distributed.destroy_process_group()
                raise SetupError(
                    f"--{name.replace('_', '-')} is {value} on rank 0 but {flags.get(name)} on rank {rank}: "
                    "give every machine the same flags"
                )
