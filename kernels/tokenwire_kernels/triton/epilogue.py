"""Everything that follows a matmul, in one pass: bias, the second half of LoRA, activation, gate and soft cap."""

import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import SILU_LIMIT, SWIGLU_ALPHA, SWIGLU_LIMIT, Activation
from tokenwire_kernels.triton.language import Pointer, Value, cdiv, dot, flat_tile, inline, kernel, tanh

_ALPHA, _LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)
_SILU_LIMIT = tl.constexpr(SILU_LIMIT)


def apply_epilogue(
    out: Tensor,
    y: Tensor,
    *,
    bias: Tensor | None = None,
    lora: tuple[Tensor, Tensor, Tensor] | None = None,
    activation: Activation | None = None,
    soft_cap: float = 0.0,
) -> None:
    """`y` is `out` itself, or twice as wide if gated. `lora` is (a @ x for each row, b, each row's adapter)."""
    count, width = out.shape
    shrunk, b, adapters = lora or (None, None, None)
    rows, columns = flat_tile(width) if lora is None else (16, 128)
    _epilogue[cdiv(count, rows), cdiv(width, columns)](
        out, y, bias, shrunk, b, adapters, count, float(soft_cap),
        width, y.shape[1], 0 if b is None else b.shape[2], activation, soft_cap > 0, rows, columns,
    )  # fmt: skip


@kernel("adapters", "count")
def _epilogue(
    out: Pointer,
    y: Pointer,
    bias: Pointer,
    shrunk: Pointer,
    b: Pointer,
    adapters: Pointer,
    count: Value,
    cap: Value,
    WIDTH: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CAPPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row_mask, column_mask = row < count, column < WIDTH
    x = _affine(y, bias, shrunk, b, adapters, row, row_mask, column, column_mask, Y_WIDTH, RANK)
    x = activate(x, ACTIVATION)
    if Y_WIDTH != WIDTH:
        up = _affine(y, bias, shrunk, b, adapters, row, row_mask, column + WIDTH, column_mask, Y_WIDTH, RANK)
        if ACTIVATION == "clamped_swiglu":
            up = tl.where(up > _LIMIT, _LIMIT, tl.where(up < -_LIMIT, -_LIMIT, up)) + 1
        elif ACTIVATION == "clamped_silu":
            up = tl.where(up > _SILU_LIMIT, _SILU_LIMIT, tl.where(up < -_SILU_LIMIT, -_SILU_LIMIT, up))
        x *= up
    if CAPPED:
        x = cap * tanh(x / cap)
    tl.store(out + row * WIDTH + column, x, row_mask & column_mask)


@inline
def activate(x: Value, ACTIVATION: tl.constexpr) -> Value:
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 * sqrt(2 / pi)
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "clamped_silu":
        x = tl.where(x > _SILU_LIMIT, _SILU_LIMIT, x)
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif ACTIVATION == "clamped_swiglu":
        x = tl.where(x > _LIMIT, _LIMIT, x)
        x = x / (1 + tl.exp(x * -_ALPHA))
    return x


@inline
def _affine(
    y: Pointer,
    bias: Pointer,
    shrunk: Pointer,
    b: Pointer,
    adapters: Pointer,
    row: Value,
    row_mask: Value,
    column: Value,
    column_mask: Value,
    Y_WIDTH: tl.constexpr,
    RANK: tl.constexpr,
) -> Value:
    x = tl.load(y + row * Y_WIDTH + column, row_mask & column_mask).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + column, column_mask)
    if RANK > 0:
        # One iteration for each adapter that these rows use, however many are loaded.
        pending = tl.load(adapters + row, row_mask, -1)
        adapter = tl.max(pending)
        while adapter >= 0:
            has_adapter = pending == adapter
            columns = b + (adapter.to(tl.int64) * Y_WIDTH + column) * RANK
            update = tl.full(x.shape, 0.0, tl.float32)
            for start in range(0, RANK, 32):
                r = start + tl.arange(0, 32)
                left = tl.load(shrunk + row * RANK + r[None, :], has_adapter & (r < RANK)[None, :], 0.0)
                right = tl.load(columns + r[:, None], column_mask & (r < RANK)[:, None], 0.0)
                update = dot(left, right, update)
            x = tl.where(has_adapter, x + update, x)
            pending = tl.where(has_adapter, -1, pending)
            adapter = tl.max(pending)
    return x
