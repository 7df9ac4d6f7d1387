"""Mistral: Llama with a sliding window. Mixtral: Mistral with a mixture of experts in place of each MLP."""

from collections.abc import Mapping
from typing import ClassVar

from tokenwire_backend.layers import GroupedQueryAttention, Layer, MixtureOfExperts, Scope
from tokenwire_backend.models.llama import Llama


class Mistral(Llama):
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
        )


class Mixtral(Mistral):
    renames: ClassVar[Mapping[str, str]] = {r"\bmlp(?=\.(gate|experts)\.)": "block_sparse_moe"}  # from transformers 5

    def build_mlp(self, layer_scope: Scope, index: int) -> Layer:
        config = self.config
        num_experts, top_k = config.num_experts()
        return MixtureOfExperts(
            layer_scope / "block_sparse_moe",
            config.hidden_size,
            config.count("intermediate_size"),
            config.activation("hidden_act"),
            router="gate",
            gate_up=("w1", "w3"),
            down="w2",
            num_experts=num_experts,
            top_k=top_k,
            normalize=True,
        )
