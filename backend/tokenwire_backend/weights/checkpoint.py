"""Reads a model's weights from safetensors files. Every name, shape and type is checked before the first read."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenwire.errors import SetupError
from tokenwire_backend.weights.assembly import assemble_floats, assemble_quantized
from tokenwire_backend.weights.formats.base import Layout, QuantizationConfig, TensorType
from tokenwire_backend.weights.safetensors_files import DTYPES, FLOATS, ReadTensor, SafetensorsFiles
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec, WeightMap
from tokenwire_backend.weights.staging import StagingBuffer
from tokenwire_kernels.weight import FusedWeight, Weight

# Where each writer puts the scale of an fp8 cache, within an attention module. `{0}` is k or v.
_CACHE_SCALES = ("{0}_scale", "{0}_proj.{0}_scale", "qkv_proj.{0}_scale", "attn.{0}_scale", "{0}_proj.output_scale")


@dataclass(frozen=True)
class _StoredModule:
    """A module's weight as the checkpoint holds it."""

    name: str
    shape: tuple[int, int]  # [out, in]
    stack: int = 0  # above 0 if its tensors hold this many experts

    def tensor_name(self, suffix: str) -> str:
        """A stack is a parameter and not a module, so it has `down_proj` and `down_proj_scale_inv`."""
        return f"{self.name}_{suffix}".replace("_weight", "") if self.stack else f"{self.name}.{suffix}"

    def tensor_types(self, layout: Layout) -> dict[str, TensorType]:
        lead = (self.stack,) if self.stack else ()
        types = layout.tensors(*self.shape).items()
        return {self.tensor_name(suffix): replace(each, shape=lead + each.shape) for suffix, each in types}


class CheckpointWeights:
    def __init__(
        self, files: SafetensorsFiles, weights: WeightMap, dtype: torch.dtype, quantization: QuantizationConfig
    ) -> None:
        self._files = files
        self._dtype = dtype
        self._quantization = quantization
        # transformers 5 stores all of a layer's experts in two tensors. Earlier versions store each expert apart.
        matches = (re.match(r"(.+\.experts)\.(gate_)?up_proj", name) for name in files.tensors)
        self._stacked_experts = {match[1] for match in matches if match}
        self._stacks_transposed = self._find_orientation(weights)
        self._layouts: dict[str, Layout] = {}  # of the modules that are quantized
        self._check(weights)
        self._staging = StagingBuffer(weights, dtype)

    def layouts(self, spec: MatrixSpec) -> list[Layout | None]:
        if spec.flipped:
            return [None]
        by_part = [
            {self._layouts.get(self._locate(spec, part, expert)[0].name) for expert in range(spec.experts or 1)}
            for part in range(len(spec.slices))
        ]
        return [layouts.pop() if len(layouts) == 1 else None for layouts in by_part]

    def matrix(self, spec: MatrixSpec) -> Weight | FusedWeight:
        with self._files.reading() as read:
            if spec.flipped:
                heads = (self._read_slice(read, spec, 0, head).dequantize().T for head in range(spec.experts))
                return Weight(torch.stack([head.to(self._dtype) for head in heads]))
            if any(module.name in self._layouts for module in self._modules(spec)):
                return assemble_quantized(spec, lambda *index: self._read_slice(read, spec, *index), self._dtype)
            return assemble_floats(
                spec, lambda *index: self._read_slice(read, spec, *index).codes, self._dtype, self._staging
            )

    def bias(self, spec: MatrixSpec) -> Tensor:
        with self._files.reading() as read:

            def read_bias(part: int, expert: int) -> Tensor:
                module, rows = self._locate(spec, part, expert)
                return read(module.tensor_name("bias"), (expert, rows) if module.stack else (rows,)).float()

            indices = ((part, expert) for expert in spec.held for part in range(len(spec.slices)))
            return torch.cat([read_bias(*index) for index in indices]).view(spec.shape[:-1])

    def vector(self, spec: VectorSpec) -> Tensor:
        with self._files.reading() as read:
            return read(spec.name, ()).to(torch.float32, copy=True)

    def cache_scales(self, attention: str) -> tuple[float, float]:
        def read_scale(kind: str) -> float:
            names = (f"{attention}.{name.format(kind)}" for name in (*_CACHE_SCALES, "kv_scale"))
            if (name := next((name for name in names if name in self._files.tensors), None)) is None:
                return 1.0
            with self._files.reading() as read:
                scale = float(read(name, ()).float().max())  # of scales for each head, the largest clips none
            return scale if 0 < scale < math.inf else 1.0  # a scale that was never calibrated is 0 or -1

        return read_scale("k"), read_scale("v")

    def _read_slice(self, read: ReadTensor, spec: MatrixSpec, part: int, expert: int) -> Weight:
        (module, rows), columns = self._locate(spec, part, expert), _as_slice(spec.slices[part].columns)
        within = (expert,) if module.stack else ()
        if (layout := self._layouts.get(module.name)) is None:
            whole = read(module.tensor_name("weight"), within)
            return Weight((whole.T if self._is_transposed(spec) else whole)[rows, columns])
        tensors = {
            suffix: read(name, within).reshape(expected.shape)
            for suffix, expected in layout.tensors(*module.shape).items()
            if (name := module.tensor_name(suffix)) in self._files.tensors
        }
        return layout.read(tensors, module.shape[1], rows).columns(columns)

    def _locate(self, spec: MatrixSpec, part: int, expert: int) -> tuple[_StoredModule, slice]:
        """The module that holds a slice, and the slice's rows in it."""
        wanted = spec.slices[part]
        if not self._is_stacked(spec):
            rows = _as_slice(wanted.rows, offset=expert * spec.head_stride)
            return _StoredModule(wanted.module.format(expert), wanted.shape), rows
        (height, width), count = wanted.shape, len(spec.slices)
        name = f"{wanted.module.partition('.{}.')[0]}.{spec.stack_parameter}"
        if spec.interleaved:
            rows = slice(count * wanted.rows.start + part, count * wanted.rows.stop, count)
        else:
            rows = _as_slice(wanted.rows, offset=part * height)
        return _StoredModule(name, (count * height, width), spec.experts), rows

    def _is_stacked(self, spec: MatrixSpec) -> bool:
        return spec.slices[0].module.partition(".{}.")[0] in self._stacked_experts

    def _is_transposed(self, spec: MatrixSpec) -> bool:
        if not spec.experts:
            return spec.transposed
        return self._is_stacked(spec) and (
            spec.transposed if self._stacks_transposed is None else self._stacks_transposed
        )

    def _find_orientation(self, weights: WeightMap) -> bool | None:
        """Whether stacks of floats are [experts, in, out], if their shapes tell. Qwen3-VL's are stored either way."""
        for spec in filter(self._is_stacked, weights.matrices()):
            module = self._locate(spec, 0, 0)[0]
            stored = self._files.tensors.get(module.tensor_name("weight"))
            if stored and stored.dtype in FLOATS and module.shape[0] != module.shape[1]:
                return stored.shape[1:] == module.shape[::-1]
        return None

    def _modules(self, spec: MatrixSpec) -> list[_StoredModule]:
        indices = ((part, expert) for part in range(len(spec.slices)) for expert in range(spec.experts or 1))
        return list(dict.fromkeys(self._locate(spec, *index)[0] for index in indices))

    def _check(self, weights: WeightMap) -> None:
        vectors = (spec for spec in weights.specs if isinstance(spec, VectorSpec))
        shapes: dict[str, tuple[int, ...]] = {spec.name: spec.stored_shape for spec in vectors}
        checked: set[str] = set()
        for name in (spec.name for spec in weights.specs if isinstance(spec, VectorSpec) and spec.integers):
            if (stored := self._files.tensors.get(name)) and stored.dtype in ("I32", "I64"):
                if stored.shape != (expected := shapes.pop(name)):
                    raise SetupError(f"{stored.name} has the shape {list(stored.shape)}, not {list(expected)}")
                checked.add(name)
        for spec in weights.matrices():
            for module in self._modules(spec):
                lead = (module.stack,) if module.stack else ()
                if spec.bias:
                    shapes[module.tensor_name("bias")] = (*lead, module.shape[0])
                if layout := self._find_layout(module, spec):
                    self._layouts[module.name] = layout
                    checked.update(module.tensor_types(layout), self._zero_bias(module, spec))
                else:
                    shape = module.shape[::-1] if self._is_transposed(spec) else module.shape
                    shapes[module.tensor_name("weight")] = (*lead, *shape)
        self._files.check(shapes, rf"{weights.unused}|{self._quantization.unused}|\.(k|v|kv)_scale$", checked)

    def _find_layout(self, module: _StoredModule, spec: MatrixSpec) -> Layout | None:
        """None if the module is stored in floats. Refuses one whose tensors fit none of the config's layouts."""
        plain, layouts = self._files.tensors.get(module.tensor_name("weight")), self._quantization.layouts
        if not layouts or (plain and plain.dtype in FLOATS):
            return None
        fitting = [layout for layout in dict.fromkeys(layouts) if not self._misfit(module.tensor_types(layout))]
        if len(fitting) == 1:
            return fitting[0]
        expected = self._quantization.layout(module.name, spec.kind)
        if fitting:
            return expected if expected in fitting else fitting[0]
        if expected is None and not any(self._count_present(module.tensor_types(layout)) for layout in layouts):
            return None  # it is missing altogether, which `files.check` reports
        candidates = [module.tensor_types(layout) for layout in (expected, *layouts) if layout]
        raise SetupError(self._misfit(max(candidates, key=self._count_present)))

    def _count_present(self, types: Mapping[str, TensorType]) -> int:
        return sum(name in self._files.tensors for name in types)

    def _misfit(self, types: Mapping[str, TensorType]) -> str:
        """Why the stored tensors are not these, or "" if they are."""
        config = f"its {self._quantization.method} config"
        for name, expected in types.items():
            if (stored := self._files.tensors.get(name)) is None:
                if not expected.optional:
                    return f"the weights in {self._files.folder} lack {name}, which {config} implies"
            elif DTYPES.get(stored.dtype) not in expected.dtypes:
                wanted = " or ".join(key for key, dtype in DTYPES.items() if dtype in expected.dtypes)
                return f"{stored.name} in {stored.path} has the type {stored.dtype}, but {config} implies {wanted}"
            elif not expected.has_shape(stored.shape):
                return (
                    f"{stored.name} in {stored.path} has the shape {list(stored.shape)}, but the model's sizes and "
                    f"{config} imply {list(expected.shape)}"
                )
        return ""

    def _zero_bias(self, module: _StoredModule, spec: MatrixSpec) -> Sequence[str]:
        """AutoGPTQ saves a bias of zeros for a module that has none."""
        name = module.tensor_name("bias")
        if spec.bias or name not in self._files.tensors:
            return []
        with self._files.reading() as read:
            return [] if read(name, ()).float().any() else [name]


def _as_slice(span: range, offset: int = 0) -> slice:
    return slice(offset + span.start, offset + span.stop)
