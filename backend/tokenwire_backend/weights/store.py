"""A model's weights on its device. They never move: adapters and new weights are written over them.

So no change needs a new CUDA graph.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenwire_backend.weights.adapter_weights import LoraCapacity, adapted_bias, adapted_table, slot_updates
from tokenwire_backend.weights.loaded_adapter import LoadedAdapter
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec
from tokenwire_kernels.ops import Kernels, LoraStack, PackedWeight
from tokenwire_kernels.packing import overwrite
from tokenwire_kernels.weight import FusedWeight, Quantization, Weight


@dataclass(frozen=True)
class HostMatrix:
    """A matrix as it was read, before it is packed."""

    weight: Weight | FusedWeight
    bias: Tensor | None

    @property
    def parts(self) -> tuple[Weight, ...]:
        return tuple(self.weight.parts) if isinstance(self.weight, FusedWeight) else (self.weight,)

    @property
    def layout(self) -> Hashable:
        """Equal for matrices that pack into tensors of the same shapes and types."""
        return tuple((part.layout, part.shape, part.group_index is None) for part in self.parts)


class WeightStore:
    def __init__(
        self,
        kernels: Kernels,
        dtype: torch.dtype,
        quantization: Quantization | None,
        tables: Mapping[MatrixSpec, MatrixSpec],
        lora: LoraCapacity,
    ) -> None:
        """`quantization` is applied to float weights.

        `tables` has the embedding and the head, if this rank runs them, each with the matrix that holds its weights.
        """
        self.kernels = kernels
        self.dtype = dtype
        self.lora = lora
        self.layouts: dict[MatrixSpec, Hashable] = {}
        # An adapter may bring its own table or bias. Layers keep these dicts, which go from a slot to its copy.
        self.adapter_matrices: defaultdict[MatrixSpec, dict[int, PackedWeight]] = defaultdict(dict)
        self.adapter_vectors: defaultdict[VectorSpec, dict[int, Tensor]] = defaultdict(dict)
        self.slots_with_copies: frozenset[int] = frozenset()
        self._quantization = quantization
        self._tables = tables
        self._matrices: dict[MatrixSpec, PackedWeight] = {}
        self._vectors: dict[VectorSpec, Tensor] = {}
        self._host_biases: dict[MatrixSpec, Tensor] = {}
        self._stack_ranks: dict[MatrixSpec, int] = {}

    def write_matrix(self, spec: MatrixSpec, matrix: HostMatrix) -> PackedWeight:
        """A matrix that is already here must have the same layout."""
        if spec in self._matrices:
            overwrite(self._matrices[spec], self._pack(spec, matrix))
        else:
            stack = self.lora.empty_stack(spec, self.dtype)
            self._matrices[spec], self.layouts[spec] = self._pack(spec, matrix, stack), matrix.layout
            if stack:
                self._stack_ranks[spec] = stack.a.shape[1]
        if matrix.bias is not None and not spec.experts:
            self._host_biases[spec] = matrix.bias
        return self._matrices[spec]

    def write_vector(self, spec: VectorSpec, stored: Tensor) -> Tensor:
        values = spec.prepare(stored)
        if spec not in self._vectors:
            self._vectors[spec] = torch.empty(values.shape, device=self.kernels.device)
        return self._vectors[spec].copy_(values)

    def write_adapter(self, slot: int, adapter: LoadedAdapter) -> None:
        """Leaves nothing of the slot's last adapter."""
        for spec, rank in self._stack_ranks.items():
            self.kernels.write_lora(self._matrices[spec], slot * len(spec.held), slot_updates(adapter, spec, rank))
        copies: list[dict[int, Any]] = [*self.adapter_matrices.values(), *self.adapter_vectors.values()]
        for by_slot in copies:
            by_slot.pop(slot, None)
        self._copy_tables(slot, adapter)
        if adapter.saved:
            self._copy_biases(slot, adapter)
        self.slots_with_copies = frozenset(each for by_slot in copies for each in by_slot)

    def _copy_tables(self, slot: int, adapter: LoadedAdapter) -> None:
        for spec, holder in self._tables.items():
            base = self._matrices.get(spec) or self._matrices[holder]
            if (table := adapted_table(adapter, spec, partial(self._read_table, base))) is not None:
                self.adapter_matrices[spec][slot] = self._pack(spec, HostMatrix(Weight(table.to(self.dtype)), None))

    def _copy_biases(self, slot: int, adapter: LoadedAdapter) -> None:
        for spec, base in self._host_biases.items():
            parts = [(f"{part.module}.bias", part.rows) for part in spec.slices]
            if (bias := adapted_bias(adapter, parts, base)) is not None:
                self.adapter_matrices[spec][slot] = self.kernels.with_bias(self._matrices[spec], bias)
        for vector, by_slot in self.adapter_vectors.items():
            parts = [(vector.name, range(vector.size))]
            if (bias := adapted_bias(adapter, parts, self._vectors[vector].cpu())) is not None:
                by_slot[slot] = bias.to(self.kernels.device)

    def _read_table(self, table: PackedWeight) -> Tensor:
        kernels, shape = self.kernels, (table.out_features, table.in_features)
        values = torch.empty(shape, dtype=kernels.activation_dtype(self.dtype), device=kernels.device)
        kernels.embed(values, table, torch.arange(len(values), dtype=torch.int32, device=kernels.device))
        return values.cpu()

    def _pack(self, spec: MatrixSpec, matrix: HostMatrix, lora: LoraStack | None = None) -> PackedWeight:
        quantize = spec.quantized_at_load(self._quantization)
        return self.kernels.pack(
            matrix.weight,
            bias=matrix.bias,
            gated=spec.gated,
            lora=lora,
            quantize=quantize,
            dtype=self.dtype,
            # The last hidden state can have outliers, as GPT-2's does, beside which int8 would lose the other numbers.
            integer_inputs=spec.kind not in ("head", "embedding"),
        )
