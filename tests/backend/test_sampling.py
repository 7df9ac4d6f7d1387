"""Sampling and the processors through the engine, against transformers and against the distribution."""

import math

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency, chisquare

from tests.support.engines import request, run
from tests.support.stepping import oracle_logits, oracle_model
from tests.support.tiny import EOS, VOCAB_SIZE
from tokenwire.errors import RequestError
from tokenwire_backend.build import build_engine
from tokenwire_backend.logits_processor import LogitsProcessor
from tokenwire_backend.options import EngineOptions

PROMPT = [40, 77, 120, 77, 200]


class Misbehave(LogitsProcessor):
    def __init__(self, how):
        if how == "refuse":
            raise ValueError("not that")
        self.how = how

    def __call__(self, prompt_token_ids, output_token_ids, logits):
        if len(output_token_ids) < 2:
            return logits
        if self.how == "exit":
            raise SystemExit(1)
        return {"nan": logits * math.nan, "ban": logits - math.inf, "none": None, "shape": logits[:3]}[self.how]


@pytest.fixture(scope="module")
def engine(tiny):
    options = EngineOptions(tiny, device="cpu", threads=1, logits_processors=(f"{__name__}:Misbehave",))
    return build_engine(options)


@pytest.fixture(scope="module")
def model(tiny):
    return oracle_model(tiny)


def generate(model, count, **settings):
    ids = model.generate(torch.tensor([PROMPT]), max_new_tokens=count, do_sample=False, pad_token_id=0, **settings)
    return ids[0, len(PROMPT) :].tolist()


def test_allowed_tokens_and_chosen_logprobs_agree_with_transformers(engine, model):
    allowed, chosen = (9, 40, 133, VOCAB_SIZE - 1), (200, 5)
    ours, other = run(
        engine,
        request(0, PROMPT, 6, allowed_token_ids=allowed, logprobs=0, logprob_token_ids=chosen),
        request(1, PROMPT, 6, logprobs=2),
    )
    assert ours.tokens == generate(model, 6, prefix_allowed_tokens_fn=lambda *_: list(allowed))
    assert other.tokens == generate(model, 6)
    expected = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)[list(chosen)].tolist()
    assert ours.logprobs[0].top_token_ids == list(chosen)
    assert ours.logprobs[0].top_logprobs == pytest.approx(expected, abs=1e-4)


def test_processors_agree_with_transformers(engine, model):
    plain = generate(model, 40)
    words = [[plain[3]], plain[:2]]
    for ours, theirs in [
        ({"repetition_penalty": 1.7}, {"repetition_penalty": 1.7}),
        ({"repetition_penalty": 0.6}, {"repetition_penalty": 0.6}),
        ({"bad_words": tuple(map(tuple, words))}, {"bad_words_ids": words}),
        ({"logit_bias": {plain[1]: -5, 9: 3}}, {"sequence_bias": [[[plain[1]], -5.0], [[9], 3.0]]}),
        ({"stop_token_ids": (plain[2],)}, {"eos_token_id": [EOS, plain[2]]}),
        ({"stop_token_ids": (plain[2],), "min_tokens": 9}, {"eos_token_id": [EOS, plain[2]], "min_new_tokens": 9}),
    ]:
        assert run(engine, request(0, PROMPT, 40, **ours))[0].tokens == generate(model, 40, **theirs) != plain, ours


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 6}, {"top_p": 0.6}, {"min_p": 0.15}, {"top_k": 20, "top_p": 0.8, "min_p": 0.05}], ids=str
)
def test_sampled_frequencies_match_the_distribution(engine, model, settings):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = oracle_logits(model, PROMPT)[-1:] / 0.8
    for name, warper in [("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper), ("min_p", MinPLogitsWarper)]:
        scores = warper(settings[name])(None, scores) if name in settings else scores
    expected = scores[0].double().softmax(-1).numpy() * 4000
    results = run(engine, *(request(seed, PROMPT, 1, 0.8, seed=seed, **settings) for seed in range(4000)))
    counts = np.bincount([result.tokens[0] for result in results], minlength=VOCAB_SIZE)
    assert not counts[expected == 0].any()
    bins = np.where(expected >= 10, np.arange(VOCAB_SIZE), expected.argmax())  # rare tokens join the commonest
    observed, expected = (np.bincount(bins, each)[np.unique(bins)] for each in (counts, expected))
    assert len(observed) > 2 and chisquare(observed, expected).pvalue > 1e-3


def test_draws_are_independent_over_seeds_and_positions(engine):
    coin = {"logit_bias": {10: 100, 11: 100}, "top_k": 2}
    flips = np.array(
        [r.tokens for r in run(engine, *(request(s, PROMPT, 40, 1e6, seed=s, **coin) for s in range(100)))]
    )
    for first, second in [(flips[1:], flips[:-1]), (flips[:, 1:], flips[:, :-1]), (flips[1:, :-1], flips[:-1, 1:])]:
        table = np.histogram2d(first.ravel(), second.ravel(), bins=2)[0]
        assert chi2_contingency(table).pvalue > 1e-3


@pytest.mark.parametrize("settings", [{"temperature": t} for t in (1e-4, 1e-6, 1e-40)] + [{"top_p": 1e-9}], ids=str)
def test_extreme_settings_are_greedy(engine, settings):
    greedy, extreme = run(engine, request(0, PROMPT), request(1, PROMPT, **{"temperature": 1} | settings))
    assert extreme == greedy


def test_logprobs_are_the_models_own(engine, model):
    [result] = run(engine, request(0, PROMPT, 3, 0.5, top_k=1, logit_bias={9: 100}, logprobs=4, prompt_logprobs=2))
    tokens = PROMPT + result.tokens
    expected = oracle_logits(model, tokens).log_softmax(-1)
    assert [len(entry.top_token_ids) for entry in result.prompt_logprobs + result.logprobs] == [2] * 4 + [4] * 3
    for row, token, entry in zip(expected, tokens[1:], result.prompt_logprobs + result.logprobs, strict=False):
        top = row.topk(len(entry.top_token_ids))
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert entry.top_token_ids == top.indices.tolist()
        assert entry.top_logprobs == pytest.approx(top.values.tolist(), abs=1e-4)


def test_prompt_logprobs_are_computed_in_bounded_slices(engine, model, monkeypatch):
    prompt, sizes, logits = list(range(3, 283)), [], engine.runner.logits
    monkeypatch.setattr(engine.runner, "logits", lambda start, stop: sizes.append(stop - start) or logits(start, stop))
    [result] = run(engine, request(0, prompt, 0, prompt_logprobs=0))
    expected = oracle_logits(model, prompt).log_softmax(-1)[range(279), prompt[1:]]
    assert [entry.logprob for entry in result.prompt_logprobs] == pytest.approx(expected.tolist(), abs=1e-3)
    assert max(sizes) == 64 and (result.tokens, result.end) == ([], "length")


@pytest.mark.parametrize(
    ("how", "message"),
    [("nan", "NaN"), ("ban", "ban every token"), ("none", "must return"), ("shape", "shape"), ("exit", "SystemExit")],
)
def test_a_processor_that_goes_wrong_fails_its_request_alone(engine, how, message):
    good = request(0, PROMPT, logprobs=1)
    [alone] = run(engine, good)
    beside, bad = run(engine, good, request(1, PROMPT, logits_processors={"Misbehave": f'{{"how": "{how}"}}'}))
    assert beside == alone
    assert (bad.tokens, bad.end) == (alone.tokens[:2], "error") and message in bad.error


@pytest.mark.parametrize(
    ("field", "settings"),
    [
        ("logit_bias", {"logit_bias": {VOCAB_SIZE: 1}}),
        ("logit_bias", {"logit_bias": {-1: 1}}),
        ("logit_bias", {"logit_bias": {1: math.nan}}),
        ("stop_token_ids", {"stop_token_ids": (VOCAB_SIZE,)}),
        ("bad_words", {"bad_words": ((),)}),
        ("bad_words", {"bad_words": ((1, -5),)}),
        ("logprobs", {"logprobs": 1_000_000}),
        ("temperature", {"temperature": math.nan}),
        ("repetition_penalty", {"repetition_penalty": 0}),
        ("model", {"adapter": "absent"}),
        ("prompt", {"prompt": []}),
        ("prompt", {"prompt": [VOCAB_SIZE]}),
        ("prompt", {"prompt": [1] * 512}),
        ("prompt", {"output": [-1]}),
        ("logits_processors", {"logits_processors": {"Absent": "{}"}}),
        ("logits_processors", {"logits_processors": {"Misbehave": '{"how": "refuse"}'}}),
        ("logits_processors", {"logits_processors": {"Misbehave": '{"what": 1}'}}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_requests_never_reach_the_engine(engine, field, settings):
    with pytest.raises(RequestError) as caught:
        engine.input_processor.prepare(request(0, **{"prompt": PROMPT} | settings))
    assert caught.value.field == field
