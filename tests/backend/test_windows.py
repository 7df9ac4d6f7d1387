"""Layers with a window hold only the blocks that they see, and prefixes are still reused."""

import random

import pytest

from tests.support.engines import advance, request, run, submit
from tests.support.toy_engine import VOCAB, toy_engine
from tokenwire_backend.cache.groups import Window, group_layers

PROMPT = random.Random(0).choices(range(1, VOCAB), k=80)


def windowed(**settings):
    """Like Gemma 3: five layers with a window to each without."""
    return toy_engine(**{"blocks": 32, "block_size": 4, "windows": (Window(8),) * 5} | settings)


@pytest.mark.parametrize(("full", "sliding", "groups", "places"), [(8, 40, 6, 48), (10, 52, 16, 64), (0, 32, 1, 32)])
def test_groups_leave_few_places_empty(full, sliding, groups, places):
    windows = [Window(8)] * sliding + [Window()] * full
    found = group_layers(windows)
    assert (len(found), len(found) * max(map(len, found))) == (groups, places)
    assert sorted(index for group in found for index in group) == list(range(len(windows)))
    assert all(len({windows[index] for index in group}) == 1 for group in found)
    assert windows[found[0][0]] == min(windows)


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_long_sequence_holds_only_its_windows(prefix_caching):
    engine = windowed(enable_prefix_caching=prefix_caching)
    submit(engine, request(0, PROMPT, 40, ignore_eos=True))
    advance(engine, {}, steps=30)
    pool = engine.scheduler.cache.pool
    assert pool.num_blocks - pool.num_free <= 28 + 5 * 4


def test_sequences_that_would_not_fit_whole_run_together_without_preemption():
    engine = windowed()
    results = run(engine, *(request(id, PROMPT[id : id + 8], 100, ignore_eos=True) for id in range(4)))
    assert [len(result.tokens) for result in results] == [100] * 4
    assert engine.stats.preemptions == 0 and engine.stats.steps < 110


def test_a_prefix_is_reused_where_the_windows_still_have_their_blocks():
    engine = windowed()
    run(engine, request(0, PROMPT, 12, ignore_eos=True))
    assert run(engine, request(1, [*PROMPT[:41], 0], 1))[0].cached_tokens == 40
    run(engine, request(2, PROMPT, 1))
    pool = engine.scheduler.cache.pool
    pool.free([pool.allocate() for _ in range(len(pool._empty) + 5 * 4)])  # evicts the blocks that were left first
    assert run(engine, request(3, PROMPT, 1))[0].cached_tokens == 76
