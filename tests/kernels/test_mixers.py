"""Latent attention, the sparse indexer and the recurrent ops: against float64 oracles, and bit for bit in any batch."""

import dataclasses

import pytest
import torch
from torch.nn import functional

from tests.support.kernel_cases import DTYPES, Pages, assert_near, ints, make_recurrence, noise, poisoned
from tests.support.mixer_cases import Latents, States, padded
from tokenwire_kernels.cpu import CpuKernels
from tokenwire_kernels.ops import AttentionParams, LatentCache, RecentTokens
from tokenwire_kernels.weight import Weight

SPANS = [(0, 598, 600), (1, 0, 5), (2, 40, 41)]
TOKENS = [(s, at) for s, start, stop in SPANS for at in range(start, stop)]


def attended(latents, s, at, positions):
    rows = latents.rows[s][positions].double()
    return (latents.queries[s][at].double() @ rows.T * 0.2).softmax(-1) @ rows[:, : latents.size]


@pytest.mark.parametrize(
    ("dtype", "heads", "size", "width", "settings"),
    [
        (torch.float32, 19, 48, 64, {"block_size": 1}),
        (torch.bfloat16, 16, 32, 64, {}),
        (torch.float16, 3, 16, 32, {"block_size": 64, "cache_dtype": torch.float8_e4m3fn}),
    ],
    ids=str,
)
def test_latent_attention(kernels, dtype, heads, size, width, settings):
    latents = Latents(kernels, [600, 5, 41], heads, size, width, dtype, **settings)
    expected = [attended(latents, s, at, slice(at + 1)) for s, at in TOKENS]
    assert_near(torch.cat(latents.attend(SPANS)), torch.stack(expected), latents.dtype)


@pytest.mark.parametrize(("heads", "top_k"), [(20, 4), (1, 400), (2, 41)])
def test_the_indexer_selects_the_best_positions_and_attention_sees_only_those(kernels, heads, top_k):
    """With few heads, many positions score 0, and the earliest of them are taken."""
    latents = Latents(kernels, [600, 5, 41], heads, 16, 32)
    selected, expected = latents.select(SPANS, top_k), []
    for row, (s, at) in enumerate(TOKENS):
        products = latents.queries[s][at].double() @ latents.rows[s][: at + 1].double().T
        scores = (latents.weights[s][at].double() @ products.relu()).tolist()
        best = sorted(sorted(range(at + 1), key=lambda position: -scores[position])[:top_k])
        assert selected[row, : len(best)].tolist() == best
        expected.append(attended(latents, s, at, best))
    assert_near(torch.cat(latents.attend(SPANS, selected)), torch.stack(expected), torch.float32)


def test_latent_attention_is_the_same_alone_and_in_a_batch(invariant):
    latents = Latents(invariant, [1100, 30], 5, 32, 48)
    crowd, alone = [(1, 20, 30), (0, 1098, 1100)], [(0, 1099, 1100)]
    assert torch.equal(latents.attend(alone)[0], latents.attend(crowd)[1][-1:])
    assert torch.equal(latents.select(alone, 600)[0], latents.select(crowd, 600)[-2])


def scanned(states, s):
    params, rows = states.params, states.rows[s].double()
    heads, size, key_size = params.num_heads, params.qkv_size, params.num_key_heads * params.key_dim
    x = functional.pad(rows[:, :size].T, (3, 0))
    qkv = functional.silu(functional.conv1d(x, states.taps.double().T[:, None], states.bias.double(), groups=size)).T
    dt = functional.softplus(rows[:, size : size + heads] + params.dt_bias.cpu()).clamp(*params.dt_limit)
    out = torch.zeros(len(rows), heads, params.value_dim, dtype=torch.float64)
    for head in range(heads):
        state, group = torch.zeros(params.key_dim, params.value_dim).double(), head * params.num_key_heads // heads
        for t, row in enumerate(qkv):
            q, k = row[: 2 * key_size].view(2, -1, params.key_dim)[:, group]
            v = row[2 * key_size :].view(heads, -1)[head]
            state = state * (-params.a_log[head].cpu().exp() * dt[t, head]).exp()
            if params.skip is None:
                q, k = (each / (each @ each + 1e-6).sqrt() for each in (q, k))
                state = state + k.outer(v - k @ state) * rows[t, size + heads + head].sigmoid()
                out[t, head] = q @ state / params.key_dim**0.5
            else:
                state = state + k.outer(v) * dt[t, head]
                out[t, head] = q @ state + params.skip[head].cpu() * v
    return out.flatten(1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "settings"), [((2, 1, 24, 64), {}), ((4, 2, 8, 16), {"mamba": True, "dt_limit": (0.3, 1.0)})], ids=str
)
def test_a_recurrence_goes_on_from_any_state_that_it_saved(kernels, dtype, shape, settings):
    states = States(kernels, make_recurrence(kernels, *shape, **settings), [12, 3], dtype)
    first = states.step([(0, 0, 9), (1, 0, 2)], [-1, -1], {(0, 4): 5, (0, 9): 0, (1, 2): 3})
    second = states.step([(1, 2, 3), (0, 9, 12), (0, 4, 6)], [3, 0, 5], {(1, 3): 3, (0, 10): 0})
    long, short = scanned(states, 0), scanned(states, 1)
    expected = [long[:9], short[:2], short[2:], long[9:], long[4:6]]
    assert_near(torch.cat([*first, *second]), torch.cat(expected), states.dtype)
    assert states.matrices[[1, 2, 4]].isnan().all() and states.history[[1, 2, 4]].isnan().all()


@pytest.mark.parametrize("mamba", [False, True])
def test_a_recurrence_is_the_same_under_any_chunking(invariant, mamba):
    states = States(invariant, make_recurrence(invariant, 2, 2, 16, 64, mamba=mamba), [11, 4])
    [whole] = states.step([(0, 0, 11)], [-1], {})
    chunks = [
        states.step([(1, 0, 4), (0, start, stop)], [-1, source], {(0, stop): target})[1]
        for start, stop, source, target in ((0, 1, -1, 2), (1, 7, 2, 2), (7, 8, 2, 1), (8, 11, 1, 1))
    ]
    assert torch.equal(torch.cat(chunks), whole)


def test_every_instruction_set_and_number_of_threads_gives_the_same_result():
    def results(kernels):
        torch.manual_seed(0)
        latents = Latents(kernels, [1100], 20, 32, 48, torch.bfloat16)
        found = [*latents.attend([(0, 1099, 1100)]), latents.select([(0, 1099, 1100)], 50)[0]]
        for mamba in (False, True):
            states = States(kernels, make_recurrence(kernels, 10, 2, 24, 96 + 32 * mamba, mamba=mamba), [9])
            found += states.step([(0, 0, 9)], [-1], {})
        return found

    expected = results(CpuKernels(1))
    for isa in CpuKernels.available_isas():
        for ours, theirs in zip(results(CpuKernels(3, isa)), expected, strict=True):
            tolerance = 1e-4 if isa == "portable" else 0  # it may lack a fused multiply-add
            torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def test_the_cpu_kernels_check_every_index():
    cpu = CpuKernels(1)
    states, latents = States(cpu, make_recurrence(cpu, 1, 1, 16, 16), [4]), Latents(cpu, [20], 1, 16, 32)
    stack, x, batch = cpu.pack(Weight(noise(2, 8, 8))), noise(1, 8), latents.pages.batch([(0, 0, 1)])
    wild = dataclasses.replace(batch, slots=ints(cpu, [999]), block_table=batch.block_table + 99)
    calls = {
        "source slot": lambda: states.step([(0, 0, 4)], [6], {}),
        "target slot": lambda: states.step([(0, 0, 4)], [-1], {(0, 2): 6}),
        "not visible": lambda: latents.attend([(0, 9, 10)], ints(cpu, [[3, 10], [0, 0]])),
        "slot is outside": lambda: cpu.cache_latents(noise(1, 32), latents.cache, wild),
        "block is outside": lambda: cpu.select_tokens(
            ints(cpu, [[0]]), noise(1, 1, 32), noise(1, 1), latents.cache, wild
        ),
        "RoPE table": lambda: cpu.rotate(x[:, None], noise(3, 8), ints(cpu, [3]), False),
        "chosen expert": lambda: cpu.experts(x.clone(), x, ints(cpu, [[2]]), None, stack, stack, activation="silu"),
    }
    for message, call in calls.items():
        with pytest.raises(IndexError, match=message):
            call()


@pytest.mark.parametrize(("rate", "top_k"), [(0, 0), (6, 0), (4, 9)])
def test_attention_over_a_window_and_a_compressed_cache(kernels, rate, top_k):
    latents, sinks, spans = Latents(kernels, [600, 5, 41], 20, 32, 32), noise(20), SPANS
    recent, whole = RecentTokens(latents.cache, 7, sinks.to(kernels.device)), [(0, 0, 600), (1, 0, 5), (2, 0, 41)]
    entries, latents.cache = [noise(*rows.shape) for rows in latents.rows], None
    if rate:
        latents.cache = LatentCache(torch.full_like(recent.cache.rows[::4], torch.nan), 16, rate, 4)
        kernels.cache_latents(
            padded(kernels, entries, whole, torch.float32), latents.cache, latents.pages.batch(whole, 1, 1)
        )
    selected = latents.select(spans, top_k) if top_k else None
    queries = padded(kernels, latents.queries, spans, torch.float32)
    out = torch.full_like(queries, torch.nan)
    kernels.latent_attention(out, queries, None, latents.cache, latents.pages.batch(spans, 1, 1), 0.2, selected, recent)
    for row, (s, at) in enumerate(TOKENS):
        query, seen = latents.queries[s][at].double(), entries[s][rate - 1 : at + 1 : rate] if rate else entries[s][:0]
        if top_k:
            scores = latents.weights[s][at].double() @ (query @ seen.double().T).relu()
            seen = seen[scores.argsort(descending=True)[:top_k]]
        rows = torch.cat([latents.rows[s][max(at - 6, 0) : at + 1], seen]).double()
        weights = (query @ rows.T * 0.2).exp()
        assert_near(out[row], weights @ rows / (weights.sum(1) + sinks.exp())[:, None], torch.float32)


@pytest.mark.parametrize("overlap", [False, True])
def test_compress_pools_each_run_under_any_chunking(kernels, overlap):
    size, width = 21, 21 * (1 + overlap)
    x, bias, states = 3 * noise(15, 2 * width), noise(5, width), poisoned(kernels, 2, 6, size, dtype=torch.float32)
    pages = Pages(kernels, AttentionParams(1, 1, 16, 1.0), torch.float32, [x])

    def pool(start, stop):
        slots = {
            "state_sources": ints(kernels, [1 if start else -1]),
            "state_targets": ints(kernels, [-1] * (stop - start - 1) + [1]),
        }
        out, batch = poisoned(kernels, stop - start, size, dtype=torch.float32), pages.batch([(0, start, stop)])
        kernels.compress(
            out, x[start:stop].to(kernels.device), states, dataclasses.replace(batch, **slots), bias.to(kernels.device)
        )
        return out

    whole, values, scores = pool(0, 15), x[:, :width].double(), x[:, width:].double() + bias.repeat(3, 1)
    for start in (0, 5, 10):
        earlier = slice(max(start - 5 * overlap, 0), start)
        pooled = [torch.cat([each[earlier, :size], each[start : start + 5, -size:]]) for each in (values, scores)]
        assert_near(whole[start + 4], (pooled[0] * pooled[1].softmax(0)).sum(0), torch.float32)
    assert torch.equal(torch.cat([pool(0, 1), pool(1, 5), pool(5, 12), pool(12, 15)]), whole)
