"""Times the CPU kernels' main ops against the rates at which this machine reads memory and multiplies.

An op's limit is the longer of two times: reading its weights or cache once, and doing its arithmetic.
Every figure is the best of several runs. Measuring the limits needs a C compiler.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.cpu_limits import best_time, measure_limits
from tests.support.weight_cases import LAYOUTS, random_weight
from tokenwire_kernels.cpu import CpuKernels
from tokenwire_kernels.cpu.arithmetic import BFLOAT16_UNITS, INTEGER_UNITS, Arithmetic, available_units
from tokenwire_kernels.cpu.program import PanelWeight
from tokenwire_kernels.cpu.threads import usable_cores
from tokenwire_kernels.ops import (
    AttentionParams,
    LatentCache,
    PackedWeight,
    RecurrenceParams,
    SamplingTensors,
    TokenBatch,
)
from tokenwire_kernels.weight import Quantization, Weight, packed_bytes

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32, "int8": torch.bfloat16}
CACHE_DTYPES = {"bfloat16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
BLOCK_SIZE = 16


@dataclass(frozen=True)
class ModelShape:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int


SHAPES = {
    "135m": ModelShape(30, 576, 1536, 9, 3, 64, 49152),
    "360m": ModelShape(32, 960, 2560, 15, 5, 64, 49152),
    "1b": ModelShape(16, 2048, 8192, 32, 8, 64, 49152),
    "8b-layer": ModelShape(1, 4096, 14336, 32, 8, 128, 128256),
}


@dataclass(frozen=True)
class KernelCase:
    name: str
    step: Callable[[], object]
    bytes_read: int
    flops: int = 0
    unit: str | None = None  # the dot unit that does them


def linear_cases(kernels: CpuKernels, shape: ModelShape, dtype: str, row_counts: list[int]) -> Iterator[KernelCase]:
    """Every layer's four matrices, so that the weights come from memory as they do in a step."""
    sizes = [
        ((shape.heads + 2 * shape.kv_heads) * shape.head_dim, shape.hidden, False),
        (shape.hidden, shape.heads * shape.head_dim, False),
        (2 * shape.inner, shape.hidden, True),
        (shape.hidden, shape.inner, False),
    ]
    quantize: Quantization | None = "int8" if dtype == "int8" else None
    if dtype in DTYPES:
        weights = [Weight(torch.randn(n, k, dtype=DTYPES[dtype])) for n, k, _ in sizes]
        size = shape.layers * sum(packed_bytes(weight.shape, DTYPES[dtype], quantize) for weight in weights)
    else:
        weights = [random_weight(dtype, n, k) for n, k, _ in sizes]  # type: ignore[no-untyped-call]
        size = shape.layers * sum(weight.nbytes for weight in weights)
    layers = [
        [
            kernels.pack(weight, gated=gated, quantize=quantize)
            for weight, (*_, gated) in zip(weights, sizes, strict=True)
        ]
        for _ in range(shape.layers)
    ]

    def step(layers: list[list[PackedWeight]], buffers: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        for layer in layers:
            for matrix, (out, x) in zip(layer, buffers, strict=True):
                kernels.linear(out, x, matrix, activation="silu" if matrix.gated else None)

    first = layers[0][0]
    assert isinstance(first, PanelWeight)
    for count in row_counts:
        buffers = [(torch.empty(count, n // (1 + gated)), torch.randn(count, k)) for n, k, gated in sizes]
        flops = 2 * count * shape.layers * sum(n * k for n, k, _ in sizes)
        yield KernelCase(
            f"linear, {dtype}, {count} rows", kernels.record(partial(step, layers, buffers)), size, flops, first.unit
        )


def attention_case(
    kernels: CpuKernels, shape: ModelShape, dtype: torch.dtype, sequences: int, queries: int, length: int, shared: int
) -> KernelCase:
    heads = AttentionParams(shape.heads, shape.kv_heads, shape.head_dim, shape.head_dim**-0.5)
    blocks = -(-length // BLOCK_SIZE)
    table = torch.arange(sequences * blocks, dtype=torch.int32).view(sequences, blocks)
    table[:, : shared // BLOCK_SIZE] = table[0, : shared // BLOCK_SIZE].clone()
    caches = [kernels.new_cache(table.numel(), BLOCK_SIZE, heads, dtype) for _ in range(shape.layers)]
    keys = torch.randn(caches[0].keys.shape).to(dtype)
    for cache in caches:
        cache.keys.copy_(keys)
        cache.values.copy_(keys)
    numbers = torch.arange(sequences + 1, dtype=torch.int32)
    unused, lengths = torch.zeros(sequences * queries, dtype=torch.int32), torch.full_like(numbers[1:], length)
    batch = TokenBatch(unused, unused, unused, unused, numbers * queries, lengths, numbers[:-1], table, unused, queries)
    qkv = torch.randn(sequences * queries, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
    out = torch.empty(sequences * queries, shape.heads * shape.head_dim)

    def step() -> None:
        for cache in caches:
            kernels.attention(out, qkv, cache, batch, heads)

    pairs = sequences * queries * (2 * length - queries + 1) // 2
    return KernelCase(
        f"attention, {sequences} x {queries} queries, context {length}" + (f" ({shared} shared)" if shared else ""),
        kernels.record(step),
        shape.layers * (shared + sequences * (length - shared)) * shape.kv_heads * shape.head_dim * 2 * dtype.itemsize,
        shape.layers * pairs * shape.heads * shape.head_dim * 4,
        kernels.arithmetic.bfloat16 if dtype is torch.bfloat16 else None,
    )


def mixer_cases(kernels: CpuKernels, layers: int = 8) -> Iterator[KernelCase]:
    """At the sizes of DeepSeek V2 Lite's latent attention, V3.2's indexer and Qwen3.5's Gated DeltaNet."""
    length, zeros = 4096, torch.zeros(32)
    table = torch.arange(length // BLOCK_SIZE, dtype=torch.int32)[None]
    latents, keys = (
        [LatentCache(torch.randn(length, width).bfloat16(), BLOCK_SIZE) for _ in range(layers)] for width in (576, 128)
    )
    states, params = torch.zeros(layers, 1, 32, 128 * 128), RecurrenceParams(32, 16, 128, 128, zeros, zeros)
    for count in (1, 64):
        ids, ends = torch.zeros(count, dtype=torch.int32), torch.tensor([0, count, length], dtype=torch.int32)
        targets = torch.cat([ids[1:] - 1, ids[:1]])
        batch = TokenBatch(ids, ids, ids, ids, ends[:2], ends[2:], ids[:1], table, ids, count, ids[:1], targets)
        pairs, selected = count * (2 * length - count + 1) // 2, torch.empty(count, 2048, dtype=torch.int32)
        queries, gates = [torch.randn(count, 16, size) for size in (512, 512, 64)], torch.randn(count, 64)
        index_queries, out, qkv = torch.randn(count, 64, 128), torch.empty(count, 4096), torch.randn(count, 8192)
        ops: dict[str, tuple[list[Callable[[], None]], int, int]] = {
            f"latent attention, {count} queries, context {length}": (
                [
                    partial(kernels.latent_attention, queries[0], queries[1], queries[2], each, batch, 0.1)
                    for each in latents
                ],
                latents[0].rows.nbytes,
                2 * pairs * 16 * (576 + 512),
            ),
            f"indexer, {count} queries, context {length}": (
                [partial(kernels.select_tokens, selected, index_queries, gates, each, batch) for each in keys],
                keys[0].rows.nbytes,
                2 * pairs * 64 * 128,
            ),
            f"Gated DeltaNet, {count} tokens": (
                [partial(kernels.recurrence, out, qkv, gates, each, batch, params) for each in states],
                states[0].nbytes,
                7 * count * states[0].numel(),
            ),
        }
        for name, (calls, size, flops) in ops.items():
            yield KernelCase(name, kernels.record(partial(_call_each, calls)), layers * size, layers * flops)


def _call_each(calls: list[Callable[[], None]]) -> None:
    for call in calls:
        call()


def sample_cases(kernels: CpuKernels, shape: ModelShape, rows: int = 16) -> Iterator[KernelCase]:
    logits = 3 * torch.randn(rows, shape.vocabulary)
    for name, temperature, top_k, top_p in [
        ("greedy", 0.0, 0, 1.0),
        ("temperature", 1.0, 0, 1.0),
        ("top-k", 1.0, 50, 1.0),
        ("top-p", 1.0, 0, 0.9),
    ]:
        ones = torch.ones(rows)
        draws = SamplingTensors(ones * temperature, ones.int() * top_k, ones * top_p, ones * 0, torch.arange(rows))
        yield KernelCase(f"sample, {rows} rows, {name}", partial(kernels.sample, logits, draws), logits.nbytes)


def cases(kernels: CpuKernels, arguments: argparse.Namespace) -> Iterator[KernelCase]:
    shape = SHAPES[arguments.shape]
    if "linear" in arguments.ops:
        for dtype in arguments.dtypes:
            yield from linear_cases(kernels, shape, dtype, arguments.rows)
    if "attention" in arguments.ops:
        for settings in [
            (1, 1, 128, 0),
            (1, 1, 4096, 0),
            (16, 1, 168, 0),
            (8, 1, 824, 768),
            (1, 512, 1024, 0),
            (1, 128, 6144, 0),
        ]:
            yield attention_case(kernels, shape, CACHE_DTYPES[arguments.cache_dtype], *settings)
    if "mixers" in arguments.ops:
        yield from mixer_cases(kernels)
    if "sample" in arguments.ops:
        yield from sample_cases(kernels, shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    ops = ["linear", "attention", "mixers", "sample"]
    parser.add_argument("--ops", nargs="+", choices=ops, default=ops)
    parser.add_argument("--shape", choices=SHAPES, default="135m")
    parser.add_argument("--dtypes", nargs="+", choices=[*DTYPES, *LAYOUTS], default=["bfloat16", "int8"])
    parser.add_argument("--cache-dtype", choices=CACHE_DTYPES, default="bfloat16")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 4, 8, 16, 64, 512])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--isa", choices=CpuKernels.available_isas())
    units = available_units(BFLOAT16_UNITS + INTEGER_UNITS)
    parser.add_argument("--units", nargs="*", choices=units, default=units, help="with none, all arithmetic is fp32")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    chosen = (
        next((unit for unit in kind if unit in arguments.units), None) for kind in (BFLOAT16_UNITS, INTEGER_UNITS)
    )
    kernels = CpuKernels(arguments.threads, arguments.isa, Arithmetic(*chosen))
    limits = measure_limits(kernels, arguments.repeats)
    print(f"{kernels.isa}, {kernels.threads} threads: {limits}")
    print(f"{'':56}{'ms':>9}{'GB/s':>8}{'Gop/s':>9}{'of limit':>10}")
    for case in cases(kernels, arguments):
        seconds = best_time(case.step, arguments.repeats, kernels.threads)
        share = max(case.bytes_read / limits.bandwidth, case.flops / limits.peaks.get(case.unit, math.inf)) / seconds
        rates = f"{case.bytes_read / seconds / 1e9:8.1f}{case.flops / seconds / 1e9:9.0f}"
        print(f"{case.name:56}{seconds * 1e3:9.2f}{rates}{share:10.0%}", flush=True)


if __name__ == "__main__":
    main()
