"""Quantizes float weights as they are loaded, and activations for FP8 arithmetic. Every way is symmetric."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from tokenwire_kernels.codes import FP8_MAX

if TYPE_CHECKING:
    from tokenwire_kernels.weight import Weight

GROUP = 64  # inputs that share an int8 scale
FP8_STEP = 128  # FP8 arithmetic applies scales once for this many inputs
MIN_PEAK = 1e-20  # stands for the largest magnitude in a span of zeros
_AT_ONCE = 2**22  # weights; a whole matrix would need several fp32 copies


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[..., in] to int8 values [..., in] and fp32 scales [..., ceil(in / GROUP)]."""
    size = weight.shape[-1]
    values = torch.empty(weight.shape, dtype=torch.int8)
    scales = torch.empty((*weight.shape[:-1], -(-size // GROUP)), dtype=torch.float32)
    rows = weight.reshape(-1, size)
    step = max(1, _AT_ONCE // size)
    for start in range(0, len(rows), step):
        piece = slice(start, start + step)
        groups = torch.unflatten(functional.pad(rows[piece].float(), (0, -size % GROUP)), -1, (-1, GROUP))
        scale = (groups.abs().amax(-1) / 127).clamp(min=torch.finfo(torch.float32).tiny)
        values.view(-1, size)[piece] = (groups / scale[..., None]).round().flatten(-2)[:, :size]
        scales.flatten(0, -2)[piece] = scale
    return values, scales


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    return values.float() * scales.repeat_interleave(GROUP, dim=-1)[..., : values.shape[-1]]


def quantize_fp8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[..., in] to E4M3 codes [..., in] and an fp32 scale for each row [..., 1]."""
    size = weight.shape[-1]
    codes = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
    scales = torch.empty((*weight.shape[:-1], 1), dtype=torch.float32)
    rows, step = weight.reshape(-1, size), max(1, _AT_ONCE // size)
    for start in range(0, len(rows), step):
        piece = rows[start : start + step].float()
        scale = (piece.abs().amax(-1, keepdim=True) / FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
        codes.view(-1, size)[start : start + step] = (piece / scale).nan_to_num_()  # a NaN stays in the scale
        scales.view(-1, 1)[start : start + step] = scale
    return codes, scales


def fp8_span(weight: "Weight | None") -> int:
    """How many activations share a scale when they meet this weight in FP8 arithmetic, or 0 if it does not qualify.

    The spans are the weight's own groups.
    """
    if weight is None or weight.format != "fp8" or list(weight.tables) != ["scales"]:
        return 0
    if weight.zero_points or weight.group_index is not None or weight.first_input or weight.group_size % FP8_STEP:
        return 0
    return min(weight.group_size or weight.shape[-1], weight.shape[-1])


def round_to_fp8(x: Tensor, span: int) -> Tensor:
    """fp32 activations [T, in] as FP8 arithmetic sees them: each span's largest magnitude is scaled to FP8_MAX."""
    spans = torch.unflatten(functional.pad(x, (0, -x.shape[-1] % span)), -1, (-1, span))
    peak = spans.abs().amax(-1, keepdim=True).clamp(min=MIN_PEAK)
    largest = torch.full_like(peak, FP8_MAX)  # with a plain number, torch would multiply by a rounded reciprocal
    rounded = (spans * (largest / peak)).to(torch.float8_e4m3fn).float() * (peak / largest)
    return rounded.flatten(-2)[..., : x.shape[-1]]
