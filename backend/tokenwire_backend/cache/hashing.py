"""Prefix hashes. Two blocks with the same hash hold the same keys and values.

A block's hash covers its own tokens and the hash of the block before it. The chain starts from the
adapter and `cache_salt`, so requests that differ in either share no block.
"""

import hashlib
import json
from array import array

from tokenwire_backend.engine.sequence import Sequence


def block_hash(sequence: Sequence, index: int, block_size: int) -> bytes:
    """The hash of the sequence's block `index`, which must be full. Each is computed once."""
    hashes = sequence.block_hashes
    while len(hashes) <= index:
        start = len(hashes) * block_size
        parent = hashes[-1] if hashes else _root_hash(sequence)
        tokens = array("i", sequence.tokens[start : start + block_size])
        hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
    return hashes[index]


def _root_hash(sequence: Sequence) -> bytes:
    return hashlib.sha256(json.dumps([sequence.adapter_slot, sequence.request.cache_salt]).encode()).digest()
