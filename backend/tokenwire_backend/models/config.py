"""Reads config.json into a spec. A setting that may shape the output is either used or refused by name.

The file is read directly: importing transformers would cost each rank seconds, and its classes accept
settings that they then ignore.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from tokenwire._common.checkpoint import read_json
from tokenwire.errors import SetupError
from tokenwire_backend.models.families import FAMILIES
from tokenwire_backend.models.settings import Settings
from tokenwire_backend.models.spec import ModelSpec

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

# Training tools leave all sorts of notes in config.json. An unread key is refused if its name speaks
# of the computation, unless it is known to matter only in training or to other runtimes.
_COMPUTATION = re.compile(
    r"att(n|ention)|rope|rotary|alibi|position|window|norm|bias|scal(e|ing|ar)|multiplier|clip|cap(ping)?$|logit|"
    r"expert|moe|router|mlp|ffn|head|layer|embed|residual|(^|_)(act|activation|qkv?|kv)(_|$)|quant|compress|causal"
)
_HARMLESS = re.compile(
    r"^(_|output_|summary_|init|unsloth|gradient_|freeze_|tune_)|drop|loss|jitter|_token_(id|index)$|"
    r"implementation|flash|^(layer_norm_eps|attention_softmax_in_fp32|full_attn_mod)$"
)


def read_spec(folder: Path) -> ModelSpec:
    """Needs no weights."""
    path = folder / "config.json"
    if not path.exists():
        hint = (
            "it is a LoRA adapter, so serve its base model with --lora-modules NAME=PATH"
            if (folder / "adapter_config.json").exists()
            else "name a folder that holds a Hugging Face checkpoint"
        )
        raise SetupError(f"{folder} has no config.json: {hint}")
    config = outer = Settings(read_json(path), str(path))
    family = _family(config, path)
    if "quantization_config" in config:
        config.refuse(
            "quantization_config", "quantized checkpoints cannot be loaded. Serve the original with --quantization int8"
        )
    if outer.get("model_type") == "gemma3":  # text and vision, of which the text model is served
        config = outer.section("text_config")
    spec = family(config)
    for settings in (config, outer):
        for key in ("torch_dtype", "dtype"):
            if key in settings:
                spec = replace(spec, dtype=settings.choice(key, "", _DTYPES))
    if outer is not config:
        spec = replace(spec, tied_head=outer.flag("tie_word_embeddings", spec.tied_head))

    if not config.flag("is_causal", True):
        config.refuse("is_causal", "only causal attention is supported")
    for key in config.unread():
        if _COMPUTATION.search(key) and not _HARMLESS.search(key):
            config.refuse(key, "tokenwire would ignore that for this architecture. Remove it if it has no effect")
    if spec.num_heads % spec.num_kv_heads:
        config.refuse("num_key_value_heads", f"it must divide the {spec.num_heads} attention heads")
    if spec.head_dim % 2:
        raise SetupError(f"{path} gives a head size of {spec.head_dim}: it must be even")
    return spec


def _family(config: Settings, path: Path) -> Callable[[Settings], ModelSpec]:
    kind, architectures = str(config.get("model_type", "")), [str(each) for each in config.items("architectures")]
    stem = kind.removesuffix("_text").replace("_", "")
    decoder = re.compile(rf"{re.escape(stem)}(ForCausalLM|LMHeadModel|(Text)?Model|ForConditionalGeneration)", re.I)
    if kind not in FAMILIES or (architectures and not any(map(decoder.fullmatch, architectures))):
        raise SetupError(
            f"{path} describes {', '.join(architectures) or 'a model'} (model_type {kind!r}), which is not supported. "
            f"The supported decoders have the model types {', '.join(FAMILIES)}"
        )
    return FAMILIES[kind]
