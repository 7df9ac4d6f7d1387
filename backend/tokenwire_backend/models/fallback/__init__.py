"""Runs a decoder that has no file of its own through transformers' module, on our kernels and our paged cache.

A step's tokens go through the module as one row, each with its position. That is right only if tokens affect each other
through attention alone, and if that attention is one that our kernels compute. `probe` finds that out from the config,
and `runtime/fallback_check.py` confirms it on the loaded weights.

Only transformers' own classes run, and never code from a checkpoint.
"""

from tokenwire_backend.models.fallback.checkpoint import open_converted_checkpoint
from tokenwire_backend.models.fallback.config import TransformersConfig
from tokenwire_backend.models.fallback.model import TransformersModel

__all__ = ["TransformersConfig", "TransformersModel", "open_converted_checkpoint"]
