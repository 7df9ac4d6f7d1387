"""Which slices of which tensors make up one rank's weights. Nothing here touches a file.

Heads, the MLP's width, each expert's width and the vocabulary are split between ranks. `qkv` and `up`
are cut by rows, so `out` and `down` are cut by columns and give partial sums. Norms, routers and learned
positions are whole on every rank.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from tokenwire.errors import SetupError
from tokenwire_backend.models.spec import ModelSpec
from tokenwire_kernels.quantize import GROUP


@dataclass(frozen=True)
class Piece:
    """Some rows and columns of one module's [out, in] weight."""

    module: str
    shape: tuple[int, int]
    rows: range
    columns: range


@dataclass(frozen=True)
class MatrixPlan:
    """A matrix whose rows are its pieces' rows, then `padding` rows of zeros."""

    pieces: tuple[Piece, ...]
    transposed: bool = False
    bias: bool = False  # the checkpoint has one
    adds_bias: bool = True  # of the ranks' partial sums, only one may hold it
    gated: bool = False
    exact: bool = False  # never quantized
    padding: int = 0
    experts: int = 0  # a stack of this many matrices; `{}` in a module's name is the expert's index

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = sum(len(piece.rows) for piece in self.pieces) + self.padding, len(self.pieces[0].columns)
        return (self.experts, rows, columns) if self.experts else (rows, columns)

    def size(self, dtype: torch.dtype, int8: bool) -> int:
        """In bytes, once packed."""
        rows, columns = self.shape[-2:]
        row = columns + 4 * -(-columns // GROUP) if int8 and not self.exact else columns * dtype.itemsize
        return (self.experts or 1) * rows * row


@dataclass(frozen=True)
class NormPlan:
    module: str
    width: int


@dataclass(frozen=True)
class LayerPlan:
    attention_norm: NormPlan
    qkv: MatrixPlan
    q_norm: NormPlan | None
    k_norm: NormPlan | None
    out: MatrixPlan
    attention_out_norm: NormPlan | None
    mlp_norm: NormPlan
    router: MatrixPlan | None
    up: MatrixPlan
    down: MatrixPlan
    mlp_out_norm: NormPlan | None

    def parts(self) -> list[MatrixPlan | NormPlan]:
        return [part for part in vars(self).values() if part is not None]

    def matrices(self) -> list[MatrixPlan]:
        return [part for part in self.parts() if isinstance(part, MatrixPlan)]


class Layout:
    def __init__(self, spec: ModelSpec, rank: int = 0, ranks: int = 1) -> None:
        check_split(spec, ranks)
        self._spec, self._rank, self._ranks = spec, rank, ranks
        self.heads = self._share(spec.num_heads)
        first_kv_head = spec.num_kv_heads * rank // ranks  # shared by several ranks if there are too few
        self.kv_heads = range(first_kv_head, first_kv_head + max(spec.num_kv_heads // ranks, 1))
        self.vocabulary = self._share(spec.vocab_size)

        self.embedding = self._table(spec.names.embedding)
        self.head = self._table(spec.names.head)
        self.positions = (
            self._whole(spec.names.position_embedding, spec.max_positions) if spec.learned_positions else None
        )
        self.layers = [self._layer(index) for index in range(spec.num_layers)]
        self.final_norm = NormPlan(spec.names.final_norm, spec.hidden_size)

    def parts(self, *, head: bool) -> Iterator[MatrixPlan | NormPlan]:
        yield self.embedding
        if head:
            yield self.head
        if self.positions:
            yield self.positions
        for layer in self.layers:
            yield from layer.parts()
        yield self.final_norm

    def largest_in_layers(self, dtype: torch.dtype) -> int:
        """In bytes. The vocabulary's tables may be far larger."""
        return max(plan.size(dtype, int8=False) for layer in self.layers for plan in layer.matrices())

    def _share(self, size: int) -> range:
        return share(size, self._rank, self._ranks)

    def _table(self, module: str) -> MatrixPlan:
        """Split tables have one height on every rank, and end in zeros for the other ranks' tokens to look up."""
        spec = self._spec
        piece = Piece(module, (spec.vocab_size, spec.hidden_size), self.vocabulary, range(spec.hidden_size))
        height = spec.vocab_size if self._ranks == 1 else (-(-spec.vocab_size // self._ranks) // 16 + 1) * 16
        return MatrixPlan((piece,), padding=height - len(self.vocabulary))

    def _whole(self, module: str, rows: int) -> MatrixPlan:
        width = self._spec.hidden_size
        return MatrixPlan((Piece(module, (rows, width), range(rows), range(width)),), exact=True)

    def _by_rows(self, modules: Sequence[str], parts: Sequence[tuple[int, range]], bias: bool) -> MatrixPlan:
        """`parts` gives each part's height and this rank's rows of it."""
        width, pieces, offset = self._spec.hidden_size, [], 0
        for index, (height, rows) in enumerate(parts):
            if len(modules) == len(parts):
                pieces.append(Piece(modules[index], (height, width), rows, range(width)))
            else:
                shape = (sum(each for each, _ in parts), width)
                pieces.append(Piece(modules[0], shape, range(offset + rows.start, offset + rows.stop), range(width)))
            offset += height
        return MatrixPlan(tuple(pieces), self._spec.names.transposed, bias)

    def _by_columns(self, module: str, width: int, columns: range, bias: bool) -> MatrixPlan:
        height = self._spec.hidden_size
        piece = Piece(module, (height, width), range(height), columns)
        return MatrixPlan((piece,), self._spec.names.transposed, bias, adds_bias=self._rank == 0)

    def _layer(self, index: int) -> LayerPlan:
        spec, names = self._spec, self._spec.names
        at = f"{names.layers}.{index}."

        def dims(total: int, heads: range) -> tuple[int, range]:
            return total * spec.head_dim, range(heads.start * spec.head_dim, heads.stop * spec.head_dim)

        def norm(name: str, width: int = spec.hidden_size) -> NormPlan:
            return NormPlan(at + name, width)

        if sparse := spec.layers[index].sparse:
            *up_modules, down_module = (f"{at}{names.mixture}.experts.{{}}.{name}" for name in names.expert)
        else:
            up_modules, down_module = [at + name for name in names.up], at + names.down
        width, experts = (spec.expert_size, spec.experts) if sparse else (spec.intermediate_size, 0)
        up = self._by_rows(up_modules, [(width, self._share(width))] * (1 + spec.gated), spec.mlp_bias)
        down = self._by_columns(down_module, width, self._share(width), spec.mlp_bias)
        queries, keys = dims(spec.num_heads, self.heads), dims(spec.num_kv_heads, self.kv_heads)
        return LayerPlan(
            attention_norm=norm(names.attention_norm),
            qkv=self._by_rows([at + name for name in names.qkv], [queries, keys, keys], spec.qkv_bias),
            q_norm=norm(names.q_norm, spec.head_dim) if spec.qk_norm else None,
            k_norm=norm(names.k_norm, spec.head_dim) if spec.qk_norm else None,
            out=self._by_columns(at + names.out, *queries, spec.out_bias),
            attention_out_norm=norm(names.attention_out_norm) if spec.sandwich_norms else None,
            mlp_norm=norm(names.mlp_norm),
            router=self._whole(f"{at}{names.mixture}.gate", experts) if sparse else None,
            up=replace(up, gated=spec.gated, experts=experts),
            down=replace(down, experts=experts),
            mlp_out_norm=norm(names.mlp_out_norm) if spec.sandwich_norms else None,
        )


def share(size: int, rank: int, ranks: int) -> range:
    return range(size * rank // ranks, size * (rank + 1) // ranks)


def check_split(spec: ModelSpec, ranks: int) -> None:
    def fits(count: int) -> bool:
        return spec.num_heads % count == 0 and (spec.num_kv_heads % count == 0 or count % spec.num_kv_heads == 0)

    if not fits(ranks):
        sizes = ", ".join(str(count) for count in range(1, spec.num_heads + 1) if fits(count))
        raise SetupError(
            f"--tensor-parallel-size {ranks} cannot split this model's {spec.num_heads} attention heads and "
            f"{spec.num_kv_heads} key/value heads evenly: choose one of {sizes}"
        )


def weight_bytes(spec: ModelSpec, dtype: torch.dtype, int8: bool, ranks: int) -> int:
    """What one rank's weights will take, without adapters."""
    parts = Layout(spec, ranks - 1, ranks).parts(head=not spec.tied_head)
    return sum(part.size(dtype, int8) if isinstance(part, MatrixPlan) else 4 * part.width for part in parts)
