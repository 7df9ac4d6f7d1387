"""What every kernel set's packing shares: the checks and conversions before it, and overwriting its result."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass

import torch
from torch import Tensor

from tokenwire_kernels.codes import check_codes
from tokenwire_kernels.ops import PackedWeight
from tokenwire_kernels.quantize import quantize_fp8
from tokenwire_kernels.weight import FusedWeight, Quantization, Weight


def parts_to_pack(weight: Weight | FusedWeight, gated: bool, quantize: Quantization | None) -> list[Weight]:
    """The weight's parts, checked, and converted if `quantize` is "fp8". Each kernel set makes int8 itself."""
    parts = list(weight.parts) if isinstance(weight, FusedWeight) else [weight]
    if len(parts) > 1 and gated and (len(parts) > 2 or parts[0].shape != parts[1].shape):
        raise ValueError("a gated weight may change its layout only between the gate and the up half")
    if len(parts) > 1 and not gated and len(weight.shape) == 3:
        raise ValueError("a stack of experts that is not gated must have one layout")
    for index, part in enumerate(parts):
        if part.codes.ndim not in (2, 3):
            raise ValueError(f"cannot pack weights of shape {list(part.shape)}")
        check_codes(part.codes, part.format)
        if quantize and part.format != "float":
            raise ValueError(f"a {part.format} weight cannot be quantized again, to {quantize}")
        if quantize == "fp8":
            codes, scales = quantize_fp8(part.codes)
            parts[index] = Weight(codes, "fp8", scales)
    return parts


def lora_dtype(weight: Weight | FusedWeight, dtype: torch.dtype | None) -> torch.dtype:
    if dtype is not None:
        return dtype
    if isinstance(weight, Weight) and weight.format == "float":
        return weight.codes.dtype
    raise ValueError("LoRA on a quantized weight needs the model's `dtype`")


def overwrite(target: PackedWeight, source: PackedWeight) -> None:
    """Copies the values of a weight that was packed in the same layout. The LoRA updates stay as they are."""
    for old, new in zip(_base_tensors(target), _base_tensors(source), strict=True):
        old.copy_(new)


def _base_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _base_tensors(each)
    elif is_dataclass(value):
        for field in fields(value):
            if not field.name.startswith("lora"):
                yield from _base_tensors(getattr(value, field.name))
