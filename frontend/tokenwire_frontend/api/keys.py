"""API keys. Only their hashes are kept, and the time of a check says nothing about a key or its length."""

import hashlib
import hmac
from collections.abc import Sequence

from tokenwire.errors import ErrorCode, RequestError


class ApiKeys:
    def __init__(self, keys: Sequence[str], admin_keys: Sequence[str] = ()) -> None:
        self._hashes = [hashlib.sha256(key.encode()).digest() for key in keys]
        self.for_admin = ApiKeys(admin_keys) if admin_keys else self

    def __bool__(self) -> bool:
        return bool(self._hashes)

    def check(self, authorization: str, bare_key: str = "") -> str:
        """Passes if there are no keys, if `authorization` is `Bearer KEY` for one of them, or if `bare_key` is one.

        Returns an id for the key, which is the same on every frontend and is too short to reveal the key.
        """
        if not self._hashes:
            return ""
        scheme, _, bearer = authorization.partition(" ")
        offered = [key for key in (bearer if scheme.lower() == "bearer" else "", bare_key) if key]
        hashes = [hashlib.sha256(key.strip().encode(errors="replace")).digest() for key in offered]
        matches = [known for given in hashes for known in self._hashes if hmac.compare_digest(given, known)]
        if not matches:
            raise RequestError(
                "the API key is missing or wrong: send it as `authorization: Bearer KEY`",
                code=ErrorCode.UNAUTHENTICATED,
            )
        return matches[0][:4].hex()
