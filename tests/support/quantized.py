"""Quantized copies of a float checkpoint, written by each format's own library.

Each writer returns its folder. `oracle_folder` of that is a float checkpoint with the library's dequantized weights.
"""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

WIDE = {"hidden_size": 128, "intermediate_size": 256}  # sizes that groups of 128 divide


def oracle_folder(folder):
    return Path(f"{folder}.float")


def compressed_checkpoint(folder, base, *schemes, ignore=("lm_head", r"re:.*\.gate$")):
    """A scheme is a preset's name, for every linear layer, or the fields of a `QuantizationScheme`."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    tensors = load_file(base / "model.safetensors")
    model = _modules_of(tensors)
    groups = [preset_name_to_scheme(each, ["Linear"]) if isinstance(each, str) else each for each in schemes]
    config = QuantizationConfig(config_groups={f"group_{i}": each for i, each in enumerate(groups)}, ignore=ignore)
    apply_quantization_config(model, config)
    quantized = {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
    rounded = {f"{name}.weight": _calibrate(module) for name, module in quantized.items()}
    _save(oracle_folder(folder), base, tensors | rounded)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    _save(folder, base, {name: each for name, each in tensors.items() if each.ndim != 2} | model.state_dict())
    compressor.update_config(folder)
    return folder


def auto_round_checkpoint(folder, base, format, **settings):
    """`format` is auto_gptq, auto_awq or auto_round. The oracle has the weights from before they are packed."""
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    rounder = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", amp=False, **settings)
    model, _ = rounder.quantize()
    rounded = {name: each.clone() for name, each in model.state_dict().items()}
    rounder.save_quantized(str(folder / "saved"), format=format)
    for path in next(folder.rglob("config.json")).parent.iterdir():
        path.rename(folder / path.name)
    # AutoRound may save what it leaves unquantized in float16, and a tied head a second time.
    saved = load_file(folder / "model.safetensors")
    names = {*load_file(base / "model.safetensors"), *saved.keys() & {"lm_head.weight"}}
    _save(oracle_folder(folder), base, {name: saved[name] if name in saved else rounded[name] for name in names})
    return folder


def restyle(folder, renames, change=lambda name, tensor: tensor, **config):
    """Gives a checkpoint another writer's tensor names and `quantization_config`, or none."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = change(name, tensor)
    save_file(tensors, folder / "model.safetensors")
    return set_quantization(folder, config or None)


def with_activation_order(folder, group_size):
    """compressed-tensors no longer writes it, so this shuffles the inputs of each 4-bit matrix, and of its oracle."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    tensors, floats = (load_file(each / "model.safetensors") for each in (folder, oracle_folder(folder)))
    generator = torch.Generator().manual_seed(0)
    for name, weight in floats.items():
        if f"{name}_packed" in tensors:
            order = torch.randperm(weight.shape[1], generator=generator)
            codes = unpack_from_int32(tensors[f"{name}_packed"], 4, weight.shape)[:, order]
            tensors |= {f"{name}_packed": pack_to_int32(codes, 4), f"{name}_g_idx": (order // group_size).int()}
            floats[name] = weight[:, order]
    save_file(tensors, folder / "model.safetensors")
    save_file(floats, oracle_folder(folder) / "model.safetensors")
    return folder


def as_modelopt(folder, **quantization):
    """From compressed-tensors. ModelOpt's global scale multiplies, and only hf_quant_config.json names the format."""
    renames = {"weight_packed": "weight", "weight_global_scale": "weight_scale_2", "input_global": "input"}
    restyle(folder, renames, lambda name, tensor: 1 / tensor.squeeze() if name.endswith("_2") else tensor)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"exclude_modules": ["lm_head"], **quantization}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    return folder


def set_quantization(folder, settings):
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _modules_of(tensors):
    """Only the matrices, under their names in the file, where each expert is a module of its own."""
    model = torch.nn.Module()
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            *parents, leaf, _ = name.split(".")
            owner = model
            for parent in parents:
                if not hasattr(owner, parent):
                    owner.add_module(parent, torch.nn.Module())
                owner = getattr(owner, parent)
            embeds = "embed" in leaf
            module = torch.nn.Embedding(*tensor.shape) if embeds else torch.nn.Linear(*tensor.T.shape, bias=False)
            module.weight = torch.nn.Parameter(tensor.clone(), requires_grad=False)
            owner.add_module(leaf, module)
    return model


@torch.no_grad()
def _calibrate(module):
    """Sets the scales from the weight's extremes, and returns the weight as the library rounds it."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, settings = module.weight, module.quantization_scheme.weights
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    rows, columns = {"tensor": weight.shape, "channel": (1, weight.shape[1])}.get(
        settings.strategy, settings.block_structure or (1, settings.group_size)
    )
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, overall)
    module.weight_scale.copy_(scale.view_as(module.weight_scale))
    module.weight_zero_point.copy_(zero_point.view_as(module.weight_zero_point))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(module, name):
            getattr(module, name).fill_(1)
    rounded = fake_quantize(padded.float(), module.weight_scale.float(), module.weight_zero_point, settings, overall)
    return rounded[: len(weight), : weight.shape[1]]


def _save(folder, base, tensors):
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
