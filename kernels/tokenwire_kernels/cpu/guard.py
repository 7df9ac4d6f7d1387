"""Raises when a plain torch op computes inside a recorded step, because a replay would leave that op out.

It is a TorchFunctionMode: a TorchDispatchMode costs several times as much for each view that a model makes.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch.overrides import TorchFunctionMode

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")

# By function name. `__get__` is any property, such as `shape` or `T`.
_READ_NO_VALUES = {
    "__get__", "__len__", "size", "stride", "dim", "numel", "element_size", "is_contiguous", "is_floating_point",
    "data_ptr", "storage_offset", "untyped_storage", "device", "empty", "empty_like", "empty_strided", "new_empty",
    "view", "view_as", "narrow", "select", "split", "split_with_sizes", "chunk", "unbind", "unflatten", "squeeze",
    "unsqueeze", "transpose", "permute", "t", "expand", "as_strided", "detach",
}  # fmt: skip
_VIEW_OR_COPY = {"__getitem__", "reshape", "flatten", "contiguous", "to", "float"}


class RecordingGuard(TorchFunctionMode):
    """Allows views, shapes and uninitialized tensors, and no other torch op. It affects the current thread only."""

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.__name__
        if name in _READ_NO_VALUES or name in _VIEW_OR_COPY:
            result = func(*args, **kwargs) if kwargs else func(*args)
            if name in _READ_NO_VALUES or torch._C._is_alias_of(result, args[0]):  # type: ignore[attr-defined]
                return result
        raise RuntimeError(
            f"the torch op `{name}` was called in a recorded CPU step, and a replay would leave it out: "
            "use an op of Kernels, or pass the work to Kernels.between_ops"
        )


def unguarded(method: Callable[_Params, _Result]) -> Callable[_Params, _Result]:
    """Turns the guard off inside one of the kernels' own methods, where it would slow every check of a tensor."""

    @wraps(method)
    def call(*args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
        with torch._C.DisableTorchFunction():
            return method(*args, **kwargs)

    return call
