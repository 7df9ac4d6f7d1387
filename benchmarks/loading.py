"""Peak host memory and time while one rank loads: `python -m benchmarks.loading [MODEL]`. Linux only.

The peak is the kernel's high-water mark for the process, mapped file pages included, above what the
process held before it began to load. It should stay within the rank's weights plus the largest shard.
"""

import argparse
import json
import re
import time
from pathlib import Path

import torch

from tokenwire._common.checkpoint import locate
from tokenwire._common.gguf.finding import is_gguf, split_files
from tokenwire_backend.models import build_model, load_weights, read_config
from tokenwire_backend.parallel import TensorParallelGroup
from tokenwire_backend.weights.safetensors_files import weight_files
from tokenwire_kernels.cpu import CpuKernels


def _mib(field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--quantization", choices=["int8", "fp8"])
    parser.add_argument("--tensor-parallel-size", type=int, default=1, help="load the first of this many ranks")
    args = parser.parse_args()

    torch.set_num_threads(1)
    folder = locate(args.model, weights=True)
    config, kernels, group = read_config(folder), CpuKernels(1), TensorParallelGroup()
    dtype = getattr(torch, args.dtype) if args.dtype else config.dtype
    group.size = args.tensor_parallel_size  # loading needs no other rank
    model = build_model(config, group.rank, group.size)

    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before, anonymous_before, start = _mib("VmRSS"), _mib("RssAnon"), time.perf_counter()
    load_weights(
        model, folder, kernels, group, dtype=dtype, quantization=args.quantization, max_tokens=16, max_model_len=16
    )
    file_sizes = [path.stat().st_size for path in (split_files if is_gguf(folder) else weight_files)(folder)]
    figures = {
        "seconds": time.perf_counter() - start,
        "weights_mib": model.weight_bytes(dtype, args.quantization) / 2**20,
        "files_mib": sum(file_sizes) / 2**20,
        "largest_shard_mib": max(file_sizes) / 2**20,
        "peak_mib": _mib("VmHWM") - before,
        "after_mib": _mib("VmRSS") - before,
        "after_without_libraries_mib": _mib("RssAnon") - anonymous_before,
    }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
