"""Text to token ids, with the pipeline that transformers runs. Tokenizing releases the GIL."""

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from tokenwire.errors import RequestError, SetupError
from tokenwire_frontend.prompt.limits import MAX_TOKENIZE_TOKENS

# Each request is one text on one thread. A pool of Rust threads would only take cores from the backend.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

_SLICE_CHARS = 16_384
_TOKENS_GAINED_BY_A_CUT = 32
_LARGE_TEXT_CHARS = 256 << 10
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


class PairLayout(NamedTuple):
    """The special tokens around a pair of texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    typed_from: int | None
    """Where in `between` the tokens of type 1 start, if the second text has that type."""


class TextEncoder:
    def __init__(self, tokenizer_json: str) -> None:
        try:
            self.tokenizer = Tokenizer.from_str(tokenizer_json)
        except Exception as error:
            raise SetupError(f"the model's tokenizer cannot be read by this version of tokenizers: {error}") from None
        _return_freed_memory()

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return encode_with(self.tokenizer, text, add_special_tokens)

    @functools.cached_property
    def special_affixes(self) -> tuple[list[int], list[int]]:
        """The tokens that `add_special_tokens` puts before and after a text."""
        encoding = self.tokenizer.encode("a")
        own = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])

    @functools.cached_property
    def pair_layout(self) -> PairLayout:
        encoding = self.tokenizer.encode("a", "b")
        first, second = (
            [at for at, sequence in enumerate(encoding.sequence_ids) if sequence == each] for each in (0, 1)
        )
        ids, types = encoding.ids, encoding.type_ids
        between = slice(first[-1] + 1, second[0])
        typed_from = types[between].count(0) if types[second[0]] else None
        return PairLayout(ids[: first[0]], ids[between], ids[second[-1] + 1 :], typed_from)

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def refuse_if_far_too_long(self, text: str, limit: int, field: str) -> None:
        """Counts a long text slice by slice, so that refusing it costs about `limit` tokens whatever its size."""
        if len(text) <= max(_SLICE_CHARS, min(6 * limit, 1 << 20)):
            return
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            count += max(0, len(self.encode(text[start : start + _SLICE_CHARS])) - _TOKENS_GAINED_BY_A_CUT)
            if count > limit:
                raise too_long(f"more than {count}", limit, field)


def encode_with(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # Unlike `encode`, the batch calls release the GIL.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    if len(text) > _LARGE_TEXT_CHARS:
        _return_freed_memory()
    return ids


def _return_freed_memory() -> None:
    """Parsing a large tokenizer takes three times its size in small blocks, which glibc would keep for good."""
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)


class TooManyTokens(RequestError):
    """An input is longer than the limit that it was read with."""


def too_long(count: int | str, limit: int, field: str) -> TooManyTokens:
    if limit == MAX_TOKENIZE_TOKENS:
        return TooManyTokens(f"{field} has {count} tokens, and the limit is {limit} tokens: shorten it", field=field)
    return TooManyTokens(overflow(limit, f"{field} has {count} tokens: shorten it", field).message, field=field)


def overflow(context: int, problem: str, field: str) -> RequestError:
    """Clients match on these words, and on OpenAI's code, to know that they should shorten their history."""
    message = f"This model's maximum context length is {context} tokens. However, {problem} (context_length_exceeded)"
    return RequestError(message, field=field)


def check_token_ids(token_ids: Sequence[int], vocab_size: int, field: str) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
        wrong = next(id for id in token_ids if not 0 <= id < vocab_size)
        raise RequestError(
            f"{field} has the token id {wrong}, which is out of vocabulary: ids go from 0 to below {vocab_size}",
            field=field,
        )
