"""Safetensors files, read a slice at a time.

A slice is a view of a mapped file, so only its own pages are read, and they leave the process's memory
with the view.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenwire._common.checkpoint import indexed_files, read_json
from tokenwire._common.weight_names import choose_weight_files
from tokenwire.errors import SetupError

FLOATS = ("F32", "F16", "BF16", "F64")
DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
"""The types that quantized formats use."""

TensorIndex = tuple[slice | int, ...]
ReadTensor = Callable[[str, TensorIndex], Tensor]

_MAX_MAPPED_BYTES = 32 << 20  # pages that were read count as the process's memory until their file is closed


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    name: str  # as the file spells it
    shape: tuple[int, ...]
    dtype: str


class SafetensorsFiles:
    def __init__(self, paths: Sequence[Path], model_name: Callable[[str], str]) -> None:
        """Reads the headers, which also shows whether a file is cut short. Tensors go by their `model_name`."""
        self.tensors: dict[str, TensorInfo] = {}
        self.folder = paths[0].parent
        for path in paths:
            file = _open(path)
            for name in file.keys():  # noqa: SIM118 (not a dict)
                short, view = model_name(name), file.get_slice(name)
                if short in self.tensors:
                    raise SetupError(f"{name} is stored twice, in {self.tensors[short].path} and in {path}")
                self.tensors[short] = TensorInfo(path, name, tuple(view.get_shape()), view.get_dtype())

    def check(self, shapes: Mapping[str, tuple[int, ...]], unused: str, checked: Collection[str] = ()) -> None:
        """The files must hold these float tensors. Any other must be `checked` already, or match `unused`."""
        for name, stored in self.tensors.items():
            if name in shapes and stored.dtype not in FLOATS:
                raise SetupError(
                    f"{stored.name} in {stored.path} has the type {stored.dtype}: quantized weights need their "
                    "scales, and a quantization_config in config.json"
                )
        if missing := [name for name in shapes if name not in self.tensors]:
            raise SetupError(
                f"the weights in {self.folder} lack {first_few(missing)}: "
                "the checkpoint is incomplete, or config.json belongs to another model"
            )
        for name, shape in shapes.items():
            if (stored := self.tensors[name]).shape != shape:
                raise SetupError(
                    f"{stored.name} in {stored.path} has the shape {list(stored.shape)}, but config.json implies "
                    f"{list(shape)}: the two must come from one model"
                )
        others = (name for name in self.tensors if name not in shapes and name not in checked)
        if extra := [self.tensors[name].name for name in others if not re.search(unused, name)]:
            raise SetupError(
                f"the weights in {self.folder} include {first_few(extra)}, which the model in config.json has no use "
                "for: the two must come from one model"
            )

    @contextmanager
    def reading(self) -> Iterator[ReadTensor]:
        """Keeps files open over several small reads, since opening one parses its whole header."""
        files: dict[Path, Any] = {}
        mapped = 0

        def read(name: str, index: TensorIndex) -> Tensor:
            nonlocal mapped
            if mapped > _MAX_MAPPED_BYTES:
                files.clear()
                mapped = 0
            stored = self.tensors[name]
            if stored.path not in files:
                files[stored.path] = _open(stored.path)
            whole: Tensor = files[stored.path].get_tensor(stored.name)
            mapped += whole.nbytes
            return whole[index]

        try:
            yield read
        finally:
            files.clear()


def weight_files(folder: Path, stem: str = "model") -> list[Path]:
    indexed = indexed_files(folder, stem)
    present = {*os.listdir(folder), *(name for name in indexed if (folder / name).exists())}
    if names := choose_weight_files(present, stem, indexed):
        return [folder / name for name in names]
    index = f"{stem}.safetensors.index.json"
    if missing := [name for name in indexed if name not in present]:
        raise SetupError(f"{folder} lacks {first_few(missing)}, listed in {index}: download the checkpoint again")
    if shards := sorted(path.name for path in folder.glob(f"{stem}*-of-*.safetensors")):
        raise SetupError(
            f"{folder} has no {index}, and {first_few(shards)} are not one complete set of shards: "
            "download what is missing, or remove what is left from an older checkpoint"
        )
    others = sorted(path.name for path in folder.iterdir() if path.suffix in (".bin", ".pt", ".pth", ".gguf"))
    found = f", only {first_few(others)}" if others else ""
    raise SetupError(
        f"{folder} has no {stem}.safetensors or {index}{found}. Only safetensors and GGUF are loaded: "
        "to convert a checkpoint, load it and call save_pretrained"
    )


def tensor_names(folder: Path) -> list[str]:
    """From the files or, before they are downloaded, from their index. Empty if the folder has neither."""
    try:
        return [name for path in weight_files(folder) for name in _open(path).keys()]  # noqa: SIM118 (not a dict)
    except SetupError:
        index = read_json(folder / "model.safetensors.index.json").get("weight_map")
        return list(index) if isinstance(index, dict) else []


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError, RuntimeError) as error:
        raise SetupError(
            f"cannot read {path} ({error}). If it is cut short or is a Git LFS pointer, download it again"
        ) from None


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
