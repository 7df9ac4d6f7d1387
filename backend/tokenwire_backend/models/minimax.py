"""MiniMax M2: Mixtral with sigmoid routing, partial RoPE, and a QK norm over all of a token's heads at once."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tokenwire_backend.layers import (
    AttentionHeads,
    Experts,
    GroupedQueryAttention,
    Layer,
    MixtureOfExperts,
    RMSNorm,
    RotaryEmbedding,
    Router,
    Scope,
    StepContext,
)
from tokenwire_backend.models.llama import Llama
from tokenwire_backend.models.rope import read_rope
from tokenwire_kernels.ops import RoutingParams


class WholeQKNorm(Layer):
    """Ranks first pool their heads: each writes its own into a row of zeros, so the sum over the ranks is exact."""

    def __init__(self, scope: Scope, heads: AttentionHeads, eps: float) -> None:
        self._queries, self._keys = heads.shard(scope)
        self._num_ranks = scope.num_ranks
        self._gives_keys = (
            scope.rank % max(1, scope.num_ranks // heads.num_kv_heads) == 0
        )  # one of those that hold them
        self.q_norm = RMSNorm(scope / "q_norm", self._queries.size, eps)
        self.k_norm = RMSNorm(scope / "k_norm", self._keys.size, eps)

    def forward(self, step: StepContext, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries, keys = queries.view(len(queries), 1, -1), keys.view(len(keys), 1, -1)
        if self._num_ranks == 1:
            self._normalize(step, queries, keys)
            return queries
        pooled = step.scratch("all queries and keys", self._queries.size + self._keys.size)
        all_queries, all_keys = pooled[:, None].split_with_sizes([self._queries.size, self._keys.size], 2)
        own_queries = all_queries[..., self._queries.own.start : self._queries.own.stop]
        own_keys = all_keys[..., self._keys.own.start : self._keys.own.stop]
        step.kernels.between_ops(pooled.zero_)  # type: ignore[arg-type]
        step.kernels.multiply_add(own_queries, queries)
        if self._gives_keys:
            step.kernels.multiply_add(own_keys, keys)
        step.all_reduce(pooled)
        self._normalize(step, all_queries, all_keys)
        step.kernels.multiply_add(queries, own_queries)
        step.kernels.multiply_add(keys, own_keys)
        return queries

    def _normalize(self, step: StepContext, queries: Tensor, keys: Tensor) -> None:
        self.q_norm.by_group(step, queries, queries)
        self.k_norm.by_group(step, keys, keys)


class MiniMaxM2(Llama):
    renames: ClassVar[Mapping[str, str]] = {r"\bmlp(?=\.(gate|experts|e_score))": "block_sparse_moe"}  # transformers 5

    def build_attention(self, scope: Scope, index: int) -> Layer:
        config = self.config
        config.require("use_qk_norm", True)
        config.require("qk_norm_type", "per_layer")
        for block in ("full_attention", "linear_attention", "mlp"):
            config.require(f"layernorm_{block}_beta", 1)
        config.layer_kind("attn_type_list", index, (1,), 1)  # 0 would be the linear attention of MiniMax M1
        return GroupedQueryAttention(
            scope,
            config.hidden_size,
            config.heads,
            qkv=("q_proj", "k_proj", "v_proj"),
            out="o_proj",
            rope=self.rope,
            prepare=WholeQKNorm(scope, config.heads, config.number("rms_norm_eps")),
        )

    def build_mlp(self, layer_scope: Scope, index: int) -> Layer:
        config, scope, size = self.config, layer_scope / "block_sparse_moe", self.config.hidden_size
        config.require("scoring_func", "sigmoid")
        config.require("use_routing_bias", True)
        config.require("shared_intermediate_size", 0)
        config.skip("mlp_intermediate_size")  # it has no dense layer
        (num_experts, top_k), routing = config.num_experts(), RoutingParams("sigmoid", normalize=True)
        inner, activation = config.count("intermediate_size"), config.activation("hidden_act")
        return MixtureOfExperts(
            Router(scope / "gate", size, num_experts, top_k, routing, score_bias=scope / "e_score_correction_bias"),
            Experts(scope / "experts", size, inner, activation, num_experts, up=("w1", "w3"), down="w2"),
        )

    def build_rope(self) -> RotaryEmbedding:
        head_dim = self.config.heads.head_dim
        return read_rope(self.config, default_fraction=self.config.count("rotary_dim", head_dim) / head_dim)
