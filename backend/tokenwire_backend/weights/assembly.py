"""Puts a matrix together from the slices that a reader gives: its parts one below the other, its experts stacked."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokenwire_backend.weights.formats.base import Layout
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec, WeightMap
from tokenwire_backend.weights.staging import StagingBuffer
from tokenwire_kernels.weight import FusedWeight, Quantization, Weight, concat_rows, packed_bytes, stack_experts

log = logging.getLogger(__name__)


def assemble_floats(
    spec: MatrixSpec, read: Callable[[int, int], Tensor], dtype: torch.dtype, staging: StagingBuffer
) -> Weight:
    """`read` takes the index of one of the spec's slices, and of an expert."""
    first = read(0, spec.held.start)
    if first.shape == spec.shape and first.dtype == dtype and first.is_contiguous():
        return Weight(first)
    matrix = staging.empty(spec.shape, dtype)
    for expert, rows in zip(spec.held, matrix if spec.experts else [matrix], strict=True):
        *targets, padding = torch.split(rows, [*(len(each.rows) for each in spec.slices), spec.padding])
        for part, target in enumerate(targets):
            target.copy_(read(part, expert))
        padding.zero_()
    return Weight(matrix)


def assemble_quantized(
    spec: MatrixSpec, read: Callable[[int, int], Weight], dtype: torch.dtype
) -> Weight | FusedWeight:
    """The slices may differ in their formats, and some may be floats."""

    def read_slice(part: int, expert: int) -> Weight:
        weight = read(part, expert)
        return Weight(weight.codes.to(dtype)) if weight.format == "float" else weight

    parts = []
    for part, each in enumerate(spec.slices):
        matrices = [read_slice(part, expert) for expert in spec.held]
        parts.append(_stack(matrices, each.module, dtype) if spec.experts else matrices[0])
        del matrices
    if spec.padding:
        parts.append(_zero_rows(parts[-1], spec.padding))
    return concat_rows(parts)


def loaded_bytes(
    weights: WeightMap,
    layouts: Callable[[MatrixSpec], Sequence[Layout | None]],
    dtype: torch.dtype,
    quantization: Quantization | None,
) -> int:
    vectors = sum(4 * spec.num_values for spec in weights.specs if isinstance(spec, VectorSpec))
    return vectors + sum(matrix_bytes(spec, layouts(spec), dtype, quantization) for spec in weights.matrices())


def matrix_bytes(
    spec: MatrixSpec, layouts: Sequence[Layout | None], dtype: torch.dtype, quantization: Quantization | None
) -> int:
    """The size after packing, given each slice's layout. None is floats."""
    total = 0
    for each, layout in zip(spec.slices, layouts, strict=True):
        num_rows = len(each.rows) + (spec.padding if each is spec.slices[-1] else 0)
        if layout is None:
            total += packed_bytes((num_rows, len(each.columns)), dtype, spec.quantized_at_load(quantization))
        else:
            total += layout.packed_bytes(each, num_rows)
    return total * len(spec.held)


def _stack(experts: Sequence[Weight], module: str, dtype: torch.dtype) -> Weight:
    try:
        return stack_experts(experts)
    except ValueError:
        log.warning("The experts %s are not all quantized alike, so they are held as floats", module.format("*"))
        return Weight(torch.stack([expert.dequantize().to(dtype) for expert in experts]))


def _zero_rows(like: Weight, count: int) -> Weight:
    zeros: dict[str, Any] = {
        name: torch.zeros(count, tensor.shape[1] * tensor.itemsize, dtype=torch.uint8).view(tensor.dtype)
        for name, tensor in {"codes": like.codes, **like.tables}.items()
    }
    return replace(like, **zeros)
