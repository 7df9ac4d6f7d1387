"""The transformers fallback, against transformers' own loading and forward pass."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tests.support import shared_data
from tests.support.commands import tokenwire as tokenwire
from tests.support.engines import request, run
from tests.support.quantized import compressed_checkpoint, oracle_folder
from tests.support.stand_in import StandIn
from tests.support.tiny import EOS, VOCAB_SIZE, WINDOW, randomize, tiny_tokenizer
from tokenwire.errors import SetupError
from tokenwire_backend.build import build_backend
from tokenwire_backend.models import read_config
from tokenwire_backend.models.fallback.attention import InterfaceAttention
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.runtime.inspection import inspect_model
from tokenwire_backend.runtime.weight_update import start_staging

TOKENS = {"vocab_size": VOCAB_SIZE, "bos_token_id": None, "pad_token_id": None, "eos_token_id": EOS}
SIZES = TOKENS | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"num_key_value_heads": 2, "max_position_embeddings": 128}
EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 32}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
}
MODELS = {
    "olmo2": TEXT,
    "granite": TEXT | {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.2},
    "cohere": TEXT | {"use_qk_norm": True, "logit_scale": 0.5},  # a tied head, and norms of two dimensions
    "olmo3": TEXT | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    "vaultgemma": TEXT | {"head_dim": 16, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "olmoe": TEXT | EXPERTS | {"num_experts": 6},  # its experts are stored apart
    "granitemoe": TEXT | EXPERTS | {"num_local_experts": 6},  # in stacks, under other names
    "sarvam_moe": TEXT | {"head_dim": 16, "n_routed_experts": 8, "moe_intermediate_size": 32},  # with q, k and v fused
    "gpt_oss": TEXT | EXPERTS | {"num_local_experts": 4, "head_dim": 16, "sliding_window": WINDOW},  # sinks
    "gpt_neox": SIZES | {"hidden_size": 96},  # biases, and heads of 24
    "gpt2": TOKENS | {"n_embd": 64, "n_layer": 2, "n_head": 4},  # learned positions, and transposed weights
    "llava": {"text_config": TEXT | {"model_type": "olmo2"}, "vision_config": VISION},
}
PROMPTS = [
    [3 + (seed * 31 + index * index * 7) % 250 for index in range(size)] for seed, size in enumerate((37, 4, 21))
]


def auto_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    from transformers import CONFIG_MAPPING, AutoConfig

    @functools.cache
    def save(kind):
        if kind not in CONFIG_MAPPING:
            pytest.skip(f"this version of transformers has no {kind}")
        folder, config = (
            tmp_path_factory.mktemp(kind),
            AutoConfig.for_model(kind, **json.loads(json.dumps(MODELS[kind]))),
        )
        randomize(auto_class(config).from_config(config)).save_pretrained(folder)
        tiny_tokenizer(folder)
        return folder

    return save


def options_for(folder, **flags):
    small = {"threads": 1, "max_num_batched_tokens": 16, "max_model_len": 64, "num_gpu_blocks_override": 16}
    return EngineOptions(model=str(folder), **{"model_impl": "transformers", "device": "cpu"} | small | flags)


def generate(engine, prompts=PROMPTS):
    return run(engine, *(request(index, each, logprobs=0, ignore_eos=True) for index, each in enumerate(prompts)))


def oracle(folder):
    from transformers import AutoConfig

    loader = auto_class(AutoConfig.from_pretrained(folder))
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").requires_grad_(False)


def assert_agrees(results, folder, prompts=PROMPTS, atol=2e-4):
    model = oracle(folder)
    for prompt, result in zip(prompts, results, strict=True):
        logits = model(input_ids=torch.tensor([prompt + result.tokens])).logits[0, len(prompt) - 1 : -1]
        best = logits.log_softmax(-1).max(-1)
        assert result.tokens == best.indices.tolist() and result.end == "length"
        assert_close(torch.tensor([each.logprob for each in result.logprobs]), best.values, atol=atol, rtol=0)


def rewritten(source, folder, change=lambda tensors: tensors, **settings):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file(change(load_file(source / "model.safetensors")), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))
    return folder


@pytest.mark.parametrize("kind", MODELS)
def test_a_chunked_batch_agrees_with_transformers(saved, kind):
    options = options_for(saved(kind))
    assert_agrees(generate(build_backend(options).engine), saved(kind))
    stored = load_file(saved(kind) / "model.safetensors")
    text_bytes = sum(each.nbytes for name, each in stored.items() if not name.startswith(("vision", "multi_modal")))
    assert inspect_model(options).weight_bytes == pytest.approx(text_bytes, rel=0.1)  # packing pads small matrices


@pytest.mark.parametrize("kind", ["olmo3", "olmoe"])
def test_scheduling_changes_no_token(saved, kind):
    prompts = [*PROMPTS, PROMPTS[1] * 6]
    engine = build_backend(options_for(saved(kind), max_num_batched_tokens=64)).engine
    alone = [generate(engine, [prompt])[0] for prompt in prompts]
    again = generate(engine, prompts)
    assert again == alone and again[0].cached_tokens == 32

    tight = {"block_size": 2, "num_gpu_blocks_override": 23, "max_model_len": 46, "max_num_batched_tokens": 64}
    crowded = build_backend(options_for(saved(kind), **tight)).engine
    assert generate(crowded, prompts) == alone and crowded.stats.preemptions

    drafting = build_backend(options_for(saved(kind), speculative_model=str(saved(kind)))).engine
    assert generate(drafting, prompts) == alone and drafting.stats.accepted_tokens


@pytest.mark.parametrize("headless", [False, True])
def test_embeddings(saved, tmp_path, headless):
    folder, model = saved("olmo2"), oracle(saved("olmo2")).model
    if headless:
        model.save_pretrained(folder := tmp_path)
        tiny_tokenizer(folder)
    backend = build_backend(options_for(folder))
    [result] = run(backend.engine, request(0, PROMPTS[0], task="pool"))
    state = model(input_ids=torch.tensor(PROMPTS[:1])).last_hidden_state[0, -1]
    assert_close(torch.tensor(result.embedding), state / state.norm(), atol=1e-5, rtol=0)
    assert ("generate" in backend.worker.runner.model.tasks) != headless


@pytest.mark.parametrize("kind", ["granite", "olmoe"])
def test_a_quantized_checkpoint(saved, tmp_path, kind):
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
    folder = compressed_checkpoint(tmp_path / "q", saved(kind), scheme)
    backend = build_backend(options_for(folder, cpu_arithmetic="float32"))  # as the oracle multiplies
    assert backend.worker.runner.model.quantization == "compressed-tensors"
    assert_agrees(generate(backend.engine), oracle_folder(folder))


@pytest.mark.parametrize("flags", [{"quantization": "int8"}, {"dtype": "bfloat16"}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_narrower_types_stay_close(saved, flags):
    engine = build_backend(options_for(saved("granite"), **flags)).engine
    [result] = run(engine, request(0, PROMPTS[0], max_tokens=1, prompt_logprobs=0))
    token_ids = torch.tensor(PROMPTS[:1])
    expected = oracle(saved("granite"))(input_ids=token_ids).logits[0].log_softmax(-1)[:-1].gather(1, token_ids.T[1:])
    scored = torch.tensor([each.logprob for each in result.prompt_logprobs if each])
    assert 1e-5 < (scored - expected[:, 0]).abs().mean() < 0.05


def test_stacked_experts_in_fp8(saved, tmp_path):
    oracle(saved("olmoe")).save_pretrained(stacked := tmp_path / "stacked", save_original_format=False)
    tiny_tokenizer(stacked)
    codes, rounded = {}, {}
    for name, weight in load_file(stacked / "model.safetensors").items():
        if ".experts." in name:
            scales = weight.unflatten(2, (-1, 16)).unflatten(1, (-1, 16)).abs().amax((2, 4)) / 448
            spread = scales.repeat_interleave(16, 1).repeat_interleave(16, 2)
            codes |= {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            rounded[name] = codes[name].float() * spread
    assert len(rounded) == 4
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    folder = rewritten(stacked, tmp_path / "fp8", lambda tensors: tensors | codes, quantization_config=settings)
    expected = rewritten(stacked, tmp_path / "float", lambda tensors: tensors | rounded)
    assert_agrees(generate(build_backend(options_for(folder)).engine), expected)


def test_the_path_of_a_gpu_runs_without_graphs(saved):
    gpu = StandIn()
    gpu.kind = "cuda"
    backend = build_backend(options_for(saved("olmoe"), kernels="reference", dtype="float32", max_num_seqs=4), gpu)
    assert_agrees(generate(backend.engine), saved("olmoe"))
    assert not backend.worker.runner.graphs


def test_random_weights(saved):
    results = generate(build_backend(options_for(saved("olmoe"), load_format="dummy")).engine)
    assert [each.end for each in results] == ["length"] * len(PROMPTS)


def test_a_head_that_was_trained_apart_is_not_tied(saved, tmp_path):
    def with_head(tensors):
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}

    folder = rewritten(saved("cohere"), tmp_path, with_head)
    assert_agrees(generate(build_backend(options_for(folder)).engine), folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model.norm.weight": None}, "lack norm.weight"),
        ({"model.norm.weight": torch.ones(63)}, "model.norm.weight"),
        ({"model.norm.weight": torch.full((64,), torch.nan)}, "NaN"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(96)}, "up_proj.bias"),
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(96, 64)}, "layers.2"),
    ],
)
def test_weights_that_do_not_fit_are_refused(saved, tmp_path, changes, named):
    def change(tensors):
        return {name: each for name, each in (tensors | changes).items() if each is not None}

    with pytest.raises(SetupError, match=named):
        build_backend(options_for(rewritten(saved("olmo2"), tmp_path, change)))


def test_start_up_notices_wrong_attention(saved, monkeypatch):
    forward = InterfaceAttention.forward
    monkeypatch.setattr(InterfaceAttention, "forward", lambda self, step, q, k, v: forward(self, step, 2 * q, k, v))
    with pytest.raises(SetupError, match=r"Olmo2ForCausalLM .* own forward pass"):
        build_backend(options_for(saved("olmo2")))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "mamba"}, "layers|max_position"),
        ({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, "conv layers"),
        ({"model_type": "falcon", "alibi": True}, "ALiBi"),
        ({"model_type": "bloom"}, "ALiBi"),
        ({"model_type": "doge"}, "its own attention mask"),
        ({"model_type": "xglm"}, "AttentionInterface"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, "quantized"),
        ({"model_type": "bart"}, "encoder-decoder"),
        ({"model_type": "electra"}, "not causal"),
        ({"model_type": "roberta", "is_decoder": True, "pad_token_id": 1}, "their order"),  # it counts from 2
        ({"model_type": "llava"}, "no text_config"),
        ({"model_type": "vit"}, "not a decoder"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}, "no code from a checkpoint"),
        ({"model_type": "olmo2", "architectures": ["Olmo2ForSequenceClassification"]}, "is Olmo2ForCausalLM"),
        ({"model_type": "olmo2", "architectures": ["NovelForCausalLM"]}, "is Olmo2ForCausalLM"),
        ({"model_type": "olmo2", "hidden_size": "64"}, "hidden_size"),
        ({"model_type": "olmo2", "num_hidden_layers": 10**9}, "1024"),
        ({"model_type": "olmo2", "vocab_size": 10**12}, "the limit"),
    ],
    ids=lambda each: each["model_type"] if isinstance(each, dict) else "",
)
def test_a_model_that_would_be_wrong_is_refused_from_its_config(tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(TEXT | config))
    with pytest.raises(SetupError, match=f"model_type '{config['model_type']}'.*({reason})"):
        read_config(tmp_path, impl="transformers")


def test_no_code_from_a_checkpoint_runs(saved, tmp_path, caplog):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = rewritten(saved("olmo2"), tmp_path, auto_map=classes, attn_implementation="someone/kernel")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert_agrees(generate(build_backend(options_for(folder)).engine), saved("olmo2"))
    assert not (tmp_path / "ran").exists() and "is not run" in caplog.text


def test_longrope_stops_where_its_frequencies_would_change(saved):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    overrides = {"rope_parameters": rope | {"original_max_position_embeddings": 32}}
    report = inspect_model(options_for(saved("olmo2"), hf_overrides=overrides, max_model_len=None))
    assert report.max_model_len == 32 and "LongRoPE" in report.notes[1]


def test_the_flag_chooses_and_inspect_tells(saved, checkpoint, tokenwire):
    def inspect(folder, *flags):
        return json.loads(tokenwire("inspect", folder, "--json", *flags).out)

    report = inspect(saved("granite"))
    assert (report["implementation"], report["architecture"]) == ("transformers", "GraniteForCausalLM")
    assert "Promise 3 is not guaranteed" in report["notes"][0]
    assert inspect(checkpoint())["implementation"] == "native"
    assert inspect(checkpoint(), "--model-impl", "transformers")["implementation"] == "transformers"
    for name in ("native", "vllm"):
        assert "GraniteForCausalLM" in inspect(saved("granite"), "--model-impl", name)["refusals"][0]
    assert "terratorch" in inspect(checkpoint(), "--model-impl", "terratorch")["refusals"][0]
    for flags in (["--tensor-parallel-size", 2], ["--enable-lora"], ["--lora-modules", "a=b"], ["--deterministic"]):
        assert f"fallback, which does not support {flags[0]}" in inspect(saved("granite"), *flags)["refusals"][0]


def test_it_is_the_same_model_as_the_native_one_with_other_arithmetic(checkpoint):
    options = options_for(checkpoint())
    native, fallback = build_backend(options_for(checkpoint(), model_impl="native")), build_backend(options)
    assert native.digest == fallback.digest and native.worker.fingerprint != fallback.worker.fingerprint
    with pytest.raises(SetupError, match="fallback cannot be replaced"):
        start_staging(fallback.worker.runner, options.model, options).result()


@pytest.mark.parametrize(
    ("name", "gigabytes"), [("allenai--Olmo-3.1-32B-Instruct", 64), ("HuggingFaceTB--SmolVLM-256M-Instruct", 0.33)]
)
def test_published_configs(name, gigabytes):
    report = inspect_model(EngineOptions(model=str(shared_data(f"configs/{name}")), model_impl="transformers"))
    assert report.weight_bytes == pytest.approx(gigabytes * 1e9, rel=0.05)
