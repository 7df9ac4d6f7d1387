"""The one decoder.

A step is nothing but kernel ops on buffers that were made at load. It reads tensors' shapes and never
their values, so it can be recorded, or captured in a CUDA graph, and replayed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tokenwire_backend.models.spec import ModelSpec
from tokenwire_backend.models.vocabulary import SplitVocabulary, Vocabulary
from tokenwire_backend.parallel import Group
from tokenwire_kernels.ops import AttentionParams, Kernels, KVCache, NormParams, PackedWeight, TokenBatch


@dataclass(frozen=True)
class Layer:
    attention_norm: NormParams
    qkv: PackedWeight
    heads: AttentionParams
    out: PackedWeight
    attention_out_norm: NormParams | None
    mlp_norm: NormParams
    router: PackedWeight | None  # with a router, `up` and `down` are stacks of experts
    up: PackedWeight
    down: PackedWeight
    mlp_out_norm: NormParams | None


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        kernels: Kernels,
        group: Group,
        *,
        vocabulary: Vocabulary | SplitVocabulary,
        positions: PackedWeight | None,
        layers: Sequence[Layer],
        final_norm: NormParams,
        can_generate: bool,
        dtype: torch.dtype,
        max_tokens: int,
    ) -> None:
        self.spec = spec
        self.heads = [layer.heads for layer in layers]
        self.can_generate = can_generate  # False for an embedding model saved without its head: its logits mean nothing
        self._kernels, self._group = kernels, group
        self._vocabulary, self._positions, self._layers, self._final_norm = vocabulary, positions, layers, final_norm

        def buffer(width: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.zeros(max_tokens, width, dtype=dtype, device=kernels.device)

        self.hidden = buffer(spec.hidden_size)  # between steps the output; within one, the input of each matrix
        self._residual = buffer(spec.hidden_size)
        self._update = buffer(spec.hidden_size)  # what the next norm adds to the residual
        self._qkv = buffer(layers[0].qkv.out_features)
        self._attended = buffer(layers[0].out.in_features)
        self._inner = buffer(max(0 if layer.router else layer.down.in_features for layer in layers))
        self._routes = buffer(spec.experts, torch.float32)
        # Two numbers add up to the same bits in either order. More need a fixed one.
        ordered = kernels.batch_invariant and group.size > 2
        self._partial_sums = buffer(group.size * spec.hidden_size).view(-1) if ordered else None

    def forward(self, batch: TokenBatch, caches: Sequence[KVCache]) -> None:
        """Caches every token, and leaves the final states of `batch.output_rows` in `hidden[:R]`."""
        kernels, tokens, wanted = self._kernels, len(batch.token_ids), len(batch.output_rows)
        x, residual, update = self.hidden[:tokens], self._residual[:tokens], self._update[:tokens]
        qkv, attended = self._qkv[:tokens], self._attended[:tokens]

        self._vocabulary.embed(residual, batch.token_ids)
        if self._positions:
            kernels.embed(update, self._positions, batch.positions)
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            last = index == len(self._layers) - 1
            if index or self._positions:
                kernels.norm(x, update, layer.attention_norm, residual)
            else:
                kernels.norm(x, residual, layer.attention_norm)
            kernels.linear(qkv, x, layer.qkv, adapters=batch.adapters)
            kernels.rope_and_cache(qkv, cache, batch, layer.heads)
            if last and not wanted:
                return
            kernels.attention(attended, qkv, cache, batch, layer.heads)
            # Rows keep their places where an adapter must be looked up by row.
            if (
                last
                and wanted < tokens
                and not any(m and m.lora for m in (layer.out, layer.router, layer.up, layer.down))
            ):
                self._finish_wanted_rows(layer, attended, residual, batch.output_rows)
                return
            self._after_attention(layer, update, attended, residual, batch.adapters)
        kernels.norm(update, update, self._final_norm, residual)
        kernels.gather(self.hidden[:wanted], update, batch.output_rows)

    def logits(self, out: Tensor, hidden: Tensor) -> None:
        """Every rank must call it. On rank 0, `out` [rows, V] fp32 gets the logits of `hidden` [rows, width]."""
        self._vocabulary.logits(out, hidden)

    def _finish_wanted_rows(self, layer: Layer, attended: Tensor, residual: Tensor, rows: Tensor) -> None:
        """Past the last attention no token affects another, so the rest are dropped."""
        count, width = len(rows), attended.shape[1]
        # The queries and the last update are spent, so their buffers take the kept rows.
        kept_attended, kept_residual = self._qkv.view(-1)[: count * width].view(count, width), self._update[:count]
        self._kernels.gather(kept_attended, attended, rows)
        self._kernels.gather(kept_residual, residual, rows)
        update = self._residual[:count]
        self._after_attention(layer, update, kept_attended, kept_residual, adapters=None)
        self._kernels.norm(self.hidden[:count], update, self._final_norm, kept_residual)

    def _after_attention(
        self, layer: Layer, update: Tensor, attended: Tensor, residual: Tensor, adapters: Tensor | None
    ) -> None:
        """Adds attention's result to `residual`, and leaves the MLP's in `update`."""
        kernels, spec, rows = self._kernels, self.spec, len(update)
        x = self.hidden[:rows]
        kernels.linear(update, attended, layer.out, adapters=adapters)
        self._complete(update, layer.attention_out_norm)
        kernels.norm(x, update, layer.mlp_norm, residual)
        if layer.router:
            routes = self._routes[:rows]
            kernels.linear(routes, x, layer.router, adapters=adapters)
            kernels.experts(
                update,
                x,
                routes,
                layer.up,
                layer.down,
                top_k=spec.experts_per_token,
                normalize=spec.normalize_experts,
                activation=spec.activation,
                adapters=adapters,
            )
        else:
            inner = self._inner[:rows]
            kernels.linear(inner, x, layer.up, activation=spec.activation, adapters=adapters)
            kernels.linear(update, inner, layer.down, adapters=adapters)
        self._complete(update, layer.mlp_out_norm)

    def _complete(self, update: Tensor, norm: NormParams | None) -> None:
        if self._group.size > 1:
            self._kernels.between_ops(partial(self._group.sum, update, self._partial_sums))
        if norm:
            self._kernels.norm(update, update, norm)
