"""transformers' vision tower and projector, without the language model that they belong to."""

import contextlib
import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenwire.errors import SetupError
from tokenwire_backend.weights.safetensors_files import FLOATS, SafetensorsFiles, weight_files
from tokenwire_backend.weights.specs import without_prefix

_TEXT_MODELS = ("language_model", "text_model")


class VisionTower:
    def __init__(self, config: Any, folder: Path | None, dtype: torch.dtype, device: torch.device) -> None:
        """`config` is transformers' own. With no `folder`, the weights are random."""
        self._dtype, self._device = dtype, device
        self._module = _without_text_model(config, dtype, initialized=folder is None)
        if folder is not None:
            self._read_weights(folder)
        self._module.to(device).eval()

    @torch.inference_mode()
    def encode(self, tensors: dict[str, Tensor]) -> Tensor:
        """As `EncodedImage.states`."""
        inputs = {
            name: each.to(self._device, self._dtype if each.is_floating_point() else None)
            for name, each in tensors.items()
        }
        output = self._module.get_image_features(**inputs, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        rows = (
            torch.cat([part.reshape(-1, part.shape[-1]) for part in layer])
            if isinstance(layer, list | tuple)
            else layer.flatten(0, -2)
            for layer in layers
        )
        return torch.cat(list(rows), 1).cpu()

    def _read_weights(self, folder: Path) -> None:
        files = SafetensorsFiles(weight_files(folder), _plain_name)
        with files.reading() as read, torch.no_grad():
            for name, tensor in self._module.state_dict().items():
                stored = files.tensors.get(_plain_name(name))
                if stored is None or stored.dtype not in FLOATS or stored.shape != tensor.shape:
                    problem = "lacks" if stored is None else "has a quantized or wrongly shaped"
                    raise SetupError(f"{folder} {problem} {name} of its vision tower")
                tensor.copy_(read(_plain_name(name), ()))


def _without_text_model(config: Any, dtype: torch.dtype, *, initialized: bool) -> Any:
    from transformers import AutoModel, initialization

    config = copy.deepcopy(config)
    text = config.text_config
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None  # so that building it costs nothing
    with (
        torch.random.fork_rng(devices=[]),
        contextlib.nullcontext() if initialized else initialization.no_init_weights(),
    ):
        torch.default_generator.manual_seed(0)
        module = AutoModel.from_config(config, dtype=dtype, attn_implementation="sdpa", trust_remote_code=False)
    for name in _TEXT_MODELS:
        if hasattr(module, name):
            delattr(module, name)
    return module


def _plain_name(name: str) -> str:
    """Older checkpoints have one more level inside the tower."""
    return without_prefix(name).replace("vision_tower.vision_model.", "vision_tower.")
