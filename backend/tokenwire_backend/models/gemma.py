"""Gemma 2, and the text model of Gemma 3.

Both norm each block's output as well as its input, scale the embedding, and mix layers that have a sliding window
with layers that see the whole context. Gemma 2 soft-caps attention scores. Gemma 3 has a QK norm instead, and a
RoPE for each kind of layer.
"""

from torch import Tensor

from tokenwire_backend.layers import (
    MLP,
    GroupedQueryAttention,
    Layer,
    LMHead,
    RMSNorm,
    RotaryEmbedding,
    Scope,
    StepContext,
    TokenEmbedding,
)
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.models.decoder import Decoder
from tokenwire_backend.models.rope import build_rope, read_rope


class GemmaDecoderLayer(Layer):
    def __init__(self, config: ModelConfig, scope: Scope, attention: Layer) -> None:
        self.input_norm = _norm(config, scope / "input_layernorm")
        self.attention = attention
        self.post_attention_norm = _norm(config, scope / "post_attention_layernorm")
        self.pre_mlp_norm = _norm(config, scope / "pre_feedforward_layernorm")
        self.mlp = MLP(
            scope / "mlp",
            config.hidden_size,
            config.count("intermediate_size"),
            config.activation("hidden_activation"),
            up=("gate_proj", "up_proj"),
            down="down_proj",
        )
        self.post_mlp_norm = _norm(config, scope / "post_feedforward_layernorm")

    def forward(self, step: StepContext, update: Tensor | None, residual: Tensor) -> Tensor:
        update = self.attention(step, self.input_norm(step, update, residual))
        update = self.post_attention_norm.in_place(step, update)
        update = self.mlp(step, self.pre_mlp_norm(step, update, residual))
        return self.post_mlp_norm.in_place(step, update)


class Gemma2(Decoder):
    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        super().__init__(config, scope)
        config.skip("hidden_act", "sliding_window_size")  # older spellings, which published configs carry as well
        size, soft_cap = config.hidden_size, config.optional("final_logit_softcapping")
        self.embed_tokens = TokenEmbedding(scope / "embed_tokens", config.vocab_size, size, scale=size**0.5)
        self.lm_head = LMHead(scope / "lm_head", self.embed_tokens, tied=config.tie_word_embeddings, soft_cap=soft_cap)
        self.rope = self.build_rope()
        self.max_positions = self.rope.max_positions
        self.layers = [self.build_layer(scope / "layers" / index, index) for index in range(config.num_layers)]
        self.norm = _norm(config, scope / "norm")

    def build_layer(self, scope: Scope, index: int) -> Layer:
        return GemmaDecoderLayer(self.config, scope, self.build_attention(scope / "self_attn", index))

    def build_attention(self, scope: Scope, index: int) -> Layer:
        config = self.config
        return GroupedQueryAttention(
            scope,
            config.hidden_size,
            config.heads,
            qkv=("q_proj", "k_proj", "v_proj"),
            out="o_proj",
            rope=self.rope,
            scale=config.number("query_pre_attn_scalar") ** -0.5,
            window=config.window(index, default=index % 2 == 0),
            soft_cap=config.optional("attn_logit_softcapping"),
            qkv_bias=config.flag("attention_bias"),
            out_bias=config.flag("attention_bias"),
        )

    def build_rope(self) -> RotaryEmbedding:
        return read_rope(self.config)


class Gemma3(Gemma2):
    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        super().__init__(config, scope)
        self.max_positions = config.max_position_embeddings  # its configs already count the RoPE scaling in this

    def build_attention(self, scope: Scope, index: int) -> Layer:
        config = self.config
        sliding = config.is_sliding(index, default=(index + 1) % config.count("sliding_window_pattern", 6) > 0)
        return GroupedQueryAttention(
            scope,
            config.hidden_size,
            config.heads,
            qkv=("q_proj", "k_proj", "v_proj"),
            out="o_proj",
            rope=self.local_rope if sliding else self.rope,
            scale=config.number("query_pre_attn_scalar") ** -0.5,
            window=config.window(index, default=sliding),
            q_norm=_norm(config, scope / "q_norm", config.heads.head_dim),
            k_norm=_norm(config, scope / "k_norm", config.heads.head_dim),
            qkv_bias=config.flag("attention_bias"),
            out_bias=config.flag("attention_bias"),
        )

    def build_rope(self) -> RotaryEmbedding:
        """Returns the RoPE of the layers that see the whole context, and sets `local_rope` for the others."""
        config, by_layer_type = self.config, self.config.section("rope_parameters")
        local, full = by_layer_type.section("sliding_attention"), by_layer_type.section("full_attention")
        for key in by_layer_type.unread():
            by_layer_type.refuse(key, "RoPE must be given under full_attention and sliding_attention")
        local_theta = config.number("rope_local_base_freq", config.default_theta["local"])
        self.local_rope = build_rope(config, local, local_theta, config.heads.head_dim)
        theta = full.number("rope_theta", config.number("rope_theta", config.default_theta["global"]))
        scaling = config.section("rope_scaling") if config.get("rope_scaling") else full
        return build_rope(config, scaling, theta, config.heads.head_dim)


def _norm(config: ModelConfig, scope: Scope, size: int | None = None) -> RMSNorm:
    """Gemma stores a norm's weight minus 1."""
    return RMSNorm(scope, size or config.hidden_size, config.number("rms_norm_eps"), offset=1.0)
