"""Reads a model's weights from GGUF files, and undoes what llama.cpp's converter did to them.

Every name and shape is checked before the first read.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tokenwire._common.gguf.config import SETTING_TENSORS
from tokenwire._common.gguf.header import GgufTensor
from tokenwire.errors import SetupError
from tokenwire_backend.weights.assembly import assemble_floats, assemble_quantized
from tokenwire_backend.weights.formats.base import Layout
from tokenwire_backend.weights.formats.ggml_blocks import GgmlLayout
from tokenwire_backend.weights.formats.gguf import FLOAT_TYPES, GgufConfig
from tokenwire_backend.weights.safetensors_files import DTYPES, first_few
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec, WeightMap, WeightSlice
from tokenwire_backend.weights.staging import StagingBuffer
from tokenwire_kernels.weight import FusedWeight, Weight


class _StoredRows(NamedTuple):
    tensor: GgufTensor
    first: int  # the slice's first row, counted through the tensor


class GgufWeights:
    def __init__(self, config: GgufConfig, weights: WeightMap, dtype: torch.dtype, head_dim: int) -> None:
        self._config = config
        self._dtype = dtype
        self._head_dim = head_dim
        self._check(weights)
        self._staging = StagingBuffer(weights, dtype)

    def layouts(self, spec: MatrixSpec) -> list[Layout | None]:
        return self._config.expected_layouts(spec)

    def matrix(self, spec: MatrixSpec) -> Weight | FusedWeight:
        if any(each.tensor.type not in FLOAT_TYPES for each in self._locate_all(spec, "weight")):
            return assemble_quantized(spec, lambda *index: self._read_slice(spec, *index), self._dtype)
        return assemble_floats(spec, lambda *index: self._read_slice(spec, *index).codes, self._dtype, self._staging)

    def bias(self, spec: MatrixSpec) -> Tensor:
        parts = []
        for each, (tensor, first) in zip(spec.slices, self._locate_all(spec, "bias"), strict=True):
            parts.append(self._in_halves(each, torch.from_numpy(tensor.read_vector())[first : first + len(each.rows)]))
        return torch.cat(parts)

    def vector(self, spec: VectorSpec) -> Tensor:
        values = torch.from_numpy(self._find(spec.name).read_vector())
        # Gemma's checkpoints hold each norm's weight minus 1, and the converter adds that back.
        return values - 1 if spec.name.endswith(".weight") and spec.identity == 0 else values

    def cache_scales(self, attention: str) -> tuple[float, float]:
        return 1.0, 1.0

    def _read_slice(self, spec: MatrixSpec, part: int, expert: int) -> Weight:
        wanted, (tensor, first) = spec.slices[part], self._locate(spec, part, expert, "weight")
        height, width = len(wanted.rows), wanted.shape[1]
        data = self._in_halves(wanted, torch.from_numpy(tensor.read_rows(first, height)))
        if tensor.type in FLOAT_TYPES:
            weight = Weight(data.view(DTYPES[tensor.type]))
        else:
            layout = GgmlLayout(tensor.type)
            blocks = data.view(layout.tensors(height, width)["blocks"].shape)
            weight = layout.read({"blocks": blocks}, width, slice(None))
        return weight.columns(slice(wanted.columns.start, wanted.columns.stop))

    def _in_halves(self, part: WeightSlice, rows: Tensor) -> Tensor:
        """The converter orders Llama's queries and keys for a RoPE that rotates neighbours. Ours rotates halves."""
        if self._config.architecture != "llama" or not part.module.endswith((".q_proj", ".k_proj")):
            return rows
        return torch.unflatten(rows, 0, (-1, self._head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)

    def _find(self, name: str) -> GgufTensor:
        if (tensor := self._config.find(name)) is None:
            raise SetupError(f"{self._config.path} lacks {self._config.stored_name(name)}: the file is incomplete")
        return tensor

    def _locate(self, spec: MatrixSpec, part: int, expert: int, suffix: str) -> _StoredRows:
        """Also checks the tensor's shape."""
        wanted = spec.slices[part]
        tensor = self._find(f"{wanted.module.format(expert)}.{suffix}")
        (height, width), first = wanted.shape, wanted.rows.start
        if "_qkv" in tensor.name or "_gate_up_" in tensor.name:
            heights = {each.module: each.shape[0] for each in spec.slices}  # one module, if the model fuses them too
            starts = dict(zip(heights, accumulate(heights.values(), initial=0), strict=False))
            height, first = sum(heights.values()), first + starts[wanted.module]
        shape: tuple[int, ...] = (height,) if suffix == "bias" else (height, width)
        if "_exps." in tensor.name:
            shape, first = (spec.experts, *shape), first + expert * height
        _check_shape(tensor, shape)
        return _StoredRows(tensor, first)

    def _locate_all(self, spec: MatrixSpec, suffix: str) -> list[_StoredRows]:
        parts, experts = range(len(spec.slices)), range(spec.experts or 1)
        return [self._locate(spec, part, expert, suffix) for part in parts for expert in experts]

    def _check(self, weights: WeightMap) -> None:
        used = set(SETTING_TENSORS)
        for spec in weights.specs:
            if isinstance(spec, VectorSpec):
                _check_shape(tensor := self._find(spec.name), (spec.size,))
                used.add(tensor.name)
            else:
                for suffix in ("weight", "bias") if spec.bias else ("weight",):
                    used.update(each.tensor.name for each in self._locate_all(spec, suffix))
        # Ollama keeps Gemma 3's vision tower in the same file.
        if extra := [name for name in self._config.tensors if name not in used and not name.startswith(("v.", "mm."))]:
            raise SetupError(
                f"{self._config.path} includes {first_few(extra)}, which the {self._config.architecture} architecture "
                "has no use for here"
            )


def _check_shape(tensor: GgufTensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise SetupError(
            f"{tensor.name} in {tensor.path} has the shape {list(tensor.shape)}, but the metadata implies {list(shape)}"
        )
