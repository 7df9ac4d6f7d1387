"""A request's texts and ids as the model's input: special tokens, truncation, and the checks of length and range."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import RequestError
from tokenwire_frontend.prompt import limits
from tokenwire_frontend.prompt.encoder import TextEncoder, TooManyTokens, check_token_ids, too_long
from tokenwire_frontend.prompt.truncation import Truncation


class InputTokens:
    def __init__(self, encoder: TextEncoder, info: engine_pb2.EngineInfo) -> None:
        self.encoder = encoder
        self.max_model_len = info.max_model_len
        self.tokenize_limit = max(info.max_model_len, limits.MAX_TOKENIZE_TOKENS)
        self._vocab_size = info.vocab_size

    def limit(self, truncation: Truncation | None) -> int:
        """The most tokens that an input may have before it is cut."""
        return self.tokenize_limit if truncation else self.max_model_len

    @contextmanager
    def tokenizing(self, max_tokenize_tokens: int | None) -> Iterator[int]:
        """Yields the limit for a request that runs no model. Passing the flag's is told as vLLM's clients expect."""
        try:
            yield max_tokenize_tokens or self.tokenize_limit
        except TooManyTokens as error:
            if max_tokenize_tokens is None:
                raise
            message = (
                f"{error.field} has more than {max_tokenize_tokens} tokens, which is the maximum context length for "
                "tokenizing (--max-tokenize-tokens on the server): shorten it"
            )
            raise RequestError(message, field="input_tokens") from None

    def of_text(self, text: str, limit: int, field: str) -> list[int]:
        self.encoder.refuse_if_far_too_long(text, limit, field)
        return self.encoder.encode(text)

    def of_ids(self, token_ids: Sequence[int], limit: int, field: str) -> list[int]:
        if len(token_ids) > limit:
            raise too_long(len(token_ids), limit, field)
        return list(token_ids)

    def with_special_tokens(
        self, own_ids: list[int], special: bool, truncation: Truncation | None
    ) -> tuple[list[int], list[int]]:
        """The model's input, and the part of `own_ids` that is in it. Truncation never cuts the special tokens."""
        before, after = self.encoder.special_affixes if special else ([], [])
        kept = truncation.cut(own_ids, len(before) + len(after)) if truncation else own_ids
        return before + kept + after, kept

    def check(self, token_ids: Sequence[int], field: str) -> None:
        if not token_ids:
            raise RequestError(f"{field} is empty: the model needs at least one token", field=field)
        if len(token_ids) > self.max_model_len:
            raise too_long(len(token_ids), self.max_model_len, field)
        # Text too: a tokenizer may have been given more tokens than the weights have rows.
        check_token_ids(token_ids, self._vocab_size, field)
