"""DeepSeek V2, V3 and V3.2, and Kimi K2: latent attention, and many small experts beside a shared one.

V3 routes by sigmoid scores where V2 takes a softmax. V3.2 adds an indexer, so that a token attends to a few positions.
"""

import math
from collections.abc import Mapping
from typing import ClassVar

from tokenwire_backend.layers import (
    MLP,
    Experts,
    LatentAttention,
    LatentHeads,
    Layer,
    MixtureOfExperts,
    RotaryEmbedding,
    Router,
    Scope,
    SparseIndexer,
)
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.models.llama import Llama
from tokenwire_backend.models.rope import read_rope, rope_section
from tokenwire_backend.models.routing import read_groups, read_sigmoid_router
from tokenwire_kernels.ops import RoutingParams

_MAX_SELECTED = 1 << 16


class DeepseekV3(Llama):
    renames: ClassVar[Mapping[str, str]] = {r"^blocks\.": "layers."}  # as transformers 5 saves Kimi K2.5

    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        super().__init__(config, scope)
        # The layers that predict further tokens are stored after the model's own.
        for extra in range(min(config.count("num_nextn_predict_layers", 1, low=0), config.num_layers)):
            self.unused_tensors += rf"|^layers\.{config.num_layers + extra}\."

    def build_attention(self, scope: Scope, index: int) -> Layer:
        return self.build_latent_attention(scope)

    def build_latent_attention(self, scope: Scope, top_k: int = 0, indexer: SparseIndexer | None = None) -> Layer:
        config = self.config
        heads = LatentHeads(
            num_heads=config.heads.num_heads,
            query_rank=config.count("q_lora_rank") if config.optional("q_lora_rank") else 0,
            latent_dim=config.count("kv_lora_rank"),
            plain_dim=config.count("qk_nope_head_dim"),
            rope_dim=config.count("qk_rope_head_dim"),
            value_dim=config.count("v_head_dim"),
        )
        config.require("qk_head_dim", heads.plain_dim + heads.rope_dim)
        config.require("num_key_value_heads", heads.num_heads)
        return LatentAttention(
            scope,
            config.hidden_size,
            heads,
            rope=self.rope,
            rope_interleaved=config.flag("rope_interleave", True),
            scale=(heads.plain_dim + heads.rope_dim) ** -0.5 * _yarn_gain(config) ** 2,
            bias=config.flag("attention_bias"),
            top_k=top_k,
            indexer=indexer,
        )

    def build_mlp(self, layer_scope: Scope, index: int) -> Layer:
        config, scope, size = self.config, layer_scope / "mlp", self.config.hidden_size
        config.require("moe_layer_freq", 1)
        router, activation = self.build_router(scope / "gate"), config.activation("hidden_act")
        inner, shared = config.count("moe_intermediate_size"), None
        if count := config.count("n_shared_experts", low=0):
            names, bias = ("gate_proj", "up_proj"), config.flag("mlp_bias")
            shared = MLP(
                scope / "shared_experts", size, count * inner, activation, up=names, down="down_proj", bias=bias
            )
        kinds = ("dense", "sparse")
        default = kinds[index >= config.count("first_k_dense_replace", 1, low=0)]
        if config.layer_kind("mlp_layer_types", index, kinds, default) == "dense":
            return super().build_mlp(layer_scope, index)
        return MixtureOfExperts(router, Experts(scope / "experts", size, inner, activation, router.num_experts), shared)

    def build_router(self, scope: Scope) -> Router:
        return read_sigmoid_router(self.config, scope)

    def build_rope(self) -> RotaryEmbedding:
        if (size := self.config.count("qk_rope_head_dim")) % 2:
            self.config.refuse("qk_rope_head_dim", "it must be even")
        return read_rope(self.config, head_dim=size)


class DeepseekV2(DeepseekV3):
    def build_router(self, scope: Scope) -> Router:
        config = self.config
        config.require("scoring_func", "softmax")
        config.require("norm_topk_prob", False)
        grouped = config.choice("topk_method", {"greedy": False, "group_limited_greedy": True})
        groups = read_groups(config) if grouped else (1, 1)
        params = RoutingParams("softmax", False, config.number("routed_scaling_factor"), *groups)
        return Router(scope, config.hidden_size, *config.num_experts("n_routed_experts"), params)


class DeepseekV32(DeepseekV3):
    def build_attention(self, scope: Scope, index: int) -> Layer:
        config = self.config
        config.layer_kind("layer_types", index, ("indexed_attention", "deepseek_sparse_attention"), "")
        if (top_k := config.count("index_topk")) > _MAX_SELECTED:
            config.refuse("index_topk", f"it may be at most {_MAX_SELECTED}")
        return self.build_latent_attention(scope, top_k, self.build_indexer(scope / "indexer", index))

    def build_indexer(self, scope: Scope, index: int, *, rope_interleaved: bool = False) -> SparseIndexer | None:
        config = self.config
        if not config.optional("q_lora_rank"):
            config.refuse("q_lora_rank", "the indexer needs compressed queries")
        return SparseIndexer(
            scope,
            config.hidden_size,
            config.count("q_lora_rank"),
            num_heads=config.count("index_n_heads"),
            head_dim=config.count("index_head_dim", low=config.count("qk_rope_head_dim")),
            rope=self.rope,
            rope_interleaved=config.flag("indexer_rope_interleave", rope_interleaved),
        )


def _yarn_gain(config: ModelConfig) -> float:
    """YaRN's factor on queries and on keys. Here it covers all of their dims, and not only those that RoPE turns."""
    scaling = rope_section(config)
    if not (strength := scaling.optional("mscale_all_dim")):
        return 1.0
    return 1 + 0.1 * strength * math.log(max(scaling.number("factor"), 1))
