"""What every kernel here shares: decorators, and arithmetic that Triton's interpreter lacks.

Triton compiles a kernel again whenever an integer argument becomes 1 or a multiple of 16, or a
pointer's alignment changes. That would stall serving and break a graph capture, so each kernel names
the arguments that vary from step to step, and those are left unspecialised.
"""

import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Value: TypeAlias = tl.tensor

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
INF = tl.constexpr(float("inf"))


def _mend_loop_bounds() -> None:
    """Triton 3.6's interpreter reads a loop's bound with int() of an array, which numpy refuses from 2.4 on."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: type, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


def _mend_scalar_masks() -> None:
    """The interpreter broadcasts a comparison of two scalars as integers, which Triton 3.9 refuses as a mask."""
    from triton.runtime import interpreter

    splat = interpreter.InterpreterBuilder.create_splat

    def splat_as_mask(builder: object, shape: object, scalar: Any) -> Any:
        is_mask = scalar.data.dtype == bool
        return splat(builder, shape, interpreter.TensorHandle(scalar.data, tl.int1) if is_mask else scalar)

    interpreter.InterpreterBuilder.create_splat = splat_as_mask


if INTERPRETED:  # numpy warns of every infinity and NaN, even in lanes that are masked off
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")
    if triton.__version__.startswith("3.6."):
        _mend_loop_bounds()
    _mend_scalar_masks()


def kernel(*varying: str) -> Callable[[Callable[..., None]], Any]:
    """Declares a kernel, with the names of the arguments whose value or alignment varies between steps."""
    return lambda function: triton.jit(function, do_not_specialize=varying)


def inline(function: Callable[..., Any]) -> Any:
    """Declares a function that kernels call."""
    return triton.jit(function)


# Triton's own two helpers cost microseconds a call on the host.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def flat_tile(width: int) -> tuple[int, int]:
    """Rows and columns of an elementwise tile: 16 values for each thread of four warps."""
    columns = min(next_power_of_2(width), 1024)
    return 2048 // columns, columns


@inline
def dot(a: Value, b: Value, total: Value) -> Value:
    """total + a @ b, summed in fp32. fp32 inputs are never cut to tf32."""
    if INTERPRETED:
        # numpy has no bf16, and its fp32 sums depend on the shapes, as a GPU's do not.
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        total += tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64).to(tl.float32)
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@inline
def tanh(x: Value) -> Value:
    return 1 - 2 / (tl.exp(2 * x) + 1)


@inline
def first_max(scores: Value, ids: Value) -> tuple[Value, Value]:
    """The highest score, and the lowest id that has it."""
    best = tl.max(scores, 0)
    return best, tl.min(tl.where(scores == best, ids, 0x7FFFFFFF), 0)


@inline
def softplus(x: Value) -> Value:
    """log(1 + exp(x)). Where exp(-|x|) is small, a series keeps the digits that adding 1 would lose."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))
