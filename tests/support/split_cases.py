"""The program of each rank in tests/models/test_split.py. It runs the cases in a folder and saves what it got."""

import json
import os
import sys
from pathlib import Path

import torch

from tests.support.stepping import Stepper, some_tokens
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.parallel import join_group

TOKENS = some_tokens(30)
MESSAGES = [0, {"tokens": list(range(50_000))}, *(bytes(size) for size in range(4060, 4080))]


def run_case(case, kernels, group):
    stepper = Stepper(Path(case["folder"]), kernels, group, int8=case["int8"], loras=case["loras"])
    adapter = len(case["loras"]) - 1
    crowd = [(0, some_tokens(100, seed)) for seed in (1, 2, 3)]
    return {
        "alone": stepper.logits([TOKENS], [adapter], decoded=1, recorded=True)[0],
        "in a crowd": stepper.step([*crowd, (0, TOKENS)], None, [-1, -1, -1, adapter])[-len(TOKENS) :],
        "last row": stepper.step([(0, TOKENS)], [len(TOKENS) - 1], [adapter]),
        "kv heads": stepper.decoder.heads[0].num_kv_heads,
    }


def main(folder):
    from tokenwire_kernels.cpu import CpuKernels

    group = join_group(EngineOptions(tensor_parallel_size=int(os.environ["WORLD_SIZE"])), "cpu")
    kernels = CpuKernels(1)
    cases = json.loads((folder / "cases.json").read_text())
    results = {name: run_case(case, kernels, group) for name, case in cases.items()}
    results["minimum"] = group.minimum(100 - group.rank)
    results["broadcast"] = torch.tensor([7 + group.rank], dtype=torch.int32)
    group.broadcast(results["broadcast"])
    if group.rank == 0:
        for message in MESSAGES:
            group.share(message)
        group.close()
    else:
        results["messages"] = list(iter(group.receive, None))
    torch.save(results, folder / f"{group.size}-{group.rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
