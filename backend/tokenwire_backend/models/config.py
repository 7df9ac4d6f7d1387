"""config.json, with transformers' defaults. A setting that may change the output is either used or refused by name.

transformers' config classes accept settings that their models then ignore. So the values are read here, and
`refuse_unread` checks what the architecture left unread.
"""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from tokenwire.errors import SetupError
from tokenwire_backend.layers import AttentionHeads
from tokenwire_backend.weights.formats import read_quantization
from tokenwire_backend.weights.json_config import JsonConfig
from tokenwire_kernels.ops import Activation

T = TypeVar("T")

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_SAME_CONFIG_AS = {"kimi_k2": "deepseek_v3", "mimo": "qwen2"}  # model types that transformers knows by another name
# The text models that a multimodal type can be served with, where its config may name any. The first is the default.
_TEXT_TYPES = {"mistral3": ("mistral", "ministral3"), "idefics3": ("llama",), "kimi_k25": ("deepseek_v3", "kimi_k2")}
_MAX_LAYERS = 1024

# Training tools leave all sorts of notes in config.json. An unread key is refused only if its name suggests that it
# changes the computation, and it is not known to matter only in training or to other runtimes.
_COMPUTATION = re.compile(
    r"att(n|ention)|rope|rotary|alibi|position|window|norm|bias|scal(e|ing|ar)|multiplier|clip|cap(ping)?$|logit|"
    r"expert|moe|router|mlp|ffn|head|layer|embed|residual|(^|_)(act|activation|qkv?|kv)(_|$)|quant|compress|causal"
)
_HARMLESS = re.compile(
    r"^(_|output_|summary_|init|unsloth|gradient_|freeze_|tune_)|drop|loss|jitter|_token_(id|index)$|"
    r"implementation|flash|^(layer_norm_eps|attention_softmax_in_fp32|full_attn_mod|mtp_.*|tie_encoder_decoder)$"
)
# Nearly every config has some of these, which older versions of transformers saved with their defaults.
_BOILERPLATE = re.compile(
    r"^_|_token_(id|index)$|_config$|_penalty$|^(model_type|auto_map|use_cache|pretraining_tp|cache_implementation|"
    r"(max|min)_length|num_beam.*|num_return_sequences|temperature|top_[kp]|typical_p|do_sample|use_bfloat16)$"
)


class ModelConfig(JsonConfig):
    """The settings of a text model. Those that every architecture has are attributes."""

    def __init__(self, values: Mapping[str, Any], source: str, location: Path | None = None) -> None:
        """`location` is the checkpoint, whose other files may say more about how it is quantized."""
        from transformers import CONFIG_MAPPING

        whole = JsonConfig(values, source)
        self.location = location
        self.model_type: str = whole.get("model_type")
        self.architectures = [str(name) for name in whole.items("architectures")]
        config_class = CONFIG_MAPPING[_SAME_CONFIG_AS.get(self.model_type, self.model_type)]
        prefix = ""
        if text_class := config_class.sub_configs.get("text_config"):  # a multimodal model: its text model is served
            text = whole.section("text_config")
            if types := _TEXT_TYPES.get(self.model_type):
                text_type = text.choice("model_type", dict(zip(types, types, strict=True)), types[0])
                text_class = CONFIG_MAPPING[_SAME_CONFIG_AS.get(text_type, text_type)]
            config_class = text_class
            if "text_config" in whole or self.model_type not in ("qwen2_vl", "qwen2_5_vl"):  # which may be flat
                values, prefix = text.values, "text_config."
        defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
        super().__init__(values, source, prefix, defaults=defaults, aliases=config_class.attribute_map)
        self.default_theta = config_class.default_theta

        self.vocab_size = self.count("vocab_size")
        self.hidden_size = self.count("hidden_size")
        # Nemotron-H may only list its layers.
        listed = self.values.get("layers_block_type") or self.values.get("hybrid_override_pattern")
        self.num_layers = self.count("num_hidden_layers", len(listed) if isinstance(listed, list | str) else None)
        if self.num_layers > _MAX_LAYERS:
            self.refuse("num_hidden_layers", f"a model may have at most {_MAX_LAYERS} layers")
        self.max_position_embeddings = self.count("max_position_embeddings")
        self.tie_word_embeddings = whole.flag("tie_word_embeddings", self.flag("tie_word_embeddings"))
        self.heads = self._read_heads()
        self.dtype = torch.float32
        for section in (self, whole):
            for key in ("torch_dtype", "dtype"):
                if key in section:
                    self.dtype = section.choice(key, _DTYPES)
        self.skip("quantization_config", "compression_config")
        self.quantization = read_quantization(location, whole, self)
        if not self.flag("is_causal", True):
            self.refuse("is_causal", "only causal attention is supported")

    def activation(self, key: str) -> Activation:
        return self.choice(key, _ACTIVATIONS)

    def num_experts(self, key: str = "num_local_experts", top_key: str = "num_experts_per_tok") -> tuple[int, int]:
        """How many experts a layer has, and how many of them a token uses."""
        experts, top_k = self.count(key), self.count(top_key)
        if top_k > experts:
            self.refuse(top_key, f"there are only {experts} experts")
        return experts, top_k

    def require(self, key: str, *allowed: object) -> None:
        """For a setting that the architecture supports in only some values. It may be left out."""
        if key in self and self.get(key) not in allowed:
            self.refuse(key, f"only {' or '.join(map(json.dumps, allowed))} is supported")
        self.get(key)

    def layer_kind(self, key: str, index: int, kinds: Collection[object], default: T) -> T:
        """A layer's entry in a list that has one of `kinds` for each layer. `default` is for when it is absent."""
        if not (listed := self.items(key)):
            return default
        if len(listed) != self.num_layers or any(kind not in tuple(kinds) for kind in listed):
            self.refuse(key, f"it must list {' or '.join(map(str, kinds))} for {self.num_layers} layers")
        kind: T = listed[index]
        return kind

    def is_sliding(self, index: int, *, default: bool) -> bool:
        """Whether a layer has a sliding window. `default` is for configs from before `layer_types`."""
        kinds = ("full_attention", "sliding_attention")
        return self.layer_kind("layer_types", index, kinds, kinds[default]) == "sliding_attention"

    def window(self, index: int, *, default: bool = True) -> int:
        """A layer's sliding window in tokens, or 0 if it sees the whole context."""
        size = int(self.optional("sliding_window"))
        return size if self.is_sliding(index, default=default) else 0

    def refuse_unread(self) -> None:
        for key in self.unread():
            if _COMPUTATION.search(key) and not _HARMLESS.search(key):
                self.refuse(key, "tokenwire would ignore that for this architecture. Remove it if it has no effect")

    def unknown_keys(self) -> list[str]:
        """Those that are left unread, though they are no boilerplate and no setting of transformers' own class."""
        known = {*self._defaults, "transformers_version", "architectures"}
        return [key for key in self.unread() if key not in known and not _BOILERPLATE.search(key)]

    def _read_heads(self) -> AttentionHeads:
        num_heads = self.count("num_attention_heads")
        num_kv_heads = self.count("num_key_value_heads", num_heads)
        head_dim = self.count("head_dim", self.hidden_size // num_heads)
        if num_heads % num_kv_heads:
            self.refuse("num_key_value_heads", f"it must divide the {num_heads} attention heads")
        if head_dim % 2:
            raise SetupError(f"{self.source} gives a head size of {head_dim}: it must be even")
        return AttentionHeads(num_heads, num_kv_heads, head_dim)
