"""config.json as transformers reads it, and all that the fallback refuses before it sees a weight."""

import dataclasses
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch

from tokenwire.errors import SetupError
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.models.fallback.conversion import NameConversion
from tokenwire_backend.models.fallback.module import Unsupported, empty_module
from tokenwire_backend.models.fallback.probe import probe
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.weights.formats import read_quantization
from tokenwire_backend.weights.json_config import JsonConfig

_MAX_LAYERS = 1024
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_ATTENTION_LAYERS = ("full_attention", "sliding_attention")
# These change what transformers generates, though not a plain forward pass, so the probe cannot see them.
_REFUSED_SETTINGS = {"prefix_lm": True, "use_bidirectional_attention": True, "recurrent_kv_cache_mode": "last_loop"}
# These name code to import or download, or are for our own loader.
_WITHHELD = re.compile(r"auto_map|.*_implementation(_internal)?|(quantization|compression)_config|configuration_files")
_DECODER_CLASS = re.compile(r"(\w+?)(ForCausalLM|LMHeadModel|Model|ForConditionalGeneration)")
_LEGACY_KEYS = ("rope_scaling", "rope_theta", "partial_rotary_factor", "torch_dtype")


class TransformersConfig(ModelConfig):
    """The attributes that the runtime reads come from a probe of the module, since each family has its own keys."""

    def __init__(self, values: Mapping[str, Any], source: str, location: Path) -> None:
        JsonConfig.__init__(self, values, source)
        self.model_type = str(self.get("model_type", ""))
        self.architectures = [str(name) for name in self.items("architectures")]
        self.notes: list[str] = []
        sections = [self.section("text_config"), self]
        self.dtype = torch.float32
        for section in sections:
            for key in ("torch_dtype", "dtype"):
                if key in section:
                    self.dtype = section.choice(key, _DTYPES)
        self.quantization = read_quantization(location, *reversed(sections))
        try:
            self._examine_module()
        except Unsupported as error:
            self._refuse_model(str(error))
        except Exception as error:  # a module can fail in any way on a config that it was not written for
            detail = " ".join(str(error).split())[:300]
            self._refuse_model(f"transformers could not build and run it ({type(error).__name__}: {detail})")

    def check_options(self, options: EngineOptions) -> None:
        refused = {
            "--tensor-parallel-size above 1": options.tensor_parallel_size > 1,
            "--pipeline-parallel-size above 1": options.pipeline_parallel_size > 1,
            "--lora-modules": options.lora_modules,
            "--enable-lora": options.enable_lora,
            "--max-loras": options.max_loras,
            "--max-lora-rank": options.max_lora_rank,
            "--deterministic": options.deterministic,
        }
        if flags := [flag for flag, given in refused.items() if given]:
            raise SetupError(
                f"{self.module_class.__name__} runs through the transformers fallback, which does not support "
                f"{' or '.join(flags)}"
            )

    def _examine_module(self) -> None:
        import transformers

        self.module_class = self._find_class()
        self.hf_config = _parse(self.values)
        text = self.hf_config.get_text_config(decoder=True)
        if text is not self.hf_config and "text_config" not in self and "hidden_size" in self:
            self._check_flat_config()
        self._check_layers(text)
        self.max_position_embeddings = self._read_context(text)
        module = empty_module(self.module_class, self.hf_config)
        self.conversion = NameConversion(module)
        self.anatomy = probe(module, text.vocab_size, self.max_position_embeddings)
        if self.quantization.layouts:
            self.conversion.check_quantized()
            if any(stack.transposed for stack in self.anatomy.experts.values()):
                raise Unsupported("it is quantized, and holds its experts transposed")
        self.vocab_size, self.hidden_size = self.anatomy.vocab_size, self.anatomy.hidden_size
        self.num_layers = text.num_hidden_layers
        self.heads = self.anatomy.attention[0].heads
        for config in (self.hf_config, text):
            self.skip(*(field.name for field in dataclasses.fields(config)), *config.attribute_map, *_LEGACY_KEYS)
        self.notes.insert(
            0,
            f"{self.module_class.__name__} runs through transformers {transformers.__version__}, on the paged cache. "
            "Promises 1, 4, 5 and 6 hold. Promise 2 holds but for LoRA, tensor parallelism and weight updates. "
            "Promise 3 is not guaranteed: torch's ops between our kernels may round by the batch",
        )
        if "auto_map" in self:
            self.notes.append("The code that the checkpoint brings is not run: transformers' own class runs instead")

    def _find_class(self) -> Any:
        import transformers

        if self.model_type not in transformers.CONFIG_MAPPING:
            needs_code = ", and tokenwire runs no code from a checkpoint" if "auto_map" in self else ""
            raise Unsupported(f"transformers {transformers.__version__} does not know that model_type{needs_code}")
        config_class = transformers.CONFIG_MAPPING[self.model_type]
        tables = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
        if "text_config" in config_class.sub_configs:
            tables.reverse()
        module_class = next((table[config_class] for table in tables if config_class in table), None)
        if module_class is None:
            raise Unsupported("it is not a decoder that generates text")

        def is_same_decoder(name: str) -> bool:
            if not (match := _DECODER_CLASS.fullmatch(name)):
                return name == str(module_class.__name__)
            same_file = getattr(getattr(transformers, name, None), "__module__", None) == module_class.__module__
            return same_file or match[1].lower() == self.model_type.replace("_", "").replace("-", "")

        if self.architectures and not any(map(is_same_decoder, self.architectures)):
            raise Unsupported(f"the decoder of that model_type is {module_class.__name__}")
        return module_class

    def _check_flat_config(self) -> None:
        """Only some multimodal models take their text model's settings from the top level."""
        marker = 1_234_567
        if _parse({**self.values, "vocab_size": marker}).get_text_config(decoder=True).vocab_size != marker:
            raise Unsupported("it has no text_config, so transformers would ignore its sizes and use defaults")

    def _check_layers(self, text: Any) -> None:
        if self.hf_config.is_encoder_decoder or getattr(text, "add_cross_attention", False):
            raise Unsupported("it is an encoder-decoder")
        kinds = getattr(text, "layer_types", None) or ()
        if others := sorted({str(kind) for kind in kinds if kind not in _ATTENTION_LAYERS}):
            raise Unsupported(f"it has {' and '.join(others)} layers, and only full or sliding attention is paged")
        if self.model_type in ("bloom", "mpt") or any(value and "alibi" in key for key, value in vars(text).items()):
            raise Unsupported("it uses ALiBi")
        for key, value in _REFUSED_SETTINGS.items():
            if getattr(text, key, None) == value:
                raise Unsupported(f"with {key} set to {json.dumps(value)}, it does not attend as a causal decoder does")
        if not 0 < text.num_hidden_layers <= _MAX_LAYERS:
            raise Unsupported(f"it has {text.num_hidden_layers} layers, and may have from 1 to {_MAX_LAYERS}")

    def _read_context(self, text: Any) -> int:
        positions = getattr(text, "max_position_embeddings", None)
        if not isinstance(positions, int) or positions < 2:
            raise Unsupported("it has no max_position_embeddings of at least 2")
        rope = getattr(text, "rope_parameters", None) or {}
        ropes = [each for each in (rope, *rope.values()) if isinstance(each, dict)]  # one for all layers, or by type
        if rope.get("rope_type") == "yarn" and rope.get("factor"):
            positions = max(positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
        for each in ropes:
            # transformers switches its frequencies when any sequence in a batch passes this length.
            if each.get("rope_type") == "longrope" and each["original_max_position_embeddings"] < positions:
                positions = each["original_max_position_embeddings"]
                self.notes.append(f"The context is {positions} tokens: the fallback uses only LongRoPE's short factors")
        return int(positions)

    def _refuse_model(self, reason: str) -> NoReturn:
        name = ", ".join(self.architectures) or "a model"
        raise SetupError(
            f"{self.source} describes {name} (model_type {self.model_type!r}), which is not supported by the "
            f"transformers fallback: {reason}"
        ) from None


def _parse(values: Mapping[str, Any]) -> Any:
    """Goes through a file, because only `from_pretrained` applies all of transformers' rules for older configs."""
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_without_code(values)))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def _without_code(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = ((key, value) for key, value in values.items() if not _WITHHELD.fullmatch(key))
    return {key: _without_code(value) if isinstance(value, dict) else value for key, value in kept}
