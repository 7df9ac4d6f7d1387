"""The base class of layers, and the scope that gives each its checkpoint name and its rank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from tokenwire_backend.cache.spec import CacheSize, StateSpec
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import WeightSpec, shard
from tokenwire_kernels.ops import Kernels

L = TypeVar("L", bound="Layer")


@dataclass(frozen=True)
class Scope:
    """A module's name in the checkpoint, such as `layers.3.mlp`, and the rank that it is built for."""

    name: str = ""
    rank: int = 0
    num_ranks: int = 1  # of its stage
    whole_experts: bool = False  # a rank holds some of the experts, and not a slice of each

    def __truediv__(self, child: str | int) -> "Scope":
        return replace(self, name=f"{self.name}.{child}" if self.name else str(child))

    def shard(self, size: int) -> range:
        """This rank's part of a dimension that is split between ranks."""
        return shard(size, self.rank, self.num_ranks)


class Layer:
    """Like `torch.nn.Module`, it finds its sublayers among its attributes. They load in the order they were set."""

    forward: Callable[..., Tensor]
    is_adapted = False  # after `load`: whether it has a LoRA stack

    def __call__(self, *args: object) -> Tensor:
        return self.forward(*args)

    def weights(self) -> Sequence[WeightSpec]:
        """What this layer itself, apart from its sublayers, needs from the checkpoint."""
        return ()

    def state(self) -> StateSpec | None:
        """What this layer itself keeps for a sequence between steps."""
        return None

    def new_cache(self, kernels: Kernels, size: CacheSize, dtype: torch.dtype) -> object:
        """Allocates what `state` declares. A step has it in `caches`."""
        raise NotImplementedError

    def load(self, loader: WeightLoader) -> None:
        """Takes this layer's own weights. Its sublayers already have theirs."""

    def walk(self) -> list["Layer"]:
        """Every layer beneath this one, and then this one. A shared layer comes once."""
        return list(dict.fromkeys(self._post_order()))

    def find(self, kind: type[L]) -> list[L]:
        return [layer for layer in self.walk() if isinstance(layer, kind)]

    def _post_order(self) -> Iterator["Layer"]:
        for value in vars(self).values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Layer):
                    yield from item._post_order()
        yield self
