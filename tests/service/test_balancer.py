"""The real balancer, scheduler and cache in a simulated fleet, on traffic that these tests make."""

import random

import pytest

from benchmarks.replay import arrivals
from benchmarks.simulated_fleet import Arrival, Fleet, ideal_hit_rate, our_router, peak_over_mean, round_robin, simulate
from tokenwire.bench.trace import Trace
from tokenwire.bench.trace_file import TraceRow
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.routing import affinity
from tokenwire_frontend.routing.affinity import AffinityKeys


def conversations(count, seconds, opening=2, turns=range(1, 7)):
    """Each has the same `opening` blocks, and then grows by a few in every turn."""
    rng, rows = random.Random(0), []
    for _ in range(count):
        at, ids = rng.uniform(0, seconds), tuple(range(opening))
        for _ in range(rng.choice(turns)):
            ids += tuple(rng.getrandbits(40) for _ in range(rng.randint(1, 4)))
            rows.append(TraceRow(at, 512 * len(ids), rng.randint(20, 100), ids))
            at += rng.uniform(0.2, 3)
    return list(arrivals(Trace(sorted(rows, key=lambda row: row.seconds), length_scale=0.25)))


def tokens(rng, count):
    return rng.choices(range(30_000), k=count)


@pytest.mark.parametrize(("frontends", "opening"), [(1, 0), (3, 2)])
def test_a_fleet_keeps_the_ideal_hit_rate_and_an_even_load(frontends, opening):
    traffic, fleet = conversations(500, 30, opening), Fleet(16, frontends, 1 << 16, 64)
    ideal, ours = ideal_hit_rate(traffic, fleet), simulate(traffic, fleet, our_router)
    assert ours.hit_rate > 0.9 * ideal > 1.5 * simulate(traffic, fleet, round_robin).hit_rate
    assert peak_over_mean(ours.loads) < 1.25
    assert simulate(traffic, fleet, our_router) == ours


def test_a_few_long_conversations_stay_where_their_cache_is():
    traffic, fleet = conversations(7, 3, turns=[40]), Fleet(4, 2, 1 << 17, 64)
    assert simulate(traffic, fleet, our_router).hit_rate > 0.9 * ideal_hit_rate(traffic, fleet)


def test_one_backend_hits_what_the_ideal_cache_does_at_the_stated_cost():
    prompt, fleet = list(range(100)), Fleet(1, 1, 1024)
    traffic = [Arrival(0, prompt, 1), Arrival(5, prompt[:70] + [7] * 30, 1)]
    outcome, cost = simulate(traffic, fleet, our_router), fleet.cost
    assert outcome.hit_rate == ideal_hit_rate(traffic, fleet) == 64 / 200
    expected = [
        cost.step + new * cost.token + pairs * cost.pair + 100 * cost.context_token
        for new, pairs in ((100, 5000), (36, 36 * 82))
    ]
    assert outcome.first_token_seconds == pytest.approx(expected)
    assert (outcome.loads, outcome.computed_tokens) == (pytest.approx([sum(expected)]), [136])


@pytest.mark.parametrize("length", [100, 512, 5000])
def test_frontends_find_the_same_opening_from_different_traffic(length):
    rng, request = random.Random(length), pb.GenerateRequest()
    opening, frontends = tokens(rng, length), [AffinityKeys(), AffinityKeys()]
    for keys in frontends:
        for _ in range(20):
            keys.of(request, opening + tokens(rng, 700), 16)
    first, other = (opening + tokens(rng, 130) for _ in range(2))
    key = frontends[0].of(request, first, 16)
    assert key == frontends[1].of(request, first + tokens(rng, 900), 16)
    assert key != frontends[0].of(request, other, 16)
    assert key != frontends[0].of(pb.GenerateRequest(cache_salt="another"), first, 16)


def test_short_questions_stay_with_their_document():
    rng, keys = random.Random(0), AffinityKeys()
    document = tokens(rng, 4000)
    assert len({keys.of(pb.GenerateRequest(), document + tokens(rng, 200), 16) for _ in range(100)}) == 1


def test_the_table_of_prefixes_is_bounded_and_keeps_openings_in_use(monkeypatch):
    monkeypatch.setattr(affinity, "_MAX_PREFIXES", 100)
    rng, keys = random.Random(0), AffinityKeys()
    opening = tokens(rng, 256)
    found = [keys.of(pb.GenerateRequest(), opening + tokens(rng, 2000), 16) for _ in range(100)]
    assert len(keys._continuations) == 100
    assert len(set(found[20:])) == 80
