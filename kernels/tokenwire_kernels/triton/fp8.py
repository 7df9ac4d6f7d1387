"""FP8 arithmetic, for sm_89 and later: rounds activations to E4M3, and multiplies them with E4M3 weights.

`quantize.fp8_span` says which weights qualify, and `quantize.round_to_fp8` defines the rounding. A row's scales
depend on that row alone, so its result does not depend on the batch.
"""

import torch
import triton.language as tl
from torch import Tensor

from tokenwire_kernels import codes, quantize
from tokenwire_kernels.ops import PackedWeight
from tokenwire_kernels.triton.language import INTERPRETED, Pointer, Value, cdiv, dot, inline, kernel, next_power_of_2
from tokenwire_kernels.triton.quantized import ScalingArgument, as_bytes, from_fp8, load_table, to_fp8

_STEP = tl.constexpr(quantize.FP8_STEP)
_FP8_MAX, _MIN_PEAK = tl.constexpr(codes.FP8_MAX), tl.constexpr(quantize.MIN_PEAK)


def as_operand(tensor: Tensor) -> Tensor:
    """The interpreter does not round to fp8 as a card does, so there it stays in bytes."""
    return as_bytes(tensor) if INTERPRETED else tensor


def quantize_rows(x: Tensor, span: int) -> tuple[Tensor, Tensor]:
    """E4M3 codes [T, in], and an fp32 scale for each `span` inputs of a row."""
    count, depth = x.shape
    rounded = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty((count, cdiv(depth, span)), dtype=torch.float32)
    columns = min(next_power_of_2(span), 4096)
    rows = max(1, 2048 // columns)
    _quantize_rows[cdiv(count, rows), scales.shape[1]](
        as_operand(rounded), scales, x, count, depth, span, rows, columns
    )
    return rounded, scales


def fits_scaled_mm(out: Tensor, matrix: PackedWeight) -> bool:
    """torch takes an fp32 scale for each row of both operands, and on every card it can give bf16."""
    weight = matrix.quantized
    if weight is None or weight.scales is None or quantize.fp8_span(weight) != matrix.in_features:
        return False
    is_aligned = matrix.in_features % 16 == 0 and matrix.out_features % 16 == 0
    return is_aligned and weight.scales.dtype == torch.float32 and out.dtype == torch.bfloat16


def scaled_mm(out: Tensor, x: Tensor, matrix: PackedWeight) -> None:
    assert matrix.quantized is not None and matrix.quantized.scales is not None
    rounded, scales = quantize_rows(x, matrix.in_features)
    weight_scales = matrix.quantized.scales.view(1, -1)
    torch._scaled_mm(rounded, matrix.weight.T, scales, weight_scales, out_dtype=out.dtype, out=out)


@kernel("count")
def _quantize_rows(
    rounded: Pointer,
    scales: Pointer,
    x: Pointer,
    count: Value,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first, lane = tl.program_id(1) * SPAN, tl.arange(0, COLUMNS)[None, :]
    peak, poison = tl.full((ROWS, 1), _MIN_PEAK, tl.float32), tl.full((ROWS, 1), 0.0, tl.float32)
    for start in range(0, SPAN, COLUMNS):
        mask = (row < count) & (start + lane < SPAN) & (first + start + lane < DEPTH)
        values = tl.load(x + row * DEPTH + first + start + lane, mask, 0.0).to(tl.float32)
        peak = tl.maximum(peak, tl.max(tl.abs(values), 1, keep_dims=True))
        poison += tl.sum(values * 0.0, 1, keep_dims=True)  # a maximum ignores NaN, which must reach the result
    tl.store(scales + row * tl.num_programs(1) + tl.program_id(1), tl.div_rn(peak, _FP8_MAX) + poison, row < count)
    factor = tl.div_rn(_FP8_MAX, peak)
    for start in range(0, SPAN, COLUMNS):
        mask = (row < count) & (start + lane < SPAN) & (first + start + lane < DEPTH)
        at = row * DEPTH + first + start + lane
        values = tl.load(x + at, mask, 0.0).to(tl.float32) * factor
        tl.store(rounded + at, to_fp8(values) if INTERPRETED else values.to(tl.float8e4nv), mask)


@inline
def accumulate_fp8(
    x: Pointer,
    x_scales: Pointer,
    row: Value,
    row_mask: Value,
    weight: Pointer,
    scaling: ScalingArgument,
    column: Value,
    column_mask: Value,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> Value:
    """As `matmul.accumulate`. Each step is summed apart and added in fp32: Hopper's own sums keep fewer bits."""
    DEPTH: tl.constexpr = scaling.DEPTH
    GROUPS: tl.constexpr = scaling.scales.WIDTH
    inputs, weights = x + row[None, :] * DEPTH, weight + column[:, None] * DEPTH
    zeros = tl.full((column.shape[0], row.shape[0]), 0.0, tl.float32)
    total = zeros
    for start in tl.range(0, DEPTH, _STEP * STEPS, num_stages=STAGES):
        for step in tl.static_range(STEPS):
            base = start + step * _STEP
            k = base + tl.arange(0, _STEP)
            w = tl.load(weights + k[None, :], column_mask[:, None] & (k < DEPTH)[None, :], 0.0)
            v = tl.load(inputs + k[:, None], row_mask[None, :] & (k < DEPTH)[:, None], 0.0)
            if INTERPRETED:
                w, v = from_fp8(w), from_fp8(v)
            group = tl.minimum(base, DEPTH - 1) // scaling.GROUP_SIZE  # a step past the end adds zeros
            by_column = load_table(scaling.scales, column, column_mask, group)
            by_row = tl.load(x_scales + row * GROUPS + group, row_mask, 0.0)
            total = tl.fma(dot(w, v, zeros), by_column[:, None] * by_row[None, :], total)
    return total
