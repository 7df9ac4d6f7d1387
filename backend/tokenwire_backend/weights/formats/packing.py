"""Takes codes out of the words that checkpoints pack them into."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenwire_kernels.codes import Format
from tokenwire_kernels.weight import Weight

_UNSIGNED: dict[int, Format] = {2: "uint4", 3: "uint4", 4: "uint4", 5: "uint5", 6: "uint6"}


def num_words(count: int, bits: int) -> int:
    """How many int32 words hold `count` codes."""
    return -(-count * bits // 32)


def num_groups(size: int, group_size: int) -> int:
    """A `group_size` of 0 is one group."""
    return -(-size // group_size) if group_size else 1


def unpack_stream(packed: Tensor, bits: int, count: int) -> Tensor:
    """[..., words] to uint8 [..., count]. Each row is one stream of codes, lowest bits first."""
    stream = packed.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if bits == 8:
        return stream[..., :count]
    span = 1 if 8 % bits == 0 else bits  # bytes after which the pattern repeats
    if span > 1:
        stream = functional.pad(stream, (0, -stream.shape[-1] % span))
    stream = torch.unflatten(stream, -1, (-1, span))
    codes = torch.empty(*stream.shape[:-1], 8 * span // bits, dtype=torch.uint8)
    for index in range(codes.shape[-1]):
        byte, shift = divmod(index * bits, 8)
        code = stream[..., byte] >> shift
        if shift + bits > 8:
            code |= stream[..., byte + 1] << (8 - shift)
        torch.bitwise_and(code, (1 << bits) - 1, out=codes[..., index])
    return codes.flatten(-2)[..., :count]


def integer_weight(
    codes: Tensor, bits: int, scales: Tensor, zero_points: Tensor | None, group_size: int, groups: Tensor | None = None
) -> Weight:
    """A weight of unsigned codes. With no `zero_points`, zero is the middle code. `groups` is GPTQ's g_idx."""
    middle = 1 << (bits - 1)
    if groups is not None:
        in_order = torch.arange(len(groups), dtype=torch.int32) // (group_size or len(groups))
        # compressed-tensors fills it with -1 where it never set an order.
        groups = None if torch.equal(groups.int(), in_order) or (groups == -1).all() else groups.int()
    if bits in _UNSIGNED:
        zero = middle if zero_points is None else zero_points
        return Weight(codes, _UNSIGNED[bits], scales, zero, group_size, group_index=groups)
    signed_zero = None if zero_points is None else (zero_points - middle).view(torch.int8)
    return Weight((codes - middle).view(torch.int8), "int8", scales, signed_zero, group_size, group_index=groups)


def widening_note(bits: int) -> str | None:
    held = {2: 4, 3: 4, 7: 8}.get(bits)
    return f"{bits}-bit weights are held in {held} bits, so they take more memory than their file" if held else None
