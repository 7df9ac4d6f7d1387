"""Prefix hashes. Two blocks with the same hash hold the same keys and values.

A block's hash covers its own tokens and images, and the hash of the block before it. The chain starts from the
adapter's content and `cache_salt`, so requests that differ in either share no block.
"""

import hashlib
import json
from array import array

from tokenwire_backend.engine.sequence import Sequence


def block_hash(sequence: Sequence, index: int, block_size: int) -> bytes:
    """The hash of the sequence's block `index`, which must be full. Each is computed once."""
    num_prompt_blocks = sequence.prompt_len // block_size
    hashes, first = (
        (sequence.prompt_hashes, 0) if index < num_prompt_blocks else (sequence.output_hashes, num_prompt_blocks)
    )
    while first + len(hashes) <= index:
        block = first + len(hashes)
        parent = block_hash(sequence, block - 1, block_size) if block else _root_hash(sequence)
        start, stop = block * block_size, (block + 1) * block_size
        images = sequence.images.digests(start, stop) if sequence.images else b""
        hashes.append(hashlib.sha256(parent + array("i", sequence.tokens[start:stop]).tobytes() + images).digest())
    return hashes[index - first]


def _root_hash(sequence: Sequence) -> bytes:
    return hashlib.sha256(json.dumps([sequence.adapter_digest, sequence.request.cache_salt]).encode()).digest()
