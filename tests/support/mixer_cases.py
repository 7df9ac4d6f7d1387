"""A latent cache and slots of recurrent state that are driven through the op interface alone."""

import dataclasses

import torch

from tests.support.kernel_cases import Pages, ints, noise, poisoned
from tokenwire_kernels.ops import CONV_TAPS, AttentionParams, LatentCache


def padded(kernels, sequences, spans, dtype):
    """The spans' rows, and then a padding row of NaN."""
    rows = torch.cat([sequences[s][start:stop] for s, start, stop in spans])
    return torch.cat([rows, torch.full_like(rows[:1], torch.nan)]).to(kernels.device, dtype)


def by_span(out, spans):
    return out[:-1].cpu().split([stop - start for _, start, stop in spans])


class Latents:
    """Cached sequences in scattered blocks, with NaN elsewhere, and a query for each of their tokens."""

    def __init__(self, kernels, lengths, heads, size, width, dtype=torch.float32, block_size=16, cache_dtype=None):
        self.kernels, self.size, self.dtype = kernels, size, kernels.activation_dtype(dtype)
        self.rows = [noise(length, width, dtype=cache_dtype or dtype).float() for length in lengths]
        self.queries = [noise(length, heads, width, dtype=dtype).float() for length in lengths]
        self.weights = [noise(length, heads, dtype=dtype).float() for length in lengths]
        self.pages = Pages(kernels, AttentionParams(1, 1, 16, 1.0), dtype, self.rows, block_size)
        slots = (int(self.pages.table.max()) + 1) * block_size
        self.cache = LatentCache(poisoned(kernels, slots, width, dtype=cache_dtype or dtype), block_size)
        spans = [(s, 0, length) for s, length in enumerate(lengths)]
        kernels.cache_latents(padded(kernels, self.rows, spans, self.dtype), self.cache, self.pages.batch(spans, 1, 1))

    def select(self, spans, top_k):
        queries, weights = (padded(self.kernels, each, spans, self.dtype) for each in (self.queries, self.weights))
        selected = torch.full((len(queries), top_k), -7, dtype=torch.int32, device=self.kernels.device)
        self.kernels.select_tokens(selected, queries, weights, self.cache, self.pages.batch(spans, 1, 1))
        return selected

    def attend(self, spans, selected=None):
        queries = padded(self.kernels, self.queries, spans, self.dtype)
        plain, rope = queries[..., : self.size].contiguous(), queries[..., self.size :]
        out = poisoned(self.kernels, *plain.shape, dtype=self.dtype)
        self.kernels.latent_attention(out, plain, rope, self.cache, self.pages.batch(spans, 1, 1), 0.2, selected)
        return by_span(out, spans)


class States:
    """Sequences that go through the convolution and the recurrence. Every slot starts as NaN."""

    def __init__(self, kernels, params, lengths, dtype=torch.float32):
        self.kernels, self.params, self.dtype = kernels, params, kernels.activation_dtype(dtype)
        size, num_gates = params.qkv_size, params.num_heads * (2 if params.skip is None else 1)
        self.rows = [noise(length, size + num_gates, dtype=dtype).float() for length in lengths]
        self.taps, self.bias = noise(CONV_TAPS, size, scale=0.5), noise(size, scale=0.2)
        self.pages = Pages(kernels, AttentionParams(1, 1, 16, 1.0), dtype, self.rows)
        self.history = poisoned(kernels, 6, CONV_TAPS - 1, size, dtype=torch.float32)
        self.matrices = poisoned(kernels, 6, params.num_heads, params.key_dim * params.value_dim, dtype=torch.float32)

    def step(self, spans, sources, targets):
        """`targets` goes from (sequence, tokens so far) to a slot."""
        kernels, size = self.kernels, self.params.qkv_size
        slots = [targets.get((s, at + 1), -1) for s, start, stop in spans for at in range(start, stop)]
        batch = dataclasses.replace(
            self.pages.batch(spans, 1, 1),
            state_sources=ints(kernels, [*sources, -1]),
            state_targets=ints(kernels, [*slots, -1]),
        )
        rows = padded(kernels, self.rows, spans, self.dtype)
        qkv = poisoned(kernels, len(rows), size, dtype=self.dtype)
        out = poisoned(kernels, len(rows), self.params.num_heads * self.params.value_dim, dtype=self.dtype)
        kernels.causal_conv(
            qkv, rows[:, :size], self.history, batch, self.taps.to(kernels.device), self.bias.to(kernels.device)
        )
        kernels.recurrence(out, qkv, rows[:, size:], self.matrices, batch, self.params)
        return by_span(out, spans)
