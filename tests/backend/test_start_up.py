"""What start-up chooses, and what it refuses."""

import subprocess
import sys

import pytest

from tests.support.engines import request, run
from tests.support.stand_in import StandIn
from tests.support.tiny import VOCAB_SIZE, tiny_checkpoint
from tokenwire.errors import SetupError
from tokenwire_backend.build import build_backend
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.runtime.sizing import MemoryBudget

GIB = 1 << 30


def build(model, device=None, **flags):
    return build_backend(EngineOptions(model=str(model), threads=1, **{"device": "cpu"} | flags), device)


def test_the_c_kernels_are_the_default_and_the_log_says_so(tiny, caplog):
    caplog.set_level("INFO")
    worker = build(tiny).worker
    assert worker.runner.kernels.name == "cpu" and worker.fallbacks == []
    assert "float32 on cpu with the cpu kernels" in caplog.text and "The cache holds 16384 tokens" in caplog.text


def test_steps_are_recorded_unless_eager_is_enforced(tiny):
    recorded, eager = build(tiny).engine, build(tiny, enforce_eager=True).engine
    assert run(recorded, request(0, [5, 6], logprobs=1)) == run(eager, request(0, [5, 6], logprobs=1))
    assert recorded.runner.replays == recorded.stats.steps and eager.runner.replays == 0


def test_a_head_size_that_the_c_kernels_lack_falls_back_only_under_auto(tmp_path, caplog):
    tiny_checkpoint(tmp_path, head_dim=8)
    worker = build(tmp_path).worker
    assert worker.runner.kernels.name == "reference" and worker.fallbacks == ["all"]
    assert "slow reference" in caplog.text
    with pytest.raises(SetupError, match="multiple of 16"):
        build(tmp_path, kernels="cpu")


def test_the_context_shrinks_to_fit_the_cache(tiny, caplog):
    engine = build(tiny, num_gpu_blocks_override=3).engine
    assert "shrank from the model's 512 tokens to 48" in caplog.text
    [result] = run(engine, request(0, [5] * 40, 100, ignore_eos=True))
    assert (len(result.tokens), result.end) == (8, "length")


def test_the_token_budget_may_be_below_the_number_of_sequences(tiny):
    asks = [request(id, [5 + id] * 4, 4) for id in range(9)]
    assert run(build(tiny, max_num_batched_tokens=2).engine, *asks) == run(build(tiny).engine, *asks)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_model_len": 513}, "more than the model's 512 positions"),
        ({"max_model_len": 100, "num_gpu_blocks_override": 3}, "holds 48 tokens. Lower --max-model-len"),
        ({"num_gpu_blocks_override": 10**12}, "--num-gpu-blocks-override asks for a cache of"),
        ({"kv_cache_memory_bytes": 5}, "at least 8192, the size of one block"),
        ({"block_size": 24}, "power of two"),
        ({"kernels": "reference", "deterministic": True}, "--deterministic needs"),
        ({"logits_processors": ("nonsense",)}, "MODULE:CLASS"),
        ({"logits_processors": ("no_such_module:X",)}, "No module named"),
        ({"logits_processors": ("json:JSONDecoder",)}, "must be a subclass"),
    ],
    ids=str,
)
def test_bad_flags_are_named(tiny, flags, message):
    with pytest.raises(SetupError, match=message):
        build(tiny, **flags)


def test_weights_that_cannot_fit_are_refused_with_the_numbers(tiny):
    with pytest.raises(SetupError, match=r"weights need 0\.\d MiB, but .* has room for 0\.1 MiB.*--quantization int8"):
        build(tiny, StandIn(total=GIB, free=(1 << 17,)), kernels="cpu")


@pytest.mark.parametrize(
    ("free", "utilization", "eager", "cache_gib"),
    [((24, 8), 0.75, True, 1), ((24, 12), 0.75, False, 3.5), ((14, 4), 0.9, True, 3)],
    ids=["share", "graphs", "another program holds some"],
)
def test_a_gpu_cache_takes_what_the_profiled_peak_leaves(free, utilization, eager, cache_gib):
    device = StandIn(24 * GIB, [each * GIB for each in free], scratch=GIB)
    budget = MemoryBudget(device, EngineOptions(gpu_memory_utilization=utilization, enforce_eager=eager))
    assert budget.cache_blocks(1 << 20, 8192, lambda: None) == cache_gib * 1024


def test_no_room_for_a_cache_is_refused():
    budget = MemoryBudget(StandIn(24 * GIB, (24 * GIB, 2 * GIB)), EngineOptions())
    with pytest.raises(SetupError, match=r"no memory is left for the cache.* 22\.50 GiB.* 21\.60 GiB"):
        budget.cache_blocks(1 << 20, 8192, lambda: None)


def test_the_digest_follows_whatever_changes_the_tokens(tiny, tmp_path):
    same = [build(tiny, block_size=8, max_num_seqs=3), build(tiny_checkpoint(tmp_path / "copy"))]
    others = [build(tiny, dtype="float16"), build(tiny, quantization="int8"), build(tiny_checkpoint(tmp_path, seed=1))]
    assert same[0].digest == same[1].digest
    assert len({each.digest for each in [same[0], *others]}) == 4


def test_the_fingerprint_follows_what_changes_the_arithmetic_and_the_digest_does_not(tiny):
    tuned, rescheduled, reference = (
        build(tiny),
        build(tiny, block_size=8, max_num_seqs=3),
        build(tiny, kernels="reference"),
    )
    assert tuned.digest == reference.digest
    assert tuned.worker.fingerprint == rescheduled.worker.fingerprint != reference.worker.fingerprint
    assert tuned.worker.runner.kernels.isa in tuned.worker.fingerprint


def test_ids_that_only_pad_the_embedding_are_never_sampled(tmp_path):
    engine = build(tiny_checkpoint(tmp_path, vocab_size=4 * VOCAB_SIZE)).engine
    [result] = run(engine, request(0, [5], 300, 100.0, ignore_eos=True, logprobs=5))
    assert VOCAB_SIZE - 20 < max(result.tokens) < VOCAB_SIZE
    assert max(max(entry.top_token_ids) for entry in result.logprobs) < VOCAB_SIZE


def test_the_engine_imports_no_server_library():
    names = "{'grpc', 'google.protobuf', 'prometheus_client', 'llguidance', 'transformers', 'triton'}"
    code = f"import sys, tokenwire_backend.build; print(sorted({names} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
