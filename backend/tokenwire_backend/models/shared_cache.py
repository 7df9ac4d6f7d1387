"""The memory that a model's groups of layers share. cache/groups.py says why they do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokenwire_backend.cache.groups import Window, deal_layers, group_layers
from tokenwire_backend.cache.spec import CacheSize
from tokenwire_backend.layers import Layer, PagedAttention
from tokenwire_kernels.ops import Kernels, KVCache

MIN_BLOCK_TO_MIX_SHAPES = 16  # the CPU kernels interleave this many slots, so smaller blocks have no bytes of their own


class LayerGroups:
    """The groups come from the whole model, and are the same on every stage. Their members are this stage's layers."""

    def __init__(self, every_stage: Sequence[Layer], own: Sequence[Layer], *, may_mix_shapes: bool) -> None:
        """There are no `members`, and no block is freed early, unless a layer has a window and the shapes allow it."""
        self.windows: tuple[Window, ...] = (Window(),)
        self.scales: tuple[int, ...] = (1,)
        self.members: list[list[PagedAttention]] = []
        self._block_shapes: dict[Layer, tuple[KVCache, int, int]] = {}  # one block, the scale, and which small block
        stateful = [layer for layer in every_stage if layer.state()]
        layers = [layer for layer in stateful if isinstance(layer, PagedAttention)]
        kinds = {(_window(layer), layer.state()) for layer in layers}
        sizes = {window: state.bytes_per_token(1) for window, state in kinds}
        self._is_mixed = len({state for _, state in kinds}) > 1
        if len(layers) < len(stateful) or not any(window.size for window in sizes):
            return
        self._largest = max(sizes.values())
        if len(sizes) < len(kinds) or any(self._largest % size for size in sizes.values()):
            return
        if self._is_mixed and not may_mix_shapes:
            return
        scales, windows = {window: self._largest // size for window, size in sizes.items()}, list(map(_window, layers))
        self.windows = tuple(windows[group[0]] for group in group_layers(windows, scales))
        self.scales = tuple(scales[window] for window in self.windows)
        layers = [layer for layer in own if isinstance(layer, PagedAttention)]
        dealt = deal_layers(list(map(_window, layers)), self.windows)
        self.members = [[layers[index] for index in group] for group in dealt]

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        places = max(-(-len(group) // scale) for group, scale in zip(self.members, self.scales, strict=True))
        return len(self.members) * places * self._largest * dtype.itemsize

    def allocate(self, kernels: Kernels, num_blocks: int, block_size: int, dtype: torch.dtype) -> dict[Layer, KVCache]:
        """The memory of each layer, with `num_blocks` blocks for each group. Layers of the same place get the same."""
        places: dict[int, KVCache] = {}
        by_layer: dict[Layer, KVCache] = {}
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
        size = block.keys.numel()
        count = memory.keys.numel() // size - scale + 1

        def shaped(whole: Tensor, like: Tensor) -> Tensor:
            return whole.view(-1)[part * size : (part + count) * size].view(-1, *like.shape[1:])

        sizes: dict[str, Any] = {"slots": count * block.block_size} if hasattr(block, "slots") else {}  # on the CPU
        return replace(block, keys=shaped(memory.keys, block.keys), values=shaped(memory.values, block.values), **sizes)


def _window(layer: PagedAttention) -> Window:
    return Window(layer.window, layer.chunked)
