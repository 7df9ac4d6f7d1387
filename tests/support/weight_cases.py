"""Random quantized weights in the layout of each kind of checkpoint, and their values worked out one at a time."""

import numpy
import torch

from tokenwire_kernels.codes import CODE_TYPES
from tokenwire_kernels.weight import Weight

F32, BF16, F16, I8, U8 = torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.uint8
K_QUANT = {"scales": U8, "minimums": U8, "super_scales": F16, "super_minimums": F16, "super_group_size": 256}
# The format, the group size, and the other fields. A type stands for a table of that type.
LAYOUTS = {
    "fp8-channel": ("fp8", 0, {"scales": F32}),
    "fp8-block": ("fp8", 128, {"scales": BF16}),
    "w8a16-asymmetric": ("int8", 0, {"scales": BF16, "zero_points": I8}),
    "w4a16-odd-groups": ("uint4", 24, {"scales": F32, "zero_points": 8}),
    "awq": ("uint4", 128, {"scales": F16, "zero_points": U8}),
    "gptq-act-order": ("uint4", 32, {"scales": F16, "zero_points": U8, "group_index": True}),
    "nvfp4": ("fp4", 16, {"scales": torch.float8_e4m3fn, "super_scales": F32}),
    "mxfp4": ("fp4", 32, {"scales": torch.float8_e8m0fnu}),
    "q8_0": ("int8", 32, {"scales": F16}),
    "q4_0": ("uint4", 32, {"scales": F16, "zero_points": 8}),
    "q5_1": ("uint5", 32, {"scales": F16, "minimums": F16}),
    "q4_k": ("uint4", 32, K_QUANT),
    "q5_k": ("uint5", 32, K_QUANT),
    "q6_k": ("uint6", 16, {"scales": I8, "zero_points": 32, "super_scales": F16, "super_group_size": 256}),
}
LARGEST_CODE = {"fp8": 100, "int8": 128, "fp4": 4, "uint4": 8, "uint5": 16, "uint6": 32}


def random_weight(layout, *shape):
    """Its values are about 1 / sqrt(in) in size. "float" gives a plain fp32 weight."""
    if layout == "float":
        return Weight(torch.randn(shape) * shape[-1] ** -0.5)
    format, group_size, fields = LAYOUTS[layout]
    bits, dtype = CODE_TYPES[format]
    codes = torch.randint(2**bits, shape, dtype=U8)
    codes = (codes.masked_fill(codes & 0x7F == 0x7F, 0) if format == "fp8" else codes).view(dtype)
    unit = shape[-1] ** -0.5 / LARGEST_CODE[format]

    def table(name, dtype):
        span = fields.get("super_group_size", 0) if name.startswith("super") else group_size
        size = (*shape[:-1], -(-shape[-1] // span) if span else 1)
        if name == "zero_points":
            return torch.randint(*((-20, 20) if dtype == I8 else (0, 16)), size, dtype=dtype)
        if f"super_{name}" in fields:
            return torch.randint(-64 if dtype == I8 else 0, 64, size).to(dtype)
        magnitude = unit * (-LARGEST_CODE[format] if "minimums" in name else 1) / (32 if "super" in name else 1)
        return ((torch.rand(size) + 0.5) * magnitude).to(dtype)

    made = {name: table(name, each) if isinstance(each, torch.dtype) else each for name, each in fields.items()}
    if "group_index" in made:
        made["group_index"] = (torch.rand(*shape[:-2], shape[-1]).argsort() // group_size).int()
    return Weight(codes, format, group_size=group_size, **made)


def values_of(weight):
    """An uncut matrix's values in float64, column by column, without `Weight.dequantize`."""
    tables = {name: table.double().numpy() for name, table in weight.tables.items()}
    values = weight.codes.double().numpy()
    if weight.format == "fp4":
        sign, exponent, mantissa = values // 8, values // 2 % 4, values % 2
        values = (1 - 2 * sign) * numpy.where(exponent, 2 ** (exponent - 1) * (1 + mantissa / 2), mantissa / 2)
    for k in range(weight.shape[1]):
        group = k // (weight.group_size or 10**9) if weight.group_index is None else int(weight.group_index[k])
        outer = k // (weight.super_group_size or 10**9)
        at = {name: table[:, outer if "super" in name else group] for name, table in tables.items()}
        zero = at.get("zero_points", 0 if weight.zero_points is None else weight.zero_points)
        minimum = at.get("minimums", 0) * at.get("super_minimums", 1)
        values[:, k] = (values[:, k] - zero) * at["scales"] * at.get("super_scales", 1) + minimum
    return torch.from_numpy(values)
