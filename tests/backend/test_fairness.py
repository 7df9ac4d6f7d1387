"""No request stalls another in the engine. These tests count steps and tokens, never seconds."""

import dataclasses
import random

import pytest

from tests.support.engines import advance, assert_idle, request, run, submit
from tests.support.toy_engine import VOCAB, oracle, toy_engine
from tokenwire._common.fair_places import FairPlaces
from tokenwire_backend.engine.request import Tenant
from tokenwire_backend.engine.waiting_queue import MAX_OVERTAKES
from tokenwire_backend.sampling import processors

either_order = pytest.mark.parametrize("overlap", [False, True])


def prompt(length, seed=0):
    return random.Random(seed).choices(range(1, VOCAB), k=length)


def steps_until(engine, results, condition):
    for steps in range(10_000):
        if condition():
            return steps
        advance(engine, results, steps=1)
    raise AssertionError("it never happened")


def tokens_by_step(engine):
    """A list that gets, for each step, the tokens of its longest chunk."""
    sizes, forward = [], engine.runner.forward
    engine.runner.forward = lambda step, samples: sizes.append(max(step.query_lens)) or forward(step, samples)
    return sizes


@either_order
@pytest.mark.parametrize("queued_ahead", [0, 5])
@pytest.mark.parametrize(("length", "most_steps"), [(5, 2), (100, 16)])
def test_a_shorter_request_starts_while_long_prompts_are_read_and_those_finish(
    length, most_steps, queued_ahead, overlap
):
    engine = toy_engine(blocks=2000, max_tokens=32, overlap=overlap)
    asks = [request(id, prompt(1000, id), 2, ignore_eos=True) for id in range(1 + queued_ahead)]
    submit(engine, *asks)
    results = advance(engine, {}, steps=3)
    asks.append(request(99, prompt(length, 99), 3, ignore_eos=True))
    submit(engine, asks[-1])
    assert steps_until(engine, results, lambda: 99 in results) <= most_steps
    assert 0 not in results
    advance(engine, results)
    assert [results[ask.id].tokens for ask in asks] == [oracle(ask, 8000)["tokens"] for ask in asks]
    assert_idle(engine)


def test_a_short_turn_on_a_long_cached_history_counts_as_short():
    engine, history = toy_engine(blocks=1000, max_tokens=32), prompt(900)
    run(engine, request(0, history, 1))
    submit(engine, request(1, prompt(1000, 1), 1))
    results = advance(engine, {}, steps=2)
    submit(engine, request(2, [*history, 1, 2, 3], 1))
    assert list(advance(engine, results, steps=1)) == [2]


def test_a_long_prompt_advances_under_an_endless_stream_of_short_ones():
    engine, results = toy_engine(blocks=1000, max_tokens=32), {}
    submit(engine, request(0, prompt(320), 1))
    for id in range(1, 22):
        submit(engine, *(request(100 * id + n, prompt(8, 100 * id + n), 1) for n in range(4)))
        advance(engine, results, steps=1)
    assert results[0].end


def test_tenants_with_one_prefix_compute_it_once():
    engine = toy_engine(blocks=1000, max_tokens=32)
    run(engine, *(request(id, [*prompt(400), id + 1], 1, tenant=Tenant(str(id))) for id in range(4)))
    assert engine.runner.model.tokens_computed == 400 + 4


def test_two_tenants_long_prompts_share_each_step():
    engine, results = toy_engine(blocks=2000, max_tokens=32), {}
    submit(engine, *(request(id, prompt(640, id), 1, tenant=Tenant("flood")) for id in range(1, 6)))
    advance(engine, results, steps=1)
    submit(engine, request(0, prompt(640), 1, tenant=Tenant("other")))
    assert steps_until(engine, results, lambda: 0 in results) <= 2 * 640 / 32 + 2


@pytest.mark.parametrize(("settings", "most"), [({}, 64), ({"prompt_logprobs": 1}, 16)])
def test_a_heavy_prompt_takes_small_chunks_only_while_another_sequence_decodes(settings, most):
    engine = toy_engine(blocks=2000, max_tokens=256)
    sizes = tokens_by_step(engine)
    run(engine, request(0, prompt(1000), 1, **settings))
    assert sizes == [256, 256, 256, 232]
    submit(engine, request(1, [1], 200, ignore_eos=True))
    results = advance(engine, {}, steps=1)
    sizes.clear()
    submit(engine, request(2, prompt(1000, 2), 1, **settings))
    steps_until(engine, results, lambda: 2 in results)
    assert max(sizes) == most


@pytest.mark.parametrize("other", [Tenant("b", ""), Tenant("a", "someone else")], ids=["key", "user"])
def test_beside_a_flood_another_tenant_waits_for_one_request(other):
    engine = toy_engine(max_seqs=1)
    submit(engine, *(request(id, prompt(4, id), 4, ignore_eos=True, tenant=Tenant("a", "")) for id in range(1, 61)))
    results = advance(engine, {}, steps=10)
    submit(engine, request(0, prompt(4), 4, tenant=other))
    assert steps_until(engine, results, lambda: 0 in results) <= 4


def test_keys_get_equal_tokens_however_long_their_requests_and_however_many_their_users():
    engine = toy_engine(max_seqs=2, blocks=200)
    submit(engine, *(request(id, prompt(2, id), 20, ignore_eos=True, tenant=Tenant("a", str(id))) for id in range(20)))
    submit(engine, *(request(id, prompt(2, id), 4, ignore_eos=True, tenant=Tenant("b")) for id in range(20, 120)))
    results = advance(engine, {}, steps=110)
    a, b = (sum(1 + len(each.tokens) for id, each in results.items() if (id < 20) == side) for side in (True, False))
    assert abs(a - b) <= 2 * 21 and a > 80


def test_priority_comes_before_fair_shares():
    engine = toy_engine(max_seqs=1)
    submit(engine, *(request(id, [1], 1, tenant=Tenant("a")) for id in range(3)))
    submit(engine, request(3, [1], 1, tenant=Tenant("b"), priority=1))
    assert list(advance(engine, {})) == [0, 1, 2, 3]


def test_a_sequence_that_lost_its_backend_goes_first():
    engine = toy_engine(max_seqs=1)
    submit(engine, request(0, [1], 1), request(1, [1], 1, lost_backend=True))
    assert list(advance(engine, {})) == [1, 0]


def test_a_cancelled_requests_overtakes_do_not_pass_to_the_next():
    engine = toy_engine(max_seqs=1)
    submit(engine, request(0, [1], 1, priority=1), request(1, [1], 1, priority=1))
    submit(engine, *(request(id, [1], 1) for id in range(2, 2 * MAX_OVERTAKES + 9)))
    results = advance(engine, {}, steps=MAX_OVERTAKES - 1)
    engine.abort(0)
    assert steps_until(engine, results, lambda: 1 in results) == MAX_OVERTAKES + 1


@pytest.mark.parametrize("sparse_limit", [0, 1024], ids=["dense bias", "sparse bias"])
def test_choices_share_their_settings_and_give_the_tokens_of_separate_requests(sparse_limit, monkeypatch):
    monkeypatch.setattr(processors, "_MAX_SPARSE_BIAS", sparse_limit)
    settings = {"logit_bias": {1: 2.0, 7: -1.0}, "bad_words": ((3,), (1, 2), (4, 1, 2), (4, 5)), "min_tokens": 3}
    settings |= {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "logits_processors": {"NoThreeAlike": "{}"}}
    first = request(0, prompt(21), 25, 1.0, **settings)
    choices = [
        dataclasses.replace(first, id=id, params=dataclasses.replace(first.params, seed=id), output=[5] * id)
        for id in range(4)
    ]
    engine = toy_engine(drafts=2)
    sequences = engine.input_processor.prepare_choices(choices)
    for ours, theirs in zip(sequences[0].processors, sequences[1].processors, strict=True):
        shared = {"_offsets", "_edges", "_in_prompt", "_stop_ids", "_prompt"} & vars(ours).keys()
        assert shared and all(getattr(ours, name) is getattr(theirs, name) for name in shared)
    for sequence in sequences:
        engine.add(sequence)
    results = advance(engine, {})
    assert [results[each.id].tokens for each in choices] == [oracle(each, 256)["tokens"] for each in choices]


def test_a_flood_fills_only_its_own_share_of_the_places():
    places, flood = FairPlaces(12), ("a", "x")
    for _ in range(12):
        assert places.has_room(1)
        places.take(flood)
    assert not places.has_room(1) and not places.is_owed(flood, 1)
    assert places.is_owed(("b", ""), 6) and not places.is_owed(("b", ""), 7)
    assert places.is_owed(("a", "y"), 6) and not places.is_owed(("a", "y"), 7)
    new_users = [("a", str(n)) for n in range(100)]
    admitted = [user for user in new_users if places.is_owed(user, 1) and not places.take(user)]
    assert len(admitted) < 12 and places.is_owed(("b", ""), 6)
    for tenant in [flood] * 12 + admitted:
        places.give_back(tenant)
    assert not places._held and not places._num_children


@either_order
def test_a_bulk_request_fills_a_quarter_of_a_step_only_while_another_request_decodes(overlap):
    engine = toy_engine(blocks=2000, max_tokens=256, max_seqs=128, overlap=overlap)
    sizes, forward = [], engine.runner.forward
    engine.runner.forward = lambda step, samples: sizes.append(len(step.token_ids)) or forward(step, samples)

    def bulk(first):
        settings = {"is_bulk": True, "tenant": Tenant("", "in bulk"), "ignore_eos": True}
        return [request(id, prompt(6, id), 3, **settings) for id in range(first, first + 100)]

    run(engine, *bulk(100))
    assert sizes[0] == 256
    submit(engine, request(1, [1], 200, ignore_eos=True))
    results = advance(engine, {}, steps=1)
    sizes.clear()
    submit(engine, *(asks := bulk(200)))
    advance(engine, results, steps=2)
    submit(engine, request(2, prompt(5), 1))
    assert steps_until(engine, results, lambda: 2 in results) <= 2
    advance(engine, results)
    assert max(sizes) <= 64 + 1 + 1 + 5  # a token of the next prompt, the stream's, and the short request
    assert [results[ask.id].tokens for ask in asks] == [oracle(ask, 8000)["tokens"] for ask in asks]
