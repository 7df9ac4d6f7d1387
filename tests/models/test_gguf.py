"""A GGUF file gives the logits that transformers computes from the gguf package's dequantized weights."""

import functools
import re
import struct

import gguf
import numpy
import pytest
import torch
from torch.testing import assert_close

from tests.support.commands import read_lines, write_lines
from tests.support.commands import tokenwire as tokenwire
from tests.support.engines import request, run
from tests.support.gguf_files import fuse, gguf_checkpoint
from tests.support.quantized import oracle_folder
from tests.support.stepping import Stepper, assert_greedy, oracle_logits, oracle_model, some_tokens
from tests.support.tiny import VOCAB_SIZE, tiny_adapter, tiny_checkpoint
from tokenwire._common.checkpoint import locate
from tokenwire.errors import SetupError
from tokenwire_backend.build import build_backend
from tokenwire_backend.models import read_pooling
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.runtime.inspection import inspect_model
from tokenwire_backend.weights.formats.ggml_blocks import GgmlLayout, is_readable

TOKENS = some_tokens(40)
BLOCK_TYPES = [kind for kind, (size, _) in gguf.GGML_QUANT_SIZES.items() if size > 1 and is_readable(kind.name)]
Q4_K_M = {"attn_v|ffn_down|^output": "Q6_K", "": "Q4_K"}

_NO_WINDOW = {"use_sliding_window": False}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_LONG = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
# A GGUF file cannot say everything that a config can, so these have the settings of the published models.
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 128}),
    "llama 3": ("llama", {"rope_scaling": {"rope_type": "llama3", **_LLAMA3}, "tie_word_embeddings": True}),
    "mistral": ("mistral", {}),
    "mixtral": ("mixtral", {}),
    "qwen2": ("qwen2", _NO_WINDOW | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    "qwen3": ("qwen3", _NO_WINDOW),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": []}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 32}),
    "gemma3": (
        "gemma3",
        {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "layer_types": None, "rope_parameters": _GEMMA3_ROPE},
    ),
    "phi3": (
        "phi3",
        {
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 32,
            "rope_scaling": {"rope_type": "longrope", **_LONG},
        },
    ),
    "gpt2": ("gpt2", {}),
    "wide": ("mixtral", {"hidden_size": 256, "intermediate_size": 256, "vocab_size": VOCAB_SIZE + 4}),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def make(name):
        family, settings = MODELS[name]
        sizes = {} if family == "gpt2" else {"intermediate_size": 96}  # a multiple of a block
        return tiny_checkpoint(tmp_path_factory.mktemp(family), family, **sizes | settings)

    return make


@pytest.fixture
def write(base, tmp_path):
    return lambda name="llama", *args, **more: gguf_checkpoint(tmp_path / "model.gguf", base(name), *args, **more)


def logits(path, *args):
    return Stepper(locate(str(path)), *args).step([(0, TOKENS)])


def expected(path, adapter=None):
    return oracle_logits(oracle_model(oracle_folder(path), adapter), TOKENS)


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_each_type_is_read_as_the_gguf_package_reads_it(kind):
    layout = GgmlLayout(kind.name)
    shape = layout.tensors(40, 512)["blocks"].shape
    blocks = torch.randint(256, shape, dtype=torch.uint8, generator=torch.manual_seed(0))
    wanted = torch.from_numpy(gguf.dequantize(blocks.flatten(1).numpy(), kind))
    usable = wanted.isfinite().all(1)  # a random scale may be NaN
    values, wanted = layout.read({"blocks": blocks}, 512, slice(None)).dequantize()[usable], wanted[usable]
    assert len(wanted) >= 4
    if "int8" in (layout.note or ""):
        assert ((values - wanted).abs() <= wanted.abs().amax(1, keepdim=True) / 250).all()
    else:
        assert torch.equal(values, wanted)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "wide"])
def test_families(write, name, cpu_kernels):
    path = write(name, {"attn_k": "Q5_1", "attn_v": "BF16", "ffn_up": "Q4_0", "attn_output": "F16", "": "Q8_0"})
    assert_close(logits(path, cpu_kernels), expected(path), atol=2e-4, rtol=0)


def test_transformers_reads_the_test_files_alike(write):
    from transformers import AutoModelForCausalLM

    path = write("llama 3", "F32", change=lambda tensors: {k: v for k, v in tensors.items() if "rope" not in k})
    model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    assert_close(logits(path), oracle_logits(model, TOKENS), atol=2e-4, rtol=0)


def test_k_quants_with_experts_and_an_adapter(write, tmp_path, kernels):
    path = write("wide", Q4_K_M)
    lora = tiny_adapter(tmp_path / "lora", oracle_folder(path))
    ours = Stepper(path, kernels, loras=[lora]).step([(0, TOKENS)], adapters=[0])
    assert_close(ours, expected(path, lora), atol=2e-4, rtol=0)


def test_tensors_may_be_fused_or_experts_stored_apart(write):
    def regroup(tensors):
        fuse(tensors, "blk.0.attn_qkv.weight", *(f"blk.0.attn_{x}.weight" for x in "qkv"))
        fuse(tensors, "blk.0.ffn_gate_up_exps.weight", "blk.0.ffn_gate_exps.weight", "blk.0.ffn_up_exps.weight")
        stack, kind = tensors.pop("blk.1.ffn_down_exps.weight")
        return tensors | {f"blk.1.ffn_down.{index}.weight": (each, kind) for index, each in enumerate(stack)}

    path = write("mixtral", "Q8_0", change=regroup)
    assert_close(logits(path), expected(path), atol=2e-4, rtol=0)


def test_a_split_model_is_served_from_any_part_and_sized_from_its_headers(write, caplog):
    path = write("wide", {"attn_q": "TQ2_0"} | Q4_K_M, split_max_tensors=8)
    parts = sorted(path.parent.glob("*.gguf"))
    options = EngineOptions(model=str(parts[1]), dtype="float32", quantization="gguf", threads=1, max_num_seqs=2)
    backend = build_backend(options)
    assert (len(parts), backend.engine.input_processor.vocab_size) == (3, VOCAB_SIZE)
    assert "TQ2_0 weights are converted to int8" in caplog.text
    assert inspect_model(options).weight_bytes == pytest.approx(sum(part.stat().st_size for part in parts), rel=0.1)

    parts[2].unlink()
    with pytest.raises(SetupError, match=f"lacks {parts[2].name}"):
        locate(str(parts[0]))


def test_a_float_file_generates_and_can_be_quantized_as_it_loads(write):
    path = write("llama", "F16")
    settings = {"model": str(path), "dtype": "float32", "threads": 1, "max_num_seqs": 2}
    backend, int8 = (build_backend(EngineOptions(**settings, quantization=flag)) for flag in (None, "int8"))
    [result] = run(backend.engine, request("a", TOKENS))
    assert_greedy(oracle_model(oracle_folder(path)), TOKENS, result.tokens)
    assert int8.worker.runner.model.quantization == "int8" and int8.digest != backend.digest


@pytest.mark.slow
def test_the_commands_take_a_file(write, tokenwire, tmp_path):
    from transformers import AutoTokenizer

    path, output = write("llama", "Q8_0"), tmp_path / "out.jsonl"
    messages = [{"role": "user", "content": "Is the sea wet?"}]
    prompt = AutoTokenizer.from_pretrained(oracle_folder(path)).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert "Is the sea wet?" in tokenwire("template", "render", path, "--raw", "--message", "Is the sea wet?").out

    rows = write_lines(tmp_path / "rows.jsonl", [{"messages": messages}])
    flags = ["--return-token-ids", "--temperature", 0, "--max-tokens", 6, "--dtype", "float32", "--threads", 1]
    ran = tokenwire("batch", rows, "--output", output, "--model", path, *flags)
    assert ran.code == 0, ran.err
    [line] = read_lines(output)
    assert_greedy(oracle_model(oracle_folder(path)), prompt["input_ids"], line["outputs"][0]["token_ids"])


def test_pooling_follows_the_file(write):
    assert read_pooling(write(metadata={"llama.pooling_type": 1})).mode == "mean"
    assert read_pooling(write(metadata={"llama.pooling_type": 2})).mode == "cls"
    with pytest.raises(SetupError, match="pooling_type to 4"):
        read_pooling(write(metadata={"llama.pooling_type": 4}))


def test_a_setting_that_is_not_applied_is_logged(write, caplog):
    logits(write(metadata={"llama.novelty": 2}))
    assert "'llama.novelty', which is not applied" in caplog.text


_K, _ONES = "blk.1.attn_k.weight", (numpy.ones((32, 64), numpy.float32), "F32")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"change": lambda t: {k: v for k, v in t.items() if k != _K}}, f"lacks {_K}"),
        ({"change": lambda t: t | {_K: (_ONES[0][:16], "F32")}}, "shape [16, 64], but the metadata implies [32, 64]"),
        ({"change": lambda t: t | {_K: (_ONES[0].astype(numpy.int32), "I32")}}, "has the type I32"),
        ({"change": lambda t: t | {"blk.0.attn_gate.weight": _ONES}}, "includes blk.0.attn_gate.weight"),
        ({"metadata": {"llama.block_count": 2**30}}, "llama.block_count to 1073741824: the file has only"),
        ({"metadata": {"llama.feed_forward_length": 2**30}}, "but the metadata implies [1073741824, 64]"),
        ({"metadata": {"llama.embedding_length": ...}}, "lacks llama.embedding_length"),
        ({"metadata": {"llama.attention.head_count": [4, 4]}}, "head_count to [4, 4]"),
        ({"metadata": {"general.architecture": "mamba"}}, "general.architecture to 'mamba'"),
        ({"metadata": {"general.type": "adapter"}}, "general.type to 'adapter'"),
        ({"metadata": {"split.count": 2}}, "must keep their names"),
    ],
)
def test_a_wrong_tensor_or_setting_is_named(write, settings, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        logits(write(**settings))


def test_sizing_does_not_believe_a_wrong_width(write):
    path = write("llama", "Q8_0", metadata={"llama.feed_forward_length": 2**30})
    with pytest.raises(SetupError, match=r"blk\.0\.ffn_down\.weight .* has 128 inputs"):
        inspect_model(EngineOptions(model=str(path)))


def test_a_damaged_file_is_refused_before_its_counts_are_believed(write):
    path = write()
    whole = path.read_bytes()
    count = whole.index(b"tokenizer.ggml.tokens") + len(b"tokenizer.ggml.tokens") + 8
    for content, message in [
        (b"", "not a GGUF file"),
        (whole[:-100], r"\.weight ends at byte \d+ .* cut short"),
        (whole[: count + 100], "at 'tokenizer.ggml.tokens': it runs past the file's end"),
        (whole[:count] + struct.pack("<Q", 2**60) + whole[count + 8 :], "it counts 1152921504606846976 items"),
        (whole[:4] + struct.pack(">I", 3) + whole[8:], "only little-endian"),
    ]:
        path.write_bytes(content)
        with pytest.raises(SetupError, match=message):
            logits(path)
