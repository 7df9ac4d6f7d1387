"""The parts that models are built from.

A layer's constructor only declares: which weights it needs, and which state it keeps between steps. `load` then gives
it the weights. `forward` calls kernel ops on scratch tensors from the step's context. It reads shapes and never values,
so a step can be recorded, or captured in a CUDA graph, and replayed.

Shapes in comments: T is the step's tokens, R its output rows, H the hidden size and V the vocabulary.
"""

from tokenwire_backend.layers.attention import AttentionHeads, GroupedQueryAttention, PagedAttention
from tokenwire_backend.layers.base import Layer, Scope
from tokenwire_backend.layers.context import StepContext, Workspace
from tokenwire_backend.layers.embedding import LMHead, PositionEmbedding, TokenEmbedding
from tokenwire_backend.layers.experts import Experts, MixtureOfExperts, Router
from tokenwire_backend.layers.latent_attention import LatentAttention, LatentHeads, PagedLatentAttention, SparseIndexer
from tokenwire_backend.layers.linear import Linear
from tokenwire_backend.layers.mlp import MLP
from tokenwire_backend.layers.norm import LayerNorm, RMSNorm, WeightlessRMSNorm
from tokenwire_backend.layers.recurrent import GatedDeltaNet, Mamba2, Recurrence, RecurrentHeads
from tokenwire_backend.layers.rope import QueryTemperature, RotaryEmbedding
from tokenwire_backend.layers.vector import Vector

__all__ = [
    "MLP",
    "AttentionHeads",
    "Experts",
    "GatedDeltaNet",
    "GroupedQueryAttention",
    "LMHead",
    "LatentAttention",
    "LatentHeads",
    "Layer",
    "LayerNorm",
    "Linear",
    "Mamba2",
    "MixtureOfExperts",
    "PagedAttention",
    "PagedLatentAttention",
    "PositionEmbedding",
    "QueryTemperature",
    "RMSNorm",
    "Recurrence",
    "RecurrentHeads",
    "RotaryEmbedding",
    "Router",
    "Scope",
    "SparseIndexer",
    "StepContext",
    "TokenEmbedding",
    "Vector",
    "WeightlessRMSNorm",
    "Workspace",
]
