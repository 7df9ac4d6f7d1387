"""The ops as Triton kernels, with cuBLAS for plain matmuls.

Invariants:
- No op reads a tensor's values on the host, so any of them can be captured in a CUDA graph.
- For one model, the number of rows alone selects a kernel's variant. A warm-up at each power of two,
  and at the largest number of rows, compiles every variant.
- Weights and the cache are laid out as the reference's are, so any one op can be handed back to it.
- An offset that can pass 2 ** 31 is 64-bit.
"""

from dataclasses import replace

import torch
import triton
from torch import Tensor

from tokenwire_kernels.ops import (
    Activation,
    AttentionParams,
    KVCache,
    LatentCache,
    NormParams,
    PackedWeight,
    RecentTokens,
    RecurrenceParams,
    RoutingParams,
    SamplingTensors,
    TokenBatch,
)
from tokenwire_kernels.quantize import fp8_span
from tokenwire_kernels.reference import ReferenceKernels
from tokenwire_kernels.triton import (
    attention,
    epilogue,
    experts,
    fp8,
    indexer,
    latent,
    lora,
    matmul,
    quantized,
    recurrent,
    rope,
    routing,
    sample,
    views,
)
from tokenwire_kernels.triton import logits as logits_ops
from tokenwire_kernels.triton.language import INTERPRETED
from tokenwire_kernels.triton.rows import gather_rows, normalize, sum_in_order
from tokenwire_kernels.weight import Weight

# The reference's versions of these read tensor values.
_READ_ON_THE_HOST = {
    *("experts", "rope_and_cache", "attention"),
    *("cache_latents", "select_tokens", "latent_attention", "causal_conv", "recurrence", "compress"),
}


class TritonKernels(ReferenceKernels):
    """Inherits the reference's layouts, and replaces every op. Launches go to the thread's current device."""

    name = "triton"

    def __init__(self, device: torch.device, deterministic: bool, fp8_arithmetic: bool = False) -> None:
        """`fp8_arithmetic` needs sm_89 or later."""
        super().__init__(device, fp8_arithmetic)
        self.batch_invariant = self._deterministic = deterministic
        self.capturable = True
        if INTERPRETED:
            self._num_sms = 2  # few, so that small inputs reach the paths for large ones
        elif device.type == "cpu":
            raise RuntimeError("Triton kernels need a GPU, or TRITON_INTERPRET=1 to run slowly on the CPU")
        else:
            properties = triton.runtime.driver.active.utils.get_device_properties(device.index or 0)
            self._num_sms = properties["multiprocessor_count"]

    def fall_back(self, op: str) -> None:
        """Hands one op to the reference, which is slow and not batch-invariant."""
        setattr(self, op, getattr(ReferenceKernels(self.device), op))
        self.batch_invariant = False
        self.capturable &= op not in _READ_ON_THE_HOST

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def _pack_part(self, weight: Weight, int8: bool) -> PackedWeight:
        if self.fp8_arithmetic and weight.scales is not None and fp8_span(weight) == weight.shape[-1]:
            weight = replace(weight, scales=weight.scales.float())  # as torch._scaled_mm takes them
        return super()._pack_part(weight, int8)

    def embed(self, out: Tensor, table: PackedWeight, ids: Tensor, scale: float = 1.0) -> None:
        if table.parts:
            raise ValueError("an embedding table is one plain matrix")
        if len(out) and table.quantized:
            quantized.embed(out, table, ids, scale)
        elif len(out):
            gather_rows(out, table.weight, ids, table.scale, scale)

    def gather(self, out: Tensor, x: Tensor, rows: Tensor) -> None:
        if len(out):
            gather_rows(out, x, rows)

    def norm(self, out: Tensor, x: Tensor, norm: NormParams, residual: Tensor | None = None) -> None:
        if len(out):
            normalize(out, x, norm, residual)

    def norm_groups(self, out: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> None:
        if len(out):
            views.norm_groups(out, x, weight, eps)

    def multiply_add(
        self,
        out: Tensor,
        x: Tensor,
        gate: Tensor | None = None,
        activation: Activation | None = None,
        addend: Tensor | None = None,
    ) -> None:
        if len(out):
            views.multiply_add(out, x, gate, activation, addend)

    def rotate(self, x: Tensor, rope: Tensor, positions: Tensor, interleaved: bool) -> None:
        if len(x):
            views.rotate(x, rope, positions, interleaved)

    def linear(
        self,
        out: Tensor,
        x: Tensor,
        matrix: PackedWeight,
        *,
        activation: Activation | None = None,
        adapters: Tensor | None = None,
        soft_cap: float = 0.0,
    ) -> None:
        if not len(out):
            return
        y = out.new_empty((len(out), matrix.out_features)) if matrix.gated else out
        plain = matrix.scale is None and matrix.quantized is None and not matrix.parts
        widens_on_cpu = y.dtype != x.dtype and y.is_cpu  # which torch does only on a GPU
        if self.fp8_arithmetic and not self._deterministic and fp8.fits_scaled_mm(y, matrix):
            fp8.scaled_mm(y, x, matrix)
        elif self._deterministic or not plain or widens_on_cpu:
            matmul.matmul(y, x, matrix, self._num_sms, self.fp8_arithmetic)
        elif y.dtype == x.dtype:
            torch.mm(x, matrix.weight.T, out=y)
        else:
            torch.mm(x, matrix.weight.T, out_dtype=y.dtype, out=y)
        update = None
        if matrix.lora is not None and adapters is not None:
            update = lora.shrink(x, matrix.lora.a, adapters), matrix.lora.b, adapters
        if matrix.gated or matrix.bias is not None or update or activation or soft_cap:
            epilogue.apply_epilogue(out, y, bias=matrix.bias, lora=update, activation=activation, soft_cap=soft_cap)

    def linear_by_head(self, out: Tensor, x: Tensor, stack: PackedWeight, adapters: Tensor | None = None) -> None:
        if len(out):
            experts.linear_by_head(out, x, stack, adapters, self._num_sms)

    def route(
        self, chosen: Tensor, weights: Tensor, logits: Tensor, params: RoutingParams, preset: Tensor | None = None
    ) -> None:
        if len(logits):
            routing.route(chosen, weights, logits, params, preset)

    def experts(
        self,
        out: Tensor,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor | None,
        up: PackedWeight,
        down: PackedWeight,
        *,
        activation: Activation,
        adapters: Tensor | None = None,
    ) -> None:
        if len(out):
            experts.fused_experts(
                out, x, chosen, weights, up, down, activation, adapters, self._num_sms, self.fp8_arithmetic
            )

    def rope_and_cache(self, qkv: Tensor, cache: KVCache, batch: TokenBatch, params: AttentionParams) -> None:
        if len(qkv):
            rope.rope_and_cache(qkv, cache, batch, params)

    def attention(self, out: Tensor, qkv: Tensor, cache: KVCache, batch: TokenBatch, params: AttentionParams) -> None:
        if len(batch.context_lens) and batch.max_query_len:
            attention.attention(out, qkv, cache, batch, params, self._num_sms, self._deterministic)

    def cache_latents(self, x: Tensor, cache: LatentCache, batch: TokenBatch) -> None:
        if len(x):
            latent.cache_latents(x, cache, batch)

    def select_tokens(
        self, selected: Tensor, queries: Tensor, weights: Tensor, cache: LatentCache, batch: TokenBatch
    ) -> None:
        if len(selected):
            indexer.select_tokens(selected, queries, weights, cache, batch, self._num_sms)

    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        rope_queries: Tensor | None,
        cache: LatentCache | None,
        batch: TokenBatch,
        scale: float,
        selected: Tensor | None = None,
        recent: RecentTokens | None = None,
    ) -> None:
        if len(out):
            latent.latent_attention(out, queries, rope_queries, cache, batch, scale, selected, recent, self._num_sms)

    def causal_conv(
        self, out: Tensor, x: Tensor, states: Tensor, batch: TokenBatch, weight: Tensor, bias: Tensor | None
    ) -> None:
        if len(out):
            recurrent.causal_conv(out, x, states, batch, weight, bias)

    def recurrence(
        self, out: Tensor, qkv: Tensor, gates: Tensor, states: Tensor, batch: TokenBatch, params: RecurrenceParams
    ) -> None:
        if len(out):
            recurrent.recurrence(out, qkv, gates, states, batch, params)

    def compress(self, out: Tensor, x: Tensor, states: Tensor, batch: TokenBatch, bias: Tensor) -> None:
        if len(out):
            recurrent.compress(out, x, states, batch, bias)

    def stream_weights(self, x: Tensor, streams: int, scales: Tensor, bias: Tensor, rounds: int, eps: float) -> None:
        if len(x):
            routing.stream_weights(x, streams, scales, bias, rounds, eps)

    def sum_in_order(self, out: Tensor, terms: Tensor) -> None:
        if len(out):
            sum_in_order(out, terms)

    def adjust(self, logits: Tensor, rows: Tensor, ids: Tensor, penalty: Tensor, offset: Tensor) -> None:
        if len(rows):
            logits_ops.adjust(logits, rows, ids, penalty, offset)

    def mask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        if len(rows):
            logits_ops.mask(logits, rows, bitmask)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits_ops.log_softmax(logits)

    def sample(self, logits: Tensor, sampling: SamplingTensors) -> Tensor:
        return sample.sample(logits, sampling, self._num_sms)
