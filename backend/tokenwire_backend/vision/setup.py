"""Decides whether a model's images are read, and loads what that takes."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from tokenwire._common.checkpoint import read_config_json
from tokenwire.errors import SetupError
from tokenwire_backend.engine.prompt_images import ImageTraits
from tokenwire_backend.models import ModelConfig
from tokenwire_backend.models.fallback import TransformersConfig
from tokenwire_backend.models.overrides import override_config
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.runtime.device import Device
from tokenwire_backend.vision.families import FAMILIES, ImageProcessor
from tokenwire_backend.vision.tower import VisionTower
from tokenwire_backend.weights.json_config import JsonConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vision:
    processor: ImageProcessor
    tower: VisionTower
    traits: ImageTraits


def why_no_images(options: EngineOptions, config: ModelConfig, folder: Path) -> str | None:
    """None if images are read. Empty where there is nothing to tell."""
    if options.language_model_only or "vision_config" not in read_config_json(folder):
        return ""
    if config.model_type not in FAMILIES or isinstance(config, TransformersConfig):
        return f"Only text is read. Images need the native implementation of {', '.join(FAMILIES)}"
    if not any((folder / name).exists() for name in ("preprocessor_config.json", "processor_config.json")):
        return "Only text is read, since the checkpoint has no preprocessor_config.json"
    return None


def mutual_tokens(options: EngineOptions, folder: Path) -> int:
    """As in `ImageTraits`. Every rank needs it, to leave room in a step."""
    config = JsonConfig(override_config(read_config_json(folder), options.hf_overrides or {}), "config.json")
    return config.count("mm_tokens_per_image", 256) if config.get("model_type") == "gemma3" else 0


def load_vision(
    options: EngineOptions, folder: Path, weights: Path | None, dtype: torch.dtype, device: Device
) -> Vision | None:
    """A tower that cannot be loaded leaves a model that reads text, unless a flag was about images."""
    from transformers import CONFIG_MAPPING

    log.info("Loading the vision tower")
    values = override_config(read_config_json(folder), options.hf_overrides or {})
    values.pop("quantization_config", None)
    try:
        config = CONFIG_MAPPING[values["model_type"]].from_dict(values)
        processor = FAMILIES[config.model_type](folder, config, options.mm_processor_kwargs or {})
        # Few processors multiply 16-bit floats quickly.
        tower = VisionTower(config, weights, torch.float32 if device.kind == "cpu" else dtype, device.torch)
    except Exception as error:  # transformers raises many kinds
        problem = f"cannot load the image processor or the vision tower: {' '.join(str(error).split())[:300]}"
        if options.mm_processor_kwargs:
            raise SetupError(problem) from None
        log.warning("Only text is read, since tokenwire %s", problem)
        return None
    if unused := ", ".join(processor.unused_settings):
        raise SetupError(f"--mm-processor-kwargs sets {unused}, which the image processor does not have")
    return Vision(processor, tower, ImageTraits(config.image_token_id, mutual_tokens(options, folder)))
