"""Between the engine's files and the objects that a training script holds: tensors and a tokenizer."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from tokenwire._common.checkpoint import locate, read_config_json
from tokenwire._common.model_files import ModelFiles
from tokenwire_backend.options import EngineOptions


@contextmanager
def as_checkpoint(
    weights: str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]], options: EngineOptions
) -> Iterator[str]:
    """Tensors go into a temporary checkpoint, which every rank reads and checks like any other."""
    if isinstance(weights, str | os.PathLike):
        yield os.fspath(weights)
        return
    with tempfile.TemporaryDirectory(prefix="tokenwire-") as folder:
        config = read_config_json(locate(options.model, options.revision))
        Path(folder, "config.json").write_text(json.dumps(config))
        named = weights.items() if isinstance(weights, Mapping) else weights
        # Copies, because safetensors refuses tensors that share memory, as a tied head does.
        tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in named}
        save_file(tensors, Path(folder, "model.safetensors"))
        del tensors
        yield folder


def load_tokenizer(files: ModelFiles) -> Any:
    """From the files that the engine serves, so that it works for a GGUF file too."""
    from transformers import PreTrainedTokenizerFast

    special = {
        name: token
        for name, token in files.special_tokens.items()
        if name in PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES
    }
    templates = files.chat_templates
    template = templates["default"] if list(templates) == ["default"] else templates or None
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(files.tokenizer_json), chat_template=template, **special
    )
