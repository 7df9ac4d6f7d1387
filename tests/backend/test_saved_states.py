"""How much of a prefix a model with recurrent state reuses. The toy model checks every state that it reads."""

import random

from tests.support.engines import request, run
from tests.support.toy_engine import VOCAB, toy_engine


def tokens(count, seed):
    return random.Random(seed).choices(range(1, VOCAB), k=count)


def hybrid(states=40, **settings):
    return toy_engine(blocks=256, block_size=4, max_tokens=256, states=states, **settings)


def cached(engine, *prompts, max_tokens=1):
    asks = [request(id, prompt, max_tokens, ignore_eos=True) for id, prompt in enumerate(prompts)]
    return [result.cached_tokens for result in run(engine, *asks)]


def test_a_repeated_prompt_reuses_as_much_as_attention_alone_would():
    engine = hybrid()
    assert cached(engine, tokens(103, 0)) + cached(engine, tokens(103, 0)) == [0, 100]


def test_a_prefix_that_ends_in_the_middle_of_a_prompt_is_reused_and_then_saved_exactly():
    engine, shared = hybrid(), tokens(77, 0)
    assert [cached(engine, shared + tokens(40, seed)) for seed in (1, 2, 3)] == [[0], [64], [76]]


def test_the_next_turn_goes_on_from_the_end_of_the_last_reply():
    for drafts in (0, 3):
        engine, prompt = hybrid(drafts=drafts), tokens(21, 0)
        [reply] = run(engine, request(0, prompt, 50, ignore_eos=True))
        assert len(engine.scheduler.cache.states.pool._hash_of) == 5 + 1  # the prompt's, and one of the reply
        assert cached(engine, prompt + reply.tokens + tokens(9, 1)) == [68]


def test_a_burst_computes_its_shared_prefix_about_once():
    engine, shared = hybrid(), tokens(77, 0)
    assert cached(engine, *(shared + tokens(40, seed) for seed in range(1, 6))) == [0, 64, 76, 76, 76]
    assert cached(hybrid(), *[shared] * 3) == [0, 76, 76]


def test_saved_states_are_bounded_and_the_least_recently_used_go_first():
    engine, prompts = hybrid(states=6), [tokens(9, seed) for seed in range(3)]
    assert [cached(engine, prompts[index]) for index in (0, 1, 0, 2, 0)] == [[0], [0], [8], [0], [8]]
    for seed in range(10, 14):
        cached(engine, tokens(9, seed))
    assert cached(engine, prompts[0]) == [0]
    assert set(engine.runner.model.states) <= {-1, *range(6)}


def test_forgetting_prefixes_forgets_their_states():
    engine = hybrid()
    cached(engine, tokens(30, 0))
    engine.forget_prefixes()
    assert not engine.scheduler.cache.states.pool._hash_of
