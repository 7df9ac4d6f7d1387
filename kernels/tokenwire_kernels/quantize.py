"""Symmetric int8 weights, with one scale for each run of GROUP inputs in a row. Activations are not quantized."""

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 64


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[..., in] to int8 values [..., in] and fp32 scales [..., ceil(in / GROUP)]."""
    size = weight.shape[-1]
    values = torch.empty(weight.shape, dtype=torch.int8)
    scales = torch.empty((*weight.shape[:-1], -(-size // GROUP)), dtype=torch.float32)
    rows = weight.reshape(-1, size)
    step = max(1, 2**22 // size)  # in pieces, or a large matrix would need several fp32 copies at once
    for start in range(0, len(rows), step):
        piece = slice(start, start + step)
        groups = torch.unflatten(functional.pad(rows[piece].float(), (0, -size % GROUP)), -1, (-1, GROUP))
        scale = (groups.abs().amax(-1) / 127).clamp(min=torch.finfo(torch.float32).tiny)
        values.view(-1, size)[piece] = (groups / scale[..., None]).round().flatten(-2)[:, :size]
        scales.flatten(0, -2)[piece] = scale
    return values, scales


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    return values.float() * scales.repeat_interleave(GROUP, dim=-1)[..., : values.shape[-1]]
