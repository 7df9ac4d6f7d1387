"""API keys. Only their hashes are kept, and the time of a check says nothing about a key or its length."""

import hashlib
import hmac
from collections.abc import Sequence

from tokenwire.errors import ErrorCode, RequestError


class ApiKeys:
    def __init__(self, keys: Sequence[str]) -> None:
        self._hashes = [hashlib.sha256(key.encode()).digest() for key in keys]

    def __bool__(self) -> bool:
        return bool(self._hashes)

    def check(self, authorization: str) -> None:
        """Passes if there are no keys, or if the header is `Bearer KEY` for one of them."""
        if not self._hashes:
            return
        scheme, _, key = authorization.partition(" ")
        given = hashlib.sha256(key.strip().encode(errors="replace")).digest()
        if not sum(hmac.compare_digest(given, known) for known in self._hashes) or scheme.lower() != "bearer":
            raise RequestError(
                "the API key is missing or wrong: send it as `authorization: Bearer KEY`",
                code=ErrorCode.UNAUTHENTICATED,
            )
