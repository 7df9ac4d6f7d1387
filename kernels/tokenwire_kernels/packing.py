"""The checks and conversions that every kernel set's `pack` starts with."""

import torch

from tokenwire_kernels.codes import check_codes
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
