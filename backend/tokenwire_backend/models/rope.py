"""Rotary position embeddings. Every scaling comes down to one frequency for each pair of dims, and a gain.

A table is fixed at load, so a token's key never depends on how long its sequence later grows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenwire_backend.models.settings import Settings


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position
    max_positions: int
    gain: float = 1.0  # multiplies cosines and sines
    # LongRoPE: other frequencies for a context longer than `short_context`.
    long_frequencies: tuple[float, ...] = ()
    short_context: int = 0

    def is_long(self, length: int) -> bool:
        return bool(self.long_frequencies) and length > self.short_context

    def table(self, length: int) -> Tensor:
        """[length, rotary] fp32: cosines, then sines."""
        chosen = self.long_frequencies if self.is_long(length) else self.frequencies
        frequencies = torch.tensor(chosen, dtype=torch.float32)
        table = torch.empty(length, 2 * len(frequencies), dtype=torch.float32)
        for start in range(0, length, 4096):
            rows = table[start : start + 4096]
            # Angles are rounded to fp32, as in training. fp64 cosines then round to the same bits
            # however torch splits the work between threads and vector lanes.
            angles = torch.outer(torch.arange(start, start + len(rows)).float(), frequencies).double()
            rows.copy_(torch.cat([angles.cos(), angles.sin()], dim=1) * self.gain)
        return table


def read_rope(
    parameters: Settings, *, theta: float, dims: int, positions: int, original: int = 0, phi: bool = False
) -> Rope:
    """Reads `rope_parameters`, or `rope_scaling` as it used to be called.

    `theta`, `positions` and `original` (the context before scaling) are the config's own top-level values.
    """
    theta = parameters.number("rope_theta", theta)
    if theta <= 1:
        parameters.refuse("rope_theta", "it must be above 1")
    plain = Rope(tuple(theta ** (-pair / dims) for pair in range(0, dims, 2)), positions)
    stated = parameters.count("original_max_position_embeddings", positions)
    # The first Phi-3 checkpoints call LongRoPE "su" or "yarn".
    scalings = _SCALINGS | {"su": _longrope, "yarn": _longrope} if phi else _SCALINGS
    scaling = parameters.choice("rope_type" if "rope_type" in parameters else "type", "default", scalings)
    rope = scaling(plain, parameters, original or stated, theta)

    parameters.skip("type", "finetuned")
    if parameters.number("partial_rotary_factor", 1) != 1 and not phi:
        parameters.refuse("partial_rotary_factor", "this architecture turns whole heads")
    for key in parameters.unread():
        parameters.refuse(key, "this kind of RoPE scaling would ignore it")
    return rope


def _linear(plain: Rope, parameters: Settings, original: int, theta: float) -> Rope:
    factor = parameters.number("factor")
    return Rope(tuple(each / factor for each in plain.frequencies), max(plain.max_positions, int(original * factor)))


def _llama3(plain: Rope, parameters: Settings, original: int, theta: float) -> Rope:
    low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    turns = [original * each / math.tau for each in plain.frequencies]
    slowed = [1 - _ramp(each, low, high) for each in turns]
    return replace(plain, frequencies=_slow(plain, slowed, parameters.number("factor")))


def _yarn(plain: Rope, parameters: Settings, original: int, theta: float) -> Rope:
    factor = parameters.number("factor", plain.max_positions / original)
    pairs = len(plain.frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (times * math.tau), theta)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_that_turns(parameters.number("beta_fast", 32))
    last = pair_that_turns(parameters.number("beta_slow", 1))
    if parameters.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    slowed = [_ramp(pair, max(first, 0), min(last, 2 * pairs - 1)) for pair in range(pairs)]
    above, below = parameters.optional("mscale"), parameters.optional("mscale_all_dim")
    gain = parameters.number(
        "attention_factor", magnitude(above) / magnitude(below) if above and below else magnitude(1)
    )
    return Rope(_slow(plain, slowed, factor), max(plain.max_positions, int(original * factor)), gain)


def _longrope(plain: Rope, parameters: Settings, original: int, theta: float) -> Rope:
    def divided(key: str) -> tuple[float, ...]:
        factors = parameters.numbers(key, len(plain.frequencies))
        return tuple(each / factor for each, factor in zip(plain.frequencies, factors, strict=True))

    factor = parameters.number("factor", plain.max_positions / original)
    gain = parameters.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), max(original, 2))))
    return Rope(divided("short_factor"), plain.max_positions, gain, divided("long_factor"), original)


def _ramp(x: float, low: float, high: float) -> float:
    """0 up to `low`, 1 from `high`, and a straight line between."""
    return min(max((x - low) / (high - low or 1e-3), 0), 1)


def _slow(plain: Rope, shares: list[float], factor: float) -> tuple[float, ...]:
    """Blends each frequency with itself divided by `factor`."""
    return tuple(each * (1 - share + share / factor) for each, share in zip(plain.frequencies, shares, strict=True))


_SCALINGS: dict[str, Callable[[Rope, Settings, int, float], Rope]] = {
    "default": lambda plain, *_: plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
