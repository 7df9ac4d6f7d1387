"""Phi-3 and Phi-4: Llama with fused matrices in the checkpoint, a sliding window, partial RoPE and LongRoPE."""

from tokenwire_backend.layers import MLP, GroupedQueryAttention, Layer, RotaryEmbedding, Scope
from tokenwire_backend.models.llama import Llama
from tokenwire_backend.models.rope import ROPE_TYPES, read_rope


class Phi3(Llama):
    def build_attention(self, scope: Scope, index: int) -> Layer:
        config = self.config
        return GroupedQueryAttention(
            scope,
            config.hidden_size,
            config.heads,
            qkv=("qkv_proj",),
            out="o_proj",
            rope=self.rope,
            window=config.window(index),
        )

    def build_mlp(self, layer_scope: Scope, index: int) -> Layer:
        config = self.config
        return MLP(
            layer_scope / "mlp",
            config.hidden_size,
            config.count("intermediate_size"),
            config.activation("hidden_act"),
            up=("gate_up_proj",),
            down="down_proj",
        )

    def build_rope(self) -> RotaryEmbedding:
        # The first checkpoints call LongRoPE "su" or "yarn".
        rope_types = ROPE_TYPES | {"su": "longrope", "yarn": "longrope"}
        return read_rope(self.config, rope_types=rope_types, default_fraction=1.0)
