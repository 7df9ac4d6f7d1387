"""config.json, with transformers' defaults. A setting that may change the output is either used or refused by name.

transformers' config classes accept settings that their models then ignore. So the values are read here, and
`refuse_unread` checks what the architecture left unread.
"""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tokenwire.errors import SetupError
from tokenwire_backend.layers import AttentionHeads
from tokenwire_backend.weights.formats import read_quantization
from tokenwire_backend.weights.json_config import JsonConfig
from tokenwire_kernels.ops import Activation

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

# Training tools leave all sorts of notes in config.json. An unread key is refused only if its name suggests that it
# changes the computation, and it is not known to matter only in training or to other runtimes.
_COMPUTATION = re.compile(
    r"att(n|ention)|rope|rotary|alibi|position|window|norm|bias|scal(e|ing|ar)|multiplier|clip|cap(ping)?$|logit|"
    r"expert|moe|router|mlp|ffn|head|layer|embed|residual|(^|_)(act|activation|qkv?|kv)(_|$)|quant|compress|causal"
)
_HARMLESS = re.compile(
    r"^(_|output_|summary_|init|unsloth|gradient_|freeze_|tune_)|drop|loss|jitter|_token_(id|index)$|"
    r"implementation|flash|^(layer_norm_eps|attention_softmax_in_fp32|full_attn_mod)$"
)


class ModelConfig(JsonConfig):
    """The settings of a text model. Those that every architecture has are attributes."""

    def __init__(self, values: Mapping[str, Any], source: str, location: Path | None = None) -> None:
        """`location` is the checkpoint, whose other files may say more about how it is quantized."""
        from transformers import CONFIG_MAPPING

        whole = JsonConfig(values, source)
        self.model_type: str = whole.get("model_type")
        self.architectures = [str(name) for name in whole.items("architectures")]
        config_class = CONFIG_MAPPING[self.model_type]
        if text_class := config_class.sub_configs.get("text_config"):  # a multimodal model: its text model is served
            whole.section("text_config")
            config_class, values, prefix = text_class, whole.get("text_config", {}), "text_config."
        else:
            prefix = ""
        defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
        super().__init__(values, source, prefix, defaults=defaults, aliases=config_class.attribute_map)
        self.default_theta = config_class.default_theta

        self.vocab_size = self.count("vocab_size")
        self.hidden_size = self.count("hidden_size")
        self.num_layers = self.count("num_hidden_layers")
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

    def num_experts(self) -> tuple[int, int]:
        """How many experts a layer has, and how many of them a token uses."""
        experts, top_k = self.count("num_local_experts"), self.count("num_experts_per_tok")
        if top_k > experts:
            self.refuse("num_experts_per_tok", f"there are only {experts} experts")
        return experts, top_k

    def is_sliding(self, index: int, *, default: bool) -> bool:
        """Whether a layer has a sliding window. `default` is for configs from before `layer_types`."""
        if "layer_types" not in self:
            return default
        kinds, known = self.items("layer_types"), ("full_attention", "sliding_attention")
        if len(kinds) != self.num_layers or any(kind not in known for kind in kinds):
            self.refuse("layer_types", f"it must list {' or '.join(known)} for {self.num_layers} layers")
        return bool(kinds[index] == "sliding_attention")

    def window(self, index: int, *, default: bool = True) -> int:
        """A layer's sliding window in tokens, or 0 if it sees the whole context."""
        size = int(self.optional("sliding_window"))
        return size if self.is_sliding(index, default=default) else 0

    def refuse_unread(self) -> None:
        for key in self.unread():
            if _COMPUTATION.search(key) and not _HARMLESS.search(key):
                self.refuse(key, "tokenwire would ignore that for this architecture. Remove it if it has no effect")

    def _read_heads(self) -> AttentionHeads:
        num_heads = self.count("num_attention_heads")
        num_kv_heads = self.count("num_key_value_heads", num_heads)
        head_dim = self.count("head_dim", self.hidden_size // num_heads)
        if num_heads % num_kv_heads:
            self.refuse("num_key_value_heads", f"it must divide the {num_heads} attention heads")
        if head_dim % 2:
            raise SetupError(f"{self.source} gives a head size of {head_dim}: it must be even")
        return AttentionHeads(num_heads, num_kv_heads, head_dim)
