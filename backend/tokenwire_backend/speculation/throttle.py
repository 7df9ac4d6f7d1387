"""Decides who gets drafts and how many, by what drafting has been seen to gain and to cost.

A throttle keeps an account in seconds. A step with drafts adds the time that its accepted tokens would have taken,
and subtracts what it took beyond a plain step. Every step also adds a small allowance. Drafting stops while the account
is overdrawn, so speculation can lose little more than that allowance, whatever the drafts and the load are.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

ALLOWANCE = 0.015  # the share of time that may go on finding out whether drafts pay
_MAX_CREDIT_STEPS = 8  # past gains pay for only a short run of losses
_STEPS_BETWEEN_BASELINES = 64
_SMOOTHING = 0.1
_FREE_MISSES = 128  # wrong n-gram drafts after start-up, before any are held back
_FREE_BATCH_SIZE = 8  # in a larger batch, even those would be felt
_FIRST_TRY_TOKENS = 64  # that a draft model may read for its first drafts, before the account covers them
_MANY_ROWS = 16  # enough to show what a row costs
_HORIZON = 256  # tokens that a reply is counted on to go on for, if its limit allows
_MIN_SPEED = 1.03
_MIN_RETURN = 2  # on the time that the draft model spends catching up


@dataclass
class StepRecord:
    """What a throttle is told of a step. The counts are totals over the batch."""

    batch_size: int  # 0 if it reads a prompt
    rows: int  # without drafts
    seconds: float = 0.0
    proposer_seconds: float = 0.0  # a part of `seconds`, or of the step before if the two overlap
    caught_up: int = 0  # tokens that a draft model read before it could draft
    drafted: int = 0
    longest: int = 0  # the most drafts of one sequence
    accepted: int = 0


class Candidate(NamedTuple):
    backlog: int  # tokens that the draft model has yet to read
    tokens_left: int


class Grant(NamedTuple):
    limit: int | None  # of drafts for a sequence. None leaves it to the proposer
    chosen: Sequence[int] | None = None  # indices into the batch. None is all of it


NO_DRAFTS = Grant(0)
Candidates = Callable[[], list[Candidate | None]]
"""For each sequence of the batch. None if it can get no drafts."""


@dataclass
class _LoadProfile:
    """What is known of batches of about one size."""

    plain_seconds: float = 0.0  # of a step without drafts
    age: int = 0  # in steps, of that figure
    draft_cost: float = 0.25  # what one draft for each sequence adds, in plain steps
    evidence: float = 0.0  # for that cost, in steps

    @property
    def needs_timing(self) -> bool:
        return not self.plain_seconds or self.age >= _STEPS_BETWEEN_BASELINES

    def add_plain_step(self, seconds: float) -> None:
        # The first step of a shape is slow, so a faster one counts in full. Too slow a baseline would hide losses.
        is_faster = seconds < self.plain_seconds or not self.plain_seconds
        self.plain_seconds += (1 if is_faster else _SMOOTHING) * (seconds - self.plain_seconds)
        self.age = 0

    def add_cost(self, seconds: float, weight: float) -> None:
        self.evidence += weight * (1 - _SMOOTHING * self.evidence)
        self.draft_cost += weight / self.evidence * (min(seconds / self.plain_seconds, 2) - self.draft_cost)


class Throttle(ABC):
    def __init__(self) -> None:
        self._profiles: dict[int, _LoadProfile] = {}
        self._credit = 0.0
        self._saving_for = 0.0

    @abstractmethod
    def grant(self, batch_size: int, candidates: Candidates) -> Grant:
        """For the next step. Now and then it grants nothing, to time a plain step again."""

    @abstractmethod
    def observe_drafts(self, drafted: int, accepted: int) -> None:
        """Of one sequence."""

    def observe_step(self, step: StepRecord) -> None:
        self._credit += ALLOWANCE * step.seconds
        if not step.batch_size:
            wrong_share = (step.drafted - step.accepted) / (step.rows + step.drafted)
            self._credit -= step.proposer_seconds + wrong_share * step.seconds
            return
        profile = self._profile(step.batch_size)
        if not step.drafted:
            self._credit -= step.proposer_seconds
            if not step.caught_up:
                profile.add_plain_step(max(step.seconds - step.proposer_seconds, step.seconds / 2))
        elif plain := profile.plain_seconds:
            profile.age += 1
            # Checking a draft takes no longer than a step of its own. Any more is a stall that had another cause.
            extra = step.proposer_seconds + min(
                max(step.seconds - step.proposer_seconds - plain, 0), step.longest * plain
            )
            self._credit += plain * step.accepted / step.batch_size - extra
            self._learn_cost(profile, step, extra)
        if profile.plain_seconds:
            self._credit = min(self._credit, _MAX_CREDIT_STEPS * profile.plain_seconds + self._saving_for)

    @abstractmethod
    def _learn_cost(self, profile: _LoadProfile, step: StepRecord, extra: float) -> None:
        """`extra` is what the step took beyond a plain one."""

    def _profile(self, batch_size: int) -> _LoadProfile:
        """Sizes up to 16 have one each. Larger ones share it with those within an eighth of them."""
        shift = max(batch_size.bit_length() - 4, 0)
        size = batch_size >> shift << shift
        return self._profiles.get(size) or self._profiles.setdefault(size, _LoadProfile())


class LookupThrottle(Throttle):
    """For n-gram lookup, which knows best how good each match is. It gets as many drafts as the account can risk."""

    def __init__(self) -> None:
        super().__init__()
        self._misses = 0

    def grant(self, batch_size: int, candidates: Candidates) -> Grant:
        if self._misses < _FREE_MISSES and batch_size <= _FREE_BATCH_SIZE:
            return Grant(None)
        if self._credit <= 0:
            return NO_DRAFTS
        if not batch_size:
            return Grant(None)
        profile = self._profile(batch_size)
        if profile.needs_timing:
            return NO_DRAFTS
        return Grant(math.ceil(self._credit / (max(profile.draft_cost, 0.01) * profile.plain_seconds)))

    def observe_drafts(self, drafted: int, accepted: int) -> None:
        self._misses += drafted - accepted

    def _learn_cost(self, profile: _LoadProfile, step: StepRecord, extra: float) -> None:
        profile.add_cost(extra * step.batch_size / step.drafted, min(step.drafted / step.batch_size, 1))


@dataclass
class _RowCost:
    """Running totals over large steps of a model, whose time is that of some passes and of their rows."""

    seconds: float = 0.0
    passes: float = 0.0
    rows: float = 0.0

    def add(self, seconds: float, passes: int, rows: int) -> None:
        self.seconds += seconds - _SMOOTHING * self.seconds
        self.passes += passes - _SMOOTHING * self.passes
        self.rows += rows - _SMOOTHING * self.rows

    def per_row(self, pass_seconds: float) -> float:
        """0 until it has been measured."""
        return self.rows and max(self.seconds - self.passes * pass_seconds, 0.1 * self.seconds) / self.rows


class DraftThrottle(Throttle):
    """For a draft model, which must read a sequence's tokens before it can draft for it.

    That catching up is priced before it is done. While drafts are not expected to pay, the throttle saves up to try
    them on the one sequence that is cheapest, and works out from it what a whole batch would cost. Only a gain that
    should repay the catching up twice over may overdraw the account.
    """

    def __init__(self, max_drafts: int) -> None:
        super().__init__()
        self._max_drafts = max_drafts
        self._overdraft = 0.0
        self._first_try_tokens = _FIRST_TRY_TOKENS
        self._draft_rows, self._model_rows = _RowCost(), _RowCost()
        self._draft_pass_seconds = 0.0  # the shortest yet
        # Running means. Their ratio is the chance that a draft is right, if those before it were.
        self._accepted, self._checked = 0.6, 1.0

    def grant(self, batch_size: int, candidates: Candidates) -> Grant:
        if not -self._overdraft < self._credit <= 0:  # it is used up, or repaid
            self._overdraft = 0.0
        has_funds = self._credit > -self._overdraft or self._first_try_tokens
        if not (batch_size and has_funds) or (profile := self._profile(batch_size)).needs_timing:
            return NO_DRAFTS
        count = max(range(1, self._max_drafts + 1), key=lambda count: self._speed(profile, count))
        batch = {index: each for index, each in enumerate(candidates()) if each}
        if not batch:
            return NO_DRAFTS
        row_seconds = self._draft_rows.per_row(self._draft_pass_seconds)
        if profile.evidence and (speed := self._speed(profile, count)) > _MIN_SPEED:
            gain = (1 - 1 / speed) * profile.plain_seconds / batch_size  # for each token
            prices = {
                index: each.backlog * row_seconds
                for index, each in batch.items()
                if _MIN_RETURN * each.backlog * row_seconds < gain * min(each.tokens_left, _HORIZON)
            }
            if 2 * len(prices) >= len(batch):
                return self._invest(count, prices, profile)
        cheapest = min(batch, key=lambda index: batch[index].backlog / min(batch[index].tokens_left, _HORIZON))
        if (backlog := batch[cheapest].backlog) <= self._first_try_tokens > 0:
            return Grant(count, [cheapest])
        # Until the draft model has been timed, its first piece of reading is priced as if the model did it.
        self._saving_for = backlog * row_seconds or min(backlog, _FIRST_TRY_TOKENS) * self._model_row_seconds()
        funds = self._credit + (0 if profile.evidence else self._overdraft)
        return Grant(count, [cheapest]) if funds > self._saving_for else NO_DRAFTS

    def observe_drafts(self, drafted: int, accepted: int) -> None:
        self._accepted += _SMOOTHING / 2 * (accepted - self._accepted)
        self._checked += _SMOOTHING / 2 * (min(accepted + 1, drafted) - self._checked)

    def observe_step(self, step: StepRecord) -> None:
        self._first_try_tokens = 0 if step.drafted else max(self._first_try_tokens - step.caught_up, 0)
        if step.caught_up >= _MANY_ROWS or (step.caught_up and not self._draft_rows.rows):
            self._draft_rows.add(step.proposer_seconds, step.longest, step.caught_up)
        elif step.longest:
            seconds = step.proposer_seconds / step.longest
            self._draft_pass_seconds = min(self._draft_pass_seconds or seconds, seconds)
        if not step.batch_size and step.rows >= _MANY_ROWS:
            self._model_rows.add(step.seconds, 1, step.rows)
        super().observe_step(step)

    def _speed(self, profile: _LoadProfile, count: int) -> float:
        """With this many drafts for every sequence, against plain steps."""
        chance = self._accepted / self._checked
        return sum(chance**position for position in range(count + 1)) / (1 + count * profile.draft_cost)

    def _model_row_seconds(self) -> float:
        shortest_pass = min(each.plain_seconds for each in self._profiles.values() if each.plain_seconds)
        return self._model_rows.per_row(shortest_pass)

    def _invest(self, count: int, prices: dict[int, float], profile: _LoadProfile) -> Grant:
        if self._credit > 0:  # with room for a low estimate, and for a few misses at the start
            self._overdraft = 1.5 * sum(prices.values()) + 2 * profile.plain_seconds
        funds, chosen = self._credit + self._overdraft, []
        for index in sorted(prices, key=prices.__getitem__):
            if (funds := funds - prices[index]) > 0:
                chosen.append(index)
        return Grant(count, chosen) if chosen else NO_DRAFTS

    def _learn_cost(self, profile: _LoadProfile, step: StepRecord, extra: float) -> None:
        draft_row = self._draft_rows.per_row(self._draft_pass_seconds)
        full = step.longest * step.batch_size
        missing = (full - step.drafted) * (draft_row + self._model_row_seconds())
        seconds = max(extra - step.caught_up * draft_row, 0) + missing
        # A step says less, the more of its cost is estimated.
        profile.add_cost(seconds / step.longest, (step.drafted / full) ** 2 / (1 + step.caught_up / full))
