"""Decides how many tokens to draft, by what drafting has been seen to gain and to cost.

The throttle keeps an account in seconds. A step with drafts adds the time that its accepted tokens would have taken,
and subtracts what it took beyond a plain step. Every step also adds a small allowance. Drafting stops while the account
is overdrawn, so speculation can lose little more than that allowance, whatever the drafts and the load are.
"""

from dataclasses import dataclass

ALLOWANCE = 0.015  # the share of time that may go on finding out whether drafts pay
_MAX_CREDIT_STEPS = 8  # past gains pay for only a short run of losses
_STEPS_BETWEEN_BASELINES = 64
_SMOOTHING = 0.1


@dataclass
class _LoadProfile:
    """What is known of batches of about one size."""

    plain_seconds: float = 0.0  # of a step without drafts
    age: int = 0  # in steps, of that figure
    draft_cost: float = 0.25  # what one draft for each sequence adds, in plain steps


class DraftThrottle:
    def __init__(self, max_drafts: int) -> None:
        self._max_drafts = max_drafts
        self._profiles: dict[int, _LoadProfile] = {}
        self._credit = 0.0
        # Running means. Their ratio is the chance that a draft is right, if those before it were.
        self._accepted, self._checked = 0.6, 1.0

    def num_drafts(self, batch_size: int) -> int:
        """For each sequence of a step that only decodes. Now and then it is 0, to time a plain step again."""
        profile = self._profile(batch_size)
        if self._credit <= 0 or not profile.plain_seconds or profile.age >= _STEPS_BETWEEN_BASELINES:
            return 0
        chance = self._accepted / self._checked

        def speed(count: int) -> float:
            return sum(chance**position for position in range(count + 1)) / (1 + count * profile.draft_cost)

        return max(range(1, self._max_drafts + 1), key=speed)

    def observe_drafts(self, drafted: int, accepted: int) -> None:
        self._accepted += _SMOOTHING * (accepted - self._accepted)
        self._checked += _SMOOTHING * (min(accepted + 1, drafted) - self._checked)

    def observe_prefill(self, seconds: float) -> None:
        self._credit += ALLOWANCE * seconds

    def observe_plain_step(self, batch_size: int, seconds: float) -> None:
        profile = self._profile(batch_size)
        # The first step of a shape is slow, so a faster one counts in full. Too slow a baseline would hide losses.
        is_faster = seconds < profile.plain_seconds or not profile.plain_seconds
        profile.plain_seconds += (1 if is_faster else _SMOOTHING) * (seconds - profile.plain_seconds)
        profile.age = 0
        self._credit += ALLOWANCE * seconds

    def observe_drafted_step(self, batch_size: int, seconds: float, drafted: int, accepted: int) -> None:
        """The two counts are totals over the batch."""
        profile = self._profile(batch_size)
        plain = profile.plain_seconds
        profile.age += 1
        if drafted:
            cost = max(seconds / plain - 1, 0) * batch_size / drafted
            profile.draft_cost += _SMOOTHING * (min(cost, 2) - profile.draft_cost)
        saved = plain * (1 + accepted / batch_size) - seconds
        self._credit = min(self._credit + saved + ALLOWANCE * seconds, _MAX_CREDIT_STEPS * plain)

    def _profile(self, batch_size: int) -> _LoadProfile:
        """Sizes up to 16 have one each. Larger ones share it with those within an eighth of them."""
        shift = max(batch_size.bit_length() - 4, 0)
        return self._profiles.setdefault(batch_size >> shift << shift, _LoadProfile())
