"""All that follows a matmul, in one pass: bias, the second half of LoRA, activation, gate and soft cap."""

import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import Activation
from tokenwire_kernels.triton.language import Pointer, Value, cdiv, dot, flat_tile, inline, kernel, tanh


def finish(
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
    low, b, adapters = lora or (None, None, None)
    rows, columns = flat_tile(width) if lora is None else (16, 128)
    _finish[cdiv(count, rows), cdiv(width, columns)](
        out, y, bias, low, b, adapters, count, float(soft_cap),
        width, y.shape[1], 0 if b is None else b.shape[2], activation, soft_cap > 0, rows, columns,
    )  # fmt: skip


@kernel("adapters", "count")
def _finish(
    out: Pointer,
    y: Pointer,
    bias: Pointer,
    low: Pointer,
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
    live, real = row < count, column < WIDTH
    x = _affine(y, bias, low, b, adapters, row, live, column, real, Y_WIDTH, RANK)
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 * sqrt(2 / pi)
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    if Y_WIDTH != WIDTH:
        x *= _affine(y, bias, low, b, adapters, row, live, column + WIDTH, real, Y_WIDTH, RANK)
    if CAPPED:
        x = cap * tanh(x / cap)
    tl.store(out + row * WIDTH + column, x, live & real)


@inline
def _affine(
    y: Pointer,
    bias: Pointer,
    low: Pointer,
    b: Pointer,
    adapters: Pointer,
    row: Value,
    live: Value,
    column: Value,
    real: Value,
    Y_WIDTH: tl.constexpr,
    RANK: tl.constexpr,
) -> Value:
    x = tl.load(y + row * Y_WIDTH + column, live & real).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + column, real)
    if RANK > 0:
        # One turn for each adapter that these rows use, however many are loaded.
        pending = tl.load(adapters + row, live, -1)
        adapter = tl.max(pending)
        while adapter >= 0:
            mine = pending == adapter
            columns = b + (adapter.to(tl.int64) * Y_WIDTH + column) * RANK
            update = tl.full(x.shape, 0.0, tl.float32)
            for start in range(0, RANK, 32):
                r = start + tl.arange(0, 32)
                left = tl.load(low + row * RANK + r[None, :], mine & (r < RANK)[None, :], 0.0)
                right = tl.load(columns + r[:, None], real & (r < RANK)[:, None], 0.0)
                update = dot(left, right, update)
            x = tl.where(mine, x + update, x)
            pending = tl.where(mine, -1, pending)
            adapter = tl.max(pending)
    return x
