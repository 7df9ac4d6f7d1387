"""A decoder in pipeline stages, on real gloo processes, gives the very tokens and logprobs that it gives in one."""

import dataclasses
import pickle

import pytest

from tests.support.gguf_files import gguf_checkpoint
from tests.support.matrix import PROMPT
from tests.support.processes import Server, free_port
from tests.support.quantized import compressed_checkpoint
from tests.support.stage_cases import serve_case
from tests.support.stepping import assert_greedy, oracle_model
from tests.support.tiny import FAMILIES, tiny_adapter, tiny_checkpoint
from tokenwire_backend.options import EngineOptions

pytestmark = pytest.mark.slow

STAGES = 3
_DEEPER = {
    "nemotron_h": {"hybrid_override_pattern": "M*-"},  # one stage has no blocks, one no state, and one neither
    "deepseek_v4": {},
    "glm_moe_dsa": {"num_hidden_layers": 5, "indexer_types": ["full", "shared", "full", "full", "shared"]},
    "gemma4_small": {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3},
}
VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "tied, with an adapter's tables and biases": ("gpt2", {"lora": {"bias": "all", "modules_to_save": ["wte"]}}),
    "experts, lora, int8, fp8 cache": ("qwen3_moe", {"lora": {}, "quantization": "int8", "kv_cache_dtype": "fp8"}),
    "blocks that layers of two sizes share": ("gemma4_small", {"block_size": 16, "num_gpu_blocks_override": 6}),
    "windows beside recurrent state": ("deepseek_v4", {"block_size": 16, "num_gpu_blocks_override": 6}),
    "nvfp4": ("llama", {"stored": "NVFP4"}),
    "gguf": ("llama", {"stored": "gguf"}),
    "a draft model": ("llama", {"drafts": True}),
    "new weights": ("qwen3_next", {"updated": True}),
    "random weights": ("llama", {"load_format": "dummy"}),
}


def deep_checkpoint(folder, family, seed=0):
    config = FAMILIES[family]
    doubled = {"num_hidden_layers": 4} | ({"layer_types": config["layer_types"] * 2} if "layer_types" in config else {})
    return tiny_checkpoint(folder, family, seed, **{"n_layer": 3} if family == "gpt2" else _DEEPER.get(family, doubled))


def make_case(folder, family, *, lora=None, stored=None, drafts=False, updated=False, **flags):
    model = served = deep_checkpoint(folder / "model", family)
    if stored == "gguf":
        served = gguf_checkpoint(folder / "model.gguf", model, {"ffn_down": "BF16", "": "Q8_0"})
    elif stored:
        served = compressed_checkpoint(folder / "stored", model, stored)
    if lora is not None:
        flags["lora_modules"] = (f"tuned={tiny_adapter(folder / 'adapter', model, **lora)}",)
    settings = {"dtype": "bfloat16", "threads": 1, "block_size": 4, "max_model_len": 64, "max_num_seqs": 6}
    settings |= {"max_num_batched_tokens": 12, "num_gpu_blocks_override": 24, "num_speculative_tokens": 2}
    options = EngineOptions(str(served), speculative_model=str(model) if drafts else None, **settings | flags)
    return {"options": options, "new_weights": updated and str(deep_checkpoint(folder / "new", family, seed=1))}


def on_ranks(folder, cases, **layout):
    cases = {name: case | {"options": dataclasses.replace(case["options"], **layout)} for name, case in cases.items()}
    (folder / "cases.pickle").write_bytes(pickle.dumps(cases))
    size = layout.get("tensor_parallel_size", 1) * layout.get("pipeline_parallel_size", 1)
    launcher = Server("tests.support.torchrun", free_port(), 0, 1, size, "-m", "tests.support.stage_cases", folder)
    try:
        assert launcher.wait() == 0, launcher.logs()
    finally:
        launcher.stop()
    return pickle.loads((folder / "results.pickle").read_bytes())


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    made = {name: make_case(tmp_path_factory.mktemp("case"), kind, **more) for name, (kind, more) in VARIANTS.items()}
    flags = {"dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": 4, "num_speculative_tokens": 0}
    options = dataclasses.replace(
        made["tied, with an adapter's tables and biases"]["options"], lora_modules=(), **flags
    )
    return made | {"graphs": {"options": dataclasses.replace(options, block_size=16), "on_gpu": True}}


@pytest.fixture(scope="module")
def staged(cases, tmp_path_factory):
    return on_ranks(tmp_path_factory.mktemp("stages"), cases, pipeline_parallel_size=STAGES)


@pytest.mark.parametrize("name", VARIANTS)
def test_three_stages_equal_one_process(cases, staged, name):
    got, alone = staged[name], serve_case(**cases[name])
    assert got["results"] == alone["results"]
    assert {result.end for result in got["results"].values()} == {"stop", "length"}
    assert (got["digest"], got["fingerprint"]) == (alone["digest"], f"{alone['fingerprint']} pp=3")
    assert got["deepest"] == STAGES - 1  # between two steps of the engine
    assert got["prefix_cache_hits"] and got["partial_chunks"] and got["draft_tokens"]
    assert got["preemptions"] or got["shares"][0]["windows"][-1].size
    assert len({(share["windows"], share["num_states"]) for share in got["shares"]}) == 1


def test_each_rank_loads_only_its_stage(staged):
    last, middle, first = (share["modules"] for share in staged["llama"]["shares"])
    assert not (first & middle or first & last or middle & last)
    assert {"embed_tokens", "layers.0.mlp.up_proj"} < first and {"lm_head", "layers.3.mlp.up_proj"} < last
    assert ["wte" in share["modules"] for share in staged["gpt2"]["shares"]] == [True, False, True]  # it is tied


def test_each_stage_replays_its_graphs_on_the_stand_in_for_a_gpu(cases, staged):
    got, oracle = staged["graphs"], oracle_model(cases["graphs"]["options"].model)
    for id, length in enumerate((2, 11)):
        assert_greedy(oracle, PROMPT[:length], got["results"][id].tokens)
    assert all(share["graphs"] and share["replays"] >= 8 for share in got["shares"])


def test_stages_change_nothing_beside_tensor_and_expert_parallelism(cases, tmp_path):
    names = ["experts, lora, int8, fp8 cache", "new weights", "gpt_oss", "deepseek_v4"]
    chosen, layout = {name: cases[name] for name in names}, {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    one, two = (on_ranks(tmp_path, chosen, **layout, pipeline_parallel_size=stages) for stages in (1, 2))
    for name in names:
        assert two[name]["results"] == one[name]["results"], name
        assert one[name]["fingerprint"].endswith(" tp=2 ep") and two[name]["fingerprint"].endswith(" tp=2 pp=2 ep")
    assert [share["experts"] for share in two["gpt_oss"]["shares"]] == [{range(2)}, {range(2, 4)}] * 2
