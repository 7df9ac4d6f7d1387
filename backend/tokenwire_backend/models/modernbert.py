"""ModernBERT: an encoder with a decoder's parts. It has RoPE, a gated MLP, and a window in most of its layers."""

from torch import Tensor

from tokenwire_backend.layers import MLP, GroupedQueryAttention, Layer, LayerNorm, RotaryEmbedding, Scope, StepContext
from tokenwire_backend.layers.host import HOST_ACTIVATIONS, HostLayerNorm, HostLinear
from tokenwire_backend.models.classifier import Classifier, is_classifier, read_labels
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.models.encoder import Encoder
from tokenwire_backend.models.rope import build_rope


class ModernBertLayer(Layer):
    def __init__(self, config: ModelConfig, scope: Scope, index: int, rope: RotaryEmbedding, window: int) -> None:
        size, bias = config.hidden_size, config.flag("attention_bias")
        self.attention_norm = _norm(config, scope / "attn_norm") if index else None  # the embedding's norm is the first
        self.attention = GroupedQueryAttention(
            scope / "attn",
            size,
            config.heads,
            qkv=("Wqkv",),
            out="Wo",
            rope=rope,
            window=window,
            qkv_bias=bias,
            out_bias=bias,
        )
        self.mlp_norm = _norm(config, scope / "mlp_norm")
        inner, activation = config.count("intermediate_size"), config.activation("hidden_activation")
        self.mlp = MLP(scope / "mlp", size, inner, activation, up=("Wi",), down="Wo", bias=config.flag("mlp_bias"))

    def forward(self, step: StepContext, update: Tensor | None, residual: Tensor) -> Tensor:
        update = self.attention(step, self.attention_norm(step, update, residual) if self.attention_norm else residual)
        return self.mlp(step, self.mlp_norm(step, update, residual))


class ModernBert(Encoder):
    unused_tensors = r"^(head|decoder)\."  # of pre-training

    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        super().__init__(config, scope, "embeddings.tok_embeddings")
        config.skip(
            "position_embedding_type",
            "decoder_bias",
            "classifier_bias",
            "classifier_pooling",
            "sparse_pred_ignore_index",
        )
        self.embedding_norm = _norm(config, scope / "embeddings" / "norm")
        self.global_rope, self.local_rope = (
            _rope(config, "full_attention", "global"),
            _rope(config, "sliding_attention", "local"),
        )
        self.layers = [self.build_layer(scope / "layers" / index, index) for index in range(config.num_layers)]
        self.norm = _norm(config, scope / "final_norm")
        if is_classifier(config):
            self.classifier = _classifier(config, scope)

    def forward(self, step: StepContext) -> Tensor:
        residual, update = self.embedding_norm.in_place(step, self.embed_tokens(step)), None
        for layer in self.layers:
            update = layer(step, update, residual)
        return self.norm(step, update, residual)

    def build_layer(self, scope: Scope, index: int) -> ModernBertLayer:
        """A local layer sees half of `local_attention` to each side."""
        config = self.config
        window, period = config.count("local_attention") // 2 + 1, config.count("global_attn_every_n_layers", 3)
        if config.is_sliding(index, default=index % period > 0):
            return ModernBertLayer(config, scope, index, self.local_rope, window)
        return ModernBertLayer(config, scope, index, self.global_rope, 0)


def _norm(config: ModelConfig, scope: Scope) -> LayerNorm:
    return LayerNorm(
        scope, config.hidden_size, config.number("norm_eps"), bias=config.flag("norm_bias"), adaptable=False
    )


def _rope(config: ModelConfig, layer_type: str, reach: str) -> RotaryEmbedding:
    theta = config.number(f"{reach}_rope_theta", config.default_theta[reach])
    return build_rope(config, config.section("rope_parameters").section(layer_type), theta, config.heads.head_dim)


def _classifier(config: ModelConfig, scope: Scope) -> Classifier:
    size, activation = (
        config.hidden_size,
        config.choice("classifier_activation", {name: name for name in HOST_ACTIVATIONS}),
    )
    layers: list[HostLinear | HostLayerNorm] = [
        HostLinear(scope / "head" / "dense", size, size, activation, bias=config.flag("classifier_bias")),
        HostLayerNorm(scope / "head" / "norm", size, config.number("norm_eps"), bias=config.flag("norm_bias")),
        HostLinear(scope / "classifier", size, len(read_labels(config))),
    ]
    return Classifier(config, layers, config.choice("classifier_pooling", {"cls": "cls", "mean": "mean"}))
