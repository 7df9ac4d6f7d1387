"""`tokenwire inspect`, against what start-up then does."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from tests.support import shared_data
from tests.support.commands import tokenwire as tokenwire
from tests.support.stand_in import StandIn
from tests.support.tiny import tiny_adapter, tiny_checkpoint, tiny_model
from tokenwire.errors import SetupError
from tokenwire_backend.build import build_backend
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.runtime import inspection


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def inspect(tokenwire, tiny, tmp_path):
    """Runs the command on a folder that holds only the config."""
    shutil.copy(tiny / "config.json", tmp_path)

    def run(*flags):
        ran = tokenwire("inspect", tmp_path, "--json", *flags)
        report = json.loads(ran.out)
        assert ran.code == (0 if report["accepted"] else 2)
        return report

    return run


def test_the_sizes_are_those_of_the_checkpoint(inspect, tiny):
    report, config = inspect("--device", "cpu"), json.loads((tiny / "config.json").read_text())
    assert report["weight_bytes"] == sum(tensor.nbytes for tensor in load_file(tiny / "model.safetensors").values())
    per_layer = 2 * config["num_key_value_heads"] * config["head_dim"] * 4
    assert report["cache_bytes_per_token"] == config["num_hidden_layers"] * per_layer
    assert (report["implementation"], report["fits_here"], report["notes"]) == ("native", True, [])
    assert inspect("--dtype", "half")["cache_bytes_per_token"] * 2 == report["cache_bytes_per_token"]
    assert inspect("--kv-cache-dtype", "fp8")["cache_bytes_per_token"] * 4 == report["cache_bytes_per_token"]


@pytest.mark.parametrize(
    "flags",
    [
        {"num_gpu_blocks_override": 3},
        {"max_model_len": 513},
        {"max_model_len": 100, "num_gpu_blocks_override": 3},
        {"kv_cache_memory_bytes": 5},
        {"kv_cache_memory_bytes": 8192, "kv_cache_dtype": "fp8"},
        {"block_size": 24},
        {"tensor_parallel_size": 7},
        {"pipeline_parallel_size": 3},
    ],
    ids=str,
)
def test_it_agrees_with_start_up(inspect, tiny, flags):
    report = inspect("--device=cpu", *(f"--{name}={value}" for name, value in flags.items()))
    try:
        worker = build_backend(EngineOptions(model=str(tiny), device="cpu", threads=1, **flags)).worker
    except SetupError as error:
        assert report["refusals"] == [str(error)]
    else:
        assert report["accepted"] and report["max_model_len"] == worker.max_model_len


def test_it_gives_every_reason_and_note(inspect):
    report = inspect("--nnodes", 2, "--uds", "s", "--max-n", 0, "--hf-overrides.model_type", "t5", "--swap-space", 4)
    causes = ["--nnodes", "--uds", "--max-n", "'t5'"]
    assert all(cause in reason for cause, reason in zip(causes, report["refusals"], strict=True))
    assert [note.split()[0] for note in report["notes"]] == ["--swap-space"]


def test_an_override_that_nothing_reads_is_told(inspect):
    report = inspect("--hf-overrides", '{"max_len": 9, "max_position_embeddings": 99}')
    assert report["notes"] == ["--hf-overrides sets max_len, which this architecture does not read"]
    assert report["max_model_len"] == 99


def test_the_sizes_of_a_pipeline_are_those_of_its_largest_rank(inspect, tiny):
    tensors = load_file(tiny / "model.safetensors")
    last = sum(each.nbytes for name, each in tensors.items() if "embed" not in name and ".0." not in name)
    report = inspect("-pp", 2)
    assert (report["ranks"], report["weight_bytes"]) == (2, last)
    assert report["cache_bytes_per_token"] * 2 == inspect()["cache_bytes_per_token"]


@pytest.mark.parametrize(
    ("family", "flags", "words"),
    [
        ("llama", "-pp 3", "2 layers make at most 2 stages"),
        ("gemma4_small", "-pp 2", "share a cache"),
        ("glm_moe_dsa", "-pp 2", "or an indexer"),
        ("llama", "-pp 2 --model-impl transformers", "does not support --pipeline-parallel-size"),
        ("bert", "-pp 2", "for decoders"),
        ("mixtral", "-tp 4 -ep --hf-overrides.num_local_experts 3", "one of this model's 3 experts"),
    ],
)
def test_layouts_that_cannot_work_are_refused_by_name(tokenwire, tmp_path, family, flags, words):
    if family == "bert":
        (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    else:
        tiny_model(family).config.save_pretrained(tmp_path)
    ran = tokenwire("inspect", tmp_path, *flags.split())
    assert ran.code == 2 and words in ran.out


def test_expert_parallelism_with_nothing_to_split_is_a_note(inspect):
    assert "one rank holds every expert" in inspect("-ep")["notes"][0]
    assert "this model has no experts" in inspect("-ep", "-tp", 2)["notes"][0]


def test_keys_that_nothing_reads_get_one_note(inspect, tmp_path):
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"trained_by": "me", "ep_size": 8, "top_p": 0.9}))
    assert inspect()["notes"] == ["config.json sets trained_by, ep_size, which this architecture does not read"]


def test_the_memory_of_recurrent_state_is_what_start_up_takes(tokenwire, inspect, tmp_path):
    assert inspect()["state_bytes_per_sequence"] == 0
    folder = tiny_checkpoint(tmp_path / "hybrid", "qwen3_next")
    report = json.loads(tokenwire("inspect", folder, "--json", "--device", "cpu", "--max-num-seqs", 4).out)
    runner = build_backend(EngineOptions(model=str(folder), device="cpu", threads=1, max_num_seqs=4)).worker.runner
    assert report["state_slots"] == runner.num_states
    assert report["state_slots"] * report["state_bytes_per_sequence"] == sum(each.nbytes for each in runner.caches[0])
    assert "for 68 slots" in tokenwire("inspect", folder, "--max-num-seqs", 4).out


def test_adapters_are_checked(inspect, tiny, tmp_path):
    tiny_adapter(tmp_path / "adapter", tiny)
    assert inspect("--lora-modules", f"a={tmp_path}/adapter")["accepted"]
    assert "names both" in inspect("--lora-modules", f"a={tmp_path}/adapter", "--served-model-name", "a")["refusals"][0]
    assert "there is no folder" in inspect("--lora-modules", f"a={tmp_path}/missing")["refusals"][0]


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("meta-llama--Meta-Llama-3.1-8B", 16), ("Qwen--Qwen3-32B-FP8", 34), ("Qwen--Qwen3-Coder-480B-A35B-Instruct", 960)],
)
def test_published_configs(tokenwire, name, gigabytes):
    report = json.loads(tokenwire("inspect", shared_data(f"configs/{name}"), "--json").out)
    assert report["weight_bytes"] == pytest.approx(gigabytes * 1e9, rel=0.05)


def test_what_this_machine_lacks_is_a_note_and_never_a_yes(inspect, tokenwire, tiny, monkeypatch):
    huge = ("--hf-overrides.vocab_size", 10**12)
    report = inspect(*huge)
    assert report["accepted"] and not report["fits_here"] and "the weights need" in report["notes"][0]
    assert "verdict:        not on this machine" in tokenwire("inspect", tiny, *huge).out
    assert "verdict:        yes" in tokenwire("inspect", tiny).out
    assert "would share the CPU" in inspect("-tp", 2, "--device", "cpu")["notes"][0]

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    report = inspect("--device", "cuda")
    assert (report["accepted"], report["fits_here"], report["dtype"]) == (True, False, "bfloat16")

    gpu = StandIn()
    gpu.kind = "cuda"
    monkeypatch.setattr(inspection, "open_device", lambda *_: gpu)
    monkeypatch.setattr(inspection, "gpu_count", lambda: 1)
    assert inspect("--kernels", "reference")["fits_here"]
    assert "needs more than the 1 visible GPUs" in inspect("-tp", 2, "--kernels", "reference")["notes"][0]


def test_replicas_and_the_flags_for_blocks_are_checked_as_by_serve(inspect):
    assert "starts 2 backends" in inspect("-dp", 2, "--device", "cpu")["notes"][0]
    report = inspect("--kv-offloading-size", 10**6)
    assert report["accepted"] and not report["fits_here"] and "--kv-offloading-size would take" in report["notes"][0]
    assert "at least 16" in inspect("--role", "decode", "--block-size", 8, "--device", "cpu")["refusals"][0]
    assert "--kv-events-config is not valid" in inspect("--kv-events-config", '{"hwm": 0}')["refusals"][0]
