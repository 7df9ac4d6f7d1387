"""What the encoders have in common. Every token sees its whole sequence, so a prompt runs in one step or not at all.

Nothing outlives that step. The layers take turns with one cache, which holds one step's keys and values.
"""

from typing import Any

import torch

from tokenwire_backend.layers import LMHead, PagedAttention, Scope, TokenEmbedding
from tokenwire_backend.models.base import CausalLM
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.models.pooling import saved_max_length
from tokenwire_backend.models.shared_cache import LayerGroups


class Encoder(CausalLM):
    is_encoder = True

    def __init__(self, config: ModelConfig, scope: Scope, table: str) -> None:
        """`table` names the token embedding."""
        super().__init__(config, scope)
        config.require("is_decoder", False)
        config.require("add_cross_attention", False)
        config.skip("classifier_activation", "chunk_size_feed_forward", "tie_weights_")
        self.tasks = frozenset({"pool"})
        self.max_positions = config.max_position_embeddings
        self.embed_tokens = TokenEmbedding(scope / table, config.vocab_size, config.hidden_size)
        self.lm_head = LMHead(scope / "unused_head", self.embed_tokens, tied=True)

    @property
    def default_positions(self) -> int:
        return min(self.max_positions, saved_max_length(self.config.location) or self.max_positions)

    @property
    def layer_groups(self) -> LayerGroups:
        return LayerGroups([], [], may_mix_shapes=False)

    @property
    def attention_break_even(self) -> float:
        return torch.inf

    def cache_bytes_per_token(self, dtype: torch.dtype) -> int:
        return super().cache_bytes_per_token(dtype) // self.config.num_layers

    def new_caches(self, num_blocks: int, block_size: int, dtype: torch.dtype, num_states: int = 0) -> list[Any]:
        layers = self.find(PagedAttention)
        return [self.store.kernels.new_cache(num_blocks, block_size, layers[0].params, dtype)] * len(layers)
