"""All that the scheduler sees of the cache: match, reserve, commit, rewind and release."""

from collections.abc import Collection

from tokenwire_backend.cache.block_pool import BlockPool
from tokenwire_backend.cache.hashing import block_hash
from tokenwire_backend.cache.states import StatePlan, StateSlots
from tokenwire_backend.engine.sequence import Sequence


class CacheManager:
    def __init__(self, num_blocks: int, block_size: int, *, prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.states: StateSlots | None = None
        self._prefix_caching = prefix_caching

    def track_states(self, num_slots: int) -> None:
        """For a model that keeps recurrent state beside its blocks."""
        self.states = StateSlots(num_slots, self.block_size, prefix_caching=self._prefix_caching)

    @property
    def usage(self) -> float:
        """The share of blocks that sequences hold, from 0 to 1."""
        return 1 - self.pool.num_free / self.num_blocks

    def match(self, sequence: Sequence, max_tokens: int) -> list[int]:
        """The cached blocks that hold the start of the sequence, up to `max_tokens` of it."""
        hits = []
        for index in range(max_tokens // self.block_size if self._prefix_caching else 0):
            block = self.pool.lookup(block_hash(sequence, index, self.block_size))
            if block is None:
                break
            hits.append(block)
        sequence.num_shared = len(hits) * self.block_size
        return hits[: self.states.blocks_to_last_saved(sequence, len(hits))] if self.states else hits

    def is_next_block_of(self, running: Sequence, sequence: Sequence) -> bool:
        """Whether the first block that `match` missed for `sequence` is one that `running` has yet to compute."""
        index, size = sequence.num_shared // self.block_size, self.block_size
        is_full = (index + 1) * size < min(len(sequence.tokens), len(running.tokens) + 1)
        if not (self._prefix_caching and is_full and running.num_committed <= index * size):
            return False
        return block_hash(running, index, size) == block_hash(sequence, index, size)

    def reserve(self, sequence: Sequence, num_tokens: int, hits: Collection[int] = ()) -> bool:
        """Gives the sequence room for `num_tokens`. Returns False, and changes nothing, if too few blocks are free.

        A sequence that has no blocks yet may start with the `hits` that `match` found. Their tokens count as computed.
        """
        missing = -(-num_tokens // self.block_size) - len(sequence.blocks) - len(hits)
        if missing + sum(map(self.pool.is_free, hits)) > self.pool.num_free:
            return False
        if self.states and not sequence.blocks:
            # It waits a step for a state that is about to be saved, and does not compute that prefix a second time.
            start = len(hits) * self.block_size
            if self.states.is_being_saved(sequence, start) or not self.states.admit(sequence, start):
                return False
        if hits:
            self.pool.share(hits)
            sequence.blocks += hits
            sequence.num_computed = sequence.num_committed = len(hits) * self.block_size
        for _ in range(missing):
            sequence.blocks.append(self.pool.allocate())
        sequence.num_reserved = len(sequence.blocks) * self.block_size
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
        """Offers the sequence's full, computed blocks for reuse.

        Drafts and a token in flight are not in `sequence.tokens`, so a block that holds one is never offered.
        """
        size = self.block_size
        if sequence.num_computed - sequence.num_committed < size or not self._prefix_caching:
            return
        num_full = min(sequence.num_computed, len(sequence.tokens)) // size
        for index in range(sequence.num_committed // size, num_full):
            self.pool.register(sequence.blocks[index], block_hash(sequence, index, size))
        sequence.num_committed = num_full * size

    def rewind(self, sequence: Sequence, num_tokens: int) -> None:
        """Forgets the last computed tokens, which were rejected drafts. Later tokens overwrite their slots."""
        sequence.num_computed -= num_tokens
        if self.states:
            self.states.drop_drafts(sequence, num_tokens)

    def release(self, sequence: Sequence) -> None:
        """Frees the sequence's blocks, last block first: more requests share the start of a prefix than its end."""
        self.commit(sequence)
        self.pool.free(reversed(sequence.blocks))
        if self.states:
            self.states.release(sequence)
        sequence.blocks = []
        sequence.num_reserved = sequence.num_computed = sequence.num_committed = 0

    def end_step(self) -> None:
        if self.states:
            self.states.end_step()

    def forget_prefixes(self) -> None:
        self.pool.forget_hashes()
        if self.states:
            self.states.pool.forget_hashes()
