"""Inputs for the ops, and a paged cache that is driven through the op interface alone."""

import dataclasses
import itertools

import torch

from tokenwire_kernels.ops import (
    PADDING,
    AttentionParams,
    NormParams,
    RecurrenceParams,
    RoutingParams,
    SamplingTensors,
    TokenBatch,
)

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCE = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def noise(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def ints(kernels, values):
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)


def poisoned(kernels, *shape, dtype):
    return torch.full(shape, torch.nan, dtype=dtype, device=kernels.device)


def assert_near(actual, expected, dtype):
    """`dtype` is the narrowest type that the op may round to on the way."""
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(actual.cpu().double(), expected.double(), atol=tolerance, rtol=tolerance)


def make_norm(kernels, size, center=False):
    weight = (1 + noise(size, scale=0.2)).to(kernels.device)
    return NormParams(weight, 1e-5, noise(size).to(kernels.device) if center else None, center)


def make_heads(kernels, num_heads, num_kv_heads, head_dim, rotary=None, norms=False, **settings):
    rotary = head_dim if rotary is None else rotary
    rope = None
    if rotary:
        angles = torch.arange(8192.0)[:, None] * 10000 ** (-torch.arange(0, rotary, 2) / rotary)
        rope = torch.cat([angles.cos(), angles.sin()], -1).to(kernels.device)
    q_norm, k_norm = (make_norm(kernels, head_dim) if norms else None for _ in range(2))
    return AttentionParams(
        num_heads, num_kv_heads, head_dim, head_dim**-0.5, rope=rope, q_norm=q_norm, k_norm=k_norm, **settings
    )


def make_recurrence(kernels, num_heads, *sizes, mamba=False, **settings):
    a_log, dt_bias, skip = (noise(num_heads).to(kernels.device) for _ in range(3))
    return RecurrenceParams(num_heads, *sizes, a_log - 2, dt_bias, skip if mamba else None, **settings)


def route(kernels, logits, top_k, **settings):
    chosen = torch.empty(len(logits), top_k, dtype=torch.int32, device=kernels.device)
    weights = torch.empty_like(chosen, dtype=torch.float32)
    kernels.route(chosen, weights, logits, RoutingParams(**settings))
    return chosen, weights


def mix(kernels, out, x, logits, up, down, *, top_k, normalize, **settings):
    """A mixture of experts with softmax routing."""
    kernels.experts(out, x, *route(kernels, logits, top_k, normalize=normalize), up, down, **settings)


def make_draws(kernels, rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, keys=None):
    def column(value, dtype):
        return torch.as_tensor(value, dtype=dtype).expand(rows).contiguous().to(kernels.device)

    keys = torch.randint(-(2**63), 2**63 - 1, (rows,)) if keys is None else keys
    return SamplingTensors(
        column(temperature, torch.float32),
        column(top_k, torch.int32),
        column(top_p, torch.float32),
        column(min_p, torch.float32),
        column(keys, torch.int64),
    )


class Pages:
    """Sequences of given `qkv` rows, in scattered blocks of a cache whose other slots hold NaN."""

    def __init__(self, kernels, heads, dtype, sequences, block_size=16, cache_dtype=None):
        self.kernels, self.heads, self.sequences, self.block_size = kernels, heads, sequences, block_size
        self.dtype = kernels.activation_dtype(dtype)
        needs = [-(-len(rows) // block_size) for rows in sequences]
        free = torch.randperm(sum(needs) + 3).tolist()
        self.cache = kernels.new_cache(len(free), block_size, heads, cache_dtype or dtype)
        self.cache.keys.fill_(torch.nan)
        self.cache.values.fill_(torch.nan)
        self.table = torch.full((len(needs) + 2, max(needs) + 1), free.pop(), dtype=torch.int32)
        self.rows = torch.randperm(len(self.table)).tolist()
        for row, need in zip(self.rows, needs, strict=False):
            self.table[row, :need] = torch.tensor([free.pop() for _ in range(need)])

    def batch(self, spans, pad_tokens=0, pad_sequences=0):
        """`spans` holds (sequence, first position, end position)."""
        tokens = [(self.rows[s], position) for s, start, stop in spans for position in range(start, stop)]
        table, size, kernels = self.table.tolist(), self.block_size, self.kernels
        slots = [table[row][position // size] * size + position % size for row, position in tokens]
        starts = [0, *itertools.accumulate(stop - start for _, start, stop in spans)]
        total = len(tokens) + pad_tokens
        return TokenBatch(
            token_ids=ints(kernels, [0] * total),
            positions=ints(kernels, [position for _, position in tokens] + [0] * pad_tokens),
            slots=ints(kernels, slots + [-1] * pad_tokens),
            adapters=ints(kernels, [-1] * len(tokens) + [PADDING] * pad_tokens),
            query_starts=ints(kernels, starts + starts[-1:] * pad_sequences),
            context_lens=ints(kernels, [stop for *_, stop in spans] + [0] * pad_sequences),
            table_rows=ints(kernels, [self.rows[s] for s, *_ in spans] + [0] * pad_sequences),
            block_table=self.table.to(kernels.device),
            output_rows=ints(kernels, []),
            max_query_len=max(stop - start for _, start, stop in spans),
        )

    def write(self, spans, pad_tokens=0, pad_sequences=0):
        rows = torch.cat([self.sequences[s][start:stop] for s, start, stop in spans])
        qkv = poisoned(self.kernels, len(rows) + pad_tokens, rows.shape[1], dtype=self.dtype)
        qkv[: len(rows)] = rows
        batch = self.batch(spans, pad_tokens, pad_sequences)
        self.kernels.rope_and_cache(qkv, self.cache, batch, self.heads)
        return qkv, batch

    def step(self, spans, pad_tokens=0, pad_sequences=0, max_query_len=None):
        """Caches and attends, and returns each span's output."""
        qkv, batch = self.write(spans, pad_tokens, pad_sequences)
        batch = dataclasses.replace(batch, max_query_len=max_query_len or batch.max_query_len)
        out = poisoned(self.kernels, len(qkv), self.heads.num_heads * self.heads.head_dim, dtype=self.dtype)
        self.kernels.attention(out, qkv, self.cache, batch, self.heads)
        return out[: len(out) - pad_tokens].cpu().split([stop - start for _, start, stop in spans])


def qkv_rows(heads, length, dtype, scale=1.0):
    return noise(length, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim, dtype=dtype, scale=scale)
