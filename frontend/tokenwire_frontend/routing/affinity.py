"""What a request is routed by: a hash of the part of its prompt that tells its conversation from others.

Text and token ids do not show where a system prompt ends. Each frontend finds that out from its own traffic: a prefix
that many prompts continue in different ways is a common opening, and the key reaches just past it. Every frontend
soon sees the same openings. Until then it may choose another backend than the rest, which costs only a cache miss.
"""

import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b

from tokenwire.v1 import inference_pb2 as pb

_CHUNK = 64  # tokens
_COMMON = 12  # different continuations, which make a prefix a common opening
_MIN_OWN_SHARE = 1 / 8  # of the prefix, for a continuation to count: short questions stay with their long document
_NEW_CHUNKS = 16  # that one prompt adds to the table
_MAX_CHUNKS = 512  # in an opening
_MAX_PREFIXES = 32768
_LENGTH_WINDOW = 256  # prompts


class AffinityKey(bytes):
    weight = 1.0
    """The prompt's length over the recent mean: how much a cache miss would cost."""


class AffinityKeys:
    def __init__(self) -> None:
        # For each prefix of whole chunks, the longer ones that followed it. The least recently seen is first.
        self._continuations: OrderedDict[bytes, tuple[bytes, ...]] = OrderedDict()
        self._mean_length = 0.0
        self._prompts = 0
        self._lock = threading.Lock()  # long prompts are prepared on other threads

    def of(self, request: pb.GenerateRequest, token_ids: Sequence[int], block_size: int) -> bytes:
        """The same for every turn of a conversation. Empty where the cache could save very little."""
        if len(token_ids) <= 2 * block_size:
            return b""
        digest = blake2b(request.cache_salt.encode(), digest_size=16)
        # A chat's key runs to its first user message. Its first tokens are often a system prompt that all chats share.
        for message in request.chat.messages:
            digest.update(message.SerializeToString())
            if message.role == "user":
                break
        with self._lock:
            key = AffinityKey(digest.digest() if request.HasField("chat") else self._past_opening(digest, token_ids))
            self._prompts = min(self._prompts + 1, _LENGTH_WINDOW)
            self._mean_length += (len(token_ids) - self._mean_length) / self._prompts
            key.weight = len(token_ids) / self._mean_length
        return key

    def _past_opening(self, digest: blake2b, token_ids: Sequence[int]) -> bytes:
        """The hash up to the first whole chunk after the longest common opening, or of the first chunk."""
        table, new_chunks = self._continuations, 0
        digest.update(array("i", token_ids[:_CHUNK]))
        key = prefix = digest.digest()
        for start in range(_CHUNK, min(len(token_ids) // _CHUNK, _MAX_CHUNKS + 1) * _CHUNK, _CHUNK):
            digest.update(array("i", token_ids[start : start + _CHUNK]))
            longer = digest.digest()
            new_chunks += prefix not in table
            seen = table.pop(prefix, ())
            if len(seen) < _COMMON and longer not in seen and len(token_ids) - start >= _MIN_OWN_SHARE * start:
                seen += (longer,)
            if len(seen) == _COMMON:
                key = longer
            table[prefix], prefix = seen, longer
            if new_chunks == _NEW_CHUNKS:
                break
        while len(table) > _MAX_PREFIXES:
            table.popitem(last=False)
        return key
