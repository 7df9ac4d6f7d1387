"""Which backend gets a request: rendezvous hashing on how the prompt begins, bounded by load.

Frontends share nothing, yet agree on where a conversation belongs, and when a backend joins or leaves
only its own share of conversations moves.
"""

import random
from array import array
from collections.abc import Sequence
from hashlib import blake2b

from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.routing.link import BackendLink

_KEY_TOKENS = 64
_IMBALANCE = 1.25
_SLACK = 4


def affinity_key(request: pb.GenerateRequest, token_ids: Sequence[int], block_size: int) -> bytes:
    """The same for every turn of a conversation. Empty where the cache could save very little."""
    if len(token_ids) <= 2 * block_size:
        return b""
    key = blake2b(request.cache_salt.encode(), digest_size=16)
    if not request.HasField("chat"):
        key.update(array("i", token_ids[:_KEY_TOKENS]))
    # A chat's key runs to its first user message. Its first tokens are often a system prompt that all chats share.
    for message in request.chat.messages:
        key.update(message.SerializeToString())
        if message.role == "user":
            break
    return key.digest()


def choose(links: Sequence[BackendLink], key: bytes, adapter_digest: str = "") -> BackendLink:
    if len(links) == 1:
        return links[0]
    links = [link for link in links if not link.quiet] or links
    if adapter_digest:  # paging it in would stall a step, and may push another adapter out
        limit = _IMBALANCE * sum(link.load for link in links) / len(links) + _SLACK
        links = [link for link in links if adapter_digest in link.resident_adapters and link.load <= limit] or links
    if not key:
        return min(links, key=lambda link: (link.load, random.random()))
    ranked = sorted(links, key=lambda link: blake2b(link.address.encode(), key=key, digest_size=8).digest())
    mean = sum(link.load for link in links) / len(links)
    # A conversation has one request in flight at a time, so it stays on its backend unless that is clearly overloaded.
    # Several in flight with one key mean a popular prefix. That spills over sooner, to be cached on more backends.
    return next(
        link
        for link in ranked
        if link.load <= (mean if link.keys[key] else mean * _IMBALANCE + min(_SLACK, link.engine.max_num_seqs))
    )
