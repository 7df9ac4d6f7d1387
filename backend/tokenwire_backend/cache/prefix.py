"""Which entries make up a cached prefix, wherever they are kept.

An entry is one group's block of keys and values, or the recurrent state at the end of a block. Its key is the block's
hash, with one more byte for any but the first group's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenwire_backend.cache.groups import Window

HASH_BYTES = 32
_STATE = b"\xff"


def block_key(block_hash: bytes, group: int) -> bytes:
    return block_hash + bytes([group]) if group else block_hash


def state_key(block_hash: bytes) -> bytes:
    return block_hash + _STATE


def is_state_key(key: bytes) -> bool:
    return key[HASH_BYTES:] == _STATE


@dataclass(frozen=True)
class PrefixLayout:
    block_size: int
    windows: tuple[Window, ...]  # of each group of layers
    is_recurrent: bool

    def keys(self, hashes: Sequence[bytes], start: int = 0) -> list[bytes]:
        """What a sequence needs to go on after these blocks, if it could already go on after the first `start`."""
        firsts = [self._first_seen(window, len(hashes)) for window in self.windows]
        keys = [
            block_key(hashes[index], group)
            for index in range(start, len(hashes))
            for group, first in enumerate(firsts)
            if index >= first
        ]
        return [*keys, state_key(hashes[-1])] if self.is_recurrent and len(hashes) > start else keys

    def longest(self, hashes: Sequence[bytes], has: Callable[[bytes], bool], start: int = 0) -> int:
        """The most blocks that a sequence could go on after, from the first `start` and what `has` finds."""
        best, runs_from = start, [0] * len(self.windows)  # where each group's latest unbroken run of blocks starts
        for count, block_hash in enumerate(hashes[start:], start + 1):
            for group, window in enumerate(self.windows):
                if not has(block_key(block_hash, group)):
                    if not window.size:
                        return best
                    runs_from[group] = count
            firsts = (self._first_seen(window, count) for window in self.windows)
            sees_all = all(run <= first for run, first in zip(runs_from, firsts, strict=True))
            if sees_all and (not self.is_recurrent or has(state_key(block_hash))):
                best = count
        return best

    def key_filter(self, hashes: Sequence[bytes]) -> Callable[[bytes], bool]:
        """Tells whether a key is that of an entry for one of these blocks."""
        known = set(hashes)
        endings = {block_key(b"", group) for group in range(len(self.windows))} | (
            {_STATE} if self.is_recurrent else set()
        )
        return lambda key: key[:HASH_BYTES] in known and key[HASH_BYTES:] in endings

    def _first_seen(self, window: Window, num_blocks: int) -> int:
        return window.num_unseen_blocks(num_blocks * self.block_size, self.block_size)
