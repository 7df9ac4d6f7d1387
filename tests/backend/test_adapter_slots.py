"""More adapters than slots, counted in steps."""

from tests.support.engines import advance, assert_idle, request, run, submit
from tests.support.toy_engine import toy_engine

LONG = {"max_tokens": 40, "ignore_eos": True}


def test_a_request_that_waits_for_a_slot_delays_no_other():
    engine, results = toy_engine(slots=1), {}
    submit(engine, request(0, [1, 2], adapter="red", **LONG), request(1, [1, 2], adapter="blue"), request(2, [3], 2))
    advance(engine, results, steps=3)
    assert results[2].end and not results[0].end and 1 not in results
    advance(engine, results)
    assert results[1] == run(toy_engine(), request(1, [1, 2], adapter="blue"))[0]
    assert_idle(engine)


def test_a_flood_on_one_adapter_gives_the_slot_up_after_one_batch():
    engine, results = toy_engine(slots=1, max_seqs=4), {}
    submit(engine, *(request(id, [1, 2], 5, adapter="red", ignore_eos=True) for id in range(100)))
    advance(engine, results, steps=2)
    submit(engine, request(100, [1, 2], adapter="blue"))
    while 100 not in results:
        advance(engine, results, steps=1)
    assert len(results) == 5
    assert len(advance(engine, results)) == 101
    assert_idle(engine)


def test_a_slot_that_is_reused_serves_no_cache_of_its_last_adapter():
    engine, prompt = toy_engine(slots=1), list(range(1, 12))
    cached = [run(engine, request(0, prompt, adapter=name))[0].cached_tokens for name in ("red", "blue", "red")]
    assert cached == [0, 0, 8]
