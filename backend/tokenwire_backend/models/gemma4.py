"""The text model of Gemma 4.

It is Gemma 3 with plain norm weights, a norm on values, and a factor on each layer's output. The layers that see the
whole context have larger heads, and may use their keys as values too. A mixture of experts may run beside each MLP.
The small models, E2B and E4B, feed each layer an embedding of its own, and their last layers share earlier caches.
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
from tokenwire_backend.layers.attention import PagedAttention, SharedCacheAttention
from tokenwire_backend.layers.linear import ColumnParallelLinear, Sharded, column_parallel
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.models.decoder import Carried, Decoder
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


class PerLayerEmbedding(Layer):
    """An input for every layer: the mean, kept at unit size, of a table's row and a projection of the embedding."""

    def __init__(self, config: ModelConfig, scope: Scope, size: int) -> None:
        config.require("vocab_size_per_layer_input", config.vocab_size)
        self._size, hidden_size, width = size, config.hidden_size, config.num_layers * size
        table, scale = scope / "embed_tokens_per_layer", (size / 2) ** 0.5
        self.table = TokenEmbedding(table, config.vocab_size, width, scale=scale, output="layer inputs")
        self.proj = _whole_linear(scope, "per_layer_model_projection", hidden_size, width)
        # The model divides by sqrt(hidden_size) ahead of this norm, which is the same as a larger eps.
        eps = config.number("rms_norm_eps") * hidden_size
        self.norm = RMSNorm(scope / "per_layer_projection_norm", size, eps, factor=0.5**0.5)

    def forward(self, step: StepContext, embedded: Tensor) -> Tensor:
        """[T, layers * size]"""
        rows = self.table(step)
        out, projected = (each.view(len(embedded), -1, self._size) for each in (rows, self.proj(step, embedded)))
        self.norm.by_group(step, projected, projected)
        step.kernels.multiply_add(out, projected, addend=out)
        return rows


class PerLayerInput(Layer):
    def __init__(self, config: ModelConfig, scope: Scope, size: int) -> None:
        self._activation = config.activation("hidden_activation")
        self.gate = _whole_linear(scope, "per_layer_input_gate", config.hidden_size, size)
        self.proj = _whole_linear(scope, "per_layer_projection", size, config.hidden_size)
        self.norm = _norm(config, scope / "post_per_layer_input_norm")

    def forward(self, step: StepContext, residual: Tensor, own_input: Tensor) -> Tensor:
        gated = self.gate(step, residual)
        step.kernels.multiply_add(gated, own_input, gated, self._activation)
        return self.norm.in_place(step, self.proj(step, gated))


class Gemma4DecoderLayer(Layer):
    def __init__(self, config: ModelConfig, scope: Scope, attention: Layer, input_size: int) -> None:
        self.input_norm = _norm(config, scope / "input_layernorm")
        self.attention = attention
        self.post_attention_norm = _norm(config, scope / "post_attention_layernorm")
        self.pre_mlp_norm = _norm(config, scope / "pre_feedforward_layernorm")
        inner, activation = config.count("intermediate_size"), config.activation("hidden_activation")
        if config.flag("use_double_wide_mlp") and isinstance(attention, SharedCacheAttention):
            inner *= 2
        self.mlp = MLP(
            scope / "mlp", config.hidden_size, inner, activation, up=("gate_proj", "up_proj"), down="down_proj"
        )
        self.experts = ExpertsBesideMLP(config, scope) if config.flag("enable_moe_block") else None
        self.post_mlp_norm = _norm(config, scope / "post_feedforward_layernorm")
        self.own_input = PerLayerInput(config, scope, input_size) if input_size else None
        self.factor = Vector(VectorSpec((scope / "layer_scalar").name, 1, identity=1.0))

    def forward(self, step: StepContext, residual: Tensor, own_input: Tensor | None) -> Tensor:
        update = self.attention(step, self.input_norm(step, None, residual))
        update = self.post_attention_norm.in_place(step, update)
        update = self.mlp(step, self.pre_mlp_norm(step, update, residual))
        if self.experts:
            update = self.experts(step, update, residual)
        residual = step.live_rows("residual", residual)
        step.kernels.multiply_add(residual, self.post_mlp_norm.in_place(step, update), addend=residual)
        if self.own_input:
            step.kernels.multiply_add(residual, self.own_input(step, residual, own_input), addend=residual)
        step.kernels.multiply_add(residual, residual, self.factor.values)
        return residual


class Gemma4(Decoder):
    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        super().__init__(config, scope)
        input_size, num_shared = (
            config.count(key, low=0) for key in ("hidden_size_per_layer_input", "num_kv_shared_layers")
        )
        self.needs_every_row = bool(input_size or num_shared)
        config.require("use_bidirectional_attention", "vision")  # which leaves text causal
        config.skip("vocab_size_per_layer_input", "num_experts", "top_k_experts", "moe_intermediate_size")  # if unused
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
        self.per_layer_embedding = PerLayerEmbedding(config, scope, input_size) if input_size else None
        self.carried_widths = (size, config.num_layers * input_size)
        self.layers = []
        latest: dict[bool, PagedAttention] = {}  # the last layer with a cache, with a window and without
        for index in range(config.num_layers):
            layer = scope / "layers" / index
            attention: Layer
            if index < config.num_layers - num_shared:
                attention = self.build_attention(layer / "self_attn", index)
                latest[self.is_sliding(index)] = attention.attention
            else:
                attention = self.build_shared_attention(layer / "self_attn", index, latest.get(self.is_sliding(index)))
            self.layers.append(Gemma4DecoderLayer(config, layer, attention, input_size))
        self.norm = _norm(config, scope / "norm")

    def embed(self, step: StepContext) -> Carried:
        """Beside the residual stream, it carries every layer's own input."""
        residual = self.embed_tokens(step)
        return residual, self.per_layer_embedding(step, residual) if self.per_layer_embedding else None

    def run_layer(self, step: StepContext, index: int, carried: Carried) -> Carried:
        residual, inputs = carried
        own = None if inputs is None else inputs.view(len(inputs), len(self.layers), -1)[:, index]
        return self.layers[index](step, residual, own), inputs

    def final_states(self, step: StepContext, carried: Carried) -> Tensor:
        return self.norm(step, None, carried[0])

    def input_layers(self) -> list[Layer]:
        return [self.embed_tokens, *([self.per_layer_embedding] if self.per_layer_embedding else [])]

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

    def build_attention(self, scope: Scope, index: int) -> GroupedQueryAttention:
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

    def build_shared_attention(self, scope: Scope, index: int, source: PagedAttention | None) -> Layer:
        config, heads = self.config, self.config.heads if self.is_sliding(index) else self.global_heads
        if source is None:
            config.refuse("num_kv_shared_layers", "each of those layers needs an earlier one of its kind")
        self.unused_tensors += rf"|^layers\.{index}\.self_attn\.[kv]_"
        q_norm = _norm(config, scope / "q_norm", heads.head_dim)
        return SharedCacheAttention(
            scope, config.hidden_size, heads, source, q_norm, bias=config.flag("attention_bias")
        )


def _whole_linear(scope: Scope, name: str, in_features: int, out_features: int) -> ColumnParallelLinear:
    return ColumnParallelLinear(column_parallel(scope, [name], in_features, [Sharded.whole(out_features)]), output=name)


def _norm(config: ModelConfig, scope: Scope, size: int | None = None) -> RMSNorm:
    return RMSNorm(scope, size or config.hidden_size, config.number("rms_norm_eps"))
