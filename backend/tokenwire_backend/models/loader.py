"""Builds a decoder one matrix at a time: read, pack, let go.

So the host holds the weights packed so far and a few copies of one matrix. The vocabulary's tables are
the largest, and go first, while nothing else is loaded.
"""

import functools
import logging
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from tokenwire_backend.models.adapters import Adapter, stack_updates
from tokenwire_backend.models.decoder import Decoder, Layer
from tokenwire_backend.models.layout import LayerPlan, Layout, MatrixPlan, NormPlan
from tokenwire_backend.models.rope import Rope
from tokenwire_backend.models.spec import LayerSpec, ModelSpec
from tokenwire_backend.models.vocabulary import SplitVocabulary, Vocabulary
from tokenwire_backend.models.weights import CheckpointWeights, RandomWeights, Weights
from tokenwire_backend.parallel import Group
from tokenwire_kernels.ops import AttentionParams, Kernels, NormParams, PackedWeight
from tokenwire_kernels.weight import Weight

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5


def load_decoder(
    folder: Path,
    spec: ModelSpec,
    kernels: Kernels,
    group: Group,
    *,
    dtype: torch.dtype,
    int8: bool = False,
    adapters: Sequence[Adapter] = (),
    max_tokens: int,
    max_model_len: int,
) -> Decoder:
    layout = Layout(spec, group.rank, group.size)
    weights = CheckpointWeights(folder, spec, layout, dtype)
    return _Builder(weights, spec, layout, kernels, group, dtype, int8, adapters, max_model_len).decoder(max_tokens)


def random_decoder(
    spec: ModelSpec,
    kernels: Kernels,
    group: Group,
    *,
    dtype: torch.dtype,
    int8: bool = False,
    adapters: Sequence[Adapter] = (),
    max_tokens: int,
    max_model_len: int,
) -> Decoder:
    layout = Layout(spec, group.rank, group.size)
    weights = RandomWeights(spec, layout, dtype)
    return _Builder(weights, spec, layout, kernels, group, dtype, int8, adapters, max_model_len).decoder(max_tokens)


class _Progress:
    """A bar on a terminal, and otherwise a log line every few seconds."""

    def __init__(self, total: int, shown: bool) -> None:
        terminal = sys.stderr.isatty()
        self.bar = tqdm(
            desc="Loading weights",
            total=total,
            unit="B",
            unit_scale=True,
            leave=False,
            disable=not (shown and terminal),
        )
        self._plain = shown and not terminal
        self._total, self._done, self._last_line = total, 0, time.monotonic()

    def advance(self, size: int) -> None:
        self.bar.update(size)
        self._done += size
        if self._plain and time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("Loading weights: %d%% of %.1f GiB", 100 * self._done // self._total, self._total / 2**30)


class _Builder:
    def __init__(
        self,
        weights: Weights,
        spec: ModelSpec,
        layout: Layout,
        kernels: Kernels,
        group: Group,
        dtype: torch.dtype,
        int8: bool,
        adapters: Sequence[Adapter],
        max_model_len: int,
    ) -> None:
        self._weights, self._spec, self._layout = weights, spec, layout
        self._kernels, self._group = kernels, group
        self._dtype, self._int8, self._adapters = dtype, int8, adapters
        self._rope_table = functools.cache(lambda rope: Rope.table(rope, max_model_len).to(kernels.device))
        matrices = [part for part in layout.parts(head=weights.own_head) if isinstance(part, MatrixPlan)]
        self._progress = _Progress(sum(plan.size(dtype, int8) for plan in matrices), shown=group.rank == 0)

    def decoder(self, max_tokens: int) -> Decoder:
        spec, layout, kernels, group = self._spec, self._layout, self._kernels, self._group
        with self._progress.bar:
            embedding = self._matrix(layout.embedding)
            head = self._matrix(layout.head) if self._weights.own_head else embedding
            positions = self._matrix(layout.positions) if layout.positions else None
            layers = [self._layer(plan, layer) for plan, layer in zip(layout.layers, spec.layers, strict=True)]
        activations = kernels.activation_dtype(self._dtype)
        vocabulary = Vocabulary(spec, kernels, embedding, head, activations)
        return Decoder(
            spec,
            kernels,
            group,
            vocabulary=vocabulary if group.size == 1 else SplitVocabulary(vocabulary, group, max_tokens),
            positions=positions,
            layers=layers,
            final_norm=self._norm(layout.final_norm),
            can_generate=self._weights.can_generate,
            dtype=activations,
            max_tokens=max_tokens,
        )

    def _layer(self, plan: LayerPlan, layer: LayerSpec) -> Layer:
        def optional(norm: NormPlan | None) -> NormParams | None:
            return self._norm(norm) if norm else None

        return Layer(
            attention_norm=self._norm(plan.attention_norm),
            qkv=self._matrix(plan.qkv),
            heads=AttentionParams(
                num_heads=len(self._layout.heads),
                num_kv_heads=len(self._layout.kv_heads),
                head_dim=self._spec.head_dim,
                scale=layer.attention_scale,
                window=layer.window,
                soft_cap=self._spec.attention_cap,
                rope=self._rope_table(layer.rope) if layer.rope else None,
                q_norm=optional(plan.q_norm),
                k_norm=optional(plan.k_norm),
            ),
            out=self._matrix(plan.out),
            attention_out_norm=optional(plan.attention_out_norm),
            mlp_norm=self._norm(plan.mlp_norm),
            router=self._matrix(plan.router) if plan.router else None,
            up=self._matrix(plan.up),
            down=self._matrix(plan.down),
            mlp_out_norm=optional(plan.mlp_out_norm),
        )

    def _matrix(self, plan: MatrixPlan) -> PackedWeight:
        bias = None
        if plan.bias and plan.adds_bias:
            bias = torch.cat([self._weights.vector(f"{piece.module}.bias", piece.rows) for piece in plan.pieces])
        matrix = self._kernels.pack(
            Weight(self._weights.matrix(plan)),
            bias=bias,
            gated=plan.gated,
            lora=stack_updates(self._adapters, plan),
            quantize="int8" if self._int8 and (not plan.exact) else None,
        )
        self._progress.advance(plan.size(self._dtype, self._int8))
        return matrix

    def _norm(self, plan: NormPlan) -> NormParams:
        spec = self._spec

        def read(kind: str) -> torch.Tensor:
            return self._weights.vector(f"{plan.module}.{kind}", range(plan.width)).to(self._kernels.device)

        bias = read("bias") if spec.layer_norm else None
        return NormParams(read("weight") + spec.norm_offset, spec.norm_eps, bias, center=spec.layer_norm)
