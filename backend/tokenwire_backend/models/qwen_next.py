"""Qwen3-Next and Qwen3.5, dense or MoE: three layers of Gated DeltaNet to each of gated attention.

Norms store their weight minus 1, RoPE turns a quarter of each head, and a mixture has a gated shared expert.
"""

from tokenwire_backend.layers import (
    MLP,
    Experts,
    GatedDeltaNet,
    GroupedQueryAttention,
    Layer,
    MixtureOfExperts,
    RecurrentHeads,
    RMSNorm,
    RotaryEmbedding,
    Router,
    Scope,
)
from tokenwire_backend.models.llama import Llama, LlamaDecoderLayer
from tokenwire_backend.models.rope import read_mrope
from tokenwire_kernels.ops import CONV_TAPS, RoutingParams


class Qwen3_5(Llama):
    projections_by_key_head = False

    def build_layer(self, scope: Scope, index: int) -> Layer:
        if not any(map(self.is_attention, range(self.config.num_layers))):
            self.config.refuse("layer_types", "at least one layer must be full_attention")
        if self.is_attention(index):
            return super().build_layer(scope, index)
        return LlamaDecoderLayer(
            self.build_norm(scope / "input_layernorm", self.config.hidden_size),
            self.build_delta_net(scope / "linear_attn"),
            self.build_norm(scope / "post_attention_layernorm", self.config.hidden_size),
            self.build_mlp(scope, index),
        )

    def is_attention(self, index: int) -> bool:
        kinds = ("linear_attention", "full_attention")
        default = kinds[(index + 1) % self.config.count("full_attention_interval", 4) == 0]
        return self.config.layer_kind("layer_types", index, kinds, default) == "full_attention"

    def build_attention(self, scope: Scope, index: int) -> Layer:
        config = self.config
        config.require("attn_output_gate", True)
        return GroupedQueryAttention(
            scope,
            config.hidden_size,
            config.heads,
            qkv=("q_proj", "k_proj", "v_proj"),
            out="o_proj",
            rope=self.rope,
            q_norm=self.build_norm(scope / "q_norm", config.heads.head_dim),
            k_norm=self.build_norm(scope / "k_norm", config.heads.head_dim),
            qkv_bias=config.flag("attention_bias"),
            out_bias=config.flag("attention_bias"),
            gated=True,
        )

    def build_delta_net(self, scope: Scope) -> Layer:
        config = self.config
        config.require("linear_conv_kernel_dim", CONV_TAPS)
        for key in ("hidden_act", "output_gate_type"):
            config.require(key, "silu", "swish")
        heads = RecurrentHeads(
            num_heads=config.count("linear_num_value_heads"),
            num_key_heads=config.count("linear_num_key_heads"),
            key_dim=config.count("linear_key_head_dim"),
            value_dim=config.count("linear_value_head_dim"),
        )
        if heads.num_heads % heads.num_key_heads:
            config.refuse("linear_num_key_heads", f"it must divide the {heads.num_heads} value heads")
        eps = config.number("rms_norm_eps")
        return GatedDeltaNet(scope, config.hidden_size, heads, eps, by_key_head=self.projections_by_key_head)

    def build_norm(self, scope: Scope, size: int) -> RMSNorm:
        return RMSNorm(scope, size, self.config.number("rms_norm_eps"), offset=1.0)

    def build_rope(self) -> RotaryEmbedding:
        return read_mrope(self.config, (11, 11, 10), interleaved=True, default_fraction=0.25)


class Qwen3_5Moe(Qwen3_5):
    def build_mlp(self, layer_scope: Scope, index: int) -> Layer:
        self.config.require("norm_topk_prob", True)
        return self.build_experts(layer_scope / "mlp", normalize=True)

    def build_experts(self, scope: Scope, *, normalize: bool) -> Layer:
        config, size = self.config, self.config.hidden_size
        (num_experts, top_k), activation = config.num_experts("num_experts"), config.activation("hidden_act")
        shared_size = config.count("shared_expert_intermediate_size")
        return MixtureOfExperts(
            Router(scope / "gate", size, num_experts, top_k, RoutingParams(normalize=normalize)),
            Experts(scope / "experts", size, config.count("moe_intermediate_size"), activation, num_experts),
            MLP(scope / "shared_expert", size, shared_size, activation, up=("gate_proj", "up_proj"), down="down_proj"),
            shared_gate=scope / "shared_expert_gate",
        )


class Qwen3Next(Qwen3_5Moe):
    projections_by_key_head = True

    def build_mlp(self, layer_scope: Scope, index: int) -> Layer:
        config = self.config
        experts = self.build_experts(layer_scope / "mlp", normalize=config.flag("norm_topk_prob"))
        every = config.count("decoder_sparse_step")
        is_dense = index in config.items("mlp_only_layers") or (index + 1) % every > 0
        return Llama.build_mlp(self, layer_scope, index) if is_dense else experts
