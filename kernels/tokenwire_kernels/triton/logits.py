"""Penalties, grammar masks and log-softmax.

Logits may be any slice of a wider tensor, so neither their address nor their stride is specialised.
That also keeps the order of a row's sums the same wherever the row lies.
"""

import torch
import triton.language as tl
from torch import Tensor

from tokenwire_kernels.triton.language import INF, Pointer, Value, cdiv, kernel, next_power_of_2


def adjust(logits: Tensor, rows: Tensor, ids: Tensor, penalty: Tensor, offset: Tensor) -> None:
    _adjust[(cdiv(len(rows), 512),)](logits, logits.stride(0), rows, ids, penalty, offset, len(rows), 512)


@kernel("logits", "stride", "rows", "ids", "penalties", "offsets", "count")
def _adjust(
    logits: Pointer,
    stride: Value,
    rows: Pointer,
    ids: Pointer,
    penalties: Pointer,
    offsets: Pointer,
    count: Value,
    LANES: tl.constexpr,
) -> None:
    i = tl.program_id(0) * LANES + tl.arange(0, LANES)
    valid = i < count
    at = logits + tl.load(rows + i, valid, 0).to(tl.int64) * stride + tl.load(ids + i, valid, 0)
    x, penalty = tl.load(at, valid, 0.0), tl.load(penalties + i, valid, 1.0)
    tl.store(at, tl.where(x > 0, tl.div_rn(x, penalty), x * penalty) + tl.load(offsets + i, valid, 0.0), valid)


def mask(logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
    size = logits.shape[1]
    _mask[len(rows), cdiv(size, 2048)](logits, logits.stride(0), rows, bitmask, bitmask.stride(0), size, 2048)


@kernel("logits", "stride", "rows", "bitmask", "words", "size")
def _mask(
    logits: Pointer, stride: Value, rows: Pointer, bitmask: Pointer, words: Value, size: Value, LANES: tl.constexpr
) -> None:
    i = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * LANES + tl.arange(0, LANES)
    word = tl.load(bitmask + i * words + token // 32, token < size, -1)
    tl.store(logits + tl.load(rows + i).to(tl.int64) * stride + token, -INF, (word >> (token % 32)) & 1 == 0)


def log_softmax(logits: Tensor) -> Tensor:
    count, size = logits.shape
    out = torch.empty((count, size), dtype=torch.float32, device=logits.device)
    if count:
        lanes = min(next_power_of_2(size), 8192)
        _log_softmax[(count,)](out, logits, logits.stride(0), size, lanes, num_warps=max(1, lanes // 512))
    return out


@kernel("logits", "stride", "size")
def _log_softmax(out: Pointer, logits: Pointer, stride: Value, size: Value, LANES: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    lane = tl.arange(0, LANES)
    maxima = tl.full((LANES,), -INF, tl.float32)
    for start in range(0, size, LANES):
        maxima = tl.maximum(maxima, tl.load(logits + start + lane, start + lane < size, -INF))
    max_logit = tl.max(maxima, 0)
    exp_sums = tl.full((LANES,), 0.0, tl.float32)
    for start in range(0, size, LANES):
        exp_sums += tl.exp(tl.load(logits + start + lane, start + lane < size, -INF) - max_logit)
    shift = tl.log(tl.sum(exp_sums, 0))
    for start in range(0, size, LANES):
        x = tl.load(logits + start + lane, start + lane < size)
        tl.store(out + row * size + start + lane, x - max_logit - shift, start + lane < size)
