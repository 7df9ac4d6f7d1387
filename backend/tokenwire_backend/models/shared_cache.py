"""The memory that a model's groups of layers share. cache/groups.py says why they do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokenwire_backend.cache.groups import LayerKind, Window, deal_layers, group_layers
from tokenwire_backend.cache.spec import CacheSize
from tokenwire_backend.layers import Layer, PagedAttention
from tokenwire_backend.layers.latent_attention import PagedLatents
from tokenwire_kernels.ops import Kernels, KVCache, LatentCache

Paged = PagedAttention | PagedLatents
PagedCache = KVCache | LatentCache


class LayerGroups:
    """The groups come from the whole model, and are the same on every stage. Their members are this stage's layers."""

    def __init__(self, every_stage: Sequence[Layer], own: Sequence[Layer], *, may_mix_shapes: bool) -> None:
        """There are no `members`, and no block is freed early, unless a layer has a window and the shapes allow it."""
        self.windows: tuple[Window, ...] = (Window(),)
        self.scales: tuple[int, ...] = (1,)
        self.members: list[list[Paged]] = []
        self._block_shapes: dict[Layer, tuple[PagedCache, int, int]] = {}  # one block, the scale, and which small block
        layers = [layer for layer in every_stage if isinstance(layer, Paged)]
        sizes = {layer: layer.state().bytes_per_token(1) for layer in layers}
        self._is_mixed, self._largest = len({layer.state() for layer in layers}) > 1, max(sizes.values(), default=0)
        if not any(layer.window for layer in layers) or any(self._largest % size for size in sizes.values()):
            return
        if self._is_mixed and not may_mix_shapes:
            return
        kinds = {each: LayerKind(Window(each.window, each.chunked), self._largest // sizes[each]) for each in layers}
        groups = [kinds[layers[group[0]]] for group in group_layers(list(kinds.values()))]
        self.windows, self.scales = tuple(group.window for group in groups), tuple(group.scale for group in groups)
        layers = [layer for layer in own if isinstance(layer, Paged)]
        dealt = deal_layers([kinds[layer] for layer in layers], groups)
        self.members = [[layers[index] for index in group] for group in dealt]

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        places = max(-(-len(group) // scale) for group, scale in zip(self.members, self.scales, strict=True))
        return len(self.members) * places * self._largest * dtype.itemsize

    def allocate(
        self, kernels: Kernels, num_blocks: int, block_size: int, dtype: torch.dtype
    ) -> dict[Layer, PagedCache]:
        """The memory of each layer, with `num_blocks` blocks for each group. Layers of the same place get the same."""
        places: dict[int, PagedCache] = {}
        by_layer: dict[Layer, PagedCache] = {}
        for group, scale in zip(self.members, self.scales, strict=True):
            for index, layer in enumerate(group):
                place, part = divmod(index, scale)
                if place not in places:
                    size = CacheSize(num_blocks * len(self.members) * scale, block_size)
                    places[place] = layer.new_cache(kernels, size, dtype)
                by_layer[layer] = places[place]
                if self._is_mixed:
                    self._block_shapes[layer] = layer.new_cache(kernels, CacheSize(1, block_size), dtype), scale, part
        return by_layer

    def view(self, layer: Layer, memory: Any) -> Any:
        """What `allocate` gave a layer, in the layer's own shape and from its own small block on."""
        if layer not in self._block_shapes:
            return memory
        block, scale, part = self._block_shapes[layer]

        def shaped(whole: Tensor, like: Tensor) -> Tensor:
            size = like.numel()
            return whole.view(-1)[part * size : whole.numel() - (scale - 1 - part) * size].view(-1, *like.shape[1:])

        if isinstance(block, LatentCache):
            return replace(block, rows=shaped(memory.rows, block.rows))
        keys, values = shaped(memory.keys, block.keys), shaped(memory.values, block.values)
        slots = keys.numel() // block.keys.numel() * block.block_size
        sizes: dict[str, Any] = {"slots": slots} if hasattr(block, "slots") else {}  # on the CPU
        return replace(block, keys=keys, values=values, **sizes)
