"""Layers with a window hold only the blocks that they see, and prefixes are still reused."""

import random

import pytest

from tests.support.engines import advance, request, run, submit
from tests.support.stepping import assert_greedy, oracle_model, some_tokens
from tests.support.tiny import tiny_checkpoint
from tests.support.toy_engine import VOCAB, toy_engine
from tokenwire_backend.build import build_engine
from tokenwire_backend.cache.groups import LayerKind, Window, group_layers
from tokenwire_backend.options import EngineOptions

PROMPT = random.Random(0).choices(range(1, VOCAB), k=80)


def windowed(**settings):
    """Like Gemma 3: five layers with a window to each without."""
    return toy_engine(**{"blocks": 32, "block_size": 4, "windows": (Window(8),) * 5} | settings)


@pytest.mark.parametrize(("full", "sliding", "groups", "places"), [(8, 40, 6, 48), (10, 52, 16, 64), (0, 32, 1, 32)])
def test_groups_leave_few_places_empty(full, sliding, groups, places):
    windows = [Window(8)] * sliding + [Window()] * full
    found = group_layers([LayerKind(window) for window in windows])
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


@pytest.mark.parametrize(
    ("full", "sliding", "scales", "groups", "places"), [(10, 50, (2, 1), 11, 55), (4, 20, (1, 2), 7, 14)]
)
def test_gemma_4s_layers_of_two_sizes_leave_no_place_empty(full, sliding, scales, groups, places):
    windows = [Window(8)] * sliding + [Window()] * full
    by_window = dict(zip((Window(), Window(8)), scales, strict=True))
    found = group_layers([LayerKind(window, by_window[window]) for window in windows])
    assert len(found) == groups and {len(group) / by_window[windows[group[0]]] for group in found} == {places / groups}


GEMMA_4 = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2}


@pytest.mark.parametrize(
    ("family", "settings", "flags", "scales"),
    [
        ("gemma4", GEMMA_4 | {"num_key_value_heads": 4}, {}, {1, 2}),  # the full layers are the smaller
        ("gemma4_small", GEMMA_4 | {"num_kv_shared_layers": 2}, {"block_size": 32}, {1, 2}),
        ("gemma4", GEMMA_4, {"kernels": "reference"}, {1}),  # as many bytes, in another shape
        ("deepseek_v4", {}, {}, {1, 4, 8}),
        ("deepseek_v4", {}, {"kernels": "reference"}, {1, 4, 8}),
        ("gemma3", {}, {"model_impl": "transformers"}, {1}),
    ],
)
def test_layers_of_different_shapes_and_the_fallback_free_their_windows(tmp_path, family, settings, flags, scales):
    folder = tiny_checkpoint(tmp_path, family, **settings)
    engine = build_engine(EngineOptions(str(folder), threads=1, max_model_len=256, num_gpu_blocks_override=24, **flags))
    cache, asks = engine.scheduler.cache, [request(id, some_tokens(70, id), 120, ignore_eos=True) for id in range(2)]
    assert set(engine.runner.model.layer_groups.scales) == scales
    submit(engine, *asks)
    results = advance(engine, {}, steps=115)
    for sequence in engine.scheduler.running.values():
        for group, window in enumerate(cache.windows):
            held = sum(block >= 0 for block in sequence.blocks[group :: len(cache.windows)])
            assert held <= 3 if window.size else held * cache.block_size >= 180
    assert len(engine.scheduler.running) == 2 and cache.windows[-1].size
    advance(engine, results)
    for ask in asks:
        assert_greedy(oracle_model(folder), ask.prompt, results[ask.id].tokens)
