"""The config of a BERT embedder. RoBERTa and XLM-RoBERTa are stored as BERT, without their unused positions."""

import math

from tokenwire._common.gguf.settings import Config, Settings
from tokenwire.errors import SetupError


def bert(settings: Settings, config: Config) -> Config:
    header = settings.header
    if any(name.startswith("cls.") for name in header.tensors):
        raise SetupError(f"{header.path} is a classifier or a reranker, which is served only from safetensors")
    if not settings.get("pooling_type", int):
        header.refuse(settings.key("pooling_type"), "an encoder's file must say how its embeddings are pooled")
    if not settings.has_tensor("token_types.weight"):
        raise SetupError(f"{header.path} lacks token_types.weight: DistilBERT is served only from safetensors")
    return {
        "model_type": "bert",
        "is_causal": None,  # an encoder's config does not have the key
        "intermediate_size": settings.count("feed_forward_length"),
        "layer_norm_eps": settings.get("attention.layer_norm_epsilon", float),
        "type_vocab_size": math.prod(header.tensors["token_types.weight"].shape[:-1]),
    }
