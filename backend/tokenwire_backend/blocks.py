"""The paged cache's bookkeeping: who holds which block, and which prefixes can be reused.

A block is held by one or more sequences, or it is free. A free block keeps its contents, and its
hash if it has one, until it is reused. A hash covers the block's tokens, all tokens before them, the
adapter and the salt, so equal hashes mean equal keys and values.
"""

import hashlib
import json
from array import array
from collections import OrderedDict

from tokenwire_backend.sequence import Sequence


class BlockPool:
    def __init__(self, num_blocks: int, block_size: int, *, prefix_caching: bool) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._prefix_caching = prefix_caching
        self._holders = [0] * num_blocks
        # Blocks with nothing to reuse go first, latest first: on a CPU, untouched ones then cost no memory.
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def usage(self) -> float:
        return 1 - self.num_free / self.num_blocks

    def place(self, sequence: Sequence, reusable: int) -> bool:
        """Gives a sequence blocks for all its tokens, cached ones for up to `reusable`. False if they don't fit."""
        hits = []
        for index in range(reusable // self.block_size if self._prefix_caching else 0):
            block = self._block_of.get(self._hash(sequence, index))
            if block is None:
                break
            hits.append(block)
        wanted = -(-len(sequence.tokens) // self.block_size)
        if wanted - sum(self._holders[block] > 0 for block in hits) > self.num_free:
            return False
        for block in hits:
            self._evictable.pop(block, None)
            self._holders[block] += 1
        sequence.blocks = hits
        sequence.published = len(hits)
        sequence.computed = len(hits) * self.block_size
        return self.grow(sequence, len(sequence.tokens))

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Makes room for `length` tokens. False, with nothing changed, if there are too few free blocks."""
        missing = -(-length // self.block_size) - len(sequence.blocks)
        if missing > self.num_free:
            return False
        for _ in range(missing):
            block = self._empty.pop() if self._empty else self._evict()
            self._holders[block] = 1
            sequence.blocks.append(block)
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offers its computed full blocks for reuse. Drafts and unknown tokens are not in `tokens`, so never these."""
        full = min(sequence.computed, len(sequence.tokens)) // self.block_size
        for index in range(sequence.published, full if self._prefix_caching else 0):
            key, block = self._hash(sequence, index), sequence.blocks[index]
            if self._block_of.setdefault(key, block) == block:
                self._hash_of[block] = key
        sequence.published = full

    def release(self, sequence: Sequence) -> None:
        """Frees its blocks tail first, so that the start of a prefix, which more requests share, lasts longest."""
        self.publish(sequence)
        for block in reversed(sequence.blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._hash_of:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)
        sequence.blocks = []
        sequence.computed = sequence.published = 0

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        hashes, size = sequence.hashes, self.block_size
        while len(hashes) <= index:
            start = len(hashes) * size
            parent = hashes[-1] if hashes else _root_hash(sequence)
            hashes.append(hashlib.sha256(parent + array("i", sequence.tokens[start : start + size]).tobytes()).digest())
        return hashes[index]


def _root_hash(sequence: Sequence) -> bytes:
    return hashlib.sha256(json.dumps([sequence.adapter, sequence.request.cache_salt]).encode()).digest()
