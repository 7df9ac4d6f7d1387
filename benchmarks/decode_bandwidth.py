"""Times decoding on mid-sized random models, against the rate at which this machine reads memory.

A step's limit is the time to read its weights once: every matrix but the embedding, and of each stack of experts only
those that a token chooses. The time is that of a whole engine step at batch 1, with scheduling and sampling.
The prefill's limit is the time for the multiply-adds of its layers' matrices. A step's serial share is the time
outside the jobs that the threads share, which more cores would not shorten.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.cpu_limits import measure_limits
from tests.support.tiny import tiny_tokenizer
from tokenwire_backend.build import build_backend
from tokenwire_backend.engine.request import EngineRequest, SamplingParams
from tokenwire_backend.layers import Router
from tokenwire_backend.models import CausalLM
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.weights.assembly import matrix_bytes
from tokenwire_kernels.cpu import CpuKernels
from tokenwire_kernels.weight import Quantization

# Published widths, with fewer layers and experts and a smaller vocabulary. `llama` has all the layers of Llama 3.2 1B.
_COMMON = {"vocab_size": 32000, "hidden_size": 2048, "num_hidden_layers": 4, "dtype": "bfloat16"}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"num_hidden_layers": 16, "intermediate_size": 8192, "num_key_value_heads": 8},
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128},
    "deepseek_v2": {"num_attention_heads": 16, "q_lora_rank": None, "intermediate_size": 10944}
    | {"n_routed_experts": 24, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "first_k_dense_replace": 1},
    "qwen3_next": {"num_experts": 48},
    "nemotron_h": {"hidden_size": 2688, "hybrid_override_pattern": "MEMEM*E", "num_hidden_layers": 7}
    | {"mamba_num_heads": 64, "num_key_value_heads": 2, "n_routed_experts": 16, "num_experts_per_tok": 6}
    | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
}


def bytes_read(model: CausalLM, quantization: Quantization | None) -> int:
    total = 0
    for spec in model.weight_map.matrices():
        size = matrix_bytes(spec, [None] * len(spec.slices), torch.bfloat16, quantization) * (spec.kind != "embedding")
        total += size * model.find(Router)[0].top_k // spec.experts if spec.experts and not spec.head_stride else size
    return total


def multiply_adds(model: CausalLM) -> int:
    """For each prompt token. The head is left out, since only the last token needs it."""
    return (bytes_read(model, None) - 2 * model.vocab_size * model.config.hidden_size) // 2


def measure(name: str, threads: int, prompt_len: int, steps: int, quantization: Quantization | None) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_COMMON | MODELS[name] | {"model_type": name}))
        tiny_tokenizer(folder)  # type: ignore[no-untyped-call]
        options = EngineOptions(
            model=folder,
            load_format="dummy",
            kernels="cpu",
            threads=threads,
            max_model_len=2048,
            quantization=quantization,
        )
        engine = build_backend(options).engine
    kernels, model = engine.runner.kernels, engine.runner.model
    assert isinstance(kernels, CpuKernels)
    params = SamplingParams(steps + 1, temperature=1.0, seed=0, ignore_eos=True)
    engine.add(engine.input_processor.prepare(EngineRequest(0, [3 + i % 250 for i in range(prompt_len)], params)))
    times, shared = [], []
    while engine.busy:
        start = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - start)
        shared.append(kernels.shared_work())
    prefill, step = sum(times[:-steps]), statistics.median(times[-steps:])
    barriers, shared_seconds = (last - first for first, last in zip(shared[-steps - 1], shared[-1], strict=True))
    serial = f"{1 - shared_seconds / sum(times[-steps:]):8.1%}{barriers / steps:10.0f}"
    size, limits = bytes_read(model, quantization), measure_limits(kernels)
    peak = limits.peaks.get(kernels.arithmetic.integer if quantization else kernels.arithmetic.bfloat16, math.inf)
    rates = f"{size / step / 1e9:7.1f}{limits.bandwidth / 1e9:7.1f}{size / step / limits.bandwidth:10.0%}"
    rates += f"{prompt_len / prefill:14.0f}{2 * multiply_adds(model) * prompt_len / prefill / peak:10.0%}"
    return f"{name:14}{model.weight_bytes(torch.bfloat16) / 1e9:8.2f}{size / 1e9:9.2f}{step * 1e3:7.1f}{rates}{serial}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt-len", type=int, default=128)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--quantization", choices=["int8"])
    arguments = parser.parse_args()
    print(
        f"{'':14}{'GB':>8}{'GB read':>9}{'ms':>7}{'GB/s':>7}{'limit':>7}{'of limit':>10}{'prefill tok/s':>14}", end=""
    )
    print(f"{'of limit':>10}{'serial':>8}{'barriers':>10}")
    for name in arguments.models:
        print(
            measure(name, arguments.threads, arguments.prompt_len, arguments.steps, arguments.quantization), flush=True
        )


if __name__ == "__main__":
    main()
