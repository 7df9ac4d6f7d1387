"""The program of each rank in tests/models/test_split.py. It runs the cases in a folder and saves what it got."""

import json
import os
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.interpreter import patch_once_per_launch
from tests.support.stand_in import Watch
from tests.support.stepping import Stepper, some_tokens
from tokenwire_backend.layers import PagedAttention
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.parallel import join_group

TOKENS = some_tokens(30)
REPLAYED = ["qwen3_moe + lora + int8", "qwen3_moe + lora + ep"]
MESSAGES = [0, {"tokens": list(range(50_000))}, *(bytes(size) for size in range(4060, 4080))]


def _stepper(case, kernels, group, **settings):
    settings |= {name: case[name] for name in ("int8", "loras", "whole_experts")}
    return Stepper(Path(case["folder"]), kernels, group, **settings)


def run_case(case, kernels, group):
    stepper = _stepper(case, kernels, group)
    adapter = len(case["loras"]) - 1
    crowd = [(0, some_tokens(100, seed)) for seed in (1, 2, 3)]
    return {
        "alone": stepper.logits([TOKENS], [adapter], decoded=1, recorded=True)[0],
        "in a crowd": stepper.step([*crowd, (0, TOKENS)], None, [-1, -1, -1, adapter])[-len(TOKENS) :],
        "last row": stepper.step([(0, TOKENS)], [len(TOKENS) - 1], [adapter]),
        "kv heads": {layer.state().num_kv_heads for layer in stepper.model.find(PagedAttention)},
    }


class _Collectives(TorchDispatchMode):
    """Adds collectives to what the stand-in for a CUDA graph records. A GPU would order them by its stream."""

    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "c10d":
            return op(*args, **kwargs or {})
        self.watch.on_launch(lambda: op(*args, **kwargs or {})[-1].wait())
        with self.watch.pause():
            return op(*args, **kwargs or {})


def replay_on_triton(case, group):
    """Captures a step on other tokens and no adapter, then replays it on the first of TOKENS with the adapter."""
    from tokenwire_kernels.triton import TritonKernels

    patch_once_per_launch()
    kernels = TritonKernels(torch.device("cpu"), deterministic=True)
    stepper = _stepper(case, kernels, group, length=16)
    batch, logits, launches = stepper.batch([(0, [5, 6])]), torch.zeros(2, stepper.model.vocab_size), []
    watch = Watch(launches.append)
    with watch.active(), _Collectives(watch):
        stepper.model.run(batch, stepper.caches)
        stepper.model.compute_logits(logits, stepper.model.hidden[:2])
    batch.token_ids.copy_(torch.tensor(TOKENS[:2]))
    batch.adapters.zero_()
    for launch in launches:
        launch()
    return logits


def main(folder):
    from tokenwire_kernels.cpu import CpuKernels

    group = join_group(EngineOptions(tensor_parallel_size=int(os.environ["WORLD_SIZE"])), "cpu")
    kernels = CpuKernels(1)
    cases = json.loads((folder / "cases.json").read_text())
    results = {name: run_case(case, kernels, group) for name, case in cases.items()}
    results["replayed"] = {name: replay_on_triton(cases[name], group) for name in REPLAYED}
    results["minimum"] = group.all_reduce_min(100 - group.rank)
    results["broadcast"] = torch.tensor([7 + group.rank], dtype=torch.int32)
    group.broadcast(results["broadcast"])
    if group.rank == 0:
        for message in MESSAGES:
            group.send_to_followers(message)
        group.close()
    else:
        results["messages"] = list(iter(group.receive_from_driver, None))
    torch.save(results, folder / f"{group.size}-{group.rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
