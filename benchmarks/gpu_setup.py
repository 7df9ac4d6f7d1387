"""The shapes and the engines of benchmarks/gpu.py."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenwire_backend.build import assemble_engine
from tokenwire_backend.engine.adapter_registry import AdapterRegistry
from tokenwire_backend.engine.input_processor import InputProcessor
from tokenwire_backend.engine.loop import Engine
from tokenwire_backend.models import ModelConfig, PoolingConfig, read_config
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.parallel import TensorParallelGroup
from tokenwire_backend.runtime.device import CudaDevice, Device, MemoryInfo
from tokenwire_backend.runtime.worker import start_worker
from tokenwire_backend.sampling.grammar import GrammarCompiler
from tokenwire_backend.sampling.setup import SamplingSetup


def config(kind: str, layers: int, size: int, inner: int, heads: tuple[int, int, int], vocab: int) -> dict[str, Any]:
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": size,
        "intermediate_size": inner,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
        "vocab_size": vocab,
        "max_position_embeddings": 65536,
    }


@dataclass(frozen=True)
class Shape:
    settings: dict[str, Any]
    weight_bits: float = 16  # in the layers
    every_case: bool = False  # also a long context, a cached prefix and arrivals


def _quantized(settings: dict[str, Any], method: str, **details: Any) -> dict[str, Any]:
    return settings | {"quantization_config": {"quant_method": method, **details}}


_LLAMA = config("llama", 32, 4096, 14336, (32, 8, 128), 128256) | {"architectures": ["LlamaForCausalLM"]}
_QUARTER = _LLAMA | {"num_hidden_layers": 8}  # loads four times as fast, and runs the same kernels
_QWEN = config("qwen3", 28, 1024, 3072, (16, 8, 128), 151936) | {"tie_word_embeddings": True}
_EXPERTS = config("qwen3_moe", 6, 2048, 6144, (32, 4, 128), 151936)
_EXPERTS |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_TINY = config("llama", 1, 32, 48, (2, 1, 16), 300) | {"architectures": ["LlamaForCausalLM"]}
_TINY_EXPERTS = _TINY | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
_TINY_EXPERTS |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
_CARD_SHAPES = {
    "Llama-3-8B": Shape(_LLAMA, every_case=True),
    "Qwen3-0.6B": Shape(_QWEN | {"architectures": ["Qwen3ForCausalLM"]}, every_case=True),
    "8 layers of Llama-3-8B in FP8": Shape(_quantized(_QUARTER, "fp8"), 8),
    "8 layers of Llama-3-8B in block FP8": Shape(_quantized(_QUARTER, "fp8", weight_block_size=[128, 128]), 8),
    "8 layers of Llama-3-8B in AWQ": Shape(_quantized(_QUARTER, "awq", bits=4, group_size=128), 4),
    "6 layers of Qwen3-30B-A3B": Shape(_EXPERTS | {"architectures": ["Qwen3MoeForCausalLM"]}),
}
_SMOKE_SHAPES = {
    "tiny": Shape(_TINY, every_case=True),
    "tiny experts in AWQ": Shape(_quantized(_TINY_EXPERTS, "awq", bits=4, group_size=32), 4),
}
SHAPES = _CARD_SHAPES | _SMOKE_SHAPES


def timed_models(smoke: bool) -> list[tuple[str, str]]:
    """Shapes and their modes. The targets are for the first shape."""
    first, *others = _SMOKE_SHAPES if smoke else _CARD_SHAPES
    return [(first, "default"), (first, "deterministic"), *((shape, "default") for shape in others)]


class _Host(Device):
    def memory(self) -> MemoryInfo:
        """Without psutil."""
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return MemoryInfo(total, total)


def open_device(smoke: bool) -> Device:
    return _Host() if smoke else CudaDevice(0)


def make_engine(settings: dict[str, Any] | Path, smoke: bool, **flags: Any) -> Engine:
    """Starts as a server does, self-checks included, on a checkpoint or on random weights for these settings.

    The kernels are named, so nothing may fall back.
    """
    flags.setdefault("dtype", "float32" if smoke else "bfloat16")
    options = EngineOptions(kernels="triton", **flags)
    folder = settings if isinstance(settings, Path) else None
    model_config = read_config(settings) if isinstance(settings, Path) else ModelConfig(settings, "the benchmark")
    worker = start_worker(options, model_config, folder, open_device(smoke), TensorParallelGroup())
    input_processor = InputProcessor(
        vocab_size=model_config.vocab_size,
        max_model_len=worker.max_model_len,
        eos_token_ids=frozenset(),
        adapters=AdapterRegistry(),
        tasks=worker.runner.model.tasks,
        pooling=PoolingConfig(),
        sampling=SamplingSetup(GrammarCompiler("", model_config.vocab_size, ())),
    )
    return assemble_engine(options, worker, input_processor)
