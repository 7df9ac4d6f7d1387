"""What is decided, or refused, from a model's config and the flags alone. No weights are downloaded for it."""

from dataclasses import dataclass
from pathlib import Path

from tokenwire._common.checkpoint import locate, read_config_json
from tokenwire.errors import SetupError
from tokenwire_backend.layers import Experts
from tokenwire_backend.models import (
    CausalLM,
    ModelConfig,
    PoolingConfig,
    build_model,
    build_share,
    read_config,
    read_pooling,
)
from tokenwire_backend.models.fallback import TransformersConfig
from tokenwire_backend.models.pooling import check_dense_sizes, pooling_notes
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.speculation.draft_setup import read_draft_config
from tokenwire_backend.vision.setup import why_no_images
from tokenwire_backend.weights.adapters import LoraAdapter, read_adapters
from tokenwire_backend.weights.formats import check_quantization_flag
from tokenwire_backend.weights.safetensors_files import first_few


@dataclass(frozen=True)
class ModelPlan:
    """All that is known of a model before its tokenizer and weights are read."""

    folder: Path
    config: ModelConfig
    adapters: list[LoraAdapter]
    pooling: PoolingConfig
    draft_config: ModelConfig | None
    reads_images: bool
    notes: list[str]


def plan_model(options: EngineOptions) -> ModelPlan:
    """Refuses a model or flags that no machine could serve. `tokenwire inspect` calls this too."""
    folder = locate(options.model, options.revision)
    config = read_config(folder, options.hf_overrides, options.model_impl)
    check_options(options, config)
    model = build_model(config)
    adapters = read_adapters(options.lora_modules, model.weight_map)
    for adapter in adapters:
        if options.max_lora_rank and adapter.rank > options.max_lora_rank:
            raise SetupError(f"the adapter {adapter.name!r} has rank {adapter.rank}: raise --max-lora-rank")
    pooling = _plan_pooling(options, model, folder)
    draft_config = read_draft_config(options)
    notes = [note for each in (config, draft_config) if isinstance(each, TransformersConfig) for note in each.notes]
    if no_images := why_no_images(options, config, folder):
        notes.append(no_images)
    notes += pooling_notes(folder) + _unused_overrides(options, config, folder)
    notes += _unread_keys(options, config) + _layout_notes(options, model)
    return ModelPlan(folder, config, adapters, pooling, draft_config, no_images is None, notes)


def check_options(options: EngineOptions, config: ModelConfig) -> None:
    """Refuses flags that are wrong in themselves, or for this model."""
    if options.block_size & (options.block_size - 1):
        raise SetupError(f"--block-size must be a power of two, not {options.block_size}")
    if isinstance(config, TransformersConfig):
        config.check_options(options)
    check_quantization_flag(options.quantization, config.quantization)
    positions = build_share(config, options, 0, 0).max_positions
    if (options.max_model_len or 0) > positions:
        raise SetupError(
            f"--max-model-len {options.max_model_len} is more than the model's {positions} positions: lower it, "
            "or give the RoPE scaling that the model's card names with --hf-overrides"
        )


def _layout_notes(options: EngineOptions, model: CausalLM) -> list[str]:
    if not options.enable_expert_parallel:
        return []
    if options.tensor_parallel_size == 1:
        return ["--enable-expert-parallel has no effect with --tensor-parallel-size 1: one rank holds every expert"]
    return [] if model.find(Experts) else ["--enable-expert-parallel has no effect: this model has no experts"]


def _plan_pooling(options: EngineOptions, model: CausalLM, folder: Path) -> PoolingConfig:
    if model.classifier and options.pooler_config:
        raise SetupError("--pooler-config is for embeddings. A classifier pools as it was trained to")
    if model.classifier:
        return PoolingConfig(model.classifier.pooling, normalize=False)
    pooling = read_pooling(folder, options.pooler_config, "cls" if model.is_encoder else "last")
    check_dense_sizes(pooling, model.config.hidden_size)
    return pooling


def _unused_overrides(options: EngineOptions, config: ModelConfig, folder: Path) -> list[str]:
    """A note for each key that neither the file nor the architecture has, which is likely a misspelling."""
    if not options.hf_overrides:
        return []
    known = {*read_config_json(folder), "architectures", "eos_token_id"}
    unused = [key for key in config.unread() if key in options.hf_overrides and key not in known]
    return [f"--hf-overrides sets {key}, which this architecture does not read" for key in unused]


def _unread_keys(options: EngineOptions, config: ModelConfig) -> list[str]:
    """Those that look as if they changed the computation have been refused already."""
    if isinstance(config, TransformersConfig):
        return []
    keys = [key for key in config.unknown_keys() if key not in (options.hf_overrides or {})]
    return [f"config.json sets {first_few(keys)}, which this architecture does not read"] if keys else []
