"""Which blocks are in use, which are free, and which hold a prefix that can be reused.

A free block keeps its contents, and its hash if it has one, until it is allocated again.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * num_blocks
        # Free blocks with no hash. The last one freed is reused first, so a CPU's untouched blocks take no memory.
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free blocks with a hash, least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self.on_evicted: Callable[[bytes], None] | None = None

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def is_free(self, block: int) -> bool:
        return self._ref_counts[block] == 0

    def lookup(self, block_hash: bytes) -> int | None:
        return self._block_of.get(block_hash)

    def register(self, block: int, block_hash: bytes) -> None:
        """Makes `block` the one that `lookup` finds, unless another block already has this hash."""
        if self._block_of.setdefault(block_hash, block) == block:
            self._hash_of[block] = block_hash

    def discard(self, block_hash: bytes) -> None:
        """Empties the block with this hash, unless it is in use."""
        if (block := self._block_of.get(block_hash)) is not None and self.is_free(block):
            del self._evictable[block], self._hash_of[block], self._block_of[block_hash]
            self._empty.append(block)

    def forget_hashes(self) -> None:
        self._empty += self._evictable
        self._evictable.clear()
        self._block_of.clear()
        self._hash_of.clear()

    def allocate(self) -> int:
        """Takes a free block, evicting a cached one if no other is left."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[evicted := self._hash_of.pop(block)]
            if self.on_evicted:
                self.on_evicted(evicted)
        self._ref_counts[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        """Adds a reference to blocks that `lookup` found."""
        for block in blocks:
            self._evictable.pop(block, None)
            self._ref_counts[block] += 1

    def free(self, blocks: Iterable[int]) -> None:
        """Drops a reference to each block. Those that come first will be evicted first."""
        for block in blocks:
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                if block in self._hash_of:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)
