"""What a model computes, and what its checkpoint calls its tensors. Fields name features, never families."""

from dataclasses import dataclass

import torch

from tokenwire_backend.models.rope import Rope
from tokenwire_kernels.ops import Activation


@dataclass(frozen=True)
class Names:
    """The weight map: module names without a wrapper's prefix such as `model.`. The defaults are Llama's.

    `qkv` and `up` list one module for each part, or one that holds the parts one after another.
    """

    embedding: str = "embed_tokens"
    position_embedding: str = ""
    final_norm: str = "norm"
    head: str = "lm_head"
    layers: str = "layers"
    # Inside a layer. An empty name means that the model has no such module.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    q_norm: str = "self_attn.q_norm"
    k_norm: str = "self_attn.k_norm"
    out: str = "self_attn.o_proj"
    attention_out_norm: str = ""
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    mlp_out_norm: str = ""
    mixture: str = "mlp"  # holds `gate` and `experts`
    expert: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    transposed: bool = False  # a layer's matrices are stored [in, out]


@dataclass(frozen=True)
class LayerSpec:
    attention_scale: float
    rope: Rope | None
    window: int = 0  # 0 is no limit
    sparse: bool = False  # a mixture of experts in place of the MLP


@dataclass(frozen=True)
class ModelSpec:
    dtype: torch.dtype  # the checkpoint's
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    activation: Activation
    tied_head: bool
    names: Names = Names()
    gated: bool = True
    layer_norm: bool = False  # centred and with a bias, in place of RMSNorm
    norm_offset: float = 0.0  # added to every norm's weight
    qk_norm: bool = False
    sandwich_norms: bool = False  # attention and the MLP norm their outputs too
    learned_positions: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    attention_cap: float = 0.0
    logit_cap: float = 0.0
    experts: int = 0
    experts_per_token: int = 0
    expert_size: int = 0
    normalize_experts: bool = False

    @property
    def num_layers(self) -> int:
        return len(self.layers)
