"""Chooses how a model runs: natively, by its file in `registry`, or through the transformers fallback."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenwire._common.checkpoint import read_config_json
from tokenwire._common.gguf.finding import is_gguf
from tokenwire.errors import SetupError
from tokenwire_backend.cache.spec import CPU_PAGE_TOKENS
from tokenwire_backend.models import registry
from tokenwire_backend.models.base import CausalLM
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.models.fallback import TransformersConfig, TransformersModel
from tokenwire_backend.models.overrides import override_config
from tokenwire_backend.options import EngineOptions, ModelImpl


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None, impl: ModelImpl = "auto") -> ModelConfig:
    """Reads config.json, and refuses a model or a setting that cannot be served. It needs no weights.

    `auto` goes by the model type alone. A setting that a native model refuses is often one that transformers would
    ignore, so it never leads to the fallback.
    """
    if impl == "transformers" and is_gguf(folder):
        raise SetupError("--model-impl transformers reads only safetensors: leave it out for a GGUF model")
    path = folder / "config.json"
    if impl == "native" or not path.is_file():
        return registry.read_config(folder, overrides)
    values, source = read_config_json(folder), str(path)
    if overrides:
        values, source = override_config(values, overrides), f"{path} with --hf-overrides"
    if impl == "auto" and str(values.get("model_type")) in registry.ARCHITECTURES:
        return registry.read_config(folder, overrides)
    return TransformersConfig(values, source, folder)


def build_model(config: ModelConfig, rank: int = 0, num_ranks: int = 1) -> CausalLM:
    """One rank's layers, with no weights yet."""
    if isinstance(config, TransformersConfig):
        return TransformersModel(config)
    return registry.build_model(config, rank, num_ranks)


def build_share(config: ModelConfig, options: EngineOptions, stage: int, rank: int) -> CausalLM:
    """The layers of one rank of one stage, in the layout that the flags ask for."""
    ranks, stages = options.tensor_parallel_size, options.pipeline_parallel_size
    if isinstance(config, TransformersConfig):
        model: CausalLM = TransformersModel(config)
    else:
        model = registry.build_model(config, rank, ranks, whole_experts=options.enable_expert_parallel)
    model.may_mix_shapes = options.block_size >= CPU_PAGE_TOKENS
    if stages > 1:
        model.keep_stage(stage, stages)
    return model
