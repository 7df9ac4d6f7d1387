"""Where the arithmetic quantizes activations too, logprobs stay near those of the format library's own weights."""

import pytest
import torch

from tests.kernels.conftest import build
from tests.models.test_quantized import SCHEMES
from tests.support.gguf_files import gguf_checkpoint
from tests.support.quantized import (
    as_modelopt,
    auto_round_checkpoint,
    compressed_checkpoint,
    oracle_folder,
    with_activation_order,
)
from tests.support.stepping import Stepper, oracle_logits, oracle_model, some_tokens
from tests.support.tiny import tiny_checkpoint
from tokenwire_kernels.cpu import choice

TOKENS = some_tokens(48)
FP8_SCHEMES = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"]
IN_FP32 = [*FP8_SCHEMES, "MXFP8", "groups of 8"]  # on a CPU
GGUF_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q6_K", "MXFP4", "TQ2_0"]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("dense"), hidden_size=256, intermediate_size=256)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Each token takes every expert, since in a random model a tie between two decides much."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 2}
    return tiny_checkpoint(tmp_path_factory.mktemp("mixture"), "mixtral", **sizes)


@pytest.fixture(scope="module")
def integers():
    """As with `--cpu-arithmetic auto`."""
    kernels = choice.choose_kernels(2, False, pytest.fail)
    if not kernels.arithmetic.integer:
        pytest.skip("needs a processor with an integer dot unit")
    return kernels


def distance(logits, expected):
    """The mean over every position and every token of the vocabulary."""
    return float((logits.log_softmax(-1) - expected.log_softmax(-1)).abs().mean())


def assert_near(path, kernels, *, int8=False):
    expected = oracle_logits(oracle_model(path if int8 else oracle_folder(path), int8=int8), TOKENS)
    actual = Stepper(path, kernels, int8=int8).logits([TOKENS])[0]
    assert 1e-3 < distance(actual, expected) < 0.1  # any nearer, and no activation was quantized


@pytest.mark.parametrize("name", [name for name in SCHEMES if name not in IN_FP32])
def test_compressed_tensors(dense, tmp_path, integers, name):
    assert_near(compressed_checkpoint(tmp_path / "q", dense, SCHEMES[name]), integers)


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_gguf(dense, tmp_path, integers, kind):
    assert_near(gguf_checkpoint(tmp_path / "model.gguf", dense, kind), integers)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "settings"),
    [
        *(("auto_gptq", {"bits": bits, "sym": True, "group_size": 64}) for bits in (2, 3, 4, 8)),
        ("auto_awq", {"bits": 4, "sym": False, "group_size": 32}),
        ("auto_round", {"sym": True}),
    ],
)
def test_gptq_and_awq(dense, tmp_path, integers, format, settings):
    assert_near(auto_round_checkpoint(tmp_path / "q", dense, format, **settings), integers)


def test_modelopt(dense, tmp_path, integers):
    assert_near(as_modelopt(compressed_checkpoint(tmp_path / "q", dense, "NVFP4"), quant_algo="NVFP4"), integers)


def test_int8_made_at_load(dense, integers):
    assert_near(dense, integers, int8=True)


@pytest.mark.parametrize("name", ["W4A16", "MXFP4"])
def test_experts(mixture, tmp_path, integers, name):
    assert_near(compressed_checkpoint(tmp_path / "q", mixture, name), integers)


def test_activation_order(mixture, tmp_path, integers):
    assert_near(with_activation_order(compressed_checkpoint(tmp_path / "q", mixture, "W4A16"), 128), integers)


@pytest.mark.parametrize(
    ("name", "kernel_set"),
    [*((name, "reference") for name in FP8_SCHEMES), pytest.param("FP8_BLOCK", "triton", marks=pytest.mark.slow)],
)
def test_fp8_arithmetic_is_as_near_as_the_librarys_own_rounding_of_activations(dense, tmp_path, name, kernel_set):
    """With E4M3's three bits, that rounding alone moves this model by more than 0.1."""
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    folder, settings = compressed_checkpoint(tmp_path / "q", dense, name), preset_name_to_scheme("FP8_DYNAMIC", [])
    oracle = oracle_model(oracle_folder(folder))
    expected = oracle_logits(oracle, TOKENS)

    def round_inputs(module, inputs):
        scales = compute_dynamic_scales_and_zp(inputs[0], settings.input_activations, module)
        return fake_quantize(inputs[0], *scales, settings.input_activations)

    for module_name, module in oracle.named_modules():
        if module_name.endswith("_proj"):
            module.register_forward_pre_hook(round_inputs)
    kernels = build(kernel_set)
    if kernels.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")
    kernels.fp8_arithmetic = True
    dtype = torch.float16 if kernel_set == "triton" else torch.float32
    actual = Stepper(folder, kernels, dtype=dtype).step([(0, TOKENS)])
    assert distance(actual, expected) == pytest.approx(distance(oracle_logits(oracle, TOKENS), expected), rel=0.1)


@pytest.mark.slow
def test_a_texts_logprobs_on_real_weights(smol_folder, integers):
    """Real activations have outliers. The oracle is the same codes in fp32 arithmetic."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    texts = [tokenizer.encode(topics[name]).ids[:256] for name in ("exceptions", "types", "assignment", "import")]

    def logprobs(kernels):
        logits = Stepper(smol_folder, kernels, int8=True, length=256).step([(0, ids[:-1]) for ids in texts])
        return logits.log_softmax(-1)[range(len(logits)), [id for ids in texts for id in ids[1:]]]

    assert 1e-3 < float((logprobs(integers) - logprobs(build("reference"))).abs().mean()) < 0.1
