"""The two ends of a model: from token ids to vectors, and from vectors to logits. Ranks split the vocabulary."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from tokenwire_backend.layers.base import Layer, Scope
from tokenwire_backend.layers.context import StepContext, Workspace
from tokenwire_backend.parallel import TensorParallelGroup
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import MatrixKind, MatrixSpec, WeightSlice, shard
from tokenwire_kernels.ops import PackedWeight

_MAX_GATHERED_ROWS = 256  # bounds the buffers for logits that travel between ranks


class TokenEmbedding(Layer):
    """A token that another rank holds embeds as zeros here, so the sum over the ranks is exact."""

    weight: PackedWeight

    def __init__(
        self, scope: Scope, vocab_size: int, hidden_size: int, *, scale: float = 1.0, output: str = "residual"
    ) -> None:
        self._output = output
        self.spec = _vocabulary_table(scope, "embedding", vocab_size, hidden_size)
        self._scale = scale
        self._row_of_token: Tensor | None = None

    def weights(self) -> Sequence[MatrixSpec]:
        return [self.spec]

    def load(self, loader: WeightLoader) -> None:
        self.weight = loader.matrix(self.spec)
        self._adapter_weights = loader.store.adapter_matrices[self.spec]
        # transformers rounds the scale to the activations' type, and models were trained with that value.
        self._scale = torch.tensor(self._scale, dtype=loader.store.kernels.activation_dtype(loader.store.dtype)).item()
        if self.spec.padding:
            [own], zero_row = self.spec.slices, self.spec.shape[0] - 1
            rows = torch.full((own.shape[0],), zero_row, dtype=torch.int32)
            rows[own.rows.start : own.rows.stop] = torch.arange(len(own.rows))
            self._row_of_token = rows.to(loader.store.kernels.device)

    def forward(self, step: StepContext) -> Tensor:
        rows, out = step.batch.token_ids, step.scratch(self._output, self.weight.in_features)
        if self._row_of_token is not None:
            rows = step.scratch("embedding rows", 1, torch.int32).view(-1)
            step.kernels.between_ops(partial(self._find_rows, rows, step.batch.token_ids))
        step.kernels.embed(out, self.weight, rows, self._scale)
        for weight, adapted in step.under_each_adapter(self._adapter_weights, out):
            step.kernels.embed(adapted, weight, rows, self._scale)
        step.all_reduce(out)
        if step.images:
            step.images.replace_embeddings(out)
        return out

    def _find_rows(self, out: Tensor, token_ids: Tensor) -> None:
        assert self._row_of_token is not None
        torch.index_select(self._row_of_token, 0, token_ids, out=out)


class PositionEmbedding(Layer):
    """Learned absolute positions, or another small table such as BERT's token types."""

    weight: PackedWeight

    def __init__(self, scope: Scope, num_rows: int, hidden_size: int, first: int = 0) -> None:
        """`first` is the row of position 0."""
        own = WeightSlice(scope.name, (num_rows, hidden_size), range(first, num_rows), range(hidden_size))
        self.spec = MatrixSpec((own,), kind="replicated", adaptable=False)

    def weights(self) -> Sequence[MatrixSpec]:
        return [self.spec]

    def load(self, loader: WeightLoader) -> None:
        self.weight = loader.matrix(self.spec)

    def forward(self, step: StepContext) -> Tensor:
        return self.look_up(step, step.batch.positions)

    def look_up(self, step: StepContext, rows: Tensor) -> Tensor:
        out = step.scratch("update", self.weight.in_features)
        step.kernels.embed(out, self.weight, rows)
        return out


class LMHead(Layer):
    weight: PackedWeight

    def __init__(self, scope: Scope, embedding: TokenEmbedding, *, tied: bool, soft_cap: float = 0.0) -> None:
        """A `tied` head has no weight of its own, and uses the embedding's."""
        self.embedding = embedding
        self.tied = tied
        self.spec = _vocabulary_table(scope, "head", *embedding.spec.slices[0].shape)
        self._soft_cap = soft_cap
        self._num_ranks = scope.num_ranks

    def weights(self) -> Sequence[MatrixSpec]:
        return [] if self.tied else [self.spec]

    def load(self, loader: WeightLoader) -> None:
        self.weight = self.embedding.weight if self.tied else loader.matrix(self.spec)
        self._adapter_weights = loader.store.adapter_matrices[self.spec]
        if self._num_ranks > 1:
            shape = (_MAX_GATHERED_ROWS, self.weight.out_features)
            self._own_logits = torch.empty(shape, device=loader.store.kernels.device)
            self._all_logits = torch.empty((self._num_ranks, *shape), device=loader.store.kernels.device).view(-1)

    def compute_logits(self, workspace: Workspace, out: Tensor, hidden: Tensor, adapter_slots: Sequence[int]) -> None:
        """Every rank must call this. On rank 0, `out` [R, V] gets the fp32 logits of `hidden` [R, H].

        `adapter_slots` has each row's slot. It may be empty if no row has an adapter.
        """
        if not self._adapter_weights or not adapter_slots:
            self._project(workspace, out, hidden, self.weight)
            return
        stop = 0
        for slot, run in groupby(slot if slot in self._adapter_weights else -1 for slot in adapter_slots):
            start, stop = stop, stop + len(list(run))
            self._project(workspace, out[start:stop], hidden[start:stop], self._adapter_weights.get(slot, self.weight))

    def _project(self, workspace: Workspace, out: Tensor, hidden: Tensor, weight: PackedWeight) -> None:
        kernels = workspace.kernels
        if self._num_ranks == 1:
            kernels.linear(out, hidden, weight, soft_cap=self._soft_cap)
            return
        for start in range(0, len(hidden), _MAX_GATHERED_ROWS):
            rows = slice(start, start + _MAX_GATHERED_ROWS)
            own = self._own_logits[: len(hidden[rows])]
            kernels.linear(own, hidden[rows], weight, soft_cap=self._soft_cap)
            kernels.between_ops(partial(self._gather_logits, workspace.group, out[rows], own))

    def _gather_logits(self, group: TensorParallelGroup, out: Tensor, own: Tensor) -> None:
        by_rank = group.all_gather(own, self._all_logits)  # [ranks, rows, table height]
        if group.rank == 0:
            for rank, logits in enumerate(by_rank):
                tokens = shard(out.shape[1], rank, group.stage_size)
                out[:, tokens.start : tokens.stop] = logits[:, : len(tokens)]


def _vocabulary_table(scope: Scope, kind: MatrixKind, vocab_size: int, hidden_size: int) -> MatrixSpec:
    """A split table has the same height on every rank, a multiple of 16, and at least its last row is zeros."""
    own = WeightSlice(scope.name, (vocab_size, hidden_size), scope.shard(vocab_size), range(hidden_size))
    height = vocab_size if scope.num_ranks == 1 else (-(-vocab_size // scope.num_ranks) // 16 + 1) * 16
    return MatrixSpec((own,), kind=kind, adaptable=False, padding=height - len(own.rows))
