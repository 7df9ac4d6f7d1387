"""What is outside the feature matrix, on real models with recurrent or latent state."""

import pytest
import torch

from tests.support.engines import request, run
from tests.support.stepping import assert_greedy, oracle_model, some_tokens
from tests.support.tiny import tiny_checkpoint
from tokenwire.errors import SetupError
from tokenwire_backend.build import build_engine
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.runtime import weight_update
from tokenwire_backend.runtime.device import Device, MemoryInfo

SMALL = {"kernels": "cpu", "threads": 1, "max_model_len": 128, "max_num_seqs": 4, "block_size": 8}


def greedy(engine, *prompts):
    return run(engine, *(request(id, prompt, 12, ignore_eos=True) for id, prompt in enumerate(prompts)))


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "deepseek_v4"])
def test_a_prompt_that_leaves_an_earlier_one_part_way_gets_transformers_tokens(tmp_path, family):
    folder, shared = tiny_checkpoint(tmp_path, family), some_tokens(45)
    engine = build_engine(EngineOptions(model=str(folder), **SMALL))
    prompts = [shared + some_tokens(50, seed) for seed in (1, 2, 3)]
    results = [greedy(engine, prompt)[0] for prompt in prompts]
    assert [result.cached_tokens for result in results] == [0, 32, 40]
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(oracle_model(folder), prompt, result.tokens)


@pytest.mark.parametrize("family", ["nemotron_h", "deepseek_v32"])
def test_new_weights_replace_reordered_and_transposed_ones(tmp_path, family):
    old, new = (tiny_checkpoint(tmp_path / str(seed), family, seed) for seed in (0, 1))
    options, prompt = EngineOptions(model=str(old), **SMALL), some_tokens(30)
    engine = build_engine(options)
    greedy(engine, prompt)
    weight_update.start_staging(engine.runner, str(new), options).result()
    weight_update.apply_staged(engine.runner)
    engine.on_weights_replaced()
    assert_greedy(oracle_model(new), prompt, greedy(engine, prompt)[0].tokens)


def test_with_little_memory_fewer_sequences_run_at_once(tmp_path):
    class Small(Device):
        def memory(self):
            return MemoryInfo(1 << 30, 3 << 19)

    folder = tiny_checkpoint(tmp_path, "qwen3_5", linear_key_head_dim=128)
    engine = build_engine(EngineOptions(model=str(folder), **SMALL), Small())
    model = engine.runner.model
    assert engine.runner.num_states == ((3 << 19) - model.weight_bytes(torch.float32)) // 4 // model.state_bytes < 4
    prompts = [some_tokens(20, seed) for seed in range(5)]
    for prompt, result in zip(prompts, greedy(engine, *prompts), strict=True):
        assert_greedy(oracle_model(folder), prompt, result.tokens)


def test_a_draft_model_may_have_windows_but_no_recurrent_state(tmp_path):
    hybrid, windowed = (str(tiny_checkpoint(tmp_path / family, family)) for family in ("qwen3_5", "gemma3"))
    with pytest.raises(SetupError, match="recurrent state"):
        build_engine(EngineOptions(model=windowed, speculative_model=hybrid, **SMALL))
    for target in (hybrid, windowed):
        engine, prompt = build_engine(EngineOptions(model=target, speculative_model=windowed, **SMALL)), some_tokens(50)
        assert_greedy(oracle_model(target), prompt, greedy(engine, prompt)[0].tokens)
        assert engine.stats.draft_tokens > 0
    assert engine.stats.accepted_tokens == engine.stats.draft_tokens
