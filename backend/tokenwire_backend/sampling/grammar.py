"""Structured output: llguidance says which tokens keep the output inside a grammar.

A mask usually takes microseconds, and is computed on the engine's thread. A request whose masks take longer than their
allowance runs up a debt. While that is high, a worker computes its masks, and its sequences sit out the steps in
between. Where a mask is computed changes no token.

A matcher that is given an invalid token fails for good, so drafts are trimmed before it sees them.
"""

import copy
import os
import re
import threading
import time
from collections.abc import Collection
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from tokenwire_backend.engine.request import Grammar
from tokenwire_backend.sampling.grammar_source import MatcherFactory, fault_of
from tokenwire_backend.sampling.processors import LogitEdits, SequenceProcessor

if TYPE_CHECKING:
    from llguidance import LLMatcher

# In seconds of CPU time.
_MASK_ALLOWANCE = 0.001
_MAX_DEBT = 0.025
_MAX_MASK_TIME = 1.0
_COSTLY_BUILD = 0.1

_MAX_TOKENS_BEHIND = 32  # a resumed sequence with more catches up on a worker
_NO_ROLLBACK = re.compile(r"\b(?:stop|max_tokens)\s*=")  # Lark attributes that a matcher cannot undo


class GrammarCompiler:
    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self.tokenizer_json = tokenizer_json
        self.eos_token_ids = sorted(eos_token_ids)
        self.mask_workers: Executor = ThreadPoolExecutor(min(4, 1 + (os.cpu_count() or 1) // 8), "masks")
        self._vocab_size = vocab_size
        self._factory: MatcherFactory | None = None
        self._lock = threading.Lock()

    def load(self) -> MatcherFactory:
        """Indexes the vocabulary, once. That can hold the GIL for seconds, so a server does it before it is ready."""
        with self._lock:
            self._factory = self._factory or MatcherFactory(self.tokenizer_json, self.eos_token_ids)
            return self._factory

    def compile(self, grammar: Grammar, no_eos_before: int) -> "GrammarMask":
        """This cannot be interrupted, so a server first puts the grammar on trial in another process."""
        takes_drafts = not any(each.kind == "grammar" and _NO_ROLLBACK.search(each.text) for each in grammar.any_of)
        mask_bytes = 4 * -(-self._vocab_size // 32)
        shared = _SharedByChoices(self.mask_workers, mask_bytes, self.eos_token_ids, no_eos_before, takes_drafts)
        factory, started = self.load(), time.thread_time()
        mask = GrammarMask(factory.build(grammar), shared)
        if time.thread_time() - started > _COSTLY_BUILD:
            shared.debt = 2 * _MAX_DEBT  # its masks must first show that they are quick
        return mask


@dataclass
class _SharedByChoices:
    """Copies of a matcher share a lexer and its lock, so a request's choices go to the workers together.

    They have one job there at a time, which also makes requests take turns.
    """

    workers: Executor
    mask_bytes: int
    eos_token_ids: list[int]
    no_eos_before: int
    takes_drafts: bool
    debt: float = 0.0
    job: Future[None] | None = None

    @property
    def has_job(self) -> bool:
        return self.job is not None and not self.job.done()


class GrammarMask(SequenceProcessor):
    def __init__(self, matcher: "LLMatcher", shared: _SharedByChoices) -> None:
        self._matcher = matcher
        self._shared = shared
        self._length = 0
        self._unconsumed: list[int] = []  # the last tokens, which the matcher has not seen yet
        self._mask: bytes | None = None  # for the next token
        self._failure: str | None = None

    def advance(self, token: int) -> None:
        self._unconsumed.append(token)
        self._length += 1
        self._mask = None

    def rewind(self, count: int) -> None:
        self._matcher.rollback(count)  # `emit` has consumed every draft
        self._length -= count
        self._mask = None

    def fork(self) -> Self:
        other = copy.copy(self)
        other._matcher, other._unconsumed = self._matcher.deep_copy(), list(self._unconsumed)
        return other

    def is_ready(self, *, token_in_flight: bool) -> bool:
        shared = self._shared
        if self._mask is not None and not token_in_flight:
            return True
        if shared.has_job:
            return False
        is_cheap = shared.debt <= _MAX_DEBT and len(self._unconsumed) <= _MAX_TOKENS_BEHIND
        if not token_in_flight:
            if is_cheap:
                self._compute_mask()
            else:
                shared.job = shared.workers.submit(self._compute_mask)
        return is_cheap

    def trim(self, drafts: list[int]) -> list[int]:
        shared = self._shared
        if not drafts or not shared.takes_drafts or shared.debt or shared.has_job or self._unconsumed:
            return []
        return drafts[: self._matcher.validate_tokens(drafts)]

    def emit(self, edits: LogitEdits, row: int) -> None:
        if self._mask is None:
            self._compute_mask()
        if self._failure or self._mask is None:
            edits.failures[row] = f"the grammar could not be followed: {self._failure}"
        else:
            edits.masks.append((row, self._mask))

    def _compute_mask(self) -> None:
        shared, matcher, started = self._shared, self._matcher, time.thread_time()
        tokens, self._unconsumed = self._unconsumed, []
        for token in tokens:
            matcher.consume_token(token)
        mask_started = time.thread_time() if len(tokens) > 1 else started
        mask = matcher.compute_bitmask()[: shared.mask_bytes].ljust(shared.mask_bytes, b"\0")
        ended = time.thread_time()
        shared.debt = max(0.0, shared.debt + ended - started - _MASK_ALLOWANCE * max(1, len(tokens)))
        if matcher.is_error():
            self._failure = fault_of(matcher)
        elif ended - mask_started > _MAX_MASK_TIME:
            self._failure = f"finding the allowed tokens took more than {_MAX_MASK_TIME:g} s"
        # This is last, since it tells the engine's thread that the work is done.
        self._mask = self._without_eos(mask) if self._length < shared.no_eos_before else mask

    def _without_eos(self, mask: bytes) -> bytes:
        """Bans EOS, unless nothing else is allowed."""
        others = bytearray(mask)
        for token in self._shared.eos_token_ids:
            others[token // 8] &= ~(1 << token % 8)
        return mask if others == bytes(len(mask)) else bytes(others)
