"""Records the launches that TritonKernels makes for a given card, and compiles them with no GPU.

    python -m tests.support.gpu_compile compile 90 bfloat16 [CASE ...]   one JSON line a compiled kernel
    python -m tests.support.gpu_compile variants 90 bfloat16             the kernels that a warm-up misses

It runs without TRITON_INTERPRET, and so in a process of its own. The ops get tensors with no storage at
real models' shapes, so the signatures, specialisations and options are the ones that serving would use.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.support.weight_cases import LAYOUTS, random_weight
from tokenwire_kernels.ops import (
    AttentionParams,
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
from tokenwire_kernels.triton import TritonKernels

PROCESSORS = {80: 108, 86: 72, 89: 58, 90: 132, 100: 148}  # A100, A10, L4, H100, B200
META = torch.device("meta")
PLAIN_ROUTING = RoutingParams(normalize=True)
OPTIONS = ("num_warps", "num_stages", "enable_fp_fusion")


class LaunchRecorder:
    def __init__(self, arch):
        self.target, self.launches, self.case = GPUTarget("cuda", arch, 32), {}, ""
        utils = SimpleNamespace(get_device_properties=lambda index: {"multiprocessor_count": PROCESSORS[arch]})
        driver = SimpleNamespace(
            utils=utils,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: self.target,
        )
        triton.runtime.driver.set_active(driver)
        triton.knobs.runtime.jit_cache_hook = self.note

    def note(self, *, key, fn, compile, **_):
        self.launches.setdefault((fn.name, key), (self.case, fn.jit_function, compile))
        return True  # neither compile nor launch

    def compile(self, case, function, launch):
        source = ASTSource(function, launch["signature"], launch["constants"], launch["configs"][0])
        kernel = triton.compile(source, target=self.target, options={name: launch[name] for name in OPTIONS})
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        ptx = kernel.asm["ptx"]
        constants = {function.arg_names[path[0]]: value for path, value in launch["constants"].items()}
        return {
            "case": case,
            "name": function.__name__,
            "constants": {name: value for name, value in constants.items() if name.isupper()},
            "warps": launch["num_warps"],
            "shared": kernel.metadata.shared,
            "registers": int(re.search(r"REG:(\d+)", usage)[1]),
            "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
            "mma": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S+", ptx))),
            "operand_widths": sorted(set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"]))),
            "wide_async_copies": bool(re.search(r"cp\.async\.cg.*(0x10|, 16)\b", ptx)),
            "approximate_log": "lg2.approx" in ptx,
            "hash": kernel.hash,
        }


class MetaModel:
    """Calls ops as a decoder and a sampler would."""

    def __init__(self, dtype, deterministic=False, fp8=False):
        self.dtype, self.kernels = dtype, TritonKernels(META, deterministic, fp8)

    def new(self, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype or self.dtype, device=META)

    def column(self, size, dtype=torch.int32):
        """A slice of some packed buffer, aligned or not."""
        return self.new(size + 4, dtype=dtype)[random.randrange(4) :][:size]

    def norm_of(self, size, center=False):
        weight = self.new(size, dtype=torch.float32)
        return NormParams(weight, 1e-5, weight if center else None, center)

    def matrix(self, *shape, int8=False, gated=False, bias=False, rank=0, layout=None):
        if layout:
            with META:
                return self.kernels.pack(random_weight(layout, *shape), gated=gated)
        *experts, columns, depth = shape
        updates = 4 * (sum(experts) or 1)
        return PackedWeight(
            columns,
            depth,
            gated,
            self.new(*shape, dtype=torch.int8 if int8 else None),
            self.new(*shape[:-1], -(-depth // 64), dtype=torch.float32) if int8 else None,
            self.new(*shape[:-1], dtype=torch.float32) if bias else None,
            LoraStack(self.new(updates, rank, depth), self.new(updates, columns, rank)) if rank else None,
            sum(experts),
        )

    def rows(self, tokens, size, center=False, **features):
        x = self.new(tokens, size)
        self.kernels.embed(x, self.matrix(128256, size, **features), self.column(tokens))
        self.kernels.norm(x, x, self.norm_of(size, center), x)
        self.kernels.sum_in_order(x, self.new(4, tokens, size))

    def linear(self, tokens, columns, depth, activation=None, cap=0.0, **features):
        matrix = self.matrix(columns, depth, **features)
        out = self.new(tokens, columns // (1 + matrix.gated), dtype=torch.float32 if cap else None)
        x, adapters = self.new(tokens, depth), self.column(tokens)
        self.kernels.linear(out, x, matrix, activation=activation, adapters=adapters, soft_cap=cap)

    def experts(self, tokens, count, top_k, size, inner, rank=0, routing=PLAIN_ROUTING, activation="silu", **features):
        x, routes = self.new(tokens, size), self.new(tokens, count, dtype=torch.float32)
        up, down = (
            self.matrix(count, 2 * inner, size, gated=True, rank=2 * rank, **features),
            self.matrix(count, size, inner, rank=rank, **features),
        )
        adapters = self.column(tokens)
        chosen, weights = self.new(tokens, top_k, dtype=torch.int32), self.new(tokens, top_k, dtype=torch.float32)
        self.kernels.route(chosen, weights, routes, routing)
        self.kernels.experts(x, x, chosen, weights, up, down, activation=activation, adapters=adapters)

    def batch(self, lengths):
        tokens, count, column = sum(lengths), len(lengths), self.column
        per_token, per_sequence = (column(tokens) for _ in range(4)), (column(count + n) for n in (1, 0, 0))
        table = self.new(256, 2048, dtype=torch.int32)
        return TokenBatch(*per_token, *per_sequence, table, column(count), max(lengths), column(count), column(tokens))

    def latent(self, lengths, heads=32, fp8=False):
        """At DeepSeek V3.2's sizes."""
        tokens, batch, kernels = sum(lengths), self.batch(lengths), self.kernels
        cache, keys = (
            LatentCache(self.new(1 << 22, width, dtype=torch.float8_e4m3fn if fp8 else None), 16)
            for width in (576, 128)
        )
        latents, queries = self.new(tokens, 1, 2112)[..., 1536:], self.new(tokens, heads, 192)
        plain, absorbed = self.new(tokens, heads, 128), self.new(tokens, heads, 512)
        selected = self.new(tokens, 2048, dtype=torch.int32)
        kernels.norm_groups(latents[..., :512], latents[..., :512], self.norm_of(512).weight, 1e-6)
        kernels.rotate(queries[..., 128:], self.new(32768, 64, dtype=torch.float32), batch.positions, True)
        kernels.multiply_add(plain, queries[..., :128])
        kernels.linear_by_head(absorbed, plain, self.matrix(heads, 512, 128))
        kernels.cache_latents(latents[:, 0], cache, batch)
        kernels.select_tokens(selected, self.new(tokens, 64, 128), self.new(tokens, 64), keys, batch)
        kernels.latent_attention(absorbed, absorbed, queries[..., 128:], cache, batch, 0.1, selected)

    def compressed(self, lengths):
        """At DeepSeek V4's sizes."""
        tokens, batch, kernels = sum(lengths), self.batch(lengths), self.kernels
        states, bias, weights, logits, preset = (
            self.new(*shape, dtype=torch.float32)
            for shape in ((9, 6, 512), (4, 1024), (tokens, 24), (tokens, 256), (tokens, 6))
        )
        queries, entries = self.new(tokens, 32, 512), LatentCache(self.new(1 << 20, 512), 16, 4, 4)
        recent = RecentTokens(LatentCache(self.new(1 << 22, 512), 16), 128, self.norm_of(32).weight, batch.table_rows)
        kernels.compress(self.new(tokens, 512), self.new(tokens, 2048), states, batch, bias)
        kernels.stream_weights(weights, 4, bias[0, :3], bias[0, :24], 20, 1e-6)
        kernels.route(preset.int(), preset, logits, RoutingParams("sqrt_softplus", normalize=True), preset)
        kernels.latent_attention(
            queries, queries, None, entries, batch, 0.1, self.new(tokens, 512, dtype=torch.int32), recent
        )
        kernels.latent_attention(queries, queries, None, None, batch, 0.1, None, recent)

    def recurrent(self, lengths, mamba=False):
        tokens, batch, by_head = sum(lengths), self.batch(lengths), self.norm_of(32).weight
        params = RecurrenceParams(32, 16, 128, 128, by_head, by_head, by_head if mamba else None)
        projected, qkv, out = self.new(tokens, 12352), self.new(tokens, 8192), self.new(tokens, 4096)
        history, matrices, taps = (self.new(*s, dtype=torch.float32) for s in ((9, 3, 8192), (9, 32, 16384), (4, 8192)))
        self.kernels.causal_conv(qkv, projected[:, :8192], history, batch, taps, taps[0] if mamba else None)
        self.kernels.recurrence(out, qkv, projected[:, 12288:], matrices, batch, params)
        self.kernels.multiply_add(out, out, projected[:, 8192:12288], "silu")

    def attention(
        self, lengths, num_heads, num_kv_heads, head_dim, rotary=None, norms=False, fp8=False, ahead=False, **settings
    ):
        tokens, batch = sum(lengths), self.batch(lengths)
        if ahead:
            batch = replace(batch, visible_ends=batch.positions)
        rope = self.new(32768, rotary or head_dim, dtype=torch.float32)
        norm = self.norm_of(head_dim) if norms else None
        heads = AttentionParams(num_heads, num_kv_heads, head_dim, 0.1, rope=rope, q_norm=norm, k_norm=norm, **settings)
        qkv = self.new(tokens, (num_heads + 2 * num_kv_heads) * head_dim)
        cache = self.kernels.new_cache(200_000, 16, heads, torch.float8_e4m3fn if fp8 else self.dtype)
        self.kernels.rope_and_cache(qkv, cache, batch, heads)
        self.kernels.attention(self.new(tokens, num_heads * head_dim), qkv, cache, batch, heads)

    def sampling(self, rows, size):
        logits, column = self.new(rows + 1, size + 1, dtype=torch.float32)[rows % 2 :][:rows, :size], self.column
        floats = column(rows, torch.float32)
        self.kernels.adjust(logits, column(rows), column(rows), floats, floats)
        self.kernels.mask(logits, column(rows), self.new(rows, -(-size // 32), dtype=torch.int32))
        self.kernels.log_softmax(logits)
        self.kernels.sample(logits, SamplingTensors(floats, column(rows), floats, floats, column(rows, torch.int64)))


def cases(dtype, arch):
    plain, exact, mixed = MetaModel(dtype), MetaModel(dtype, deterministic=True), [2000] + [1] * 30
    shapes = {
        "64": ((14, 2, 64), {}),
        "80": ((32, 32, 80, 32), {}),
        "96": ((32, 32, 96), {"window": 2047}),
        "128": ((32, 8, 128), {"norms": True}),
        "fp8": ((32, 8, 128), {"fp8": True, "k_scale": 0.5}),
        "256": ((16, 8, 256), {"soft_cap": 50.0, "window": 4096}),
        "512": ((16, 2, 512), {"norms": True}),
        "sinks": (
            (64, 8, 64),
            {"sinks": plain.norm_of(64).weight, "window": 128, "chunked": True, "rope_interleaved": True},
        ),
    }
    for name, (shape, settings) in shapes.items():
        yield f"attention-{name}", lambda s=shape, k=settings: plain.attention(mixed, *s, **k)
        yield f"exact-attention-{name}", lambda s=shape, k=settings: exact.attention([2000, 1], *s, **k)
    bias = plain.new(12, 2 * 528, dtype=torch.float32)
    yield (
        "encoder",
        lambda: [each.attention([500, 9], 12, 12, 64, ahead=True, position_bias=bias) for each in (plain, exact)],
    )
    yield "matmul", lambda: [exact.linear(tokens, 4096, 4096) for tokens in (1, 32, 64, 4096)]
    yield "int8", lambda: [plain.linear(tokens, 4096, 14336, int8=True) for tokens in (1, 32, 64, 4096)]
    yield "experts", lambda: [plain.experts(tokens, 128, 8, 2048, 768) for tokens in (1, 4096)]
    yield "int8-experts", lambda: [plain.experts(tokens, 8, 2, 4096, 14336, int8=True) for tokens in (1, 4096)]
    for layout in LAYOUTS:
        yield layout, lambda name=layout: [plain.linear(tokens, 4096, 14336, layout=name) for tokens in (1, 64, 4096)]
    if arch >= 89:
        fp8, exact_fp8, sizes = MetaModel(dtype, fp8=True), MetaModel(dtype, True, fp8=True), (1, 64, 4096)
        yield "w8a8-block", lambda: [fp8.linear(tokens, 4096, 14336, layout="fp8-block") for tokens in sizes]
        yield "w8a8-channel", lambda: [exact_fp8.linear(tokens, 4096, 14336, layout="fp8-channel") for tokens in sizes]
        yield "w8a8-experts", lambda: [fp8.experts(n, 128, 8, 2048, 768, layout="fp8-block") for n in (1, 4096)]
    yield "mxfp4-experts", lambda: [plain.experts(tokens, 32, 4, 2880, 2880, layout="mxfp4") for tokens in (1, 4096)]
    yield "lora-experts", lambda: [plain.experts(tokens, 128, 8, 2048, 768, rank=16) for tokens in (1, 4096)]
    grouped = RoutingParams("sigmoid", True, 2.5, 8, 4, plain.norm_of(256).weight, plain.norm_of(256).weight)
    yield (
        "routing",
        lambda: plain.experts(1, 256, 8, 2880, 2880, routing=grouped, activation="clamped_swiglu", bias=True),
    )
    yield "latent", lambda: plain.latent([1, 1])
    yield "fp8-latent", lambda: plain.latent([1, 1], fp8=True)
    yield "compressed", lambda: plain.compressed([1, 1])
    yield "delta-net", lambda: plain.recurrent(mixed)
    yield "mamba", lambda: plain.recurrent(mixed, mamba=True)
    yield "lora", lambda: plain.linear(8, 28672, 4096, "silu", gated=True, rank=32)
    yield "bias", lambda: plain.linear(8, 3072, 768, "gelu_tanh", bias=True)
    yield "cap", lambda: plain.linear(8, 256000, 3584, cap=30.0)
    yield (
        "rows",
        lambda: [plain.rows(8, 8192), plain.rows(8, 768, center=True, int8=True), plain.rows(8, 8192, layout="q6_k")],
    )
    yield "sampling", lambda: plain.sampling(8, 128256)


def missed_by_warm_up(recorder, dtype):
    """Warms up with one sequence at each power of two, then runs random steps and names each new variant."""

    def step(lengths):
        tokens = sum(lengths)
        for model in (MetaModel(dtype, fp8=True), MetaModel(dtype, deterministic=True, fp8=True)):
            model.rows(tokens, 4096)
            model.attention(lengths, 32, 8, 128)
            model.linear(tokens, 6144, 4096, bias=True, rank=48)
            model.linear(tokens, 1024, 4096, "silu", gated=True, int8=True)
            model.linear(tokens, 1024, 4096, layout="q4_0")
            model.linear(tokens, 1024, 4096, layout="fp8-block")
            model.linear(len(lengths), 50257, 768, cap=30.0)
            model.experts(tokens, 128, 8, 2048, 768, rank=8)
            model.latent(lengths)
            model.recurrent(lengths)
            model.compressed(lengths)
            model.sampling(len(lengths), 50257)

    for power in range(13):
        step([2**power])
        step([1] * min(2**power, 256))
    recorder.case = "serving"
    for _ in range(150):
        decodes = [random.choice([1, 1, 1, 4]) for _ in range(int(2 ** random.uniform(0, 7.9)))]
        step(decodes + [int(2 ** random.uniform(0, 11.5))] * random.randrange(2))
    return {"warmed": sum(not case for case, *_ in recorder.launches.values())} | {
        "missed": [name for (name, _), (case, *_) in recorder.launches.items() if case]
    }


def main(mode, arch, dtype, *wanted):
    random.seed(0)
    recorder, dtype = LaunchRecorder(int(arch)), getattr(torch, dtype)
    if mode == "variants":
        print(json.dumps(missed_by_warm_up(recorder, dtype)))
        return
    for recorder.case, run in cases(dtype, int(arch)):
        if not wanted or recorder.case in wanted:
            run()
    for launch in recorder.launches.values():
        print(json.dumps(recorder.compile(*launch)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
