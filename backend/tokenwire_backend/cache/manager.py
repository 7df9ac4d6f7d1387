"""All that the scheduler sees of the cache: match, reserve, commit, rewind and release."""

import operator

from tokenwire_backend.cache.block_pool import BlockPool
from tokenwire_backend.cache.groups import Window
from tokenwire_backend.cache.hashing import block_hash
from tokenwire_backend.cache.listener import CacheListener
from tokenwire_backend.cache.prefix import HASH_BYTES, PrefixLayout, block_key, is_state_key
from tokenwire_backend.cache.states import StatePlan, StateSlots
from tokenwire_backend.engine.sequence import Sequence

UNSEEN = -1  # in place of a block that a window has left behind


class CacheManager:
    """A list of blocks has one for each group of layers, for the first `block_size` tokens, and so on from there."""

    def __init__(self, num_blocks: int, block_size: int, *, prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.num_blocks = num_blocks  # for each group
        self.block_size = block_size
        self.states: StateSlots | None = None
        self.windows: tuple[Window, ...] = (Window(),)  # of each group
        self._prefix_caching = prefix_caching
        self._listeners: list[CacheListener] = []

    def track_windows(self, windows: tuple[Window, ...]) -> None:
        """For a model whose layers form groups. Those with no window come first."""
        self.windows = windows
        self.pool = BlockPool(self.num_blocks * len(windows))

    def track_states(self, num_slots: int) -> None:
        """For a model that keeps recurrent state beside its blocks."""
        self.states = StateSlots(num_slots, self.block_size, self._listeners, prefix_caching=self._prefix_caching)

    def listen(self, listener: CacheListener) -> None:
        self._listeners.append(listener)
        self.pool.on_evicted = self._tell_evicted

    @property
    def layout(self) -> PrefixLayout:
        return PrefixLayout(self.block_size, self.windows, self.states is not None)

    def pool_of(self, key: bytes) -> tuple[BlockPool, bytes]:
        """The pool that an entry belongs in, and the hash that it has there."""
        return (self.states.pool, key[:HASH_BYTES]) if self.states and is_state_key(key) else (self.pool, key)

    def lookup(self, key: bytes) -> int | None:
        """The block, or the slot of state, that holds an entry."""
        pool, known_as = self.pool_of(key)
        return pool.lookup(known_as)

    def holds(self, key: bytes) -> bool:
        """Any thread may ask, though the answer may be out of date at once."""
        return self.lookup(key) is not None

    @property
    def usage(self) -> float:
        """The share of blocks that sequences hold, from 0 to 1."""
        return 1 - self.pool.num_free / self.pool.num_blocks

    def num_tokens(self, blocks: list[int]) -> int:
        return len(blocks) // len(self.windows) * self.block_size

    def match(self, sequence: Sequence, max_tokens: int) -> list[int]:
        """The cached blocks that hold the start of the sequence, up to `max_tokens` of it."""
        limit = max_tokens // self.block_size if self._prefix_caching else 0
        if self.windows[-1].size:
            hits = self._match_windows(sequence, limit)
        else:
            hits = []
            for index in range(limit):
                if (block := self.pool.lookup(block_hash(sequence, index, self.block_size))) is None:
                    break
                hits.append(block)
        sequence.num_shared = self.num_tokens(hits)
        while self.states and hits:
            count = len(hits) // len(self.windows)
            if (saved := self.states.blocks_to_last_saved(sequence, count)) == count:
                break
            hits = self._match_windows(sequence, saved) if self.windows[-1].size else hits[:saved]
        return hits

    def is_next_block_of(self, running: Sequence, sequence: Sequence) -> bool:
        """Whether the first block that `match` missed for `sequence` is one that `running` has yet to compute."""
        index, size = sequence.num_shared // self.block_size, self.block_size
        is_full = (index + 1) * size < min(len(sequence.tokens), len(running.tokens) + 1)
        if not (self._prefix_caching and is_full and running.num_committed <= index * size):
            return False
        return block_hash(running, index, size) == block_hash(sequence, index, size)

    def reserve(self, sequence: Sequence, num_tokens: int, hits: list[int] | None = None) -> bool:
        """Gives the sequence room for `num_tokens`. Returns False, and changes nothing, if too few blocks are free.

        A sequence that has no blocks yet may start with the `hits` that `match` found. Their tokens count as computed.
        """
        hits = hits or []
        shared = [block for block in hits if block != UNSEEN]
        missing = -(-num_tokens // self.block_size) * len(self.windows) - len(sequence.blocks) - len(hits)
        if missing + sum(map(self.pool.is_free, shared)) > self.pool.num_free:
            return False
        if self.states and not sequence.blocks:
            # It waits a step for a state that is about to be saved, and does not compute that prefix a second time.
            start = self.num_tokens(hits)
            if self.states.is_being_saved(sequence, start) or not self.states.admit(sequence, start):
                return False
        if hits:
            self.pool.share(shared)
            sequence.blocks += hits
            sequence.num_computed = sequence.num_committed = self.num_tokens(hits)
            for listener in self._listeners:
                listener.on_reused(sequence, len(hits) // len(self.windows))
        for _ in range(missing):
            sequence.blocks.append(self.pool.allocate())
        sequence.num_reserved = self.num_tokens(sequence.blocks)
        return True

    def reserve_drafts(self, sequence: Sequence, count: int, plan: StatePlan | None) -> bool:
        """Like `reserve`, for drafts after the computed tokens. It adds them to the step's `plan`."""
        if (self.states and self.states.pool.num_free < count) or not self.reserve(
            sequence, sequence.num_computed + count
        ):
            return False
        if self.states and plan:
            self.states.add_drafts(sequence, plan, count)
        return True

    def commit(self, sequence: Sequence) -> None:
        """Offers the sequence's full, computed blocks for reuse, and frees those that its windows have left.

        Drafts and a token in flight are not in `sequence.tokens`, so a block that holds one is never offered.
        """
        size = self.block_size
        if sequence.num_computed - sequence.num_committed < size:
            return
        if self.windows[-1].size:
            self._free_unseen(sequence)
        num_full = min(sequence.num_computed, len(sequence.tokens)) // size
        indices = range(sequence.num_committed // size, num_full if self._prefix_caching else 0)
        for index in indices:
            for at, key in enumerate(self._keys(sequence, index), index * len(self.windows)):
                self.pool.register(sequence.blocks[at], key)
        sequence.num_committed = num_full * size
        for listener in self._listeners:
            listener.on_computed(sequence, indices)

    def rewind(self, sequence: Sequence, num_tokens: int) -> None:
        """Forgets the last computed tokens, which were rejected drafts. Later tokens overwrite their slots."""
        sequence.num_computed -= num_tokens
        if self.states:
            self.states.drop_drafts(sequence, num_tokens)

    def release(self, sequence: Sequence) -> None:
        """Frees the sequence's blocks, last block first: more requests share the start of a prefix than its end."""
        self.commit(sequence)
        self.pool.free(block for block in reversed(sequence.blocks) if block != UNSEEN)
        if self.states:
            self.states.release(sequence)
        for listener in self._listeners:
            listener.on_released(sequence)
        sequence.blocks = []
        sequence.num_reserved = sequence.num_computed = sequence.num_committed = 0

    def end_step(self) -> None:
        if self.states:
            self.states.end_step()

    def forget_prefixes(self) -> None:
        self.pool.forget_hashes()
        if self.states:
            self.states.pool.forget_hashes()
        for listener in self._listeners:
            listener.on_cleared()

    def _tell_evicted(self, key: bytes) -> None:
        for listener in self._listeners:
            listener.on_evicted(key)

    def _keys(self, sequence: Sequence, index: int) -> list[bytes]:
        """What each group's block of these tokens is known by."""
        key = block_hash(sequence, index, self.block_size)
        return [key, *(block_key(key, group) for group in range(1, len(self.windows)))]

    def _match_windows(self, sequence: Sequence, limit: int) -> list[int]:
        """The longest prefix after which every group has all the blocks that the next token sees."""
        groups, size = len(self.windows), self.block_size
        found: list[int] = []
        runs_from, best = [0] * groups, 0  # where each group's latest run of cached blocks starts
        for index in range(limit):
            blocks = [self.pool.lookup(key) for key in self._keys(sequence, index)]
            if blocks[0] is None and not self.windows[0].size:
                break
            found += [UNSEEN if block is None else block for block in blocks]
            runs_from = [index + 1 if block is None else at for block, at in zip(blocks, runs_from, strict=True)]
            unseen = (window.num_unseen_blocks((index + 1) * size, size) for window in self.windows)
            if all(map(operator.le, runs_from, unseen)) and any(block is not None for block in blocks):
                best = index + 1
        for group, window in enumerate(self.windows):
            count = window.num_unseen_blocks(best * size, size)
            found[group : count * groups : groups] = [UNSEEN] * count
        return found[: best * groups]

    def _free_unseen(self, sequence: Sequence) -> None:
        """It goes by the committed count, which is no further on than any token that is planned or may be rewound."""
        groups, blocks, freed = len(self.windows), sequence.blocks, []
        for group, window in enumerate(self.windows):
            at = (window.num_unseen_blocks(sequence.num_committed, self.block_size) - 1) * groups + group
            while at >= 0 and blocks[at] != UNSEEN:
                freed.append(at)
                at -= groups
        self.pool.free(blocks[at] for at in sorted(freed))
        for at in freed:
            blocks[at] = UNSEEN
