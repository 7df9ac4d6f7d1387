"""Every feature with every other: each cell has the very tokens and logprobs of its request run alone.

A cell's baseline has the same model, adapter, quantization and number of ranks.
"""

import dataclasses
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support.gguf_files import gguf_checkpoint
from tests.support.matrix import FEATURES, MODES, run_matrix
from tests.support.quantized import compressed_checkpoint
from tests.support.tiny import FAMILIES, tiny_adapter, tiny_checkpoint

VARIANTS = {
    "base": {},
    "lora": {"lora": True},
    "int8": {"quantization": "int8"},
    "two_ranks_lora_int8": {"tensor_parallel_size": 2, "lora": True, "quantization": "int8"},
    **{family: {"family": family} for family in FAMILIES if family != "llama"},
    "fp8_cache": {"kv_cache_dtype": "fp8"},
    "experts_lora_int8": {"family": "qwen3_moe", "lora": True, "quantization": "int8"},
    "experts_lora_nvfp4": {"family": "qwen3_moe", "lora": True, "stored": "NVFP4"},
    "hybrid_two_ranks_lora_int8": {
        "family": "qwen3_next",
        "tensor_parallel_size": 2,
        "lora": True,
        "quantization": "int8",
    },
    "latent_lora_int8_fp8_cache": {
        "family": "deepseek_v32",
        "lora": True,
        "quantization": "int8",
        "kv_cache_dtype": "fp8",
    },
    "gguf_two_ranks_lora": {"tensor_parallel_size": 2, "lora": True, "stored": "gguf"},
}
QUICK = {"base"}


def stored_as(format, model, folder):
    if format == "gguf":  # the MLP's 112 inputs are no whole number of blocks
        return gguf_checkpoint(folder / "model.gguf", model, {"ffn_down": "BF16", "attn_v": "Q8_0", "": "Q5_1"})
    return (
        compressed_checkpoint(folder / "model", model, format, ignore=["re:.*0.mlp", "re:.*gate$"]) if format else model
    )


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in VARIANTS]
)
def matrix(request, tmp_path_factory):
    settings = {"dtype": "bfloat16", **VARIANTS[request.param]}
    model = tiny_checkpoint(tmp_path_factory.mktemp("model"), settings.pop("family", "llama"))
    settings["model"] = str(stored_as(settings.pop("stored", None), model, tmp_path_factory.mktemp("stored")))
    name = "tuned" if settings.pop("lora", False) else ""
    settings["lora_modules"] = (f"tuned={tiny_adapter(tmp_path_factory.mktemp('adapter'), model)}",) if name else ()
    ranks = settings.get("tensor_parallel_size", 1)

    def call(*arguments):
        if ranks == 1:
            return run_matrix(*arguments)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # a process joins one group
            return process.submit(run_matrix, *arguments).result()

    baselines, cells = call(settings, name, 1)
    cells |= call(settings, name, 3, baselines)[1]
    assert {counters["ranks"] for _, counters in cells.values()} == {ranks}
    return baselines, cells


def test_each_feature_changes_the_output(matrix):
    baselines, _ = matrix
    plain = baselines["cache_salt"].tokens
    unchanged = {name for name, result in baselines.items() if result.tokens == plain}
    assert unchanged == {"prompt_logprobs", "priority", "cache_salt"}
    assert all(result.end in ("stop", "length") for result in baselines.values())


@pytest.mark.parametrize("mode_name", MODES)
def test_every_cell_equals_its_baseline(matrix, mode_name):
    baselines, cells = matrix
    for feature in FEATURES:
        result, counters = cells[feature, mode_name]
        baseline, skipped = baselines[feature], counters["skipped"]
        expected = dataclasses.replace(baseline, tokens=baseline.tokens[skipped:], logprobs=baseline.logprobs[skipped:])
        assert result == expected, feature
        assert acted(MODES[mode_name], feature, result, counters), (feature, counters)


def acted(mode, feature, result, counters):
    generates = feature != "embedding"
    evidence = [counters["threads"] == mode.threads]
    if mode.steps > 1 and generates:
        evidence.append(result.messages < len(result.tokens))
    if mode.proposer and generates:
        evidence.append(counters["own_accepted"] > 0)
    if mode.warm:  # prompt logprobs need every position computed
        evidence.append(result.cached_tokens == 0 if feature == "prompt_logprobs" else result.cached_tokens > 0)
    if mode.max_tokens < 20:
        evidence.append(counters["partial_chunks"] > 0)
    if mode.blocks < 20 and generates:
        evidence.append(counters["preempted"] > 0)
    if mode.joins:
        evidence.append(counters["company"] > 0)
    if mode.overlap and generates and not (mode.proposer and counters["recurrent"]):  # that waits for its drafts
        evidence.append(counters["unknown"] > 0)
    if mode.resumes and generates:
        evidence.append(counters["skipped"] > 0)
    return all(evidence)
