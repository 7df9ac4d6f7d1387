"""Our attention behind transformers' `AttentionInterface`.

Layers are told apart by the order of their calls, so a module that runs twice in a pass gets two caches.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tokenwire_backend.layers import AttentionHeads, Layer, PagedAttention, Scope, StepContext
from tokenwire_backend.layers.vector import Vector

PAGED = "tokenwire_paged"
"""transformers builds no masks for it."""
PROBE = "tokenwire_probe"
"""The same, but the module's requests for masks go to `on_mask`."""

_HEAD_MULTIPLE = 16  # the kernels need it of a head's size

_on_attention: ContextVar[Callable[..., Tensor]] = ContextVar("on_attention")
_on_mask: ContextVar[Callable[..., Tensor | None]] = ContextVar("on_mask")


@dataclass(frozen=True)
class AttentionCall:
    """What one call of the interface asks for."""

    module: str
    num_heads: int
    num_kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int
    soft_cap: float
    sinks: str | None  # the name of the parameter that holds them

    @property
    def heads(self) -> AttentionHeads:
        """Keys and values are padded with zeros to one size, which changes no score."""
        size = -(-max(self.key_size, self.value_size) // _HEAD_MULTIPLE) * _HEAD_MULTIPLE
        return AttentionHeads(self.num_heads, self.num_kv_heads, size)


class InterfaceAttention(Layer):
    """The module has already applied its norms and RoPE."""

    def __init__(self, scope: Scope, call: AttentionCall, sinks: Vector | None) -> None:
        self._head_dim = call.heads.head_dim
        self.paged = PagedAttention(
            scope,
            call.heads,
            scale=call.scale,
            rope=None,
            window=call.window,
            soft_cap=call.soft_cap,
            q_norm=None,
            k_norm=None,
            sinks=sinks,
        )

    def forward(self, step: StepContext, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From three of [1, heads, T, size] to [1, T, heads, size]."""
        parts = [self._padded(each[0].transpose(0, 1)) for each in (query, key, value)]
        qkv = step.scratch("qkv", sum(part.shape[1] for part in parts) * self._head_dim)
        torch.cat(parts, 1, out=qkv.view(len(qkv), -1, self._head_dim))
        out = self.paged(step, qkv).view(1, len(qkv), -1, self._head_dim)
        # A copy, since the module may still hold it when the next call overwrites the scratch memory.
        return out[..., : value.shape[-1]].to(value.dtype, copy=True, memory_format=torch.contiguous_format)

    def _padded(self, x: Tensor) -> Tensor:
        return x if x.shape[-1] == self._head_dim else functional.pad(x, (0, self._head_dim - x.shape[-1]))


def register_attention() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    def attend(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return _on_attention.get()(*args, **kwargs), None

    AttentionInterface.register(PAGED, attend)
    AttentionInterface.register(PROBE, attend)
    AttentionMaskInterface.register(PROBE, lambda **kwargs: _on_mask.get()(**kwargs))


@contextmanager
def handling_attention(
    on_attention: Callable[..., Tensor], on_mask: Callable[..., Tensor | None] = lambda **_: None
) -> Iterator[None]:
    """Sends this thread's calls of the interface to these functions."""
    attention_token, mask_token = _on_attention.set(on_attention), _on_mask.set(on_mask)
    try:
        yield
    finally:
        _on_attention.reset(attention_token)
        _on_mask.reset(mask_token)
