"""Groups of layers, which let those with a window free the blocks that they no longer see.

The layers are cut into groups of one size, each with one kind of window. The groups share the same memory: a block
holds some tokens for the layers of one group, and each group has its own block table. So a block that a window has left
can serve any group of any sequence.

Where one kind of layer caches a fraction of what another does, its groups have that many times the layers. Such a group
has a scale: it sees each block as that many small ones, and its block table names the first of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

_MAX_GROUPS = 16  # the host's work for each token grows with their number


class Window(NamedTuple):
    size: int = 0  # 0 is no limit
    chunked: bool = False

    def first_visible(self, position: int) -> int:
        if not self.size:
            return 0
        return position - position % self.size if self.chunked else max(position + 1 - self.size, 0)

    def num_unseen_blocks(self, position: int, block_size: int) -> int:
        return self.first_visible(position) // block_size


class LayerKind(NamedTuple):
    """What the layers of a group have in common."""

    window: Window
    scale: int = 1


def group_layers(kinds: Sequence[LayerKind]) -> list[list[int]]:
    """The layers' indices by group, those with no window first. A kind's last group may have places left empty."""
    by_kind = {kind: [index for index, each in enumerate(kinds) if each == kind] for kind in sorted(set(kinds))}

    def cut(size: int) -> list[list[int]]:
        counts = [(layers, size * kind.scale) for kind, layers in by_kind.items()]
        return [layers[start : start + count] for layers, count in counts for start in range(0, len(layers), count)]

    sizes = [size for size in range(len(kinds), 0, -1) if len(cut(size)) <= max(_MAX_GROUPS, len(by_kind))]
    return cut(min(sizes, key=lambda size: size * len(cut(size))))


def deal_layers(kinds: Sequence[LayerKind], groups: Sequence[LayerKind]) -> list[list[int]]:
    """The indices of one pipeline stage's layers by group, spread evenly over the groups of their kind."""
    members: list[list[int]] = [[] for _ in groups]
    for index, kind in enumerate(kinds):
        min((each for each, group in zip(members, groups, strict=True) if group == kind), key=len).append(index)
    return members
