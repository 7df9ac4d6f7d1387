"""GPT-2: learned positions, LayerNorm, biases everywhere and an MLP with no gate. Matrices are stored [in, out]."""

from torch import Tensor

from tokenwire_backend.layers import (
    MLP,
    GroupedQueryAttention,
    Layer,
    LayerNorm,
    LMHead,
    PositionEmbedding,
    Scope,
    StepContext,
    TokenEmbedding,
)
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.models.decoder import Carried, Decoder


class GPT2Block(Layer):
    def __init__(self, config: ModelConfig, scope: Scope, index: int) -> None:
        size, eps = config.hidden_size, config.number("layer_norm_epsilon")
        scale = config.heads.head_dim**-0.5 if config.flag("scale_attn_weights") else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1
        self.ln_1 = LayerNorm(scope / "ln_1", size, eps)
        self.attention = GroupedQueryAttention(
            scope / "attn",
            size,
            config.heads,
            qkv=("c_attn",),
            out="c_proj",
            rope=None,
            scale=scale,
            qkv_bias=True,
            out_bias=True,
            transposed=True,
        )
        self.ln_2 = LayerNorm(scope / "ln_2", size, eps)
        self.mlp = MLP(
            scope / "mlp",
            size,
            config.count("n_inner", 4 * size),
            config.activation("activation_function"),
            up=("c_fc",),
            down="c_proj",
            gated=False,
            bias=True,
            transposed=True,
        )

    def forward(self, step: StepContext, update: Tensor, residual: Tensor) -> Tensor:
        update = self.attention(step, self.ln_1(step, update, residual))
        return self.mlp(step, self.ln_2(step, update, residual))


class GPT2(Decoder):
    unused_tensors = r"\.attn\.(masked_)?bias$"  # causal masks, which older versions of transformers saved

    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        super().__init__(config, scope)
        config.skip("reorder_and_upcast_attn")  # attention scores are always fp32 here
        size = config.hidden_size
        if size % config.heads.num_heads:
            config.refuse("n_head", f"it must divide the width of {size}")
        self.max_positions = config.max_position_embeddings
        self.embed_tokens = TokenEmbedding(scope / "wte", config.vocab_size, size)
        self.lm_head = LMHead(scope / "lm_head", self.embed_tokens, tied=config.tie_word_embeddings)
        self.wpe = PositionEmbedding(scope / "wpe", self.max_positions, size)
        self.layers = [GPT2Block(config, scope / "h" / index, index) for index in range(config.num_layers)]
        self.norm = LayerNorm(scope / "ln_f", size, config.number("layer_norm_epsilon"))

    def embed(self, step: StepContext) -> Carried:
        return self.embed_tokens(step), self.wpe(step)  # the first norm adds the two

    def input_layers(self) -> list[Layer]:
        return [self.embed_tokens, self.wpe]
