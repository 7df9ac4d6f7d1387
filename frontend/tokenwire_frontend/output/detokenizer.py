"""The bytes that each token stands for.

A token's bytes never depend on its neighbours, so text is just the UTF-8 decoding of joined bytes. That keeps the
leading space of a reply's first token, and makes an invalid sequence a U+FFFD instead of an exception.
"""

import re
from collections.abc import Sequence

from tokenizers import Tokenizer

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Detokenizer(dict[int, bytes]):
    """Maps a token id to its bytes, computed on first use to keep start-up fast. An unknown id has no bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = tokenizer.decoder
        added = tokenizer.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        settings = self._decoder.__getstate__() if self._decoder else b""
        self._byte_level = b'"ByteLevel"' in settings
        self._byte_fallback = b'"ByteFallback"' in settings

    def __missing__(self, token_id: int) -> bytes:
        piece = self._tokenizer.id_to_token(token_id)
        raw = self[token_id] = self._bytes_of(piece) if piece else b""
        return raw

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """Decodes a whole text, and drops the space that SentencePiece puts before its first word."""
        if skip_special_tokens:
            token_ids = [id for id in token_ids if id not in self.special_ids]
        raw = b"".join(map(self.__getitem__, token_ids))
        if raw.startswith(b" ") and self[token_ids[0]].startswith(b" "):
            alone = self._tokenizer.decode([token_ids[0]], skip_special_tokens=False)
            if alone.encode() == self[token_ids[0]][1:]:
                raw = raw[1:]
        return raw.decode(errors="replace")

    def _bytes_of(self, piece: str) -> bytes:
        if self._byte_level:
            if piece in self.added_ids or not all(char in _ALPHABET for char in piece):
                return piece.encode()
            return bytes(_ALPHABET[char] for char in piece)
        if self._byte_fallback and (byte := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if self._decoder is None:
            return f" {piece}".encode()
        # Decoders treat the first piece specially, so this one is decoded in second place.
        text: str = self._decoder.decode(["a", piece])
        return text[1:].encode()
