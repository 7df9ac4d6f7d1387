"""Seeded random traffic through the real scheduler, runner and sampler, against a sequential oracle."""

import random
from collections import Counter
from dataclasses import asdict

import pytest

from tests.support.engines import Result, advance, assert_idle, request, run, submit
from tests.support.toy_engine import ADAPTERS, POISON, VOCAB, oracle, toy_engine
from tokenwire_backend.cache.groups import Window
from tokenwire_backend.engine.request import Tenant


def random_request(rng, id, stems, context):
    def sometimes(chance=0.25, **settings):
        return settings if rng.random() < chance else {}

    def tokens(count):
        return [rng.randrange(1, VOCAB) for _ in range(count)]

    prompt = (rng.choice(stems)[: rng.randint(1, 24)] + tokens(rng.choice([0, 0, 1, 5])))[: context - 4]
    if rng.random() < 0.03:
        return request(id, [*prompt, POISON])
    if rng.random() < 0.1:
        return request(id, prompt, task="pool")
    return request(
        id,
        prompt,
        max_tokens=rng.choice([0, 1, 2, 5, 12, 30]),
        seed=rng.randrange(-(2**63), 2**63),
        **sometimes(0.5, temperature=rng.choice([0.5, 1.0]), top_k=rng.choice([0, 3]), top_p=rng.choice([1, 0.8])),
        **sometimes(min_p=0.1),
        **sometimes(0.7, logprobs=rng.choice([0, 2])),
        **sometimes(prompt_logprobs=1),
        **sometimes(0.6, ignore_eos=True),
        **sometimes(min_tokens=rng.randint(1, 6), stop_token_ids=tuple(tokens(1))),
        **sometimes(logit_bias={rng.randrange(VOCAB): rng.uniform(-3, 3)}),
        **sometimes(repetition_penalty=1.3),
        **sometimes(frequency_penalty=0.25, presence_penalty=rng.choice([0, 0.5])),
        **sometimes(bad_words=((rng.randrange(VOCAB),), (1, 2), (3, 4, 5))),
        **sometimes(logits_processors={"NoThreeAlike": rng.choice(["{}", '{"fail_at": [2, 3]}'])}),
        **sometimes(0.15, output=tokens(rng.randint(1, 3))),
        **sometimes(adapter=rng.choice(ADAPTERS)),
        **sometimes(0.1, cache_salt="pepper"),
        **sometimes(0.5, tenant=Tenant(rng.choice("ab"), rng.choice("xy"))),
        **sometimes(priority=rng.randint(-2, 2)),
    )


def random_run(seed, **mode):
    rng = random.Random(seed)
    block_size, mean = rng.choice([1, 2, 4, 8]), rng.random() < 0.5
    context = rng.choice([16, 32, 64])
    engine = toy_engine(
        blocks=context // block_size,
        block_size=block_size,
        max_tokens=rng.choice([2, 5, 16, 64]),
        max_seqs=rng.choice([2, 4, 8]),
        mean=mean,
        slots=1 + seed % 3,
        num_scheduler_steps=rng.choice([1, 1, 3]),
        enable_prefix_caching=rng.random() < 0.85,
        **mode,
    )
    stems = [[rng.randrange(1, 6) for _ in range(24)], [1, 2, 3, 4, 5] * 5]
    requests = [random_request(rng, id, stems, context) for id in range(10)]
    steps, forward = [], engine.runner.forward
    engine.runner.forward = lambda step, samples: steps.append(step) or forward(step, samples)
    results, aborted = {}, {}
    for each in requests:
        submit(engine, each)
        advance(engine, results, steps=rng.choice([0, 0, 1, 3]))
        if "stages" in mode and each.id % 3 == 0:
            assert engine.runner.on_every_rank(lambda runner: len(runner._started)) == 0
        if rng.random() < 0.2:
            victim = results.setdefault(id := rng.randint(0, each.id), Result())
            engine.abort(id)
            aborted[id] = victim.messages
    advance(engine, results)
    assert_idle(engine)

    for each in requests:
        expected, got = oracle(each, context, mean), results[each.id]
        where = f"seed {seed}: {each}"
        if got.end is None:
            assert got.messages == aborted[each.id], where
            assert got.tokens == expected.get("tokens", [])[: len(got.tokens)], where
            continue
        got.logprobs = [entry.logprob for entry in got.logprobs]
        got.prompt_logprobs = [entry.logprob for entry in got.prompt_logprobs]
        assert {name: getattr(got, name) for name in expected} == expected, where
    overlaps = {
        "overlapped": sum(bool(step.in_flight_at) for step in steps),
        "after drafts": sum(bool(step.in_flight_drafts) for step in steps),
    }
    return Counter(asdict(engine.stats) | overlaps) + Counter(result.end for result in results.values())


@pytest.mark.parametrize("mode", [{}, pytest.param({"overlap": True}, marks=pytest.mark.slow), {"drafts": 3}], ids=str)
def test_random_traffic_equals_the_oracle_and_leaks_nothing(mode):
    seen = sum((random_run(seed, **mode) for seed in range(300 if mode == {"overlap": True} else 120)), Counter())
    for event in ("preemptions", "prefix_cache_hits", "partial_chunks", "stop", "length", "error", None):
        assert seen[event] > 20, event
    assert seen["overlapped"] > 1000 if mode.get("overlap") else seen["overlapped"] == 0
    if mode.get("drafts"):
        assert 20 < seen["accepted_tokens"] < seen["draft_tokens"] - 20


@pytest.mark.parametrize("mode", [pytest.param({"overlap": True}, marks=pytest.mark.slow), {"drafts": 3}], ids=str)
def test_random_traffic_with_recurrent_state_equals_the_oracle_and_leaks_nothing(mode):
    seen = sum((random_run(seed, states=(2, 3, 6, 40)[seed % 4], **mode) for seed in range(80)), Counter())
    for event in ("preemptions", "prefix_cache_hits", "partial_chunks", "stop", "length", "error", None):
        assert seen[event] > 10, event
    if mode.get("drafts"):
        assert 20 < seen["accepted_tokens"] < seen["draft_tokens"] - 20


@pytest.mark.parametrize("mode", [pytest.param({"overlap": True}, marks=pytest.mark.slow), {"drafts": 3}], ids=str)
def test_random_traffic_with_windows_that_free_their_blocks_equals_the_oracle_and_leaks_nothing(mode):
    windows = (Window(5), Window(5), Window(6, chunked=True))
    seen = sum((random_run(seed, windows=windows[seed % 3 :], **mode) for seed in range(60)), Counter())
    assert seen["preemptions"] > 5 and seen["prefix_cache_hits"] > 100


@pytest.mark.parametrize(
    "model", [{}, {"windows": (Window(5), Window(6, chunked=True))}, {"states": 12}], ids=["plain", "windows", "states"]
)
def test_speculation_overlaps_steps_and_equals_the_oracle(model):
    seen = sum((random_run(seed, drafts=3, overlap=True, **model) for seed in range(80)), Counter())
    assert 20 < seen["accepted_tokens"] < seen["draft_tokens"] - 20
    assert seen["overlapped"] > 500 and seen["preemptions"] > 5
    assert seen["after drafts"] == 0 if "states" in model else seen["after drafts"] > 100


@pytest.mark.parametrize(
    "model", [{}, {"windows": (Window(5), Window(6, chunked=True))}, {"states": 12}], ids=["plain", "windows", "states"]
)
def test_random_traffic_through_pipeline_stages_equals_the_oracle_and_leaks_nothing(model):
    seen = sum((random_run(seed, stages=2 + seed % 3, drafts=seed % 2 * 3, **model) for seed in range(42)), Counter())
    for event in ("preemptions", "prefix_cache_hits", "partial_chunks", "accepted_tokens", "stop", "error", None):
        assert seen[event] > 5, event


def test_random_traffic_with_windows_and_recurrent_state_equals_the_oracle_and_leaks_nothing():
    runs = (random_run(seed, windows=(Window(5),), states=(3, 40)[seed % 2], drafts=seed % 3) for seed in range(60))
    seen = sum(runs, Counter())
    assert seen["preemptions"] > 5 and seen["prefix_cache_hits"] > 100


def test_a_pipeline_is_filled_with_even_shares_of_the_streams_or_with_one_prompts_chunks():
    def steps_in_flight(*requests):
        engine, seen = toy_engine(stages=3, max_tokens=8), []
        finish = engine.runner.finish
        engine.runner.finish = lambda: seen.append([step.query_lens for step in engine.runner._started]) or finish()
        run(engine, *requests)
        return seen

    assert steps_in_flight(request(0, [1] * 40, 1))[:3] == [[[8]] * 3] * 3
    streams = steps_in_flight(*(request(id, [1 + id], 20, ignore_eos=True) for id in range(6)))
    assert streams[1:-3] == [[[1, 1]] * 3] * (len(streams) - 4)


def test_drafting_ahead_keeps_the_gain_on_text_that_repeats():
    def steps(**mode):
        engine = toy_engine(drafts=3, **mode)
        [result] = run(engine, request(0, [1, 2, 3, 4, 5] * 3, 120, logit_bias={7: 100}))
        assert result.tokens == [7] * 120
        return engine.stats.steps

    assert steps(overlap=True) <= steps() + 3 < 45
