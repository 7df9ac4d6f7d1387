"""The configs of the encoders, as embedders and as classifiers.

DistilBERT, RoBERTa and XLM-RoBERTa are stored as BERT: the first without token types, and the others without their
unused positions.
"""

import math

from tokenwire._common.gguf.settings import Config, Settings
from tokenwire.errors import SetupError

_CLASSIFIER_POOLING = {1: "mean", 2: "cls"}


def bert(settings: Settings, config: Config) -> Config:
    inner_size, eps = settings.count("feed_forward_length"), settings.get("attention.layer_norm_epsilon", float)
    if token_types := settings.header.tensors.get("token_types.weight"):
        return _encoder(settings, "Bert") | {
            "intermediate_size": inner_size,
            "layer_norm_eps": eps,
            "type_vocab_size": math.prod(token_types.shape[:-1]),
        }
    return _encoder(settings, "DistilBert") | {"hidden_dim": inner_size, "layer_norm_eps": eps}


def modern_bert(settings: Settings, config: Config) -> Config:
    settings.skip("rope.scaling.type")  # always "none"
    if (pooling := _CLASSIFIER_POOLING.get(settings.get("classifier.pooling_type", int, 1))) is None:
        settings.header.refuse(
            settings.key("classifier.pooling_type"), "it must be the mean (1) or the first token (2)"
        )
    rms_eps = settings.get("attention.layer_norm_rms_epsilon", float)  # where newer converters put it
    return _encoder(settings, "ModernBert") | {
        "intermediate_size": settings.count("feed_forward_length"),
        "hidden_activation": settings.get("hidden_activation", str),
        "norm_eps": settings.get("attention.layer_norm_epsilon", float, rms_eps),
        "global_rope_theta": settings.get("rope.freq_base", float),
        "local_rope_theta": settings.get("rope.freq_base_swa", float),
        "local_attention": settings.count("attention.sliding_window"),
        "global_attn_every_n_layers": settings.count("attention.sliding_window_pattern", 3),
        "norm_bias": settings.has_tensor("output_norm.bias"),
        "attention_bias": settings.has_tensor("blk.0.attn_qkv.bias"),
        "mlp_bias": settings.has_tensor("blk.0.ffn_up.bias"),
        "classifier_bias": settings.has_tensor("cls.bias"),
        "classifier_activation": settings.get("classifier.activation", str),
        "classifier_pooling": pooling,
    }


def _encoder(settings: Settings, family: str) -> Config:
    """A file with a head is a classifier. Every family's head is a hidden layer and an output layer."""
    config: Config = {"model_type": family.lower(), "is_causal": None}  # an encoder's config does not have the key
    labels = settings.get("classifier.output_labels", list)
    hidden, output = (settings.header.tensors.get(name) for name in ("cls.weight", "cls.output.weight"))
    if not hidden and not output:
        return config
    if not hidden or not output:
        raise SetupError(
            f"{settings.header.path} has only one of its classifier's two layers, so it cannot give the model's "
            "scores. llama.cpp's converter drops BERT's pooler: serve the original safetensors"
        )
    config["architectures"] = [f"{family}ForSequenceClassification"]
    if not labels:
        return config | {"num_labels": math.prod(output.shape[:-1])}
    return config | {"id2label": {str(index): label for index, label in enumerate(labels)}}
