"""Mistral: Llama with a sliding window. Mixtral: Mistral with a mixture of experts in place of each MLP.

Ministral 3, which is the text model of recent Mistral 3 checkpoints, also scales queries by their position.
"""

from collections.abc import Mapping
from typing import ClassVar

from tokenwire_backend.layers import (
    Experts,
    GroupedQueryAttention,
    Layer,
    MixtureOfExperts,
    QueryTemperature,
    RotaryEmbedding,
    Router,
    Scope,
)
from tokenwire_backend.models.llama import Llama
from tokenwire_backend.models.rope import read_rope, rope_section
from tokenwire_kernels.ops import RoutingParams


class Mistral(Llama):
    temperature: QueryTemperature | None = None

    def build_attention(self, scope: Scope, index: int) -> Layer:
        config = self.config
        return GroupedQueryAttention(
            scope,
            config.hidden_size,
            config.heads,
            qkv=("q_proj", "k_proj", "v_proj"),
            out="o_proj",
            rope=self.rope,
            window=config.window(index),
            prepare=self.temperature,
        )


class Ministral3(Mistral):
    def build_rope(self) -> RotaryEmbedding:
        config, scaling = self.config, rope_section(self.config)
        if config.get("model_type") == "ministral3" and not scaling.values:
            config.refuse("rope_parameters", "it must give this model's RoPE scaling")
        if strength := scaling.optional("llama_4_scaling_beta"):
            self.temperature = QueryTemperature(strength, scaling.count("original_max_position_embeddings"))
        return read_rope(config, skipped=("llama_4_scaling_beta", "max_position_embeddings"))


class Mixtral(Mistral):
    renames: ClassVar[Mapping[str, str]] = {r"\bmlp(?=\.(gate|experts)\.)": "block_sparse_moe"}  # from transformers 5

    def build_mlp(self, layer_scope: Scope, index: int) -> Layer:
        config, scope = self.config, layer_scope / "block_sparse_moe"
        num_experts, top_k = config.num_experts()
        inner, activation = config.count("intermediate_size"), config.activation("hidden_act")
        return MixtureOfExperts(
            Router(scope / "gate", config.hidden_size, num_experts, top_k, RoutingParams(normalize=True)),
            Experts(scope / "experts", config.hidden_size, inner, activation, num_experts, up=("w1", "w3"), down="w2"),
        )
