"""A draft model changes no token, whatever its throttle grants."""

import dataclasses
import json
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import advance, request, run, submit
from tests.support.matrix import FEATURES, PROMPT
from tests.support.tiny import tiny_adapter, tiny_checkpoint
from tokenwire.errors import SetupError
from tokenwire_backend.build import build_engine
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.speculation.throttle import Grant, LookupThrottle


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
    monkeypatch.setattr(throttle, "grant", lambda *_: Grant(3 * (len(steps) // 4 % 2)))
    monkeypatch.setattr(engine.runner, "forward", lambda step, samples: steps.append(step) or forward(step, samples))
    assert run(engine, *asks) == run(build_engine(options), *asks)
    assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens
    assert not any(step.in_flight_drafts for step in steps)  # a step with drafts is committed at once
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


def test_only_chosen_sequences_are_read_and_their_backlog_is_what_that_takes(options, similar, monkeypatch):
    asks = [request(id, range(10 + id, 50 + 9 * id), 30, 1.0, seed=id, ignore_eos=True) for id in range(3)]
    engine, offered, records = build_engine(dataclasses.replace(options, speculative_model=similar)), [], []

    def second_only(batch_size, candidates):
        if batch_size < 3:
            return Grant(0)
        offered.append([each and each.backlog for each in candidates()])
        return Grant(2, [1])

    monkeypatch.setattr(engine.speculator.throttle, "grant", second_only)
    monkeypatch.setattr(engine.speculator.throttle, "observe_step", records.append)
    assert run(engine, *asks) == run(build_engine(options), *asks)
    assert offered[:2] == [[39, 47, 55], [40, 0, 56]]
    assert sum(each.caught_up for each in records) == 47
    assert max(each.drafted for each in records) == 2
    assert engine.speculator.proposer.cache.usage == 0


def test_wrong_ngram_drafts_are_held_back_and_change_no_token(options):
    asks = [request(id, PROMPT, 200, 1.0, seed=id, ignore_eos=True) for id in range(4)]
    engine = build_engine(dataclasses.replace(options, num_speculative_tokens=4))
    assert isinstance(engine.speculator.throttle, LookupThrottle)
    engine.speculator.proposer._look_up = lambda sequence, limit: time.sleep(0.005) or [7] * min(limit, 4)
    engine.speculator.proposer.observe = lambda *_: None
    assert run(engine, *asks) == run(build_engine(options), *asks)
    assert 0 < engine.stats.draft_tokens < 4 * 200  # a quarter of what was on offer
