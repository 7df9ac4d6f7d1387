"""Llama 2 and 3, and models with the same architecture, such as SmolLM2.

Most decoders differ from it in a part or two. They subclass `Llama` and override how those parts are built.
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
from tokenwire_backend.models.rope import read_rope


class LlamaDecoderLayer(Layer):
    def __init__(self, input_norm: RMSNorm, attention: Layer, post_attention_norm: RMSNorm, mlp: Layer) -> None:
        self.input_norm = input_norm
        self.attention = attention
        self.post_attention_norm = post_attention_norm
        self.mlp = mlp

    def forward(self, step: StepContext, update: Tensor | None, residual: Tensor) -> Tensor:
        """Each norm first adds the last block's `update` to `residual`. All three are [T, H]."""
        update = self.attention(step, self.input_norm(step, update, residual))
        return self.mlp(step, self.post_attention_norm(step, update, residual))


class Llama(Decoder):
    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        super().__init__(config, scope)
        self.embed_tokens = TokenEmbedding(scope / "embed_tokens", config.vocab_size, config.hidden_size)
        self.lm_head = LMHead(scope / "lm_head", self.embed_tokens, tied=config.tie_word_embeddings)
        self.rope = self.build_rope()
        self.max_positions = self.rope.max_positions
        self.layers = [self.build_layer(scope / "layers" / index, index) for index in range(config.num_layers)]
        self.norm = self.build_norm(scope / "norm", config.hidden_size)

    def build_layer(self, scope: Scope, index: int) -> Layer:
        return LlamaDecoderLayer(
            self.build_norm(scope / "input_layernorm", self.config.hidden_size),
            self.build_attention(scope / "self_attn", index),
            self.build_norm(scope / "post_attention_layernorm", self.config.hidden_size),
            self.build_mlp(scope, index),
        )

    def build_attention(self, scope: Scope, index: int) -> Layer:
        config = self.config
        return GroupedQueryAttention(
            scope,
            config.hidden_size,
            config.heads,
            qkv=("q_proj", "k_proj", "v_proj"),
            out="o_proj",
            rope=self.rope,
            qkv_bias=config.flag("attention_bias"),
            out_bias=config.flag("attention_bias"),
        )

    def build_mlp(self, layer_scope: Scope, index: int) -> Layer:
        config = self.config
        return MLP(
            layer_scope / "mlp",
            config.hidden_size,
            config.count("intermediate_size"),
            config.activation("hidden_act"),
            up=("gate_proj", "up_proj"),
            down="down_proj",
            bias=config.flag("mlp_bias"),
        )

    def build_norm(self, scope: Scope, size: int) -> RMSNorm:
        return RMSNorm(scope, size, self.config.number("rms_norm_eps"))

    def build_rope(self) -> RotaryEmbedding:
        return read_rope(self.config)
