"""A check of each op that most models use, and what all checks share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tokenwire_kernels.codes import CODE_TYPES
from tokenwire_kernels.ops import (
    PADDING,
    AttentionParams,
    Kernels,
    KVCache,
    LoraStack,
    NormParams,
    PackedWeight,
    RoutingParams,
    SamplingTensors,
    TokenBatch,
)
from tokenwire_kernels.quantize import fp8_span
from tokenwire_kernels.reference import ReferenceKernels
from tokenwire_kernels.weight import Weight

# As a share of the largest value in a row. fp32's is tight enough to notice tf32.
_TOLERANCE = {torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_FP8_TOLERANCE = 0.13  # a key or an activation that differs in its last bit may round to the next fp8 number


def _random_like(like: Weight, shape: tuple[int, ...], generator: torch.Generator) -> Weight:
    """Random codes in the layout of a packed weight, with table entries drawn from its own."""
    bits, dtype = CODE_TYPES[like.format]
    codes = torch.randint(2**bits, shape, generator=generator, dtype=torch.uint8)
    if like.format == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    made: dict[str, Any] = {}
    for name, table in like.tables.items():
        span = like.table_span(name)
        size = (*shape[:-1], -(-(like.first_input + shape[-1]) // span) if span else 1)
        entries = table.flatten()[:4096].cpu().float()
        made[name] = entries[torch.randint(len(entries), size, generator=generator)].to(table.dtype)
    if like.group_index is not None:
        groups = made["scales"].shape[-1]
        made["group_index"] = torch.randint(groups, (*shape[:-2], shape[-1]), generator=generator, dtype=torch.int32)
    return replace(like, codes=codes.view(dtype), **made)


class OpMismatch(Exception):
    pass


@dataclass
class OpChecks:
    kernels: Kernels
    dtype: torch.dtype
    cache_dtype: torch.dtype
    size: int
    block_size: int
    int8: bool
    like: Weight | None = None  # if set, matrices get its layout

    def __post_init__(self) -> None:
        self.device = self.kernels.device
        self.reference = ReferenceKernels(self.device, self.kernels.fp8_arithmetic)
        self.generator = torch.Generator().manual_seed(0)
        # Enough to reach the largest tiles and every split: fewer in the interpreter, which has smaller thresholds.
        self.most_rows, self.longest = (70, 280) if self.device.type == "cpu" else (1024, 4500)

    def embed(self) -> None:
        table, ids = self._matrix(50, self.size), self._ints([49, 0, 7, 7, 20])
        self._compare("5 tokens", lambda k, out: k.embed(out, table, ids, 1.5), self._nans(5, self.size))

    def gather(self) -> None:
        x, rows = self._random(9, self.size), self._ints([8, 0, 3])
        self._compare("3 rows", lambda k, out: k.gather(out, x, rows), self._nans(3, self.size))

    def sum_in_order(self) -> None:
        terms = self._random(4, 5, self.size)
        self._compare("4 terms", lambda k, out: k.sum_in_order(out, terms), self._nans(5, self.size))

    def norm(self) -> None:
        x, residual = self._random(2, 9, self.size) + 0.5
        gain, bias = self._random(2, self.size).float()
        rms, layer = NormParams(gain.clone(), 1e-5), NormParams(gain.clone(), 1e-5, bias.clone(), center=True)
        self._compare("RMSNorm", lambda k, out: k.norm(out, out, rms), x)
        self._compare("RMSNorm with a residual", lambda k, out, total: k.norm(out, out, rms, total), x, residual)
        self._compare("LayerNorm with a residual", lambda k, out, total: k.norm(out, out, layer, total), x, residual)

    def gated_linear(self, inner: int, rank: int) -> PackedWeight:
        up = self._matrix(2 * min(inner, 1024), self.size, gated=True, rank=rank)
        x, adapters = self._random(self.most_rows, self.size), self._ints([0, -1, 1] * self.most_rows)

        def gate(kernels: Kernels, out: Tensor) -> None:
            kernels.linear(out, x[: len(out)], up, activation="silu", adapters=adapters[: len(out)])

        self._at_each_size("a gated matrix", gate, up.out_features // 2)
        return up

    def linear(self, inner: int, rank: int) -> None:
        up, x, adapters = self.gated_linear(inner, rank), self._random(3, self.size), self._ints([0, -1, 1])
        down = self._matrix(min(self.size, 256), inner, bias=True, rank=rank)
        deep, out = self._random(3, inner), self._nans(3, down.out_features)
        self._compare(
            "a bias", lambda k, out: k.linear(out, deep, down, activation="gelu_tanh", adapters=adapters), out
        )
        head = replace(up, gated=False)
        self._compare(
            "logits", lambda k, out: k.linear(out, x, head, soft_cap=5.0), self._nans(3, head.out_features).float()
        )

    def route(self, count: int, top_k: int, params: RoutingParams) -> None:
        logits = self._logits(9, count) / 3

        def choose(kernels: Kernels, chosen: Tensor, weights: Tensor) -> None:
            indices = torch.empty_like(chosen, dtype=torch.int32)
            kernels.route(indices, weights, logits, params)
            chosen.copy_(indices)

        self._compare("9 tokens", choose, *self._nans(2, 9, top_k).float(), exact=True)

    def experts(self, count: int, top_k: int, rank: int) -> None:
        up = self._matrix(count, 128, self.size, gated=True, bias=True, rank=rank)
        down = self._matrix(count, self.size, 64, rank=rank)
        adapters = self._ints([0, -1, PADDING, 1] * self.most_rows)
        x, best = self._random(self.most_rows, self.size), self._logits(self.most_rows, count).softmax(-1).topk(top_k)

        def mix(kernels: Kernels, out: Tensor) -> None:
            rows = slice(len(out))
            inputs = x[rows], best.indices[rows].int(), best.values[rows], up, down
            kernels.experts(out, *inputs, activation="silu", adapters=adapters[rows])
            out[2::4] = 0  # the padding rows

        rounds_inner = self.kernels.fp8_arithmetic and fp8_span(self.like) > 0
        self._at_each_size("a mixture", mix, self.size, _FP8_TOLERANCE if rounds_inner else 0)

    def rope_and_cache(self, heads: AttentionParams) -> None:
        qkv, cache, batch = self._step(heads, [(40, 1), (11, 22)])
        if heads.rope is not None:
            batch = replace(batch, positions=batch.positions * 997 % len(heads.rope))

        def write(kernels: Kernels, rows: Tensor, keys: Tensor, values: Tensor) -> None:
            kernels.rope_and_cache(rows, KVCache(keys, values, self.block_size), batch, heads)
            rows[:, heads.num_heads * heads.head_dim :] = 0  # unspecified, as is the padding token
            rows[-1] = 0

        self._compare("23 tokens", write, qkv, torch.zeros_like(cache.keys), torch.zeros_like(cache.values))

    def attention(self, heads: AttentionParams) -> None:
        prompt = min(self.most_rows, 150)
        qkv, cache, mixed = self._step(heads, [(self.longest, 1), (self.block_size, 3), (self.longest // 2, prompt)])
        last = 3 + prompt

        def attend(what: str, queries: Tensor, batch: TokenBatch) -> Tensor:
            def call(kernels: Kernels, out: Tensor) -> None:
                kernels.attention(out, queries, cache, batch, heads)
                out[-1] = 0  # the padding token

            return self._compare(what, call, self._nans(len(queries), heads.num_heads * heads.head_dim))

        first = attend("a mixed batch", qkv, mixed)
        # The last token of each sequence again, as a decode step.
        decodes = replace(mixed, query_starts=self._ints([0, 1, 2, 3, 3]), max_query_len=1)
        rows = [0, 3, last, last + 1]
        self._require_same_bits("a decode step", attend("a decode step", qkv[rows], decodes), first[rows])

    def adjust(self, size: int) -> None:
        rows, ids = self._ints([0, 2, 2]), self._ints([size - 1, 0, size // 2])
        penalty, offset = self._floats([2, 0.5, 1]), self._floats([3, 0, -torch.inf])
        self._compare(
            "3 logits", lambda k, x: k.adjust(x, rows, ids, penalty, offset), self._logits(3, size), exact=True
        )

    def mask(self, size: int) -> None:
        bits = torch.randint(-(2**31), 2**31, (2, -(-size // 32)), generator=self.generator).int().to(self.device)
        self._compare("2 rows", lambda k, x: k.mask(x, self._ints([2, 0]), bits), self._logits(3, size), exact=True)

    def log_softmax(self, size: int) -> None:
        self._compare("3 rows", lambda k, x: x.copy_(k.log_softmax(x)), self._logits(3, size), exact=True)

    def sample(self, size: int) -> None:
        # Temperature, top-k, top-p and min-p. High temperatures make a wrongly kept token likely to win.
        settings = [(0, 0, 1, 0), (2, 0, 1, 0), (9, 5, 1, 0), (3, 0, 0.2, 0), (3, 0, 1, 0.5), (5, 40, 0.5, 0.01)]
        settings *= max(1, self.most_rows // 256)
        temperature, top_k, top_p, min_p = map(self._floats, zip(*settings, settings[0], strict=True))
        keys = torch.randint(-(2**63), 2**63 - 1, top_p.shape, generator=self.generator).to(self.device)
        logits, sampling = self._logits(len(keys), size), SamplingTensors(temperature, top_k.int(), top_p, min_p, keys)
        logits[-1, -1] = torch.nan
        actual, expected = (each.sample(logits, sampling).tolist() for each in (self.kernels, self.reference))
        if actual != expected:
            raise OpMismatch(f"it drew the tokens {actual}, and the reference {expected}")

    def _compare(
        self, what: str, op: Callable[..., object], *written: Tensor, exact: bool = False, tolerance: float = 0
    ) -> Tensor:
        """Calls `op` with each kernel set and its own copies of the tensors that it writes. Returns the first.

        An `exact` op never rounds to the model's type. Without a `tolerance`, the types decide it.
        """
        ours, theirs = ([tensor.clone() for tensor in written] for _ in range(2))
        op(self.kernels, *ours)
        op(self.reference, *theirs)
        for actual, expected in zip(ours, theirs, strict=True):
            scale = expected.float().nan_to_num(neginf=0).abs().amax(-1, keepdim=True).clamp(min=1e-9)
            errors = ((actual.float() - expected.float()).abs() / scale).masked_fill(
                actual.float() == expected.float(), 0
            )
            by_type = _FP8_TOLERANCE if actual.itemsize == 1 else _TOLERANCE[actual.dtype if exact else self.dtype]
            if not (error := errors.max().item()) <= (tolerance or by_type):
                raise OpMismatch(f"on {what} it is off by {error:.2g} of a row's largest value")
        return ours[0]

    def _at_each_size(self, what: str, op: Callable[[Kernels, Tensor], None], width: int, tolerance: float = 0) -> None:
        case = f"{what} with {self.most_rows} rows"
        whole = self._compare(case, op, self._nans(self.most_rows, width), tolerance=tolerance)
        for rows in (1, 24, 50):
            case = f"{what} with {rows} rows"
            part = self._compare(case, op, self._nans(rows, width), tolerance=tolerance)
            self._require_same_bits(case, part, whole[:rows])

    def _require_same_bits(self, what: str, actual: Tensor, expected: Tensor) -> None:
        if self.kernels.batch_invariant and not torch.equal(actual, expected):
            raise OpMismatch(f"on {what} its bits differ from those of the same rows in a larger batch")

    def _step(self, heads: AttentionParams, lengths: list[tuple[int, int]]) -> tuple[Tensor, KVCache, TokenBatch]:
        """Sequences of (cached, new) tokens in scattered blocks, NaN elsewhere, and a padding token and sequence."""
        size, ends = self.block_size, [old + new for old, new in lengths]
        needs = [-(-end // size) for end in ends]
        spare, *blocks = torch.randperm(1 + sum(needs), generator=self.generator).split_with_sizes([1, *needs])
        table = torch.nn.utils.rnn.pad_sequence(blocks, batch_first=True, padding_value=int(spare))
        cache = self.kernels.new_cache(1 + sum(needs), size, heads, self.cache_dtype)
        for part in (cache.keys, cache.values):
            part.copy_(self._random(*part.shape))
            part[int(spare)] = torch.nan
            for own, end in zip(blocks, ends, strict=True):
                part[int(own[-1]), :, (end - 1) % size + 1 :] = torch.nan
        tokens = [(row, position) for row, (old, new) in enumerate(lengths) for position in range(old, old + new)]
        starts = [0, *accumulate(new for _, new in lengths)]
        batch = TokenBatch(
            token_ids=self._ints([0] * (len(tokens) + 1)),
            positions=self._ints([*(position for _, position in tokens), 0]),
            slots=self._ints([*(int(table[row, at // size]) * size + at % size for row, at in tokens), -1]),
            adapters=self._ints([*[-1] * len(tokens), PADDING]),
            query_starts=self._ints([*starts, starts[-1]]),
            context_lens=self._ints([*ends, 0]),
            table_rows=self._ints([*range(len(ends)), 0]),
            block_table=table.int().to(self.device),
            output_rows=self._ints([]),
            max_query_len=max(new for _, new in lengths),
        )
        return (
            2 * self._random(len(tokens) + 1, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim),
            cache,
            batch,
        )

    def _matrix(self, *shape: int, gated: bool = False, bias: bool = False, rank: int = 0) -> PackedWeight:
        def weights(*shape: int) -> Tensor:
            return torch.randn(shape, generator=self.generator).mul_(shape[-1] ** -0.5).to(self.dtype)

        updates = 2 * shape[0] if len(shape) == 3 else 2
        lora = LoraStack(weights(updates, rank, shape[-1]), weights(updates, shape[-2], rank)) if rank else None
        offsets = weights(*shape[:-1], 1)[..., 0] if bias else None
        weight = Weight(weights(*shape)) if self.like is None else _random_like(self.like, shape, self.generator)
        return self.kernels.pack(weight, bias=offsets, gated=gated, lora=lora, quantize="int8" if self.int8 else None)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def _logits(self, rows: int, size: int) -> Tensor:
        return 3 * torch.randn(rows, size, generator=self.generator).to(self.device)

    def _nans(self, *shape: int) -> Tensor:
        return torch.full(shape, torch.nan, dtype=self.dtype, device=self.device)

    def _ints(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _floats(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)
