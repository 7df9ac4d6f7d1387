"""What the scheduler promises beyond right tokens: order, sharing, and when output goes out."""

import pytest

from benchmarks import host
from tests.support.engines import advance, assert_idle, request, run, submit
from tests.support.toy_engine import toy_engine
from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.engine.waiting_queue import MAX_OVERTAKES
from tokenwire_backend.speculation.ngram import NgramProposer

PROMPT = [1 + index * 7 % 11 for index in range(41)]
either_order = pytest.mark.parametrize("overlap", [False, True])


@either_order
@pytest.mark.parametrize("max_tokens", [16, 256])
def test_a_burst_computes_its_common_prefix_once(max_tokens, overlap):
    engine = toy_engine(max_tokens=max_tokens, overlap=overlap)
    results = run(engine, *(request(id, PROMPT, 1) for id in range(6)))
    assert [result.cached_tokens for result in results] == [0, 40, 40, 40, 40, 40]
    assert engine.runner.model.tokens_computed == 41 + 5


def test_a_hit_stops_one_token_short():
    engine = toy_engine()
    assert [each.cached_tokens for each in run(engine, request(0, PROMPT[:8]), request(1, PROMPT[:8]))] == [0, 4]


def test_a_reply_is_cached_for_the_next_turn():
    engine = toy_engine()
    [first] = run(engine, request(0, PROMPT[:4], 9, ignore_eos=True))
    [second] = run(engine, request(1, PROMPT[:4] + first.tokens + [1]))
    assert second.cached_tokens == 12


@pytest.mark.parametrize("other", [{"cache_salt": "b"}, {"cache_salt": ""}, {"cache_salt": "a", "adapter": "red"}])
def test_salts_and_adapters_share_nothing(other):
    asks = [{"cache_salt": "a"}, other, other, {"cache_salt": "a"}]
    results = run(toy_engine(), *(request(id, PROMPT, 1, **ask) for id, ask in enumerate(asks)))
    assert [result.cached_tokens for result in results] == [0, 0, 40, 40]


def test_prefix_caching_can_be_turned_off():
    results = run(toy_engine(enable_prefix_caching=False), request(0, PROMPT), request(1, PROMPT))
    assert results[1].cached_tokens == 0


def test_eviction_takes_the_tail_of_the_least_recently_used_prefix():
    engine = toy_engine(blocks=8)
    old, recent = [1] * 13, [2] * 13
    for id, prompt in enumerate([old, recent, [3] * 13]):  # the third needs two blocks more than are empty
        run(engine, request(id, prompt, 1))
    assert run(engine, request(3, recent, 1))[0].cached_tokens == 12
    assert run(engine, request(4, old, 1))[0].cached_tokens == 4


def test_a_long_prompt_does_not_hold_up_decoding():
    engine = toy_engine(max_tokens=8)
    submit(engine, request(0, [1], 50, ignore_eos=True), request(1, PROMPT, 1))
    results = advance(engine, {}, steps=5)
    assert len(results[0].tokens) == 5 and 1 not in results


def test_lower_priority_values_go_first():
    engine = toy_engine(max_seqs=1)
    submit(engine, *(request(id, [1], 1, priority=priority) for id, priority in enumerate([5, -1, 0, -1])))
    assert list(advance(engine, {})) == [1, 3, 2, 0]


def test_the_lowest_priority_is_preempted():
    engine = toy_engine(blocks=6)
    submit(engine, request(0, [1] * 4, 16, ignore_eos=True, priority=1))
    results = advance(engine, {}, steps=2)
    submit(engine, request(1, [2] * 4, 16, ignore_eos=True))
    advance(engine, results, steps=16)
    assert engine.stats.preemptions and results[1].end and not results[0].end


def test_endless_urgent_work_starves_no_one():
    engine = toy_engine(blocks=6, max_seqs=2)
    submit(engine, *(request(id, [2] * 4, 8, ignore_eos=True) for id in (1, 2)))
    submit(engine, request(0, [1] * 4, 18, ignore_eos=True, priority=2**31 - 1))
    results = {}
    for id in range(3, 20 * MAX_OVERTAKES):
        submit(engine, request(id, [2] * 4, 8, ignore_eos=True, cache_salt=str(id)))
        advance(engine, results, steps=1)
    assert results[0].end == "length" and len(engine.scheduler.waiting) > MAX_OVERTAKES


@either_order
@pytest.mark.parametrize("steps", [0, 1, 6], ids=["queued", "in prefill", "decoding"])
def test_an_abort_frees_the_blocks_at_once(steps, overlap):
    engine = toy_engine(max_tokens=16, overlap=overlap)
    submit(engine, request(0, PROMPT, 100, ignore_eos=True))
    advance(engine, {}, steps)
    engine.abort(0)
    assert engine.scheduler.cache.usage == 0
    assert advance(engine, {}, steps=1) == {}
    assert_idle(engine)


@either_order
def test_multi_step_sends_the_first_and_last_tokens_at_once(overlap):
    engine = toy_engine(num_scheduler_steps=4, overlap=overlap)
    submit(engine, request(0, [1], 10, ignore_eos=True))
    sizes = []
    while engine.busy:
        sizes.append(sum(len(output.token_ids) for output in engine.step()))
    assert sizes == ([0, 1, 0, 2, 0, 0, 0, 4, 0, 0, 3] if overlap else [1, 0, 0, 3, 0, 0, 0, 4, 0, 2])


def test_multi_step_admits_every_n_steps():
    engine = toy_engine(num_scheduler_steps=4)
    submit(engine, request(0, [1], 20, ignore_eos=True))
    results = advance(engine, {}, steps=1)
    submit(engine, request(1, [2], 1))
    assert 1 not in advance(engine, results, steps=3)
    assert 1 in advance(engine, results, steps=1)


def sequence_of(tokens):
    return Sequence(request(0, tokens), max_len=1000, stop_ids=frozenset())


def test_ngram_drafts_continue_a_copy_and_a_loop():
    assert NgramProposer(4).propose([sequence_of([*range(20), 99, *range(3, 9)])], [9]) == [[9, 10, 11, 12]]
    assert NgramProposer(4).propose([sequence_of([1, 2] * 5)], [3]) == [[1, 2, 1]]
    assert NgramProposer(4).propose([sequence_of(range(50))], [4]) == [[]]


def test_ngram_matches_whole_tokens_only():
    # Packed as bytes, the last three ids also appear one byte into the first four.
    assert NgramProposer(4).propose([sequence_of([256, 256, 256, 0, 7, 1, 1, 1])], [4]) == [[]]


def test_ngram_backs_off_after_a_miss_and_returns_for_a_longer_match():
    proposer, sequence = NgramProposer(4), sequence_of([*range(20), 99, 3, 4, 5])
    assert proposer.propose([sequence], [4]) == [[6, 7]]
    proposer.observe(sequence, drafted=2, accepted=0)
    sequence.tokens += [98, 10, 11, 12]
    assert proposer.propose([sequence], [4]) == [[]]
    sequence.tokens += [13, 14]
    assert proposer.propose([sequence], [4]) == [[15, 16, 17, 18]]


def test_one_call_drafts_for_the_whole_batch_within_the_budget():
    engine, calls = toy_engine(drafts=3, max_tokens=7), []
    engine.speculator.proposer.propose = lambda batch, limits: calls.append(limits) or [[1, 1, 1] for _ in batch]
    engine.speculator.proposer.observe = lambda *_: None
    submit(engine, *(request(id, [id + 1], 9, ignore_eos=True) for id in range(3)))
    advance(engine, {}, steps=1)
    assert calls == [[4, 4, 4]] and engine.stats.draft_tokens == 4


def test_the_host_benchmark_drives_todays_engine(monkeypatch):
    monkeypatch.setattr(host, "freeze_heap", lambda: None)
    assert len(host.step_seconds(sequences=2, length=16, queued=1, temperature=0.0)) == host.STEPS
