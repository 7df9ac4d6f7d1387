"""Writes a tiny checkpoint as a GGUF file with the gguf package, laid out as llama.cpp's converter lays it out."""

import json
import math
import re
import shutil
from collections import defaultdict

import gguf
import numpy
import torch
from safetensors.torch import load_file, save_file

from tests.support.gguf_conversion import Conversion, head_dim
from tests.support.quantized import oracle_folder
from tokenwire._common.checkpoint import read_model_files

_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}


def gguf_checkpoint(path, base, types="F32", metadata=None, change=lambda tensors: tensors, **writer_settings):
    """`types` is every matrix's type, or a dict from a regular expression in its GGUF name to its type.

    `oracle_folder(path)` gets the checkpoint with the gguf package's dequantized weights. `change` may edit the dict
    of each tensor's bytes and type. A value of `...` in `metadata` removes a key. If `metadata` has
    `general.architecture` and that architecture's `block_count`, it is taken to hold all of its settings.
    """
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(base)
    metadata = dict(metadata or {})
    is_whole = f"{metadata.get('general.architecture')}.block_count" in metadata
    architecture = (
        metadata.pop("general.architecture") if is_whole else _ARCHITECTURES.get(config.model_type, config.model_type)
    )
    tensors, rounded = _convert_tensors(base, config, architecture, {"": types} if isinstance(types, str) else types)
    shutil.copytree(base, oracle_folder(path), dirs_exist_ok=True)
    save_file(rounded, oracle_folder(path) / "model.safetensors")

    writer = gguf.GGUFWriter(path, architecture, **writer_settings)
    settings = {} if is_whole else {f"{architecture}.{key}": value for key, value in _settings(config).items()}
    for key, value in (settings | _vocabulary(base, config) | metadata).items():
        if value is not None and value is not ...:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in change(tensors | _rope_tensors(config)).items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _convert_tensors(base, config, architecture, types):
    conversion, stacks, rounded = Conversion(config, architecture), defaultdict(list), {}
    tensors = load_file(base / "model.safetensors")
    for name in sorted(tensors, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(4), name)):
        if name.endswith("tid2eid"):
            rounded[name] = tensors.pop(name)
            [(stored, table)] = conversion.pieces(name, rounded[name]).items()
            stacks[stored, "I32", False].append(table.int().numpy())
            continue
        tensor = rounded[name] = tensors.pop(name).float()
        for stored, piece in conversion.pieces(name, conversion.values(name, tensor)).items():
            quantized = piece.ndim > 1 and not re.search(
                r"gate_inp|position|token_types|conv1d|_ape|ssm_(a|d|norm.weight)$|bias", stored
            )
            kind = next(kind for pattern, kind in types.items() if re.search(pattern, stored)) if quantized else "F32"
            data = _quantize(piece.contiguous().numpy().copy(), kind)
            stacks[stored, kind, bool(re.search(r"experts\.\d", name))].append(data)
            if kind != "F32":
                values = torch.tensor(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
                if piece is tensor:
                    tensor.copy_(values)
                else:
                    places = conversion.pieces(name, torch.arange(tensor.numel()).view(tensor.shape))[stored]
                    tensor.view(-1)[places] = values
    converted = {
        name: (numpy.stack(parts) if stacked else parts[0], kind) for (name, kind, stacked), parts in stacks.items()
    }
    return converted, rounded


def fuse(tensors, name, *parts):
    """Puts tensors of one type in one, as converters may."""
    kind = tensors[parts[0]][1]
    tensors[name] = numpy.concatenate([tensors.pop(part)[0] for part in parts], -2), kind


def _quantize(values, kind):
    """The gguf package cannot make K-quants, so those get random blocks of about the same spread."""
    known = gguf.GGMLQuantizationType[kind]
    if kind not in ("Q4_K", "Q6_K"):
        return gguf.quantize(values, known)
    shape = (*values.shape[:-1], values.shape[-1] // 256, gguf.GGML_QUANT_SIZES[known][1])
    blocks = numpy.random.default_rng(abs(int(values.flat[0] * 1e9))).integers(256, size=shape, dtype=numpy.uint8)
    halves = blocks.view(numpy.float16)
    if kind == "Q4_K":
        halves[..., :2] = values.std() / 250 * numpy.array([1, 7.5])
    else:
        halves[..., -1] = values.std() / 1400
    return blocks.reshape(*values.shape[:-1], -1)


def _settings(config):
    def get(name):
        return getattr(config, name, None)

    common = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": 4 * config.n_embd if config.model_type == "gpt2" else config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        return common | {"attention.layer_norm_epsilon": config.layer_norm_epsilon}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    scaled = rope["rope_type"] in ("linear", "yarn")
    return common | {
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim(config),
        "attention.value_length": head_dim(config),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": get("sliding_window"),
        "attn_logit_softcapping": get("attn_logit_softcapping"),
        "final_logit_softcapping": get("final_logit_softcapping"),
        "expert_count": get("num_local_experts"),
        "expert_used_count": get("num_experts_per_tok"),
        "expert_feed_forward_length": get("moe_intermediate_size"),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head_dim(config) * rope.get("partial_rotary_factor", 1)),
        "rope.scaling.type": rope["rope_type"] if scaled else None,
        "rope.scaling.factor": rope["factor"] if scaled else None,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
    }


def _rope_tensors(config):
    from transformers import ROPE_INIT_FUNCTIONS

    rope, factors = getattr(config, "rope_parameters", None) or {}, {}
    if rope.get("rope_type") == "llama3":
        size = head_dim(config)
        plain = torch.tensor([math.pow(rope["rope_theta"], -i / size) for i in range(0, size, 2)])
        factors = {"rope_freqs": (plain / ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0]).tolist()}
    elif config.model_type == "gemma4_text":
        count = config.per_layer_config[config.num_hidden_layers - 1].head_dim // 2
        turning = int(count * rope["full_attention"]["partial_rotary_factor"])
        factors = {"rope_freqs": [1.0] * turning + [1e30] * (count - turning)}
    elif rope.get("rope_type") == "longrope":
        factors = {"rope_factors_long": rope["long_factor"], "rope_factors_short": rope["short_factor"]}
    return {f"{name}.weight": (numpy.array(values, numpy.float32), "F32") for name, values in factors.items()}


def _vocabulary(base, config):
    tokenizer = json.loads((base / "tokenizer.json").read_text())
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    types = [3 if id < len(tokenizer["added_tokens"]) else 1 for id in range(len(tokens))]
    padding = range(len(tokens), config.vocab_size)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{id}]" for id in padding],
        "tokenizer.ggml.token_type": types + [5] * len(padding),
        "tokenizer.ggml.merges": [
            merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]
        ],
        "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.chat_template": read_model_files(base).chat_templates.get("default"),
    }
