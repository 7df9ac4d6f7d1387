"""The op interface on the C extension. Each op is checked and written to a program here, and computed there.

Outside `record`, each op is a one-op program that runs at once, so eager and recorded steps run the same code.
"""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor, float32, int32

from tokenwire_kernels.cpu import mixers, routing
from tokenwire_kernels.cpu._native import bind_thread, isas, start, usage
from tokenwire_kernels.cpu.arithmetic import (
    BFLOAT16_UNITS,
    FLOAT32,
    INTEGER_UNITS,
    UNIT_NUMBERS,
    Arithmetic,
    available_units,
)
from tokenwire_kernels.cpu.guard import RecordingGuard, unguarded
from tokenwire_kernels.cpu.memory import Arena, untouched
from tokenwire_kernels.cpu.packer import FLOATS, PanelPacker
from tokenwire_kernels.cpu.program import (
    ACTIVATIONS,
    NO_MATRIX_WITH_LORA,
    UP_ACTIVATIONS,
    CpuKVCache,
    OpKind,
    Program,
    cache_shape,
    check_attention_params,
    require,
)
from tokenwire_kernels.ops import (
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
    as_groups,
)
from tokenwire_kernels.packing import lora_dtype, parts_to_pack
from tokenwire_kernels.weight import FusedWeight, Quantization, Weight


class _Recording(threading.local):
    program: Program | None = None


class CpuKernels(Kernels):
    name = "cpu"
    batch_invariant = True
    device = torch.device("cpu")

    def __init__(self, threads: int, isa: str | None = None, arithmetic: Arithmetic = FLOAT32) -> None:
        """`threads` includes the calling thread. `isa` is one of `available_isas()`, and by default the fastest."""
        for unit, kind in (arithmetic.bfloat16, BFLOAT16_UNITS), (arithmetic.integer, INTEGER_UNITS):
            require(unit in (None, *available_units(kind)), f"this processor cannot multiply with '{unit}'")
        self.threads = threads
        self.arithmetic = arithmetic
        self.isa = isa or isas()[0]
        self._context = start(threads, self.isa)
        self._arena = Arena()
        self._recording = _Recording()

    @staticmethod
    def available_isas() -> tuple[str, ...]:
        return isas()

    def bind_threads(self, processors: Sequence[Collection[int]]) -> None:
        """Keeps each thread but the first, which is whichever one calls an op, on its own set of processors."""
        for thread, allowed in enumerate(processors[1:], 1):
            mask = sum(1 << processor for processor in allowed)
            bind_thread(self._context, thread, mask.to_bytes(max(allowed) // 64 * 8 + 8, "little"))

    def shared_work(self) -> tuple[int, float]:
        """How many jobs the threads have shared so far, each of which ends in a barrier, and their seconds."""
        return usage(self._context)

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return float32

    @unguarded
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
        parts = parts_to_pack(weight, gated, quantize)
        if lora is not None:
            dtype = lora_dtype(weight, dtype)
            lora = LoraStack(lora.a.to(dtype), lora.b.to(dtype))
        arithmetic = self.arithmetic if integer_inputs else replace(self.arithmetic, integer=None)
        packer = PanelPacker(self._arena, self._context, self._submit)
        return packer.pack(parts, bias, gated, lora, quantize == "int8", arithmetic)

    def write_lora(self, matrix: PackedWeight, first: int, updates: LoraStack) -> None:
        PanelPacker(self._arena, self._context, self._submit).write_lora(matrix, first, updates)

    def with_bias(self, matrix: PackedWeight, bias: Tensor) -> PackedWeight:
        if not matrix.parts:
            return replace(matrix, bias=bias.to(float32, copy=True))
        biases = bias.split_with_sizes([part.out_features for part in matrix.parts], -1)
        return replace(matrix, parts=tuple(map(self.with_bias, matrix.parts, biases)))

    def new_cache(self, num_blocks: int, block_size: int, params: AttentionParams, dtype: torch.dtype) -> KVCache:
        check_attention_params(params)
        require(dtype in (*FLOATS, torch.float8_e4m3fn), f"a cache cannot hold {dtype}")
        require(block_size > 0 and block_size.bit_count() == 1, f"the block size {block_size} is no power of two")
        shape = cache_shape(num_blocks * block_size, params)
        # Huge pages would not speed attention up, and every layer would page-fault 2 MiB in the same step.
        keys, values = (untouched(shape, dtype, huge=False) for _ in range(2))
        return CpuKVCache(keys, values, block_size, num_blocks * block_size)

    def untouched(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return untouched(shape, dtype, huge=False)

    @unguarded
    def embed(self, out: Tensor, table: PackedWeight, ids: Tensor, scale: float = 1.0) -> None:
        require(not (table.gated or table.experts or table.parts), "an embedding table is one plain matrix")
        p = self._program()
        structs = p.rows("out", out, table.in_features) + p.matrix(table)
        p.add(OpKind.EMBED, structs, "qd", p.address("ids", ids, int32, out.shape[0]), scale)
        self._submit(p)

    @unguarded
    def gather(self, out: Tensor, x: Tensor, rows: Tensor) -> None:
        p = self._program()
        structs = p.rows("out", out) + p.rows("x", x, out.shape[1])
        p.add(OpKind.GATHER, structs, "q", p.address("rows", rows, int32, out.shape[0]))
        self._submit(p)

    @unguarded
    def norm(self, out: Tensor, x: Tensor, norm: NormParams, residual: Tensor | None = None) -> None:
        p = self._program()
        structs = p.rows("out", out) + p.norm(norm, out.shape[1])
        inputs = p.address("x", x, float32, *out.shape), p.address("residual", residual, float32, *out.shape)
        p.add(OpKind.NORM, structs, "2q", *inputs)
        self._submit(p)

    @unguarded
    def norm_groups(self, out: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> None:
        p, shape = self._program(), out.shape
        require(weight is None or (weight.shape[-1], weight.stride(-1)) == (shape[2], 1), "the weight must fit a group")
        structs = p.view("out", out, shape) + p.view("x", x, shape) + p.view("weight", weight, shape, broadcast=True)
        p.add(OpKind.NORM_GROUPS, structs, "d", eps)
        self._submit(p)

    @unguarded
    def multiply_add(
        self,
        out: Tensor,
        x: Tensor,
        gate: Tensor | None = None,
        activation: Activation | None = None,
        addend: Tensor | None = None,
    ) -> None:
        p, shape = self._program(), as_groups(out).shape
        views = {"out": out, "x": x, "gate": None if gate is None else gate.expand(out.shape), "addend": addend}
        structs = (
            p.view(name, None if each is None else as_groups(each), shape, broadcast=name == "gate")
            for name, each in views.items()
        )
        p.add(OpKind.MULTIPLY_ADD, b"".join(structs), "q", ACTIVATIONS[activation])
        self._submit(p)

    @unguarded
    def rotate(self, x: Tensor, rope: Tensor, positions: Tensor, interleaved: bool) -> None:
        p = self._program()
        structs = p.view("x", x, x.shape) + p.rope_table(rope, x.shape[2])
        p.add(OpKind.ROTATE, structs, "2q", p.address("positions", positions, int32, len(x)), interleaved)
        self._submit(p)

    @unguarded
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
        require(not matrix.experts, "linear takes one matrix, not a stack")
        p = self._program()
        count, width = out.shape[0], matrix.out_features // (1 + matrix.gated)
        if out.shape != (count, width):
            raise ValueError(f"out must be {[count, width]}, not {list(out.shape)}")
        source = p.address("x", x, float32, count, matrix.in_features)
        require(source != out.data_ptr() or not count, "linear cannot write over its input")

        def add(out: Tensor, part: PackedWeight, activation: str | None, cap: float, times_out: bool) -> None:
            structs = p.rows("out", out, sliced=True) + p.matrix_with_lora(part)
            chosen = p.address("adapters", adapters if part.lora else None, int32, count)
            p.add(OpKind.LINEAR, structs, "4qd", source, chosen, ACTIVATIONS[activation], times_out, cap)

        if not matrix.parts:
            add(out, matrix, activation, soft_cap, False)
        elif matrix.gated:
            add(out, matrix.parts[0], activation, 0.0, False)
            add(out, matrix.parts[1], UP_ACTIVATIONS.get(activation), soft_cap, True)
        else:
            slices = out.split_with_sizes([part.out_features for part in matrix.parts], 1)
            for columns, part in zip(slices, matrix.parts, strict=True):
                add(columns, part, activation, soft_cap, False)
        self._submit(p)

    @unguarded
    def linear_by_head(self, out: Tensor, x: Tensor, stack: PackedWeight, adapters: Tensor | None = None) -> None:
        require(stack.experts and not (stack.gated or stack.parts), "linear_by_head takes one plain stack")
        p, shape = self._program(), (len(out), stack.experts)
        p.address("out", out, float32, *shape, stack.out_features)
        structs = p.rows("out", out.view(-1, stack.out_features)) + p.matrix_with_lora(stack)
        chosen = p.address("adapters", adapters if stack.lora else None, int32, len(out))
        p.add(OpKind.LINEAR_BY_HEAD, structs, "2q", p.address("x", x, float32, *shape, stack.in_features), chosen)
        self._submit(p)

    def route(
        self, chosen: Tensor, weights: Tensor, logits: Tensor, params: RoutingParams, preset: Tensor | None = None
    ) -> None:
        self._run(routing.route, chosen, weights, logits, params, preset)

    @unguarded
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
        require(0 < up.experts == down.experts, "both stacks need the same experts")
        fits = not down.gated and up.out_features == (1 + up.gated) * down.in_features
        require(fits, "down must take what up gives")
        p, stacks, (count, top_k) = self._program(), up.parts or (up,), (len(out), chosen.shape[1])
        gate_and_up = b"".join(map(p.matrix_with_lora, stacks)) + (b"" if up.parts else NO_MATRIX_WITH_LORA)
        p.add(
            OpKind.EXPERTS,
            p.rows("out", out, down.out_features) + gate_and_up + p.matrix_with_lora(down),
            "6q",
            p.address("x", x, float32, count, up.in_features),
            p.address("weights", weights, float32, count, top_k),
            p.address("chosen", chosen, int32, count, top_k),
            p.address("adapters", adapters if stacks[0].lora or down.lora else None, int32, count),
            top_k,
            ACTIVATIONS[activation],
        )
        self._submit(p)

    @unguarded
    def rope_and_cache(self, qkv: Tensor, cache: KVCache, batch: TokenBatch, params: AttentionParams) -> None:
        p = self._program()
        size, table = params.head_dim, p.rope_table(params.rope, params.head_dim)
        p.add(
            OpKind.ROPE,
            p.attention_layer(qkv, cache, params) + p.norm(params.q_norm, size) + p.norm(params.k_norm, size) + table,
            "3q",
            p.address("positions", batch.positions, int32, qkv.shape[0]),
            p.address("slots", batch.slots, int32, qkv.shape[0]),
            params.rope_interleaved,
        )
        self._submit(p)

    @unguarded
    def attention(self, out: Tensor, qkv: Tensor, cache: KVCache, batch: TokenBatch, params: AttentionParams) -> None:
        p = self._program()
        sequences, (height, width) = batch.context_lens.numel(), batch.block_table.shape
        bias_reach = 0 if params.position_bias is None else params.position_bias.shape[1] // 2
        p.add(
            OpKind.ATTENTION,
            p.attention_layer(qkv, cache, params),
            "9q2d6q",
            p.address("out", out, float32, qkv.shape[0], params.num_heads * params.head_dim),
            p.address("query_starts", batch.query_starts, int32, sequences + 1),
            p.address("context_lens", batch.context_lens, int32, sequences),
            p.address("table_rows", batch.table_rows, int32, sequences),
            p.address("block_table", batch.block_table, int32, height, width),
            sequences,
            height,
            width,
            params.window,
            params.scale,
            params.soft_cap,
            p.address("sinks", params.sinks, float32, params.num_heads),
            params.chunked,
            p.address("visible_ends", batch.visible_ends, int32, qkv.shape[0]),
            p.address("position_bias", params.position_bias, float32, params.num_heads, 2 * bias_reach),
            bias_reach,
            UNIT_NUMBERS[self.arithmetic.bfloat16 if cache.keys.dtype is torch.bfloat16 else None],
        )
        self._submit(p)

    def cache_latents(self, x: Tensor, cache: LatentCache, batch: TokenBatch) -> None:
        self._run(mixers.cache_latents, x, cache, batch)

    def select_tokens(
        self, selected: Tensor, queries: Tensor, weights: Tensor, cache: LatentCache, batch: TokenBatch
    ) -> None:
        self._run(mixers.select_tokens, selected, queries, weights, cache, batch)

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
        self._run(mixers.latent_attention, out, queries, rope_queries, cache, batch, scale, selected, recent)

    def causal_conv(
        self, out: Tensor, x: Tensor, states: Tensor, batch: TokenBatch, weight: Tensor, bias: Tensor | None
    ) -> None:
        self._run(mixers.causal_conv, out, x, states, batch, weight, bias)

    def recurrence(
        self, out: Tensor, qkv: Tensor, gates: Tensor, states: Tensor, batch: TokenBatch, params: RecurrenceParams
    ) -> None:
        self._run(mixers.recurrence, out, qkv, gates, states, batch, params)

    def compress(self, out: Tensor, x: Tensor, states: Tensor, batch: TokenBatch, bias: Tensor) -> None:
        self._run(mixers.compress, out, x, states, batch, bias)

    def stream_weights(self, x: Tensor, streams: int, scales: Tensor, bias: Tensor, rounds: int, eps: float) -> None:
        self._run(routing.stream_weights, x, streams, scales, bias, rounds, eps)

    @unguarded
    def adjust(self, logits: Tensor, rows: Tensor, ids: Tensor, penalty: Tensor, offset: Tensor) -> None:
        p, count = self._program(), rows.numel()
        p.add(
            OpKind.ADJUST,
            p.rows("logits", logits, sliced=True),
            "5q",
            p.address("rows", rows, int32, count),
            p.address("ids", ids, int32, count),
            p.address("penalty", penalty, float32, count),
            p.address("offset", offset, float32, count),
            count,
        )
        self._submit(p)

    @unguarded
    def mask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        p, count = self._program(), rows.numel()
        structs = p.rows("logits", logits, sliced=True)
        words = max(bitmask.shape[-1], -(-logits.shape[1] // 32))
        addresses = p.address("rows", rows, int32, count), p.address("bitmask", bitmask, int32, count, words)
        p.add(OpKind.MASK, structs, "4q", *addresses, count, words)
        self._submit(p)

    @unguarded
    def log_softmax(self, logits: Tensor) -> Tensor:
        p, out = self._program(), torch.empty(logits.shape, dtype=float32)
        p.add(
            OpKind.LOG_SOFTMAX, p.rows("logits", logits, sliced=True), "q", p.address("out", out, float32, *out.shape)
        )
        self._submit(p)
        return out

    @unguarded
    def sample(self, logits: Tensor, sampling: SamplingTensors) -> Tensor:
        p, count = self._program(), logits.shape[0]
        tokens = torch.empty(count, dtype=int32)
        p.add(
            OpKind.SAMPLE,
            p.rows("logits", logits, sliced=True),
            "6q",
            p.address("tokens", tokens, int32, count),
            p.address("temperature", sampling.temperature, float32, count),
            p.address("top_k", sampling.top_k, int32, count),
            p.address("top_p", sampling.top_p, float32, count),
            p.address("min_p", sampling.min_p, float32, count),
            p.address("keys", sampling.keys, torch.int64, count),
        )
        self._submit(p)
        return tokens

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        require(self._recording.program is None, "a recording is already under way")
        program = self._recording.program = Program(self._context)
        try:
            with RecordingGuard():
                step()
        finally:
            self._recording.program = None
        program.seal()
        return program

    def between_ops(self, action: Callable[[], None]) -> None:
        if self._recording.program is None:
            action()
        else:
            self._recording.program.add_action(action)

    @unguarded
    def _run(self, write_op: Callable[..., None], *arguments: object) -> None:
        write_op(p := self._program(), *arguments)
        self._submit(p)

    def _program(self) -> Program:
        return self._recording.program or Program(self._context)

    def _submit(self, program: Program) -> None:
        if program is not self._recording.program:
            program.seal()
            program()
