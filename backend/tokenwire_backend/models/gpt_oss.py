"""gpt-oss: attention sinks, short windows in every other layer, and experts with biases and a clamped SwiGLU."""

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
from tokenwire_backend.models.rope import read_rope, rope_section
from tokenwire_kernels.ops import SWIGLU_ALPHA, SWIGLU_LIMIT, RoutingParams


class GptOss(Llama):
    def build_attention(self, scope: Scope, index: int) -> Layer:
        config = self.config
        return GroupedQueryAttention(
            scope,
            config.hidden_size,
            config.heads,
            qkv=("q_proj", "k_proj", "v_proj"),
            out="o_proj",
            rope=self.rope,
            window=config.window(index, default=index % 2 == 0),
            sinks="sinks",
            qkv_bias=config.flag("attention_bias", True),
            out_bias=config.flag("attention_bias", True),
        )

    def build_mlp(self, layer_scope: Scope, index: int) -> Layer:
        config, scope, size = self.config, layer_scope / "mlp", self.config.hidden_size
        num_experts, top_k = config.num_experts()
        config.require("experts_per_token", top_k)
        config.require("hidden_act", "silu")
        config.require("swiglu_alpha", SWIGLU_ALPHA)
        config.require("swiglu_limit", SWIGLU_LIMIT)
        return MixtureOfExperts(
            Router(scope / "router", size, num_experts, top_k, RoutingParams(normalize=True), bias=True),
            Experts(
                scope / "experts",
                size,
                config.count("intermediate_size"),
                "clamped_swiglu",
                num_experts,
                bias=True,
                transposed=True,
                interleaved=True,
            ),
        )

    def build_rope(self) -> RotaryEmbedding:
        if not rope_section(self.config).values:
            self.config.refuse("rope_parameters", "it must give this model's RoPE scaling")
        return read_rope(self.config)
