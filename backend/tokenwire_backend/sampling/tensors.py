"""Builds a step's `SamplingTensors`: each row's temperature, top-k, top-p, min-p and noise key."""

import numpy as np
import torch
from numpy.typing import NDArray

from tokenwire_backend.engine.request import SamplingParams
from tokenwire_backend.engine.scheduler import ScheduledChunk
from tokenwire_backend.runtime.device import Device
from tokenwire_kernels.ops import SamplingTensors

MIN_TEMPERATURE = 1e-5  # a lower one counts as greedy: dividing by it would overflow

_SETTINGS = np.dtype([("seed", "i8"), ("temperature", "f4"), ("top_k", "i4"), ("top_p", "f4"), ("min_p", "f4")])
_GREEDY = np.array((0, 0, 0, 1, 0), _SETTINGS).tobytes()


def pack_sampling(params: SamplingParams) -> bytes:
    """A sequence's settings as bytes, so that a step can build its tensors with one join."""
    if params.temperature < MIN_TEMPERATURE:
        return _GREEDY
    return np.array((params.seed, params.temperature, params.top_k, params.top_p, params.min_p), _SETTINGS).tobytes()


class SamplingTensorBuilder:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._greedy: dict[int, SamplingTensors] = {}  # by number of rows

    def build(self, chunks: list[ScheduledChunk], rows: int) -> SamplingTensors:
        """There is one row for each chunk, and one more for each of its drafts."""
        packed = [chunk.sequence.packed_sampling for chunk in chunks]
        if packed.count(_GREEDY) == len(packed):
            if rows not in self._greedy:
                self._greedy[rows] = self._upload(np.frombuffer(_GREEDY * rows, _SETTINGS), np.zeros(rows, np.int64))
            return self._greedy[rows]
        settings = np.frombuffer(b"".join(packed), _SETTINGS)
        positions = np.array([chunk.stop for chunk in chunks])  # of the token that a chunk's last row yields
        if rows > len(chunks):
            counts = np.array([1 + len(chunk.drafts) for chunk in chunks])
            settings = settings.repeat(counts)
            positions = np.arange(1, rows + 1) + (positions - counts.cumsum()).repeat(counts)
        return self._upload(settings, noise_keys(settings["seed"], positions))

    def _upload(self, settings: NDArray[np.void], keys: NDArray[np.int64]) -> SamplingTensors:
        columns = [keys, settings["temperature"], settings["top_k"], settings["top_p"], settings["min_p"]]
        words = self._device.upload(np.concatenate([column.view(np.int32) for column in columns]))  # one copy
        key_words, temperature, top_k, top_p, min_p = torch.split(words, [2 * len(keys), *[len(keys)] * 4])
        floats = torch.float32
        return SamplingTensors(
            temperature.view(floats), top_k, top_p.view(floats), min_p.view(floats), key_words.view(torch.int64)
        )


def noise_keys(seeds: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """The seed is mixed before the position is added, so seeds 1 and 2 are not one stream shifted by a token."""
    return _mix(_mix(seeds.astype(np.uint64)) + positions.astype(np.uint64)).astype(np.int64)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One round of SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
