"""Which backend gets a request: rendezvous hashing on how the prompt begins, bounded by load.

Frontends share nothing, yet agree on where a conversation belongs, and when a backend joins or leaves
only its own share of conversations moves.

One bound is on the load now, and catches bursts. The other is on the load over the last few thousand requests, because
hashing gives some backends more work than others for a long time. Short prompts even that out, as they have
the least to lose from a cache miss.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from weakref import WeakKeyDictionary

from tokenwire_frontend.routing.affinity import AffinityKey, AffinityKeys
from tokenwire_frontend.routing.link import BackendLink

_IMBALANCE = 1.25
_SLACK = 4
_POPULAR = 3  # requests with one key, from this frontend to one backend
_HISTORY = 4096  # requests
_LASTING_EXCESS = 0.05  # over the mean, that a prompt of the mean length puts up with
_SHORT = 0.2  # of the mean length
_IDLE = 0.01  # sequences. A fleet with less is not worth balancing


@dataclass(slots=True)
class _LoadHistory:
    """Running means over this frontend's requests. A backend that joins starts level with the others."""

    samples: int = 0
    over_mean: float = 0.0
    mean: float = 0.0

    def add(self, load: int, mean: float) -> None:
        self.samples = min(self.samples + 1, _HISTORY)
        # Dividing by the load keeps a short peak from outweighing all that follows it.
        self.over_mean += ((load - mean) / (mean + 1) - self.over_mean) / self.samples
        self.mean += (mean / (mean + 1) - self.mean) / self.samples

    @property
    def excess(self) -> float:
        """0.1 for a backend that has had 1.1 times the mean load."""
        return self.over_mean / (self.mean + _IDLE)


_histories: WeakKeyDictionary[BackendLink, _LoadHistory] = WeakKeyDictionary()

affinity_key = AffinityKeys().of


def choose(links: Sequence[BackendLink], key: bytes, adapter_digest: str = "") -> BackendLink:
    if len(links) == 1:
        return links[0]
    links = [link for link in links if not link.quiet] or links
    if adapter_digest:  # paging it in would stall a step, and may push another adapter out
        limit = _IMBALANCE * sum(link.load for link in links) / len(links) + _SLACK
        links = [link for link in links if adapter_digest in link.resident_adapters and link.load <= limit] or links
    if not key:
        return min(links, key=lambda link: (link.load, random.random()))
    ranked = sorted(links, key=lambda link: blake2b(link.address.encode(), key=key, digest_size=8).digest())
    loads = [link.load for link in ranked]
    mean = sum(loads) / len(loads)
    histories = [_histories.get(link) or _histories.setdefault(link, _LoadHistory()) for link in ranked]
    for history, load in zip(histories, loads, strict=True):
        history.add(load, mean)

    weight = key.weight if isinstance(key, AffinityKey) else 1.0
    if weight >= _SHORT:
        for link, load, history in zip(ranked, loads, histories, strict=True):
            # A conversation has few requests in flight, so it stays on its backend unless that is clearly overloaded.
            # More with one key mean a popular prefix. That spills over sooner, to be cached on more backends.
            limit = mean if link.keys[key] >= _POPULAR else mean * _IMBALANCE + min(_SLACK, link.engine.max_num_seqs)
            by_chance = math.sqrt(len(links) / history.samples)  # a short history is uneven whatever the loads are
            if load <= limit and history.excess <= (_LASTING_EXCESS + by_chance) * math.sqrt(weight):
                return link
    least = min(range(len(ranked)), key=lambda at: (loads[at] > mean, histories[at].excess))
    return ranked[least]
