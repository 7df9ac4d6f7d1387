"""Groups of layers, which let those with a window free the blocks that they no longer see.

The layers are cut into groups of one size, each with one kind of window. The groups share the same memory: a block
holds some tokens for the layers of one group, and each group has its own block table. So a block that a window has left
can serve any group of any sequence.

Where one kind of layer caches a fraction of what another does, its groups have that many times the layers. Such a group
has a scale: it sees each block as that many small ones, and its block table names the first of them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MAX_GROUPS = 16  # the host's work for each token grows with their number


class Window(NamedTuple):
    size: int = 0  # 0 is no limit
    chunked: bool = False

    def first_visible(self, position: int) -> int:
        if not self.size:
            return 0
        return position - position % self.size if self.chunked else max(position + 1 - self.size, 0)


def group_layers(windows: Sequence[Window], scales: Mapping[Window, int] | None = None) -> list[list[int]]:
    """The layers' indices by group, those with no window first. A kind's last group may have places left empty."""
    kinds = [[index for index, each in enumerate(windows) if each == kind] for kind in sorted(set(windows))]

    def cut(size: int) -> list[list[int]]:
        counts = [(layers, size * (scales[windows[layers[0]]] if scales else 1)) for layers in kinds]
        return [layers[start : start + count] for layers, count in counts for start in range(0, len(layers), count)]

    sizes = [size for size in range(max(map(len, kinds)), 0, -1) if len(cut(size)) <= max(_MAX_GROUPS, len(kinds))]
    return cut(min(sizes, key=lambda size: size * len(cut(size))))


def deal_layers(windows: Sequence[Window], groups: Sequence[Window]) -> list[list[int]]:
    """The indices of one pipeline stage's layers by group, spread evenly over the groups that have their window."""
    members: list[list[int]] = [[] for _ in groups]
    for index, window in enumerate(windows):
        min((each for each, kind in zip(members, groups, strict=True) if kind == window), key=len).append(index)
    return members
