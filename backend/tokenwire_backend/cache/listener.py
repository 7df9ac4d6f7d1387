"""What the cache tells the block store and the publisher of cache events. Every call is made on the engine's thread."""

from tokenwire_backend.engine.sequence import Sequence


class CacheListener:
    def on_computed(self, sequence: Sequence, indices: range) -> None:
        """These full blocks of the sequence are now offered for reuse. Their step may not have been launched yet."""

    def on_reused(self, sequence: Sequence, num_blocks: int) -> None:
        """The sequence starts after this many cached blocks."""

    def on_state_kept(self, block_hash: bytes) -> None:
        """A recurrent state is saved, and no later state of its sequence will replace it."""

    def on_released(self, sequence: Sequence) -> None:
        """The sequence has given its blocks back."""

    def on_evicted(self, key: bytes) -> None:
        """A cached block is about to be overwritten."""

    def on_cleared(self) -> None:
        """No block is offered for reuse any more."""
