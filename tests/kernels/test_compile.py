"""The launches that serving makes compile for an A100, A10, L4, H100 and B200, and fit them. No GPU is needed."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.weight_cases import LAYOUTS

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]

SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}
KERNELS = {
    *(
        "_gather_rows",
        "_embed_quantized",
        "_normalize",
        "_sum_in_order",
        "_rope_and_cache",
        "_plan",
        "_attend",
        "_merge",
    ),
    *("_matmul", "_epilogue", "_shrink", "_add_slices", "_route", "_list_pairs", "_grouped_matmul", "_combine"),
    *("_adjust", "_mask", "_log_softmax", "_greedy_chunks", "_limits", "_noisy_chunks", "_pick"),
}
MIXER_KERNELS = {
    *("_norm_groups", "_multiply_add", "_rotate", "_causal_conv", "_recurrence", "_compress", "_stream_weights"),
    *("_cache_latents", "_attend_latents", "_merge_latents", "_score_positions", "_keep_best"),
}
# Each target compiles every matmul tile, and each card the other mixers. Head sizes and quantized layouts are shared
# out to save time, with the large head sizes on the smallest card.
# `python -m tests.support.gpu_compile compile ARCH DTYPE` compiles them all.
COMMON = ["matmul", "int8", "experts", "lora", "lora-experts", "cap", "rows", "sampling"]
MIXERS = ["latent", "mamba", "compressed"]
TARGETS = {
    (80, "bfloat16"): [*COMMON, "attention-128", "exact-attention-128", "fp8-block", "routing", *MIXERS],
    (86, "float16"): [*COMMON, "attention-80", "encoder", "bias", "attention-sinks", "awq", *MIXERS],
    (89, "bfloat16"): [
        *COMMON,
        "attention-256",
        "exact-attention-256",
        "int8-experts",
        "q5_k",
        "attention-fp8",
        "w8a8-channel",
        *MIXERS,
    ],
    (89, "float16"): [*COMMON, "attention-128", "exact-attention-96", "gptq-act-order", "attention-512"],
    (90, "bfloat16"): [
        *COMMON,
        "attention-96",
        "exact-attention-128",
        "mxfp4-experts",
        "fp8-latent",
        "delta-net",
        "w8a8-block",
        "w8a8-experts",
        "compressed",
    ],
    (90, "float16"): [*COMMON, "attention-64", "exact-attention-64", "nvfp4"],
    (100, "bfloat16"): [*COMMON, "attention-128", "w8a8-block", *MIXERS],
}
MATMULS = {"matmul", "int8", "experts", "lora-experts", "mxfp4-experts", "w8a8-block", "w8a8-channel", *LAYOUTS}
FP32 = (89, "float32")


def run(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.gpu_compile", *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(scope="module")
def compiled():
    jobs = TARGETS | {FP32: ["attention-128", "lora"]}
    with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
        return dict(zip(jobs, pool.map(lambda target: run("compile", *target, *jobs[target]), jobs), strict=True))


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_every_kernel_compiles_and_fits(compiled, target):
    has_mixers = any("latent" in case for case in TARGETS[target])
    expected = KERNELS | (MIXER_KERNELS if has_mixers else set())
    expected |= {"_quantize_rows" for case in TARGETS[target] if case.startswith("w8a8")}
    assert {kernel["name"] for kernel in compiled[target]} == expected
    for kernel in compiled[target]:
        assert kernel["shared"] <= SHARED_MEMORY[target[0]], kernel
        assert kernel["registers"] * kernel["warps"] * 32 <= 65536, kernel
        assert kernel["spilled"] <= 256, kernel  # bytes a thread


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_dots_use_tensor_cores_and_wide_pipelined_loads(compiled, target):
    in_16_bits = {"bfloat16": "f32.bf16.bf16|kind::f16", "float16": "f32.f16.f16"}[target[1]]
    for kernel in compiled[target]:
        kind = "f32.e4m3.e4m3|kind::f8" if kernel["case"].startswith("w8a8") else in_16_bits
        if kernel["name"] in ("_attend", "_matmul", "_grouped_matmul", "_shrink"):
            assert kernel["mma"] and all(re.search(kind, instruction) for instruction in kernel["mma"]), kernel
            assert kernel["wide_async_copies"], kernel
        if kernel["name"] in ("_attend_latents", "_score_positions"):
            assert kernel["mma"] and all(re.search(kind, instruction) for instruction in kernel["mma"]), kernel


@pytest.mark.parametrize(
    ("target", "case"),
    [(target, case) for target, cases in TARGETS.items() for case in cases if case in MATMULS],
    ids=str,
)
def test_every_tile_of_a_matmul_sums_with_the_same_instruction(compiled, target, case):
    tiles = [kernel for kernel in compiled[target] if kernel["case"] == case and kernel["mma"]]
    assert len(tiles) > 1
    ways = {(each.split(".")[0], "k16" in each, *tile["operand_widths"]) for tile in tiles for each in tile["mma"]}
    assert len(ways) == 1, ways


def test_deterministic_prefill_and_decode_are_one_compiled_kernel(compiled):
    for target, cases in TARGETS.items():
        for case in (case for case in cases if "attention" in case):
            found = [kernel for kernel in compiled[target] if (kernel["case"], kernel["name"]) == (case, "_attend")]
            assert len(found) == (1 if case.startswith("exact") or case == "attention-512" else 2)


def test_the_noise_uses_an_exact_logarithm(compiled):
    """The hardware's own is off by as much as the logarithm of a number near 1."""
    for target in TARGETS:
        assert [each["approximate_log"] for each in compiled[target] if each["name"] == "_noisy_chunks"] == [False]


def test_fp32_fits_and_is_not_cut_to_tf32(compiled):
    assert {"_attend", "_shrink", "_epilogue"} <= {kernel["name"] for kernel in compiled[FP32]}
    for kernel in compiled[FP32]:
        assert not kernel["mma"] and kernel["shared"] <= SHARED_MEMORY[89], kernel


def test_nothing_compiles_after_a_warm_up():
    [result] = run("variants", 90, "bfloat16")
    assert result["warmed"] >= len(KERNELS | MIXER_KERNELS)
    assert result["missed"] == []
