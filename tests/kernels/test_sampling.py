"""Conformance: the ops on logits. The oracle for `sample` is plain Python over a sorted list."""

import itertools
import math

import pytest
import torch
from scipy import stats

from tests.support.kernel_cases import assert_near, ints, make_draws, noise
from tokenwire_kernels.reference import gumbel_noise


def sliced(kernels, logits):
    """The same logits as some columns of a wider tensor, whose other columns would win any draw."""
    wide = torch.full((len(logits), logits.shape[1] + 5), 1e9, device=kernels.device)
    wide[:, 2:-3] = logits
    return wide[:, 2:-3]


def kept(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The weight of each token that may be drawn."""
    best = max(row)
    weights = [math.exp((logit - best) / temperature) for logit in row]
    ranked = sorted(weights, reverse=True)
    floor = ranked[min(top_k or len(row), len(row)) - 1]
    if top_p < 1:
        needed = top_p * sum(weight for weight in ranked if weight >= floor)
        floor = next(w for w, mass in zip(ranked, itertools.accumulate(ranked), strict=True) if mass >= needed)
    return {token: weight for token, weight in enumerate(weights) if weight >= max(floor, min_p) and weight > 0}


def expected_token(row, key, **settings):
    extra = gumbel_noise(key.cpu()[None], len(row))[0].tolist()
    weights = kept(row.tolist(), **settings)
    return max(weights, key=lambda token: math.log(weights[token]) + extra[token])


def check(kernels, logits, **settings):
    draws, strided = make_draws(kernels, len(logits), **settings), sliced(kernels, logits)
    tokens = kernels.sample(strided, draws)
    assert tokens.dtype == torch.int32
    assert tokens.tolist() == [expected_token(*pair, **settings) for pair in zip(logits, draws.keys, strict=True)]
    assert torch.equal(strided.cpu(), logits)
    return tokens.tolist()


def test_adjust(kernels):
    logits = noise(3, 700)
    pairs = torch.randperm(2100)[:1300]
    rows, ids = (pairs // 700).tolist(), (pairs % 700).tolist()
    penalty, offset = torch.rand(1300) + 0.5, noise(1300)
    offset[::7] = -torch.inf
    logits[rows[1], ids[1]], logits[rows[2], ids[2]] = 0, -torch.inf
    expected = logits.double()
    for row, token, factor, shift in zip(rows, ids, penalty.tolist(), offset.tolist(), strict=True):
        value = expected[row, token].item()
        expected[row, token] = (value / factor if value > 0 else value * factor) + shift
    strided = sliced(kernels, logits)
    amounts = penalty.to(kernels.device), offset.to(kernels.device)
    kernels.adjust(strided, ints(kernels, rows), ints(kernels, ids), *amounts)
    kernels.adjust(strided, ints(kernels, []), ints(kernels, []), *(amount[:0] for amount in amounts))
    assert_near(strided, expected, torch.float32)


@pytest.mark.parametrize(("size", "spare_words"), [(5, 0), (64, 0), (4999, 0), (100, 3)])
def test_mask(kernels, size, spare_words):
    logits, rows = noise(4, size), [3, 1]
    words = torch.randint(-(2**31), 2**31, (2, -(-size // 32) + spare_words), dtype=torch.int32)
    expected = logits.clone()
    for row, bits in zip(rows, words.tolist(), strict=True):
        expected[row, [token for token in range(size) if not bits[token // 32] >> token % 32 & 1]] = -torch.inf
    strided = sliced(kernels, logits)
    kernels.mask(strided, ints(kernels, rows), words.to(kernels.device))
    assert torch.equal(strided.cpu(), expected)
    assert (strided._base == 1e9).sum() == 4 * 5


@pytest.mark.parametrize("size", [1, 37, 20011])
def test_log_softmax(kernels, size):
    logits = noise(4, size, scale=5)
    logits[1] += 500
    logits[2, :-1] = -torch.inf
    logits[3, size // 2] = torch.nan
    out = kernels.log_softmax(sliced(kernels, logits))
    assert out.dtype == torch.float32
    assert_near(out[:3], logits[:3].double().log_softmax(-1), torch.float32)
    assert out[3].isnan().all()


@pytest.mark.parametrize("size", [1, 50, 9001])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.3},
        {"temperature": 50.0, "top_k": 7},
        {"top_k": 1},
        {"top_k": 5000, "temperature": 9.0},
        {"top_k": 2**31 - 1},
        {"top_p": 0.5, "temperature": 2.0},
        {"top_p": 0.95},
        {"min_p": 0.2, "temperature": 3.0},
        {"min_p": 1.0},
        {"temperature": 4.0, "top_k": 20, "top_p": 0.6, "min_p": 0.05},
    ],
    ids=lambda settings: "-".join(f"{key}={value}" for key, value in settings.items()),
)
def test_sample_takes_the_noisy_best_of_what_is_kept(kernels, size, settings):
    check(kernels, noise(3, size, scale=3), **settings)


def key_that_favours(token, size):
    """A key whose noise puts this token far ahead of all others, so that it wins if it is kept at all."""
    keys = torch.randint(-(2**63), 2**63 - 1, (40 * size,))
    extra = gumbel_noise(keys, size)
    lead = extra[:, token] - extra.index_fill(1, torch.tensor(token), -torch.inf).amax(1)
    assert lead.max() > 1
    return keys[lead.argmax()]


@pytest.mark.parametrize(
    "settings", [{"top_k": 13}, {"top_p": 0.4}, {"min_p": 0.7}, {"top_k": 30, "top_p": 0.5}], ids=str
)
def test_the_cut_falls_exactly_between_the_right_two_tokens(kernels, settings):
    row = torch.rand(90)
    order, count = row.argsort(descending=True).tolist(), len(kept(row.tolist(), **settings))
    last_in, first_out = order[count - 1 : count + 1]
    keys = torch.stack([key_that_favours(last_in, 90), key_that_favours(first_out, 90)])
    tokens = kernels.sample(sliced(kernels, row.expand(2, -1)), make_draws(kernels, 2, keys=keys, **settings))
    assert tokens[0] == last_in
    assert tokens[1] in order[:count]


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.3}], ids=str)
def test_equal_logits_are_kept_together(kernels, settings):
    row = torch.tensor([0.9, 0.0, 1.0, 0.9, 0.89, 0.9])
    keys = torch.stack([key_that_favours(token, 6) for token in (0, 3, 5, 4)])
    tokens = kernels.sample(sliced(kernels, row.expand(4, -1)), make_draws(kernels, 4, keys=keys, **settings)).tolist()
    assert tokens[:3] == [0, 3, 5]
    assert tokens[3] != 4


def test_greedy_ties_go_to_the_lowest_id(kernels):
    logits = noise(3, 9001).clamp(max=-0.5)
    logits[0, [8999, 4100, 4101]] = 7
    logits[1] = -3
    logits[2, [17, 5000]] = torch.tensor([-0.0, 0.0])
    draws = make_draws(kernels, 3, temperature=0.0, top_k=5, top_p=0.5)
    assert kernels.sample(sliced(kernels, logits), draws).tolist() == [4100, 0, 17]


@pytest.mark.parametrize("settings", [{"temperature": 1e-5}, {"top_p": 1e-9}, {"top_p": 1e-40}], ids=str)
def test_tiny_settings_are_greedy(kernels, settings):
    logits = noise(3, 5000, scale=10)
    logits[2] *= 1e34
    assert check(kernels, logits, **settings) == logits.argmax(-1).tolist()


@pytest.mark.parametrize("settings", [{}, {"top_k": 50}, {"top_p": 0.999}, {"temperature": 1e4}], ids=str)
def test_banned_tokens_are_never_drawn(kernels, settings):
    logits = torch.full((4, 9001), -torch.inf)
    logits[:, [5, 8200, 9000]] = noise(4, 3)
    check(kernels, logits, **settings)


@pytest.mark.parametrize("settings", [{"temperature": 0.0}, {}, {"top_k": 3, "top_p": 0.5, "min_p": 0.1}], ids=str)
def test_a_bad_row_fails_alone(kernels, settings):
    logits = noise(6, 5000)
    logits[:, 77] = 100
    logits[0, 4999], logits[2, 0], logits[3], logits[4] = torch.nan, torch.inf, -torch.inf, torch.nan
    tokens = kernels.sample(sliced(kernels, logits), make_draws(kernels, 6, **settings))
    assert tokens.tolist() == [-1, 77, -1, -1, -1, 77]


def test_each_row_has_its_own_settings(kernels):
    columns = {
        "temperature": [1.0, 9.0, 2.0, 5.0],
        "top_k": [0, 3, 0, 0],
        "top_p": [1, 1, 0.3, 1],
        "min_p": [0, 0, 0, 0.8],
    }
    logits, draws = noise(4, 300, scale=3), make_draws(kernels, 4, **columns)
    settings = [{name: values[row] for name, values in columns.items()} for row in range(4)]
    expected = [expected_token(logits[row], draws.keys[row], **settings[row]) for row in range(4)]
    assert kernels.sample(logits.to(kernels.device), draws).tolist() == expected


@pytest.mark.parametrize("settings", [{"temperature": 0.8}, {"temperature": 1.5, "top_k": 6, "top_p": 0.8}], ids=str)
def test_frequencies_match_the_distribution(kernels, settings):
    row = torch.tensor([0.5, -1.0, 1.5, 0.0, 1.0, -0.5, 0.2, -torch.inf])
    interpreted = kernels.name == "triton" and kernels.device.type == "cpu"
    count = (40 if "top_k" in settings else 300) if interpreted else 40000
    tokens = kernels.sample(row.repeat(count, 1).to(kernels.device), make_draws(kernels, count, **settings))
    weights = kept(row.tolist(), **settings)
    seen = tokens.cpu().bincount(minlength=8)[list(weights)].tolist()
    assert sum(seen) == count
    assert stats.chisquare(seen, [count * w / sum(weights.values()) for w in weights.values()]).pvalue > 1e-3


def test_the_noise_is_gumbel_and_finite_and_unrelated_between_keys():
    extra = gumbel_noise(torch.randint(-(2**63), 2**63 - 1, (40,)), 100_000)
    assert extra.isfinite().all()
    assert stats.kstest(extra[0], "gumbel_r").pvalue > 1e-3
    assert (extra.corrcoef() - torch.eye(40)).abs().max() < 0.02
