"""Each quantized format gives the logits that transformers computes from its own library's dequantized weights."""

import functools
import json
import logging
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tests.support.quantized import (
    WIDE,
    as_modelopt,
    auto_round_checkpoint,
    compressed_checkpoint,
    oracle_folder,
    restyle,
    set_quantization,
    with_activation_order,
)
from tests.support.stepping import Stepper, oracle_logits, oracle_model, some_tokens
from tests.support.tiny import tiny_adapter, tiny_checkpoint
from tokenwire.errors import SetupError
from tokenwire_backend.build import build_backend
from tokenwire_backend.layers import PagedAttention
from tokenwire_backend.models import build_model, read_config
from tokenwire_backend.options import EngineOptions
from tokenwire_kernels.quantize import quantize_fp8

TOKENS = some_tokens(20)
K_PROJ = "model.layers.0.self_attn.k_proj"


def scheme(*targets, **weights):
    return {"targets": list(targets or ["Linear"]), "weights": weights}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    @functools.cache
    def make(family="llama"):
        sizes = {"gpt2": {"n_embd": 128}, "qwen3_moe": WIDE | {"moe_intermediate_size": 128}}.get(family, WIDE)
        return tiny_checkpoint(tmp_path_factory.mktemp(family), family, **sizes)

    return make


@pytest.fixture
def compress(wide, tmp_path):
    return lambda *schemes, family="llama", **more: compressed_checkpoint(
        tmp_path / "q", wide(family), *schemes, **more
    )


def logits(folder, *args, **settings):
    return Stepper(folder, *args, **settings).step([(0, TOKENS)])


def assert_agrees(folder, kernels=None, atol=2e-4):
    expected = oracle_logits(oracle_model(oracle_folder(folder)), TOKENS)
    assert_close(logits(folder, kernels), expected, atol=atol, rtol=0)


def assert_sized(folder, tolerance=0.05):
    """The size that the config predicts is near both the file's and what is loaded, also with random weights."""
    predicted = build_model(read_config(folder)).weight_bytes(torch.float32)
    assert predicted == pytest.approx((folder / "model.safetensors").stat().st_size, rel=tolerance)
    real, random = Stepper(folder), Stepper(folder, dummy=True)
    assert real.reserved == pytest.approx(predicted, rel=0.01)
    assert random.model.quantization == real.model.quantization
    assert 0.1 < random.step([(0, TOKENS)]).std() < 10


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


SCHEMES = {
    **{name: name for name in ("W8A8", "W8A16", "W4A16", "W4A16_ASYM", "W4A8", "W6A16", "W5A16")},
    **{name: name for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4", "MXFP8")},
    "8 bits, asymmetric": scheme(num_bits=8, group_size=32, symmetric=False),
    "4 bits by channel": scheme(num_bits=4, strategy="channel", symmetric=False),
    "4 bits by tensor": scheme(num_bits=4, strategy="tensor", symmetric=False),
    "groups of 8": scheme(num_bits=4, group_size=8),
}


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(compress, name):
    folder = compress(SCHEMES[name])
    assert_agrees(folder)
    assert_sized(folder, tolerance=0.16 if name == "groups of 8" else 0.06)


def test_narrow_codes_are_widened_with_a_note(compress, caplog):
    assert_agrees(compress(scheme(num_bits=3, group_size=32, symmetric=False)))
    assert "3-bit weights are held in 4 bits" in caplog.text


@pytest.mark.parametrize("family", ["qwen2", "phi3", "gemma3", "mixtral", "qwen3_moe"])
def test_families(compress, family, cpu_kernels):
    assert_agrees(compress("W4A16_ASYM", family=family), cpu_kernels)


def test_the_modules_of_one_matrix_may_differ_and_some_stay_floats(compress, kernels):
    fp8 = scheme("re:.*(v|up)_proj", num_bits=8, type="float", strategy="channel")
    folder = compress(
        scheme("re:.*([qo]|gate|down)_proj", "lm_head", "Embedding", num_bits=4, group_size=64), fp8, ignore=[K_PROJ]
    )
    assert_agrees(folder, kernels)
    assert_sized(folder, tolerance=0.06)


def test_experts_that_are_not_quantized_alike_become_floats(compress, caplog):
    assert_agrees(compress("W4A16", family="mixtral", ignore=["lm_head", r"re:.*\.gate$", r"re:.*experts\.2\.w1"]))
    assert "experts.*.w1 are not all quantized alike" in caplog.text


def test_activation_order(compress, kernels):
    assert_agrees(with_activation_order(compress(scheme(num_bits=4, group_size=32)), 32), kernels)


@pytest.mark.parametrize(
    ("preset", "scale", "settings"),
    [
        ("FP8_BLOCK", "weight_scale_inv", {"weight_block_size": [128, 128], "fmt": "e4m3"}),
        ("FP8", "weight_scale", {"activation_scheme": "static"}),
        ("FP8", "weight_scale_inv", {"weight_block_size": None}),
        ("FP8_DYNAMIC", "weight_scale", {"ignored_layers": ["lm_head"]}),
    ],
)
def test_fp8(compress, preset, scale, settings):
    folder = restyle(compress(preset, family="qwen3_moe"), {"weight_scale": scale}, quant_method="fp8", **settings)
    assert_agrees(folder)
    assert_sized(folder)
    if preset == "FP8_BLOCK":  # as transformers 5 saves experts
        tensors, prefix = load_file(folder / "model.safetensors"), "model.layers.1.mlp.experts"
        for stack, parts in (("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"])):
            for end in ("", "_scale_inv"):
                experts = [[tensors.pop(f"{prefix}.{i}.{part}.weight{end}") for part in parts] for i in range(6)]
                tensors[f"{prefix}.{stack}{end}"] = torch.stack([torch.cat(each) for each in experts])
        assert_agrees(rewrite(folder, lambda _: tensors))


def test_modelopt_mixed_by_layer(compress):
    from compressed_tensors.quantization import preset_name_to_scheme

    groups = preset_name_to_scheme("FP8", ["re:.*self_attn.*proj"]), preset_name_to_scheme("NVFP4", ["re:.*mlp.*proj"])
    layers = {f"model.layers.{i}.self_attn.{x}_proj": {"quant_algo": "FP8"} for i in (0, 1) for x in "qkvo"}
    layers |= {name: {"quant_algo": "NVFP4"} for name in ("model.layers.0.mlp", "model.layers.1.mlp.experts")}
    folder = as_modelopt(compress(*groups, family="qwen3_moe"), quant_algo="MIXED_PRECISION", quantized_layers=layers)
    assert_agrees(folder)
    assert_sized(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "format", "settings"),
    [
        ("qwen3_moe", "auto_gptq", {"bits": 4, "sym": True, "group_size": 128}),
        ("gpt2", "auto_gptq", {"bits": 4, "sym": False, "group_size": 32}),
        ("llama", "auto_gptq", {"bits": 8, "sym": True, "group_size": -1}),
        ("llama", "auto_gptq", {"bits": 3, "sym": True, "group_size": 64}),
        ("phi3", "auto_awq", {"bits": 4, "sym": False, "group_size": 32}),
        ("llama", "auto_round", {"sym": False, "layer_config": {"model.layers.0.mlp.up_proj": {"bits": 8}}}),
    ],
)
def test_gptq_and_awq(wide, tmp_path, family, format, settings):
    folder = auto_round_checkpoint(tmp_path / "q", wide(family), format, **settings)
    assert_agrees(folder)


def test_gpt_oss_in_mxfp4_agrees_with_transformers_on_the_weights_that_it_unpacks(tmp_path, cpu_kernels):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = tiny_checkpoint(tmp_path, "gpt_oss", intermediate_size=96)
    model, tensors = oracle_model(folder), load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            count, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), generator=generator).byte()
            scales = torch.randint(122, 126, blocks.shape[:-1], generator=generator).byte()
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    stepper, tokens = Stepper(folder, cpu_kernels), some_tokens(30)
    assert stepper.model.quantization == "mxfp4"
    assert_close(stepper.logits([tokens])[0], oracle_logits(model, tokens), atol=1e-3, rtol=0)


def test_deepseek_v4_loads_fp8_matrices_and_fp4_experts_as_deepseek_stores_them(checkpoint, tmp_path, cpu_kernels):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    base, generator = checkpoint("deepseek_v4"), torch.Generator().manual_seed(0)
    floats = load_file(base / "model.safetensors")
    stored = dict(floats)
    for name, weight in floats.items():
        if re.search(r"experts\.\d+\.w\d\.weight", name):
            codes = torch.randint(-128, 128, (len(weight), weight.shape[1] // 2), generator=generator).char()
            scales, values = (
                torch.full((len(weight), weight.shape[1] // 32), 2.0**-4),
                Fp8Dequantize(None)._unpack_fp4(codes),
            )
        elif re.search(r"(attn\.w\w+|indexer\.wq_b|shared_experts\.w\d)\.weight", name):
            codes = (16 * weight).to(torch.float8_e4m3fn)
            scales, values = torch.full([-(-size // 128) for size in weight.shape], 2.0**-4), codes.float()
        else:
            continue
        stored |= {name: codes, name.replace(".weight", ".scale"): scales.to(torch.float8_e8m0fnu)}
        floats[name] = values / 16
    for folder, tensors in (("floats", floats), ("stored", stored)):
        save_file(tensors, shutil.copytree(base, tmp_path / folder) / "model.safetensors")
    config = json.loads((base / "config.json").read_text()) | {"expert_dtype": "fp4"}
    config["quantization_config"] = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    (tmp_path / "stored" / "config.json").write_text(json.dumps(config))
    stepper, tokens = Stepper(tmp_path / "stored", cpu_kernels), some_tokens(30)
    assert stepper.reserved == stepper.model.weight_bytes(torch.float32)
    assert_close(
        stepper.logits([tokens])[0], oracle_logits(oracle_model(tmp_path / "floats"), tokens), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next", "nemotron_h"])
def test_matrices_that_are_reordered_or_cut_by_head_load_from_quantized_files(checkpoint, tmp_path, family):
    floats = ["lm_head", "re:.*gate$", "re:.*experts.*"]
    assert_agrees(compressed_checkpoint(tmp_path / "q", checkpoint(family), "FP8_DYNAMIC", ignore=floats))


def test_an_adapter_on_quantized_experts_is_peft_on_the_dequantized_weights(compress, tmp_path, kernels):
    folder = compress("NVFP4", family="mixtral")
    lora = tiny_adapter(tmp_path / "lora", oracle_folder(folder))
    ours = Stepper(folder, kernels, loras=[lora]).step([(0, TOKENS)], adapters=[0])
    assert_close(ours, oracle_logits(oracle_model(oracle_folder(folder), lora), TOKENS), atol=2e-4, rtol=0)


def test_fp8_at_load_rounds_the_layers_and_leaves_the_vocabulary(copy, checkpoint, kernels):
    def rounded(name, tensor):
        codes, scales = quantize_fp8(tensor)
        return codes.float() * scales if name.endswith("_proj.weight") else tensor

    expected = oracle_model(rewrite(copy(), lambda tensors: {name: rounded(name, t) for name, t in tensors.items()}))
    assert_close(logits(checkpoint(), kernels, quantization="fp8"), oracle_logits(expected, TOKENS), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale"])
def test_the_caches_scales_reach_attention(compress, name):
    scales = {f"model.layers.1.self_attn.{name.format(x)}": torch.tensor(s) for x, s in (("k", 0.25), ("v", 0.5))}
    layers = Stepper(rewrite(compress("FP8"), lambda tensors: tensors | scales)).model.find(PagedAttention)
    assert [(layer.params.k_scale, layer.params.v_scale) for layer in layers] == [(1, 1), (0.25, 0.5)]


@pytest.mark.parametrize("method", ["bitsandbytes", "awq", "fp8"])
def test_a_stale_config_over_float_weights_loads_with_a_line_in_the_log(copy, checkpoint, caplog, method):
    folder = copy(quantization_config={"quant_method": method})
    with caplog.at_level(logging.WARNING):
        assert torch.equal(logits(folder), logits(checkpoint()))
    assert "its weights are floats" in caplog.text
    assert Stepper(folder, int8=True).model.quantization == "int8"


def test_the_flag_must_match_and_then_changes_nothing(compress, checkpoint):
    def build(folder, flag=None):
        return build_backend(EngineOptions(model=str(folder), quantization=flag, threads=1, max_num_seqs=2))

    folder = as_modelopt(compress("FP8"), quant_algo="FP8")
    plain = build(folder)
    assert (build(folder, "modelopt").digest, plain.worker.runner.model.quantization) == (plain.digest, "modelopt")
    for flag in ("awq", "int8"):
        with pytest.raises(SetupError, match=f"--quantization {flag} does not match .* with modelopt"):
            build(folder, flag)
    with pytest.raises(SetupError, match=r"--quantization awq .* this one is not quantized"):
        build(checkpoint(), "awq")


@pytest.mark.parametrize(
    ("suffix", "tensor", "message"),
    [
        ("weight_scale", None, "lack layers.0.self_attn.k_proj.weight_scale, which its compressed-tensors config"),
        ("weight_packed", None, "lack layers.0.self_attn.k_proj.weight_packed"),
        ("weight_scale", torch.ones(64, 2), "has the shape [64, 2], but the model's sizes and"),
        ("weight_packed", torch.zeros(64, 16), "has the type F32, but its compressed-tensors config implies I32"),
        ("weight_g_idx", torch.full((128,), 9).int(), "k_proj, layers.0.self_attn.v_proj: group_index names a group"),
        ("pre_quant_scale", torch.ones(128), f"include {K_PROJ}.pre_quant_scale, which"),
        ("bias", torch.ones(64), f"include {K_PROJ}.bias, which"),
    ],
)
def test_a_wrong_tensor_is_named(compress, suffix, tensor, message):
    def change(tensors):
        return {name: each for name, each in (tensors | {f"{K_PROJ}.{suffix}": tensor}).items() if each is not None}

    with pytest.raises(SetupError, match=re.escape(message)):
        logits(rewrite(compress("W4A16"), change))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, 'quant_method to "bitsandbytes": the supported values are fp8'),
        ({"quant_method": "awq", "version": "gemv"}, 'version to "gemv"'),
        ({"quant_method": "gptq", "bits": 5}, "bits to 5"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, 'checkpoint_format to "marlin"'),
        ({"quant_method": "gptq", "dynamic": {"-:(": {}}}, "invalid regular expression"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        ({"quant_algo": "NVFP4_AWQ"}, 'quant_algo to "NVFP4_AWQ"'),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}, "sparse storage"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": scheme(type="float", num_bits=6)}}, "num_bits"),
    ],
)
def test_an_unknown_scheme_is_refused_from_the_config_alone(checkpoint, tmp_path, settings, message):
    shutil.copy(checkpoint() / "config.json", tmp_path)
    with pytest.raises(SetupError, match=re.escape(message)):
        read_config(set_quantization(tmp_path, settings))


def test_an_index_shows_a_stale_config_before_the_weights_are_downloaded(copy):
    folder = copy(quantization_config={"quant_method": "bitsandbytes"})
    index = {"weight_map": dict.fromkeys(load_file(folder / "model.safetensors"), "model-00001-of-00001.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "model.safetensors").unlink()
    assert not read_config(folder).quantization.layouts
