"""Carries out a layout's plans on a checkpoint. Every name and shape is checked before the first read."""

import math
import mmap
import re
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from tokenwire._common.checkpoint import read_json
from tokenwire_backend.models.layout import Layout, MatrixPlan, NormPlan, Piece
from tokenwire_backend.models.shards import Shards, weight_files
from tokenwire_backend.models.spec import ModelSpec

# Buffers that older versions of transformers saved, and the parts of a multimodal model that are not served.
_SPARE = re.compile(r"rotary_emb\.|\.attn\.(masked_)?bias$|^(vision_tower|multi_modal_projector)\.")

# Drawing billions of random numbers takes minutes, so they repeat. A prime period keeps rows unlike each other.
_PERIOD = 1_000_003

_Index = tuple[slice | int, ...]


class Weights(Protocol):
    own_head: bool  # the head is a matrix apart from the embedding
    can_generate: bool

    def matrix(self, plan: MatrixPlan) -> Tensor:
        """Valid until the next call."""

    def vector(self, name: str, rows: range) -> Tensor: ...


class _Staging:
    """Room to put one matrix together.

    It is mapped apart from the heap. There, a norm's few bytes would land in each freed matrix and keep the
    next one from fitting, until the process held a third more than its weights.
    """

    def __init__(self, kept: int) -> None:
        self._kept = mmap.mmap(-1, kept, flags=mmap.MAP_PRIVATE)  # takes memory only as it is written

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        size = count * dtype.itemsize
        room = self._kept if size <= len(self._kept) else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(room, dtype=dtype, count=count).view(shape)


class CheckpointWeights:
    def __init__(self, folder: Path, spec: ModelSpec, layout: Layout, dtype: torch.dtype) -> None:
        self._dtype, self._staging = dtype, _Staging(layout.largest_in_layers(dtype))
        self._shards = Shards(weight_files(folder), spec.names)
        self._names = spec.names
        tensors = self._shards.tensors
        self._stacked = any(name.endswith(".experts.gate_up_proj") for name in tensors)

        embedding, head = f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"
        if spec.tied_head and head in tensors and embedding not in tensors:
            tensors[embedding] = tensors.pop(head)
        self.can_generate = spec.tied_head or head in tensors or not _is_for_embeddings(folder)
        self.own_head = head in tensors or (self.can_generate and not spec.tied_head)

        shapes: dict[str, tuple[int, ...]] = {}
        for part in layout.parts(head=self.own_head):
            if isinstance(part, NormPlan):
                shapes |= {f"{part.module}.{kind}": (part.width,) for kind in ("weight", "bias")[: 1 + spec.layer_norm]}
                continue
            for piece in part.pieces:
                shapes |= dict(self._locate(part, piece, expert)[:2] for expert in range(part.experts or 1))
                shapes |= {f"{piece.module}.bias": piece.shape[:1]} if part.bias else {}
        self._shards.check(shapes, _SPARE)

        if spec.tied_head and self.own_head:
            # Some checkpoints store a tied head twice. One that differs was trained apart, and is used.
            with self._shards.reading() as read:
                rows = (_slice(layout.vocabulary),)
                self.own_head = not torch.equal(read(embedding, rows), read(head, rows))

    def matrix(self, plan: MatrixPlan) -> Tensor:
        with self._shards.reading() as read:

            def view(piece: Piece, expert: int) -> Tensor:
                name, _, index = self._locate(plan, piece, expert)
                return read(name, index).T if plan.transposed else read(name, index)

            first = view(plan.pieces[0], 0)
            if first.shape == plan.shape and first.dtype == self._dtype and first.is_contiguous():
                return first
            matrix = self._staging.take(plan.shape, self._dtype)
            for expert, target in enumerate(matrix if plan.experts else [matrix]):
                *parts, padding = torch.split(target, [*(len(piece.rows) for piece in plan.pieces), plan.padding])
                for part, piece in zip(parts, plan.pieces, strict=True):
                    part.copy_(view(piece, expert))
                padding.zero_()
            return matrix

    def vector(self, name: str, rows: range) -> Tensor:
        with self._shards.reading() as read:
            return read(name, (_slice(rows),)).to(torch.float32, copy=True)

    def _locate(self, plan: MatrixPlan, piece: Piece, expert: int) -> tuple[str, tuple[int, ...], _Index]:
        """The name and shape of the stored tensor that holds a piece, and where in it the piece lies."""
        rows, columns = _slice(piece.rows), _slice(piece.columns)
        if plan.experts and self._stacked:
            experts, part = piece.module.split(".{}.")
            height, width = piece.shape
            if not plan.gated:
                return f"{experts}.down_proj", (plan.experts, height, width), (expert, rows, columns)
            rows = _slice(piece.rows, offset=height * self._names.expert.index(part))
            return f"{experts}.gate_up_proj", (plan.experts, 2 * height, width), (expert, rows, columns)
        name = f"{piece.module.format(expert)}.weight"
        return (name, piece.shape[::-1], (columns, rows)) if plan.transposed else (name, piece.shape, (rows, columns))


class RandomWeights:
    """Weights of a realistic size, for measuring speed without a checkpoint."""

    can_generate = True

    def __init__(self, spec: ModelSpec, layout: Layout, dtype: torch.dtype) -> None:
        self._dtype, self._staging = dtype, _Staging(layout.largest_in_layers(dtype))
        self.own_head = not spec.tied_head
        self._norm_offset = spec.norm_offset
        self._pool = torch.randn(2 * _PERIOD, generator=torch.Generator().manual_seed(0)).to(dtype)
        self._start = 0

    def matrix(self, plan: MatrixPlan) -> Tensor:
        matrix = self._staging.take(plan.shape, self._dtype)
        self._start = (self._start + 7919) % _PERIOD
        for part in torch.split(matrix.view(-1), _PERIOD):
            part.copy_(self._pool[self._start : self._start + len(part)]).mul_(plan.pieces[0].shape[1] ** -0.5)
        matrix[len(matrix) - plan.padding :] = 0
        return matrix

    def vector(self, name: str, rows: range) -> Tensor:
        return torch.full((len(rows),), 0.0 if name.endswith(".bias") else 1 - self._norm_offset)


def _is_for_embeddings(folder: Path) -> bool:
    """Whether the checkpoint was saved without its head on purpose."""
    architectures = read_json(folder / "config.json").get("architectures") or []
    bare = any(name.endswith("Model") and "LMHead" not in name for name in map(str, architectures))
    return bare or (folder / "modules.json").exists()


def _slice(span: range, offset: int = 0) -> slice:
    return slice(offset + span.start, offset + span.stop)
