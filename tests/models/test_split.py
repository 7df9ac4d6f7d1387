"""A decoder split over real gloo processes computes what transformers and peft compute."""

import json

import pytest
import torch
from torch.testing import assert_close

from tests.support.gguf_files import gguf_checkpoint
from tests.support.processes import Server, free_port
from tests.support.quantized import compressed_checkpoint, oracle_folder
from tests.support.split_cases import MESSAGES, REPLAYED, TOKENS
from tests.support.stepping import oracle_logits, oracle_model
from tests.support.tiny import FAMILIES, tiny_adapter, tiny_checkpoint, tiny_model

pytestmark = pytest.mark.slow

CASES = [
    *FAMILIES,
    "uneven",
    "stacked experts",
    "llama + lora",
    "phi3 + lora",
    "gpt2 + lora",
    "gpt2 + lora + tables and biases",
    "mixtral + lora",
    "deepseek_v32 + lora",
    "qwen3_next + lora",
    "qwen3_moe + int8",
    "qwen3_moe + lora + int8",
    "llama + lora + int8",
    "w4a16 + lora",
    "fp8 blocks",
    "gguf",
    *(f"{name} + ep" for name in ("mixtral", "deepseek_v4", "nemotron_h", "gpt_oss", "gemma4", "llama4")),
    *(f"{name} + ep" for name in ("stacked experts", "qwen3_moe + lora", "w4a16 + lora", "fp8 blocks", "gguf")),
]


@pytest.fixture(scope="module")
def cases(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    folders = {family: checkpoint(family) for family in FAMILIES}
    odd_sizes = {"vocab_size": 301, "intermediate_size": 101, "attention_bias": True, "mlp_bias": True}
    folders["uneven"] = tiny_checkpoint(folder / "uneven", **odd_sizes)
    folders["stacked experts"] = folder / "stacked"
    tiny_model("mixtral").save_pretrained(folder / "stacked", save_original_format=False)
    # The ranks' shares start and end inside groups and blocks, and each pads its share of a quantized vocabulary.
    wide = tiny_checkpoint(folder / "wide", "mixtral", hidden_size=256, intermediate_size=256)
    quantized = {
        "w4a16": compressed_checkpoint(folder / "w4a16", wide, "W4A16_ASYM", ignore=[]),
        "fp8 blocks": compressed_checkpoint(folder / "fp8", wide, "FP8_BLOCK"),
        "gguf": gguf_checkpoint(folder / "model.gguf", wide, {"attn_v|ffn_down|^output": "Q6_K", "": "Q4_K"}),
    }
    folders |= {name: oracle_folder(path) for name, path in quantized.items()}

    def case(name):
        family, *extras = name.split(" + ")
        settings = {"bias": "all", "modules_to_save": ["wte", "lm_head"]} if "tables and biases" in extras else {}
        loras = [str(tiny_adapter(folder / name, folders[family], **settings))] if "lora" in extras else []
        return {
            "folder": str(quantized.get(family, folders[family])),
            "oracle": str(folders[family]),
            "loras": loras,
            "int8": "int8" in extras,
            "whole_experts": "ep" in extras,
        }

    cases = {name: case(name) for name in CASES}
    (folder / "cases.json").write_text(json.dumps(cases))
    return folder, cases


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request, cases):
    """Each rank's results."""
    size, folder = request.param, cases[0]
    program = ["-m", "tests.support.split_cases", folder]
    launcher = Server("tests.support.torchrun", free_port(), 0, 1, size, *program, env={"TRITON_INTERPRET": "1"})
    try:
        assert launcher.wait() == 0, launcher.logs()
    finally:
        launcher.stop()
    return [torch.load(folder / f"{size}-{rank}.pt") for rank in range(size)]


@pytest.mark.parametrize("name", CASES)
def test_a_split_model_agrees_with_the_oracle(ranks, cases, name):
    case = cases[1][name]
    model = oracle_model(case["oracle"], *case["loras"], int8=case["int8"], ranks=len(ranks))
    assert_close(ranks[0][name]["alone"], oracle_logits(model, TOKENS), atol=2e-4, rtol=0)


def test_a_split_model_is_batch_invariant(ranks, cases):
    for name in cases[1]:
        result = ranks[0][name]
        assert torch.equal(result["in a crowd"], result["alone"]), name
        assert torch.equal(result["last row"], result["alone"][-1:]), name


@pytest.mark.parametrize("name", REPLAYED)
def test_a_captured_step_replays_with_its_collectives_on_triton(ranks, name):
    assert_close(ranks[0]["replayed"][name], ranks[0][name]["alone"][:2], atol=2e-4, rtol=0)


def test_two_key_value_heads_are_split_over_two_ranks_and_replicated_over_four(ranks):
    assert [rank["llama"]["kv heads"] for rank in ranks] == [{1}] * len(ranks)


def test_ranks_hear_the_driver_and_agree(ranks):
    for rank in ranks:
        assert rank["minimum"] == 101 - len(ranks)
        assert rank["broadcast"].tolist() == [7]
    assert [rank["messages"] for rank in ranks[1:]] == [MESSAGES] * (len(ranks) - 1)
