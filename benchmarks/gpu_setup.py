"""The shapes and the engines of benchmarks/gpu.py."""

import os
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
        "max_position_embeddings": 8192,
    }


SHAPES = {
    "Llama-3-8B": config("llama", 32, 4096, 14336, (32, 8, 128), 128256) | {"architectures": ["LlamaForCausalLM"]},
    "Qwen3-0.6B": config("qwen3", 28, 1024, 3072, (16, 8, 128), 151936)
    | {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True},
}
SMOKE_SHAPES = {"tiny": config("llama", 1, 32, 48, (2, 1, 16), 100) | {"architectures": ["LlamaForCausalLM"]}}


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
    options = EngineOptions(kernels="triton", dtype="float32" if smoke else "bfloat16", **flags)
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
