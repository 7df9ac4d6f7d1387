"""The shapes and the engines of benchmarks/gpu.py."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tokenwire_backend import models
from tokenwire_backend.build import assemble_engine, build_rank
from tokenwire_backend.device import CudaDevice, Device, Memory
from tokenwire_backend.engine import Engine
from tokenwire_backend.intake import Intake
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.parallel import Group
from tokenwire_backend.sampling.grammar import GrammarCompiler
from tokenwire_kernels.ops import Kernels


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
    def memory(self) -> Memory:
        """Without psutil."""
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return Memory(total, total)


def open_device(smoke: bool) -> Device:
    return _Host() if smoke else CudaDevice(0)


def spec_of(settings: dict[str, Any]) -> models.ModelSpec:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        return models.read_spec(Path(folder))


def make_engine(spec: models.ModelSpec, load: Callable[..., models.Decoder], smoke: bool, **settings: Any) -> Engine:
    """Starts as a server does, self-checks included. The kernels are named, so nothing may fall back."""
    options = EngineOptions(kernels="triton", dtype="float32" if smoke else "bfloat16", **settings)
    group = Group()

    def decoder(kernels: Kernels, dtype: torch.dtype, max_tokens: int, context: int) -> models.Decoder:
        return load(spec, kernels, group, dtype=dtype, max_tokens=max_tokens, max_model_len=context)

    rank = build_rank(options, spec, open_device(smoke), group, decoder)
    intake = Intake(
        vocab_size=spec.vocab_size,
        max_model_len=rank.max_model_len,
        eos_token_ids=frozenset(),
        adapters=(),
        pooling=models.Pooling(),
        can_generate=True,
        grammars=GrammarCompiler("", spec.vocab_size, ()),
        custom={},
    )
    return assemble_engine(options, rank, intake)
