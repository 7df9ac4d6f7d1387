"""The text model of Gemma 4.

It is Gemma 3 with plain norm weights, a norm on values, and a factor on each layer's output. The layers that see the
whole context have larger heads, and may use their keys as values too. A mixture of experts may run beside each MLP.
"""

from dataclasses import replace

from torch import Tensor

from tokenwire_backend.layers import (
    MLP,
    AttentionHeads,
    Experts,
    GroupedQueryAttention,
    Layer,
    LMHead,
    RMSNorm,
    Router,
    Scope,
    StepContext,
    TokenEmbedding,
    Vector,
)
from tokenwire_backend.models.base import CausalLM
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.models.rope import ROPE_TYPES, build_rope
from tokenwire_backend.weights.specs import VectorSpec
from tokenwire_kernels.ops import RoutingParams


class ValueNorm(Layer):
    def __init__(self, eps: float) -> None:
        self._eps = eps

    def forward(self, step: StepContext, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        step.kernels.norm_groups(values, values, None, self._eps)
        return values


class ExpertsBesideMLP(Layer):
    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        size, eps = config.hidden_size, config.number("rms_norm_eps")
        (num_experts, top_k), router = config.num_experts("num_experts", "top_k_experts"), scope / "router"
        self.dense_norm = _norm(config, scope / "post_feedforward_layernorm_1")
        self.router_norm = RMSNorm(router, size, eps, factor=size**-0.5, name="scale")
        routing, scales = RoutingParams(normalize=True), router / "per_expert_scale"
        self.router = Router(router / "proj", size, num_experts, top_k, routing, expert_scales=scales)
        self.input_norm = _norm(config, scope / "pre_feedforward_layernorm_2")
        inner, activation = config.count("moe_intermediate_size"), config.activation("hidden_activation")
        self.experts = Experts(scope / "experts", size, inner, activation, num_experts)
        self.output_norm = _norm(config, scope / "post_feedforward_layernorm_2")

    def forward(self, step: StepContext, dense: Tensor, residual: Tensor) -> Tensor:
        chosen, weights = self.router.route(step, self.router_norm(step, None, residual))
        routed = step.all_reduce(self.experts(step, self.input_norm(step, None, residual), chosen, weights))
        self.dense_norm.in_place(step, dense)
        step.kernels.multiply_add(dense, self.output_norm.in_place(step, routed), addend=dense)
        return dense


class Gemma4DecoderLayer(Layer):
    def __init__(self, config: ModelConfig, scope: Scope, attention: Layer) -> None:
        self.input_norm = _norm(config, scope / "input_layernorm")
        self.attention = attention
        self.post_attention_norm = _norm(config, scope / "post_attention_layernorm")
        self.pre_mlp_norm = _norm(config, scope / "pre_feedforward_layernorm")
        inner, activation = config.count("intermediate_size"), config.activation("hidden_activation")
        self.mlp = MLP(
            scope / "mlp", config.hidden_size, inner, activation, up=("gate_proj", "up_proj"), down="down_proj"
        )
        self.experts = ExpertsBesideMLP(config, scope) if config.flag("enable_moe_block") else None
        self.post_mlp_norm = _norm(config, scope / "post_feedforward_layernorm")
        self.factor = Vector(VectorSpec((scope / "layer_scalar").name, 1, identity=1.0))

    def forward(self, step: StepContext, residual: Tensor) -> Tensor:
        update = self.attention(step, self.input_norm(step, None, residual))
        update = self.post_attention_norm.in_place(step, update)
        update = self.mlp(step, self.pre_mlp_norm(step, update, residual))
        if self.experts:
            update = self.experts(step, update, residual)
        residual = step.live_rows("residual", residual)
        step.kernels.multiply_add(residual, self.post_mlp_norm.in_place(step, update), addend=residual)
        step.kernels.multiply_add(residual, residual, self.factor.values)
        return residual


class Gemma4(CausalLM):
    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        super().__init__(config, scope)
        for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):  # of the E2B and E4B models
            if config.count(key, low=0):
                config.refuse(key, "only 0 is supported")
        config.require("use_bidirectional_attention", "vision")  # which leaves text causal
        config.skip("vocab_size_per_layer_input", "use_double_wide_mlp")  # these only go with the two above
        config.skip("num_experts", "top_k_experts", "moe_intermediate_size")  # and these with enable_moe_block
        size, soft_cap = config.hidden_size, config.optional("final_logit_softcapping")
        self.embed_tokens = TokenEmbedding(scope / "embed_tokens", config.vocab_size, size, scale=size**0.5)
        self.lm_head = LMHead(scope / "lm_head", self.embed_tokens, tied=config.tie_word_embeddings, soft_cap=soft_cap)
        self.max_positions = config.max_position_embeddings
        self.global_heads = self.read_global_heads()
        if not (ropes := config.section("rope_parameters")).values:
            config.refuse("rope_parameters", "it must give the RoPE of each kind of layer")
        kinds = ROPE_TYPES | {"proportional": "proportional"}
        self.local_rope = build_rope(config, ropes.section("sliding_attention"), 1e4, config.heads.head_dim, kinds)
        self.global_rope = build_rope(config, ropes.section("full_attention"), 1e6, self.global_heads.head_dim, kinds)
        self.layers = []
        for index in range(config.num_layers):
            layer = scope / "layers" / index
            self.layers.append(Gemma4DecoderLayer(config, layer, self.build_attention(layer / "self_attn", index)))
        self.norm = _norm(config, scope / "norm")

    def forward(self, step: StepContext) -> Tensor:
        residual = self.embed_tokens(step)
        for layer in self.layers:
            residual = layer(step, residual)
        return self.norm(step, None, residual)

    def is_sliding(self, index: int) -> bool:
        return self.config.is_sliding(index, default=(index + 1) % 6 > 0) and index < self.config.num_layers - 1

    def read_global_heads(self) -> AttentionHeads:
        """Published configs have two keys for them. transformers saves an entry for each such layer."""
        config, heads = self.config, self.config.heads
        head_dim = config.count("global_head_dim", 512)
        num_kv_heads = config.count("num_global_key_value_heads", heads.num_kv_heads)
        if not config.flag("attention_k_eq_v"):
            num_kv_heads = heads.num_kv_heads
        if "per_layer_config" in config:
            by_layer = config.section("per_layer_config")
            entries = [by_layer.section(key) for key in by_layer.values] or [by_layer]
            head_dim = entries[0].count("head_dim", heads.head_dim)
            num_kv_heads = entries[0].count("num_key_value_heads", heads.num_kv_heads)
            listed = {key.lstrip("0") or "0" for key in by_layer.values}
            expected = {str(index) for index in range(config.num_layers) if not self.is_sliding(index)}
            alike = all(entry.values == entries[0].values for entry in entries)
            if (listed and listed != expected) or not alike or entries[0].unread():
                config.refuse("per_layer_config", "it may only give the full_attention layers one size of heads")
        if heads.num_heads % num_kv_heads or head_dim % 2:
            config.refuse("num_global_key_value_heads", f"it must divide the {heads.num_heads} heads, of an even size")
        return replace(heads, num_kv_heads=num_kv_heads, head_dim=head_dim)

    def build_attention(self, scope: Scope, index: int) -> Layer:
        config, sliding = self.config, self.is_sliding(index)
        heads = config.heads if sliding else self.global_heads
        return GroupedQueryAttention(
            scope,
            config.hidden_size,
            heads,
            qkv=("q_proj", "k_proj", "k_proj" if config.flag("attention_k_eq_v") and not sliding else "v_proj"),
            out="o_proj",
            rope=self.local_rope if sliding else self.global_rope,
            scale=1.0,
            window=config.count("sliding_window") * sliding,
            q_norm=_norm(config, scope / "q_norm", heads.head_dim),
            k_norm=_norm(config, scope / "k_norm", heads.head_dim),
            prepare=ValueNorm(config.number("rms_norm_eps")),
            qkv_bias=config.flag("attention_bias"),
            out_bias=config.flag("attention_bias"),
        )


def _norm(config: ModelConfig, scope: Scope, size: int | None = None) -> RMSNorm:
    return RMSNorm(scope, size or config.hidden_size, config.number("rms_norm_eps"))
