"""A draft model changes no token, and the throttle bounds what it may cost."""

import dataclasses
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import advance, request, run, submit
from tests.support.matrix import FEATURES, PROMPT
from tests.support.tiny import tiny_adapter, tiny_checkpoint
from tokenwire.errors import SetupError
from tokenwire_backend.build import build_engine
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.speculation.throttle import DraftThrottle


@pytest.fixture(scope="module")
def similar(tiny, tmp_path_factory):
    """The model with noise on its weights, so that its drafts are often right and often wrong."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("draft") / "model")
    generator, tensors = torch.Generator().manual_seed(0), load_file(folder / "model.safetensors")
    noisy = {name: each * (1 + 0.1 * torch.randn(each.shape, generator=generator)) for name, each in tensors.items()}
    save_file(noisy, folder / "model.safetensors")
    return str(folder)


@pytest.fixture(scope="module")
def options(tiny, tmp_path_factory):
    return EngineOptions(
        model=tiny,
        threads=1,
        block_size=8,
        max_model_len=256,
        lora_modules=(f"tuned={tiny_adapter(tmp_path_factory.mktemp('adapter'), tiny)}",),
        logits_processors=("tests.support.matrix:Tilt",),
    )


def always_drafting(options, draft, **changes):
    engine = build_engine(dataclasses.replace(options, speculative_model=draft, **changes))
    engine.speculator.throttle = None
    return engine


@pytest.mark.parametrize("limits", [{}, {"num_gpu_blocks_override": 40, "max_num_batched_tokens": 24}])
def test_every_feature_gives_the_same_tokens_and_logprobs(options, similar, limits):
    asks = [
        request(
            id,
            PROMPT * (1 + id % 5),
            20,
            **{"temperature": 1.0, "ignore_eos": True, "seed": id, "logprobs": 2, "adapter": "tuned" * (id % 3 == 0)}
            | feature,
        )
        for id, feature in enumerate(FEATURES.values())
    ]
    engine = always_drafting(options, similar, **limits)
    assert run(engine, *asks) == run(build_engine(options), *asks)
    assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens
    assert engine.speculator.proposer.cache.usage == 0


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_model_that_drafts_for_itself_is_always_right(options, tiny, temperature):
    """So its cache follows the sequence exactly, and it draws the same noise."""
    engine = always_drafting(options, tiny)
    for _ in range(2):  # the second time, from its own prefix cache
        run(engine, *(request(id, PROMPT * 3, 40, temperature, seed=id, ignore_eos=True) for id in range(3)))
    assert engine.stats.accepted_tokens == engine.stats.draft_tokens > 150


def test_steps_overlap_whenever_the_throttle_wants_no_drafts(options, similar, monkeypatch):
    asks = [request(id, PROMPT * (1 + id), 40, 1.0, seed=id, logprobs=1, ignore_eos=True) for id in range(3)]
    engine = build_engine(dataclasses.replace(options, speculative_model=similar))
    engine.overlap, throttle, steps, forward = True, engine.speculator.throttle, [], engine.runner.forward
    monkeypatch.setattr(throttle, "observe_drafted_step", lambda *_: None)
    monkeypatch.setattr(throttle, "num_drafts", lambda batch_size: 3 * (len(steps) // 4 % 2))
    monkeypatch.setattr(engine.runner, "forward", lambda step, samples: steps.append(step) or forward(step, samples))
    assert run(engine, *asks) == run(build_engine(options), *asks)
    assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens
    assert any(step.in_flight_drafts for step in steps)
    assert sum(bool(step.in_flight_at) for step in steps) > len(steps) // 3


def test_a_cancelled_sequence_frees_its_draft_blocks(options, similar):
    engine = always_drafting(options, similar)
    submit(engine, request(0, PROMPT, 40, ignore_eos=True))
    advance(engine, {}, steps=3)
    assert engine.speculator.proposer.cache.usage > 0
    engine.abort(0)
    assert engine.speculator.proposer.cache.usage == 0


def test_a_draft_model_with_another_tokenizer_is_refused(options, tmp_path):
    folder = tiny_checkpoint(tmp_path)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens = list(tokenizer["model"]["vocab"])
    tokenizer["model"]["vocab"] = {token: id for id, token in enumerate(tokens[:3] + tokens[:2:-1])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(SetupError, match="another tokenizer"):
        always_drafting(options, str(folder))


def simulated_speed(chance, cost, batch_size):
    """Against plain decoding, where a step takes 1 and each draft for the whole batch adds `cost`."""
    throttle, rng, tokens, seconds = DraftThrottle(5), random.Random(0), 0, 0.0
    for _ in range(5000):
        count, accepted = throttle.num_drafts(batch_size), 0
        for _ in range(batch_size if count else 0):
            right = next((at for at in range(count) if rng.random() > chance), count)
            throttle.observe_drafts(count, right)
            accepted += right
        taken = (1 + cost * count) * rng.uniform(0.95, 1.05)
        if count:
            throttle.observe_drafted_step(batch_size, taken, count * batch_size, accepted)
        else:
            throttle.observe_plain_step(batch_size, taken)
        tokens, seconds = tokens + 1 + accepted / batch_size, seconds + taken
    return tokens / seconds


@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize("chance", [0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("cost", [0.05, 0.3, 1.4])
def test_the_throttle_loses_little_and_finds_most_of_the_gain(chance, cost, batch_size):
    best = max(sum(chance**at for at in range(count + 1)) / (1 + cost * count) for count in range(6))
    assert simulated_speed(chance, cost, batch_size) > max(0.97, 0.85 * best)
