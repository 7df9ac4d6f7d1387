"""The text model of Llama 4.

Three layers in four attend within fixed chunks. The fourth sees the whole context, has no RoPE, and scales its queries
by their position. A token has one routed expert, whose weight scales that expert's input, and a shared one.
"""

from torch import Tensor

from tokenwire_backend.layers import (
    MLP,
    Experts,
    GroupedQueryAttention,
    Layer,
    MixtureOfExperts,
    QueryTemperature,
    RotaryEmbedding,
    Router,
    Scope,
    StepContext,
    WeightlessRMSNorm,
)
from tokenwire_backend.models.llama import Llama
from tokenwire_backend.models.rope import ROPE_TYPES, read_rope
from tokenwire_kernels.ops import RoutingParams


class InputWeightedMixture(MixtureOfExperts):
    def routed(self, step: StepContext, x: Tensor) -> Tensor:
        chosen, weights = self.router.route(step, x)
        weighted = step.scratch("expert inputs", x.shape[1])
        step.kernels.multiply_add(weighted, x, weights)
        return self.experts(step, weighted, chosen, None)


class Llama4(Llama):
    def build_attention(self, scope: Scope, index: int) -> Layer:
        config = self.config
        # Despite the list's name, 1 means that a layer has RoPE.
        default = int((index + 1) % config.count("no_rope_layer_interval") > 0)
        has_rope = bool(config.layer_kind("no_rope_layers", index, (0, 1), default))
        chunk_size, kinds = int(config.optional("attention_chunk_size")), ("full_attention", "chunked_attention")
        chunked = config.layer_kind("layer_types", index, kinds, kinds[has_rope]) == kinds[1] and chunk_size > 0
        # The model norms after RoPE. A rotation keeps a head's length, so the order makes no difference.
        norm = WeightlessRMSNorm(config.heads.head_dim, config.number("rms_norm_eps"))
        has_norm = config.flag("use_qk_norm") and has_rope
        return GroupedQueryAttention(
            scope,
            config.hidden_size,
            config.heads,
            qkv=("q_proj", "k_proj", "v_proj"),
            out="o_proj",
            rope=self.rope if has_rope else None,
            rope_interleaved=True,
            window=chunk_size if chunked else 0,
            chunked=chunked,
            q_norm=norm if has_norm else None,
            k_norm=norm if has_norm else None,
            prepare=None if has_rope else self.temperature,
            qkv_bias=config.flag("attention_bias"),
            out_bias=config.flag("attention_bias"),
        )

    def build_mlp(self, layer_scope: Scope, index: int) -> Layer:
        config, scope, size = self.config, layer_scope / "feed_forward", self.config.hidden_size
        config.require("num_experts_per_tok", 1)
        config.skip("for_llm_compressor")  # says that each expert is stored apart, which the tensors show
        num_experts, inner = config.count("num_local_experts"), config.count("intermediate_size")
        activation, names = config.activation("hidden_act"), ("gate_proj", "up_proj")
        dense = MLP(scope, size, config.count("intermediate_size_mlp"), activation, up=names, down="down_proj")
        every = config.count("interleave_moe_layer_step")
        if not (index in config.items("moe_layers") if "moe_layers" in config else (index + 1) % every == 0):
            return dense
        return InputWeightedMixture(
            Router(scope / "router", size, num_experts, 1, RoutingParams("sigmoid")),
            Experts(scope / "experts", size, inner, activation, num_experts, transposed=True),
            MLP(scope / "shared_expert", size, inner, activation, up=names, down="down_proj"),
        )

    def build_rope(self) -> RotaryEmbedding:
        """Also sets `temperature`, for the layers without RoPE."""
        config = self.config
        temperature = QueryTemperature(config.number("attn_scale"), config.count("floor_scale"), shift=1)
        self.temperature = temperature if config.get("attn_temperature_tuning") else None  # some configs have a 4 here
        # The scalings that lengthen a head would not commute with the norm.
        return read_rope(config, rope_types={name: ROPE_TYPES[name] for name in ("default", "linear", "llama3")})
