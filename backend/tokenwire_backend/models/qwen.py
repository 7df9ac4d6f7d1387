"""Qwen2 and 2.5: Llama with a bias on queries, keys and values. Qwen3: with a QK norm instead, dense or MoE.

The text models of Qwen-VL are these too, and so is MiMo.
"""

from tokenwire_backend.layers import (
    Experts,
    GroupedQueryAttention,
    Layer,
    MixtureOfExperts,
    RotaryEmbedding,
    Router,
    Scope,
)
from tokenwire_backend.models.llama import Llama
from tokenwire_backend.models.rope import read_mrope
from tokenwire_kernels.ops import RoutingParams


class Qwen2(Llama):
    def build_attention(self, scope: Scope, index: int) -> Layer:
        config = self.config
        return GroupedQueryAttention(
            scope,
            config.hidden_size,
            config.heads,
            qkv=("q_proj", "k_proj", "v_proj"),
            out="o_proj",
            rope=self.rope,
            window=self.window(index),
            qkv_bias=True,
        )

    def window(self, index: int) -> int:
        size = self.config.window(index, default=self.slides_by_default(index))
        return size if self.config.flag("use_sliding_window") else 0

    def slides_by_default(self, index: int) -> bool:
        return index >= self.config.count("max_window_layers", low=0)


class Qwen3(Qwen2):
    def build_attention(self, scope: Scope, index: int) -> Layer:
        config = self.config
        config.skip("use_qk_norm")  # Qwen3-Coder's config states it, and transformers applies the norm regardless
        return GroupedQueryAttention(
            scope,
            config.hidden_size,
            config.heads,
            qkv=("q_proj", "k_proj", "v_proj"),
            out="o_proj",
            rope=self.rope,
            window=self.window(index),
            q_norm=self.build_norm(scope / "q_norm", config.heads.head_dim),
            k_norm=self.build_norm(scope / "k_norm", config.heads.head_dim),
            qkv_bias=config.flag("attention_bias"),
            out_bias=config.flag("attention_bias"),
        )


class Qwen3Moe(Qwen3):
    def build_mlp(self, layer_scope: Scope, index: int) -> Layer:
        config = self.config
        num_experts, top_k = config.num_experts()
        scope, routing = layer_scope / "mlp", RoutingParams(normalize=self.normalizes_weights())
        inner, activation = config.count("moe_intermediate_size"), config.activation("hidden_act")
        experts = MixtureOfExperts(
            Router(scope / "gate", config.hidden_size, num_experts, top_k, routing),
            Experts(scope / "experts", config.hidden_size, inner, activation, num_experts),
        )
        every = config.count("decoder_sparse_step")
        is_dense = index in config.items("mlp_only_layers") or (index + 1) % every > 0
        return super().build_mlp(layer_scope, index) if is_dense else experts

    def normalizes_weights(self) -> bool:
        return self.config.flag("norm_topk_prob")

    def slides_by_default(self, index: int) -> bool:
        self.config.skip("max_window_layers")  # published configs have it, but this model has never read it
        return True


class MiMo(Qwen2):
    def build_attention(self, scope: Scope, index: int) -> Layer:
        self.config.require("attention_bias", True)
        self.config.skip("num_nextn_predict_layers")
        return super().build_attention(scope, index)


class Qwen2VL(Qwen2):
    def build_rope(self) -> RotaryEmbedding:
        return read_mrope(self.config, (16, 24, 24), interleaved=False)


class Qwen3VL(Qwen3):
    def build_rope(self) -> RotaryEmbedding:
        return read_mrope(self.config, (24, 20, 20), interleaved=True)

    def window(self, index: int) -> int:
        return 0


class Qwen3VLMoe(Qwen3VL, Qwen3Moe):
    def normalizes_weights(self) -> bool:
        self.config.require("norm_topk_prob", True)
        return True
