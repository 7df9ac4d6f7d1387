"""What a layer declares that it keeps between steps. The engine sizes and allocates the cache from this."""

from dataclasses import dataclass

CPU_PAGE_TOKENS = 16  # the CPU kernels interleave this many tokens, so a smaller block has no bytes of its own


@dataclass(frozen=True)
class KVCacheSpec:
    """Paged state: a key and a value for each token and each of this rank's key/value heads."""

    num_kv_heads: int
    head_dim: int

    def bytes_per_token(self, itemsize: int) -> int:
        return 2 * self.num_kv_heads * self.head_dim * itemsize


@dataclass(frozen=True)
class LatentCacheSpec:
    """Paged state: one vector for each token. Every rank has all of it."""

    width: int
    stride: int = 1  # tokens that share a vector

    def bytes_per_token(self, itemsize: int) -> int:
        return self.width * itemsize // self.stride


@dataclass(frozen=True)
class RecurrentStateSpec:
    """State of a fixed size for each sequence, in fp32."""

    num_bytes: int

    def bytes_per_token(self, itemsize: int) -> int:
        return 0


StateSpec = KVCacheSpec | LatentCacheSpec | RecurrentStateSpec


@dataclass(frozen=True)
class CacheSize:
    num_blocks: int
    block_size: int
    num_states: int = 0  # slots of recurrent state
