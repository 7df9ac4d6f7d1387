"""The checks of the ops on views, on a latent cache and on recurrent state."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenwire_kernels.ops import (
    CONV_TAPS,
    AttentionParams,
    Kernels,
    LatentCache,
    RecentTokens,
    RecurrenceParams,
    TokenBatch,
)
from tokenwire_kernels.selfcheck.checks import OpChecks, OpMismatch

_TOP_K = 40


class LatentShape(NamedTuple):
    num_heads: int
    value_dim: int
    width: int


class MixerChecks(OpChecks):
    def norm_groups(self) -> None:
        weight = self._random(3, 48).float()
        self._compare(
            "a view", lambda k, x: k.norm_groups(x[..., :48], x[..., :48], weight, 1e-5), self._random(5, 3, 64)
        )

    def multiply_add(self) -> None:
        x, wide, narrow = self._random(5, self.size), self._random(5, 2 * self.size), self._random(5, 1)
        self._compare("a gate", lambda k, out: k.multiply_add(out, out, wide[:, self.size :], "silu"), x)
        self._compare("one gate a row", lambda k, out: k.multiply_add(out, x, narrow, "sigmoid", out), x)

    def rotate(self, shape: LatentShape) -> None:
        size = shape.width - shape.value_dim or 16
        rope, positions = self._random(9, size).float(), self._ints([8, 0, 3])
        x = self._random(3, shape.num_heads, shape.width)
        self._compare("3 tokens", lambda k, x: k.rotate(x[..., -size:], rope, positions, True), x)

    def linear_by_head(self, shape: LatentShape, rank: int) -> None:
        heads, adapters = min(shape.num_heads, 8), self._ints([0, -1, 1] * self.most_rows)
        stack, x = (
            self._matrix(heads, 32, shape.value_dim, rank=rank),
            self._random(self.most_rows, heads, shape.value_dim),
        )

        def project(kernels: Kernels, out: Tensor) -> None:
            kernels.linear_by_head(out.view(len(out), heads, -1), x[: len(out)], stack, adapters[: len(out)])

        self._at_each_size("a stack", project, heads * 32)

    def cache_latents(self, shape: LatentShape) -> None:
        cache, batch = self._latent_step(shape, [(40, 1), (11, 22)])
        x = self._random(len(batch.slots), shape.width)
        self._compare(
            "23 tokens",
            lambda k, rows: k.cache_latents(x, replace(cache, rows=rows), batch),
            torch.zeros_like(cache.rows),
        )

    def select_tokens(self, shape: LatentShape, rate: int = 1) -> None:
        """A near tie may go either way, so it compares the scores of what was selected."""
        cache, batch = self._latent_step(shape, [(self.longest, 2)])
        queries, weights = self._random(3, shape.num_heads, shape.width), self._random(3, shape.num_heads)
        cache, top_k = replace(cache, rate=rate), min(_TOP_K, self.longest // rate // 2)
        positions = torch.arange(self.longest + 2, device=self.device)[rate - 1 :: rate]
        keys = cache.rows[
            batch.block_table[0, positions // self.block_size] * self.block_size + positions % self.block_size
        ]
        scores = (weights.float()[:, None] @ (queries.float() @ keys.float().T).relu())[:2, 0]

        def select(kernels: Kernels, out: Tensor) -> None:
            selected = torch.zeros(3, top_k, dtype=torch.int32, device=self.device)
            kernels.select_tokens(selected, queries, weights, cache, batch)
            if not (selected[:2].diff() > 0).all():
                raise OpMismatch("its positions are not in ascending order")
            out.copy_(scores.gather(1, selected[:2].long()).sort().values)

        self._compare("2 tokens", select, self._nans(2, top_k).float())

    def latent_attention(self, shape: LatentShape) -> None:
        cache, batch = self._latent_step(shape, [(self.longest, 1), (_TOP_K + 9, min(self.most_rows // 16, 64))])
        queries = self._random(len(batch.slots), shape.num_heads, shape.width)
        plain, rope = queries[..., : shape.value_dim].contiguous(), queries[..., shape.value_dim :]
        rope_queries, recent = rope if rope.numel() else None, None
        if rope_queries is None:  # as in DeepSeek V4
            recent = RecentTokens(cache, 30, self._random(shape.num_heads).float(), batch.table_rows)
        some = torch.arange(3, 3 + _TOP_K, dtype=torch.int32, device=self.device).repeat(len(queries), 1)

        def attend(what: str, batch: TokenBatch, count: int, selected: Tensor | None = None) -> Tensor:
            def call(kernels: Kernels, out: Tensor) -> None:
                own_rope, scale = None if rope_queries is None else rope_queries[:count], shape.width**-0.5
                kernels.latent_attention(out, plain[:count], own_rope, cache, batch, scale, selected, recent)
                out[-1] = 0  # the padding token

            return self._compare(what, call, self._nans(count, shape.num_heads, shape.value_dim))

        attend("selected positions", batch, len(queries), some)
        whole, decode = (
            attend("a mixed batch", batch, len(queries)),
            replace(batch, query_starts=self._ints([0, 1, 1, 1])),
        )
        self._require_same_bits("a decode step", attend("a decode step", decode, 2)[0], whole[0])

    def causal_conv(self, params: RecurrenceParams) -> None:
        batch, size = self._recurrent_step(), params.qkv_size
        x, (bias, *taps) = self._random(8, size), self._random(1 + CONV_TAPS, size).float()

        def convolve(kernels: Kernels, out: Tensor, states: Tensor) -> None:
            kernels.causal_conv(out, x, states, batch, torch.stack(taps), bias.clone())
            out[-1] = 0

        self._compare("7 tokens", convolve, self._nans(8, size), self._random(3, CONV_TAPS - 1, size).float())

    def recurrence(self, params: RecurrenceParams) -> None:
        batch, heads = self._recurrent_step(), params.num_heads
        qkv, gates = self._random(8, params.qkv_size), self._random(8, heads * (2 if params.skip is None else 1))

        def scan(kernels: Kernels, out: Tensor, states: Tensor) -> None:
            kernels.recurrence(out, qkv, gates, states, batch, params)
            out[-1] = 0

        states = self._random(3, heads, params.key_dim * params.value_dim).float()
        self._compare("7 tokens", scan, self._nans(8, heads * params.value_dim), states)

    def compress(self, rate: int, size: int, width: int) -> None:
        batch, x, bias = self._recurrent_step(), self._random(8, 2 * width), self._random(rate, width).float()

        def pool(kernels: Kernels, out: Tensor, states: Tensor) -> None:
            kernels.compress(out, x, states, batch, bias)
            out[-1] = 0

        self._compare("7 tokens", pool, self._nans(8, size), self._random(3, 6, size).float().abs())

    def stream_weights(self, streams: int) -> None:
        x, scales = self._logits(9, streams * (2 + streams)), self._floats([0.5, 1, 0.7])
        self._compare("9 tokens", lambda k, out: k.stream_weights(out, streams, scales, x[0], 5, 1e-6), x, exact=True)

    def _latent_step(self, shape: LatentShape, lengths: list[tuple[int, int]]) -> tuple[LatentCache, TokenBatch]:
        _, cache, batch = self._step(AttentionParams(1, 1, shape.width, 1.0), lengths)
        return LatentCache(cache.keys.view(-1, shape.width), self.block_size), batch

    def _recurrent_step(self) -> TokenBatch:
        """A decode that overwrites its state, and a new prompt that saves one on its way."""
        batch = self._step(AttentionParams(1, 1, 16, 1.0), [(9, 1), (0, 6)])[2]
        sources, targets = self._ints([1, -1, -1]), self._ints([1, -1, -1, 2, -1, -1, 0, -1])
        return replace(batch, state_sources=sources, state_targets=targets)
