"""The definition of every op, in plain torch. It is written to be read, and is slow.

It computes in fp32 and rounds once, at the end of an op. Weights stay [out, in], with codes of fewer
than 8 bits packed by `pack_bits`. A cache is [blocks, kv_heads, block_size, D].
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tokenwire_kernels import reference_mixers, reference_routing
from tokenwire_kernels.codes import CODE_TYPES, FP8_MAX, pack_bits, unpack_bits
from tokenwire_kernels.ops import (
    SILU_LIMIT,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    AttentionParams,
    Kernels,
    KVCache,
    LatentCache,
    LoraStack,
    NormParams,
    PackedWeight,
    RecentTokens,
    RecurrenceParams,
    RoutingParams,
    SamplingTensors,
    TokenBatch,
)
from tokenwire_kernels.packing import lora_dtype, parts_to_pack
from tokenwire_kernels.quantize import dequantize, fp8_span, round_to_fp8
from tokenwire_kernels.quantize import quantize as quantize_int8
from tokenwire_kernels.weight import FusedWeight, Quantization, Weight

_LOW_32 = 0xFFFFFFFF
_QUERIES_AT_ONCE = 64  # all the scores of a long prompt would take gigabytes
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
    "clamped_silu": lambda x: functional.silu(x.clamp(max=SILU_LIMIT)),
    "clamped_swiglu": lambda x: x.clamp(max=SWIGLU_LIMIT) * (SWIGLU_ALPHA * x.clamp(max=SWIGLU_LIMIT)).sigmoid(),
}


class ReferenceKernels(Kernels):
    name = "reference"
    batch_invariant = False

    def __init__(self, device: torch.device, fp8_arithmetic: bool = False) -> None:
        self.device = device
        self.fp8_arithmetic = fp8_arithmetic

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self.device.type == "cpu" else dtype

    def pack(
        self,
        weight: Weight | FusedWeight,
        *,
        bias: Tensor | None = None,
        gated: bool = False,
        lora: LoraStack | None = None,
        quantize: Quantization | None = None,
        dtype: torch.dtype | None = None,
        integer_inputs: bool = True,
    ) -> PackedWeight:
        parts = [self._pack_part(part, quantize == "int8") for part in parts_to_pack(weight, gated, quantize)]
        matrix = parts[0]
        if len(parts) > 1:
            rows, depth = weight.shape[-2:]
            matrix = PackedWeight(rows, depth, gated, torch.empty(0), experts=matrix.experts, parts=tuple(parts))
        if lora is not None:
            dtype = lora_dtype(weight, dtype)
            lora = LoraStack(self._upload(lora.a, dtype), self._upload(lora.b, dtype))
        return replace(matrix, gated=gated, bias=None if bias is None else self._upload(bias, torch.float32), lora=lora)

    def write_lora(self, matrix: PackedWeight, first: int, updates: LoraStack) -> None:
        assert matrix.lora is not None
        matrix.lora.a[first : first + len(updates.a)].copy_(updates.a)
        matrix.lora.b[first : first + len(updates.b)].copy_(updates.b)

    def with_bias(self, matrix: PackedWeight, bias: Tensor) -> PackedWeight:
        return replace(matrix, bias=self._upload(bias, torch.float32))

    def _pack_part(self, weight: Weight, int8: bool) -> PackedWeight:
        values, scale = quantize_int8(weight.codes) if int8 else (weight.codes, None)
        quantized = None
        if weight.format != "float":
            bits = CODE_TYPES[weight.format].bits
            values = pack_bits(values, bits) if bits < 8 else values
            tensors = weight.tables | {"group_index": weight.group_index}
            uploaded: dict[str, Any] = {name: self._upload(each) for name, each in tensors.items() if each is not None}
            quantized = replace(weight, codes=torch.empty_like(weight.codes, device="meta"), **uploaded)
        return PackedWeight(
            out_features=weight.shape[-2],
            in_features=weight.shape[-1],
            gated=False,
            weight=self._upload(values),
            scale=None if scale is None else self._upload(scale),
            experts=weight.shape[0] if len(weight.shape) == 3 else 0,
            quantized=quantized,
        )

    def _upload(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return tensor.to(self.device, dtype or tensor.dtype, copy=True, memory_format=torch.contiguous_format)

    def new_cache(self, num_blocks: int, block_size: int, params: AttentionParams, dtype: torch.dtype) -> KVCache:
        shape = (num_blocks, params.num_kv_heads, block_size, params.head_dim)
        keys, values = (torch.empty(shape, dtype=dtype, device=self.device) for _ in range(2))
        return KVCache(keys, values, block_size)

    def embed(self, out: Tensor, table: PackedWeight, ids: Tensor, scale: float = 1.0) -> None:
        if table.parts:
            raise ValueError("an embedding table is one plain matrix")
        out.copy_(_dequantize(table, ids.long()) * scale)

    def gather(self, out: Tensor, x: Tensor, rows: Tensor) -> None:
        torch.index_select(x, 0, rows, out=out)

    def norm(self, out: Tensor, x: Tensor, norm: NormParams, residual: Tensor | None = None) -> None:
        if residual is not None:
            x = residual.add_(x)
        out.copy_(_normalize(x.float(), norm))

    def norm_groups(self, out: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> None:
        out.copy_(_normalize(x.float(), NormParams(x.new_ones(1) if weight is None else weight, eps)))

    def multiply_add(
        self,
        out: Tensor,
        x: Tensor,
        gate: Tensor | None = None,
        activation: Activation | None = None,
        addend: Tensor | None = None,
    ) -> None:
        y = x.float() * (1 if gate is None else _activate(gate.float(), activation, gated=False))
        out.copy_(y if addend is None else y + addend)

    def rotate(self, x: Tensor, rope: Tensor, positions: Tensor, interleaved: bool) -> None:
        x.copy_(_apply_rope(x, None, rope, positions, interleaved))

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
        y = _linear(x.float(), matrix, adapters, fp8=self.fp8_arithmetic)
        out.copy_(_soft_cap(_activate(y, activation, matrix.gated), soft_cap))

    def linear_by_head(self, out: Tensor, x: Tensor, stack: PackedWeight, adapters: Tensor | None = None) -> None:
        for head in range(stack.experts):
            out[:, head] = _linear(x[:, head].float(), stack, adapters, head)

    def route(
        self, chosen: Tensor, weights: Tensor, logits: Tensor, params: RoutingParams, preset: Tensor | None = None
    ) -> None:
        reference_routing.route(chosen, weights, logits, params, preset)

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
        total, fp8 = torch.zeros_like(out, dtype=torch.float32), self.fp8_arithmetic
        for expert in range(up.experts):
            rows, ranks = torch.where(chosen == expert)
            if len(rows):
                row_adapters = None if adapters is None else adapters[rows]
                inner = _activate(_linear(x[rows].float(), up, row_adapters, expert, fp8), activation, up.gated)
                result = _linear(inner, down, row_adapters, expert, fp8)
                total.index_add_(0, rows, result if weights is None else weights[rows, ranks, None] * result)
        out.copy_(total)

    def rope_and_cache(self, qkv: Tensor, cache: KVCache, batch: TokenBatch, params: AttentionParams) -> None:
        queries, keys, values = _split_qkv(qkv, params)
        queries.copy_(_apply_rope(queries, params.q_norm, params.rope, batch.positions, params.rope_interleaved))
        rotated = _apply_rope(keys, params.k_norm, params.rope, batch.positions, params.rope_interleaved)
        live = batch.slots >= 0
        slots = batch.slots[live].long()
        blocks, offsets = slots // cache.block_size, slots % cache.block_size
        cache.keys[blocks, :, offsets] = _to_cache(rotated[live], cache.keys.dtype, params.k_scale)
        cache.values[blocks, :, offsets] = _to_cache(values[live], cache.values.dtype, params.v_scale)

    def attention(self, out: Tensor, qkv: Tensor, cache: KVCache, batch: TokenBatch, params: AttentionParams) -> None:
        queries = _split_qkv(qkv, params)[0]
        group = params.num_heads // params.num_kv_heads
        starts = batch.query_starts.tolist()
        for sequence, (length, row) in enumerate(zip(batch.context_lens.tolist(), batch.table_rows, strict=True)):
            start, stop = starts[sequence], starts[sequence + 1]
            if start == stop:
                continue
            cached, window = length - (stop - start), params.window or length
            oldest = cached - cached % window if params.chunked else max(cached + 1 - window, 0)
            positions = torch.arange(oldest, length, device=qkv.device)
            blocks, offsets = batch.block_table[row, positions // cache.block_size].long(), positions % cache.block_size
            keys = _from_cache(cache.keys[blocks, :, offsets], params.k_scale).repeat_interleave(group, 1)
            values = _from_cache(cache.values[blocks, :, offsets], params.v_scale).repeat_interleave(group, 1)
            for first in range(start, stop, _QUERIES_AT_ONCE):
                chunk = slice(first, min(first + _QUERIES_AT_ONCE, stop))
                scores = torch.einsum("qhd,khd->hqk", queries[chunk].float(), keys) * params.scale
                own = positions[start - stop :][chunk.start - start : chunk.stop - start, None]
                reach = own % window + 1 if params.chunked else window
                ends = own + 1 if batch.visible_ends is None else batch.visible_ends[chunk, None]
                masked = (positions >= ends) | ((own - positions).abs() >= reach)  # [queries, positions]
                if (bias := params.position_bias) is not None:
                    scores += bias[:, bias.shape[1] // 2 + positions - own]
                scores = _soft_cap(scores, params.soft_cap).masked_fill(masked, -torch.inf)
                if params.sinks is not None:
                    scores = torch.cat([scores, params.sinks[:, None, None].expand(-1, len(own), 1)], dim=-1)
                out[chunk] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(keys)], values).flatten(1)

    def cache_latents(self, x: Tensor, cache: LatentCache, batch: TokenBatch) -> None:
        live = (batch.slots >= 0) & ((batch.positions + 1) % cache.rate == 0)
        cache.rows[batch.slots[live].long() // cache.stride] = _to_cache(x[live], cache.rows.dtype, 1.0)

    def select_tokens(
        self, selected: Tensor, queries: Tensor, weights: Tensor, cache: LatentCache, batch: TokenBatch
    ) -> None:
        reference_mixers.select_tokens(selected, queries, weights, cache, batch)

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
        whole = queries if rope_queries is None else torch.cat([queries, rope_queries], -1)
        reference_mixers.latent_attention(out, whole, cache, batch, scale, selected, recent)

    def causal_conv(
        self, out: Tensor, x: Tensor, states: Tensor, batch: TokenBatch, weight: Tensor, bias: Tensor | None
    ) -> None:
        reference_mixers.causal_conv(out, x, states, batch, weight, bias)

    def recurrence(
        self, out: Tensor, qkv: Tensor, gates: Tensor, states: Tensor, batch: TokenBatch, params: RecurrenceParams
    ) -> None:
        reference_mixers.recurrence(out, qkv, gates, states, batch, params)

    def compress(self, out: Tensor, x: Tensor, states: Tensor, batch: TokenBatch, bias: Tensor) -> None:
        reference_mixers.compress(out, x, states, batch, bias)

    def stream_weights(self, x: Tensor, streams: int, scales: Tensor, bias: Tensor, rounds: int, eps: float) -> None:
        reference_routing.stream_weights(x, streams, scales, bias, rounds, eps)

    def adjust(self, logits: Tensor, rows: Tensor, ids: Tensor, penalty: Tensor, offset: Tensor) -> None:
        picked = logits[rows, ids]
        logits[rows, ids] = torch.where(picked > 0, picked / penalty, picked * penalty) + offset

    def mask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        ids = torch.arange(logits.shape[1], device=logits.device)
        allowed = (bitmask[:, ids // 32] >> (ids % 32)) & 1
        logits[rows] = logits[rows].masked_fill(allowed == 0, -torch.inf)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def sample(self, logits: Tensor, sampling: SamplingTensors) -> Tensor:
        size = logits.shape[1]
        best = logits.amax(-1, keepdim=True)
        greedy = sampling.temperature[:, None] == 0
        z = (logits - best) / sampling.temperature[:, None].masked_fill(greedy, 1)

        ranked = z.sort(-1, descending=True).values
        k = torch.where(sampling.top_k > 0, sampling.top_k.clamp(max=size), size).long()[:, None]
        floor = ranked.gather(1, k - 1)
        mass = ranked.double().exp().masked_fill(ranked < floor, 0).cumsum(-1)
        last = (mass < sampling.top_p[:, None] * mass[:, -1:]).sum(-1, keepdim=True).clamp(max=size - 1)
        floor = torch.where(sampling.top_p[:, None] < 1, torch.maximum(floor, ranked.gather(1, last)), floor)
        floor = torch.maximum(floor, sampling.min_p.log()[:, None])

        noisy = (z + gumbel_noise(sampling.keys, size)).masked_fill(z < floor, -torch.inf)
        tokens = torch.where(greedy, logits, noisy).argmax(-1)
        return tokens.masked_fill(~best[:, 0].isfinite(), -1).int()


def gumbel_noise(keys: Tensor, size: int) -> Tensor:
    """[R, size] fp32 noise that depends on a row's key and the token id alone.

    A uniform number takes 23 bits plus a half. With more bits it could round to 1 and give infinite noise.
    """
    ids = torch.arange(size, device=keys.device)
    low, high = keys[:, None] & _LOW_32, (keys[:, None] >> 32) & _LOW_32
    bits = _murmur_mix((_murmur_mix(ids ^ low) + high) & _LOW_32)
    uniform = ((bits >> 9).float() + 0.5) * 2.0**-23
    return -(-uniform.log()).log()


def _murmur_mix(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer, on unsigned 32-bit numbers held in int64."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW_32
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW_32
    return x ^ (x >> 16)


def _dequantize(matrix: PackedWeight, index: Tensor | slice | int) -> Tensor:
    """Some rows of a matrix, or one expert of a stack, in fp32."""
    if matrix.parts:
        return torch.cat([_dequantize(part, index) for part in matrix.parts])
    values, quantized = matrix.weight[index], matrix.quantized
    if quantized is None:
        return values.float() if matrix.scale is None else dequantize(values, matrix.scale[index])
    bits = CODE_TYPES[quantized.format].bits
    chosen: dict[str, Any] = {name: table[index] for name, table in quantized.tables.items()}
    if matrix.experts and quantized.group_index is not None:
        chosen["group_index"] = quantized.group_index[index]
    codes = unpack_bits(values, bits, matrix.in_features) if bits < 8 else values
    return replace(quantized, codes=codes, **chosen).dequantize()


def _linear(x: Tensor, matrix: PackedWeight, adapters: Tensor | None, expert: int = 0, fp8: bool = False) -> Tensor:
    which = expert if matrix.experts else slice(None)
    bias, parts = None if matrix.bias is None else matrix.bias[which], matrix.parts or (matrix,)
    if fp8 and any(spans := [fp8_span(part.quantized) for part in parts]):
        inputs = [round_to_fp8(x, span) if span else x for span in spans]
        y = torch.cat([each @ _dequantize(part, which).T for each, part in zip(inputs, parts, strict=True)], -1)
        y = y if bias is None else y + bias
    else:
        y = functional.linear(x, _dequantize(matrix, which), bias)
    if matrix.lora is not None and adapters is not None:
        own = slice(expert, None, matrix.experts or 1)
        for index, (a, b) in enumerate(zip(matrix.lora.a[own], matrix.lora.b[own], strict=True)):
            y = torch.where((adapters == index)[:, None], y + x @ a.float().T @ b.float().T, y)
    return y


def _normalize(x: Tensor, norm: NormParams) -> Tensor:
    if norm.center:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
    return x if norm.bias is None else x + norm.bias


def _activate(y: Tensor, activation: Activation | None, gated: bool) -> Tensor:
    if gated:
        gate, up = y.chunk(2, dim=-1)
        if activation == "clamped_swiglu":
            up = up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
        elif activation == "clamped_silu":
            up = up.clamp(-SILU_LIMIT, SILU_LIMIT)
        return _activate(gate, activation, gated=False) * up
    return y if activation is None else _ACTIVATIONS[activation](y)


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def _to_cache(x: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    return ((x.float() / scale).clamp(-FP8_MAX, FP8_MAX) if dtype == torch.float8_e4m3fn else x).to(dtype)


def _from_cache(x: Tensor, scale: float) -> Tensor:
    return x.float() * scale if x.dtype == torch.float8_e4m3fn else x.float()


def _split_qkv(qkv: Tensor, params: AttentionParams) -> tuple[Tensor, Tensor, Tensor]:
    """Views of shape [T, heads, D]."""
    by_head = qkv.view(len(qkv), -1, params.head_dim)
    keys_at, values_at = params.num_heads, params.num_heads + params.num_kv_heads
    return by_head[:, :keys_at], by_head[:, keys_at:values_at], by_head[:, values_at:]


def _apply_rope(
    x: Tensor, norm: NormParams | None, rope: Tensor | None, positions: Tensor, interleaved: bool
) -> Tensor:
    x = x.float() if norm is None else _normalize(x.float(), norm)
    if rope is None:
        return x
    cos, sin = rope[positions, None].chunk(2, dim=-1)  # [T, 1, rotary / 2]
    rotary, rest = x[..., : rope.shape[1]], x[..., rope.shape[1] :]
    first, second = (rotary[..., 0::2], rotary[..., 1::2]) if interleaved else rotary.chunk(2, dim=-1)
    pairs = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=-1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), rest], dim=-1)
