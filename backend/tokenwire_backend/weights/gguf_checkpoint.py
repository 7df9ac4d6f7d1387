"""Reads a model's weights from GGUF files, and undoes what llama.cpp's converter did to them.

Every name and shape is checked before the first read.
"""

import math
import re

import torch
from torch import Tensor

from tokenwire._common.gguf.config import SETTING_TENSORS
from tokenwire._common.gguf.header import GgufTensor
from tokenwire.errors import SetupError
from tokenwire_backend.weights.assembly import assemble_floats, assemble_quantized
from tokenwire_backend.weights.formats.base import Layout
from tokenwire_backend.weights.formats.ggml_blocks import GgmlLayout
from tokenwire_backend.weights.formats.gguf import FLOAT_TYPES, GgufConfig, StoredSlice
from tokenwire_backend.weights.formats.gguf_order import GgufOrder
from tokenwire_backend.weights.safetensors_files import DTYPES, first_few
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec, WeightMap
from tokenwire_backend.weights.staging import StagingBuffer
from tokenwire_kernels.weight import FusedWeight, Weight


class GgufWeights:
    def __init__(self, config: GgufConfig, weights: WeightMap, dtype: torch.dtype, head_dim: int) -> None:
        self._config = config
        self._dtype = dtype
        self._order = GgufOrder(config, head_dim)
        self._check(weights)
        self._staging = StagingBuffer(weights, dtype)

    def layouts(self, spec: MatrixSpec) -> list[Layout | None]:
        return self._config.expected_layouts(spec)

    def matrix(self, spec: MatrixSpec) -> Weight | FusedWeight:
        if spec.flipped:
            heads = (self._read_slice(spec, 0, head).dequantize() for head in range(spec.experts))
            is_stored_so = self._config.locate(spec, 0, 0).transposed
            return Weight(torch.stack([(head if is_stored_so else head.T).to(self._dtype) for head in heads]))
        if self._config.is_yes_no_head(spec):
            yes, no = self._read_slice(spec, 0, 0).dequantize().float()
            return Weight((yes - no)[None])
        if any(tensor.type not in FLOAT_TYPES for tensor in self._tensors_of(spec, "weight")):
            return assemble_quantized(spec, lambda *index: self._read_slice(spec, *index), self._dtype)
        return assemble_floats(spec, lambda *index: self._read_slice(spec, *index).codes, self._dtype, self._staging)

    def bias(self, spec: MatrixSpec) -> Tensor:
        values = {tensor.name: torch.from_numpy(tensor.read_vector()) for tensor in self._tensors_of(spec, "bias")}
        parts = []
        for expert in spec.held:
            for part in range(len(spec.slices)):
                stored = self._config.locate(spec, part, expert, "bias")
                first, count, order = self._span(spec, part, stored)
                parts.append(values[stored.name][first : first + count][order])
        return torch.cat(parts).view(spec.shape[:-1])

    def vector(self, spec: VectorSpec) -> Tensor:
        tensor = self._vector_tensor(spec)
        if spec.integers:
            return torch.from_numpy(tensor.read_indices()).view(spec.stored_shape).float()
        values = torch.from_numpy(tensor.read_vector()).view(spec.stored_shape)
        if (order := self._order.of_rows(spec.name, spec.size)) is not None:
            values = values[order]
        if spec.name.endswith(".A_log"):  # stored as the rate of decay, which is -exp(A_log)
            if not (values <= 0).all():
                raise SetupError(f"{tensor.name} in {tensor.path} has a rate of decay that is not negative")
            return (-values).log()
        # Gemma's and Qwen3-Next's checkpoints hold a norm's weight minus 1, and the converter adds that back.
        return values - 1 if spec.name.endswith(".weight") and spec.identity == 0 else values

    def cache_scales(self, attention: str) -> tuple[float, float]:
        return 1.0, 1.0

    def _read_slice(self, spec: MatrixSpec, part: int, expert: int) -> Weight:
        """It is the slice's transpose where the file holds that."""
        wanted, stored = spec.slices[part], self._config.locate(spec, part, expert)
        tensor, width = self._config.tensors[stored.name], stored.shape[-1]
        first, count, order = self._span(spec, part, stored)
        data = torch.from_numpy(tensor.read_rows(first, count))[order]
        if tensor.type in FLOAT_TYPES:
            weight = Weight(data.view(DTYPES[tensor.type]))
        else:
            layout = GgmlLayout(tensor.type)
            blocks = data.view(layout.tensors(len(data), width)["blocks"].shape)
            weight = layout.read({"blocks": blocks}, width, slice(None))
        if stored.transposed:
            return weight
        weight = self._order.restore_columns(wanted.module, weight)
        return weight.columns(slice(wanted.columns.start, wanted.columns.stop))

    def _span(self, spec: MatrixSpec, part: int, stored: StoredSlice) -> tuple[int, int, Tensor | slice]:
        """The first of the tensor's rows to read, how many, and which of those make the slice."""
        order = self._order.of_rows(spec.slices[part].module, spec.slices[part].shape[0])
        if order is None:
            return stored.start + stored.rows.start, len(stored.rows), slice(None)
        own = order[stored.rows.start : stored.rows.stop]
        low, high = int(own.min()), int(own.max())
        return stored.start + low, high - low + 1, own - low

    def _tensors_of(self, spec: MatrixSpec, suffix: str) -> list[GgufTensor]:
        parts, experts = range(len(spec.slices)), range(spec.experts or 1)
        slices = (self._config.locate(spec, part, expert, suffix) for part in parts for expert in experts)
        return [self._find(name, shape) for name, shape in dict.fromkeys((each.name, each.shape) for each in slices)]

    def _vector_tensor(self, spec: VectorSpec) -> GgufTensor:
        name, shape = self._config.names.stored_name(spec.name), spec.stored_shape
        if ".ssm_norm." in name and (tensor := self._config.tensors.get(name)):  # Mamba's has a row for each group
            shape = tensor.shape if math.prod(tensor.shape) == spec.size else shape
        return self._find(name, shape)

    def _find(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        """The converter drops and adds dimensions of size 1."""
        if (tensor := self._config.tensors.get(name)) is None:
            raise SetupError(f"{self._config.path} lacks {name}: the file is incomplete")
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise SetupError(
                f"{name} in {tensor.path} has the shape {list(tensor.shape)}, but the metadata implies {list(shape)}"
            )
        return tensor

    def _check(self, weights: WeightMap) -> None:
        used = set(SETTING_TENSORS)
        for spec in weights.specs:
            if isinstance(spec, VectorSpec):
                used.add(self._vector_tensor(spec).name)
            else:
                for suffix in ("weight", "bias") if spec.bias else ("weight",):
                    used.update(tensor.name for tensor in self._tensors_of(spec, suffix))
        extra = [name for name in self._config.tensors if name not in used and not self._is_spare(name, used)]
        if extra:
            names = self._config.names.model_names()
            unused = {stored for stored, name in names if re.search(weights.unused, f"{name}.weight")}
            extra = [name for name in extra if name.rpartition(".")[0] not in unused]
        if extra:
            raise SetupError(
                f"{self._config.path} includes {first_few(extra)}, which the {self._config.architecture} architecture "
                "has no use for here"
            )

    def _is_spare(self, name: str, used: set[str]) -> bool:
        """A layer that drafts tokens, a latent matrix in its second form, or what only images need."""
        if (block := re.match(r"blk\.(\d{1,9})\.", name)) and int(block[1]) >= self._config.num_layers:
            return int(block[1]) < self._config.num_blocks
        for_images = name.startswith(("v.", "mm.")) or name.endswith("_vl.bias")  # Ollama includes the vision tower
        return for_images or re.sub("attn_[kv]_b", "attn_kv_b", name) in used
