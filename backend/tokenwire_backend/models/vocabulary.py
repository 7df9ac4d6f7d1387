"""The two ends of a decoder: from token ids to vectors, and from vectors to logits."""

from functools import partial

import torch
from torch import Tensor

from tokenwire_backend.models.layout import share
from tokenwire_backend.models.spec import ModelSpec
from tokenwire_backend.parallel import Group
from tokenwire_kernels.ops import Kernels, PackedWeight

_ROWS_A_GATHER = 256  # bounds the buffers for logits that cross between ranks


class Vocabulary:
    def __init__(
        self, spec: ModelSpec, kernels: Kernels, embedding: PackedWeight, head: PackedWeight, dtype: torch.dtype
    ) -> None:
        self.spec, self.kernels, self.embedding, self.head = spec, kernels, embedding, head
        # transformers rounds the scale to the activations' type, and models were trained with that.
        self._scale = torch.tensor(spec.embedding_scale, dtype=dtype).item()

    def embed(self, out: Tensor, ids: Tensor) -> None:
        self.kernels.embed(out, self.embedding, ids, self._scale)

    def logits(self, out: Tensor, hidden: Tensor) -> None:
        self.kernels.linear(out, hidden, self.head, soft_cap=self.spec.logit_cap)


class SplitVocabulary:
    """Each rank holds a run of the tokens. The others' tokens embed as zeros, so a sum over ranks is exact."""

    def __init__(self, own: Vocabulary, group: Group, max_tokens: int) -> None:
        self._own, self._group, self._kernels = own, group, own.kernels
        size, height, device = own.spec.vocab_size, own.head.out_features, own.kernels.device
        self._shares = [share(size, rank, group.size) for rank in range(group.size)]
        mine = self._shares[group.rank]
        self._row_of_token = torch.full((size,), height - 1, dtype=torch.int32, device=device)
        self._row_of_token[mine.start : mine.stop] = torch.arange(len(mine), device=device)
        self._rows = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        rows = min(max_tokens, _ROWS_A_GATHER)
        self._logits = torch.empty(rows, height, dtype=torch.float32, device=device)
        self._gathered = torch.empty(group.size * rows * height, dtype=torch.float32, device=device)

    def embed(self, out: Tensor, ids: Tensor) -> None:
        rows = self._rows[: len(ids)]
        self._kernels.between_ops(partial(self._look_up, rows, ids))
        self._own.embed(out, rows)
        self._kernels.between_ops(partial(self._group.sum, out))

    def logits(self, out: Tensor, hidden: Tensor) -> None:
        for start in range(0, len(hidden), len(self._logits)):
            rows = slice(start, start + len(self._logits))
            own = self._logits[: len(hidden[rows])]
            self._own.logits(own, hidden[rows])
            self._kernels.between_ops(partial(self._collect, out[rows], own))

    def _look_up(self, rows: Tensor, ids: Tensor) -> None:
        torch.index_select(self._row_of_token, 0, ids, out=rows)

    def _collect(self, out: Tensor, own: Tensor) -> None:
        parts = self._group.gather(own, self._gathered)  # [ranks, rows, height]
        if self._group.rank == 0:
            for part, tokens in zip(parts, self._shares, strict=True):
                out[:, tokens.start : tokens.stop] = part[:, : len(tokens)]
