"""What a layer declares that it keeps between steps. The engine sizes and allocates the cache from this."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KVCacheSpec:
    """Paged state: a key and a value for each token and each of this rank's key/value heads."""

    num_kv_heads: int
    head_dim: int

    def bytes_per_token(self, itemsize: int) -> int:
        return 2 * self.num_kv_heads * self.head_dim * itemsize
