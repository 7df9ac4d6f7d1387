"""BERT and its close kin: RoBERTa, XLM-RoBERTa, MPNet and DistilBERT. Each norm comes after its residual sum.

Checkpoints are renamed to one set of names, so the families differ only in their positions, token types and heads.
"""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tokenwire_backend.layers import MLP, GroupedQueryAttention, Layer, LayerNorm, PositionEmbedding, Scope, StepContext
from tokenwire_backend.layers.host import HostLinear
from tokenwire_backend.layers.position_bias import RelativePositionBias
from tokenwire_backend.models.classifier import Classifier, is_classifier, read_labels
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.models.encoder import Encoder


class BertLayer(Layer):
    def __init__(self, model: "Bert", scope: Scope) -> None:
        config, size = model.config, model.config.hidden_size
        self.attention = GroupedQueryAttention(
            scope / "attention",
            size,
            config.heads,
            qkv=("self.query", "self.key", "self.value"),
            out="output.dense",
            rope=None,
            position_bias=model.position_bias,
            qkv_bias=True,
            out_bias=True,
        )
        self.attention_norm = model.build_norm(scope / "attention" / "output")
        inner, activation = config.count(model.inner_size_key), config.activation(model.activation_key)
        self.mlp = MLP(
            scope, size, inner, activation, up=("intermediate.dense",), down="output.dense", gated=False, bias=True
        )
        self.output_norm = model.build_norm(scope / "output")

    def forward(self, step: StepContext, x: Tensor) -> Tensor:
        update = self.attention(step, x)
        x = self.attention_norm.of_sum(step, update, step.live_rows("residual", x), "attended")
        return self.output_norm.of_sum(step, self.mlp(step, x), x, "normed")


class Bert(Encoder):
    renames: ClassVar[Mapping[str, str]] = {
        r"^(bert|roberta|mpnet|distilbert)\.": "",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
    }
    # The heads of pre-training, and buffers that older versions of transformers saved.
    unused_tensors = r"^(cls|lm_head|pooler|vocab_\w+)\.|(position|token_type)_ids$"
    inner_size_key, activation_key = "intermediate_size", "hidden_act"

    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        super().__init__(config, scope, "embeddings.word_embeddings")
        config.require("position_embedding_type", "absolute")
        embeddings, size, first = scope / "embeddings", config.hidden_size, self.first_position()
        self.max_positions -= first
        self.positions = PositionEmbedding(
            embeddings / "position_embeddings", config.max_position_embeddings, size, first
        )
        self.token_types = self.build_token_types(embeddings / "token_type_embeddings")
        self.embedding_norm = self.build_norm(embeddings)
        self.position_bias = self.build_position_bias(scope / "encoder")
        self.layers = [BertLayer(self, scope / "encoder" / "layer" / index) for index in range(config.num_layers)]
        if is_classifier(config):
            self.classifier = Classifier(config, self.build_head(scope, len(read_labels(config))), "cls")

    def forward(self, step: StepContext) -> Tensor:
        x = self.embed_tokens(step)
        if self.token_types and step.batch.token_types is not None:
            step.kernels.multiply_add(x, x, addend=self.token_types.look_up(step, step.batch.token_types))
        x = self.embedding_norm.of_sum(step, self.positions(step), x, "normed")
        for layer in self.layers:
            x = layer(step, x)
        return x

    def first_position(self) -> int:
        return 0

    def build_norm(self, owner: Scope) -> LayerNorm:
        return LayerNorm(owner / "LayerNorm", self.config.hidden_size, self.config.number("layer_norm_eps", 1e-12))

    def build_token_types(self, scope: Scope) -> PositionEmbedding | None:
        self.num_token_types = self.config.count("type_vocab_size")
        return PositionEmbedding(scope, self.num_token_types, self.config.hidden_size)

    def build_position_bias(self, scope: Scope) -> RelativePositionBias | None:
        return None

    def build_head(self, scope: Scope, num_labels: int) -> list[HostLinear]:
        size = self.config.hidden_size
        return [
            HostLinear(scope / "pooler.dense", size, size, "tanh"),
            HostLinear(scope / "classifier", size, num_labels),
        ]


class Roberta(Bert):
    def first_position(self) -> int:
        """The rows up to the padding token's id are not used."""
        return self.config.count("pad_token_id", low=0) + 1

    def build_head(self, scope: Scope, num_labels: int) -> list[HostLinear]:
        head, size = scope / "classifier", self.config.hidden_size
        return [HostLinear(head / "dense", size, size, "tanh"), HostLinear(head / "out_proj", size, num_labels)]


class MPNet(Roberta):
    renames: ClassVar[Mapping[str, str]] = {
        **Bert.renames,
        r"attn\.q\.": "self.query.",
        r"attn\.k\.": "self.key.",
        r"attn\.v\.": "self.value.",
        r"attn\.o\.": "output.dense.",
        r"attention\.LayerNorm": "attention.output.LayerNorm",
    }

    def first_position(self) -> int:
        return 2

    def build_token_types(self, scope: Scope) -> None:
        return None

    def build_position_bias(self, scope: Scope) -> RelativePositionBias:
        self.config.require("relative_attention_num_buckets", 32)
        return RelativePositionBias(
            scope / "relative_attention_bias", self.config.heads.num_heads, 32, max_distance=128
        )


class DistilBert(Bert):
    renames: ClassVar[Mapping[str, str]] = {
        **Bert.renames,
        r"^(transformer\.)?layer\.": "encoder.layer.",
        r"q_lin": "self.query",
        r"k_lin": "self.key",
        r"v_lin": "self.value",
        r"out_lin": "output.dense",
        r"sa_layer_norm": "attention.output.LayerNorm",
        r"ffn\.lin1": "intermediate.dense",
        r"ffn\.lin2": "output.dense",
        r"output_layer_norm": "output.LayerNorm",
    }
    inner_size_key, activation_key = "hidden_dim", "activation"

    def build_token_types(self, scope: Scope) -> None:
        return None

    def build_head(self, scope: Scope, num_labels: int) -> list[HostLinear]:
        size = self.config.hidden_size
        return [
            HostLinear(scope / "pre_classifier", size, size, "relu"),
            HostLinear(scope / "classifier", size, num_labels),
        ]
