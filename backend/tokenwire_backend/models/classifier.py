"""What turns a model into a classifier or a reranker: a head on its pooled state, and the names of its outputs."""

from collections.abc import Sequence
from typing import Literal

from tokenwire_backend.layers import Layer, Scope
from tokenwire_backend.layers.host import HostLayerNorm, HostLinear, HostVector
from tokenwire_backend.models.config import ModelConfig

ScoreActivation = Literal["softmax", "sigmoid", "identity"]

_MAX_LABELS = 1 << 16
_NAMED_ACTIVATIONS: dict[str, ScoreActivation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Softmax": "softmax"}
_BY_PROBLEM: dict[str, ScoreActivation] = {"regression": "identity", "multi_label_classification": "sigmoid"}


class Classifier(Layer):
    def __init__(
        self,
        config: ModelConfig,
        layers: Sequence[HostLinear | HostLayerNorm],
        pooling: str,
        tokens: Sequence[str] = (),
    ) -> None:
        """A head of `tokens` has no layers: its logits are those that the language model gives these tokens."""
        self.layers = list(layers)
        self.pooling = pooling
        self.tokens = tuple(tokens)
        # Two tokens, such as "no" and "yes", make one score: the second's logit less the first's.
        self.labels = tuple(tokens[1:] if len(tokens) == 2 else tokens or read_labels(config))
        self.activation = _read_activation(config, len(self.labels))

    def logits(self, pooled: HostVector) -> HostVector:
        for layer in self.layers:
            pooled = layer.apply(pooled)
        return pooled[1:] - pooled[0] if len(self.tokens) == 2 else pooled


def is_classifier(config: ModelConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures)


def decoder_classifier(config: ModelConfig, scope: Scope) -> Classifier:
    """Reads the last token. `classifier_from_token` is vLLM's override for a reranker with no head of its own."""
    config.skip("is_original_qwen3_reranker", "method")
    if tokens := [str(each) for each in config.items("classifier_from_token")]:
        return Classifier(config, [], "last", tokens)
    score = HostLinear(scope / "score", config.hidden_size, len(read_labels(config)), bias=False)
    return Classifier(config, [score], "last")


def read_labels(config: ModelConfig) -> list[str]:
    names = config.section("id2label").values
    count = len(names) or config.count("num_labels", 2)
    if count > _MAX_LABELS:
        config.refuse("id2label" if names else "num_labels", f"a classifier may have at most {_MAX_LABELS} labels")
    return [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)]


def _read_activation(config: ModelConfig, num_labels: int) -> ScoreActivation:
    """sentence-transformers saves a cross-encoder's activation as a class's name, under either of two keys."""
    newer, older = config.section("sentence_transformers"), "sbert_ce_default_activation_function"
    owner, key = (newer, "activation_fn") if "activation_fn" in newer else (config, older)
    if name := owner.get(key):
        return _NAMED_ACTIVATIONS.get(str(name).rpartition(".")[2]) or owner.refuse(
            key, "only Identity, Sigmoid and Softmax are supported"
        )
    return _BY_PROBLEM.get(str(config.get("problem_type")), "sigmoid" if num_labels == 1 else "softmax")
