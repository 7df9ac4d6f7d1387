"""One file for each architecture, built from `layers`, and the steps from a model's folder to a loaded model.

`read_config` reads config.json, `build_model` makes the architecture's layers without weights, and
`load_weights` fills them. To add an architecture, write its file and list it in `registry`. Any other decoder
runs through `fallback`.
"""

from tokenwire_backend.models.base import CausalLM
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.models.implementation import build_model, build_share, read_config
from tokenwire_backend.models.loader import load_weights
from tokenwire_backend.models.pooling import PoolingConfig, read_pooling

__all__ = [
    "CausalLM",
    "ModelConfig",
    "PoolingConfig",
    "build_model",
    "build_share",
    "load_weights",
    "read_config",
    "read_pooling",
]
