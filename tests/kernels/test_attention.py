"""Conformance: rope_and_cache and attention, against torch's dense attention in float64."""

import pytest
import torch
from torch.nn import functional

from tests.support.kernel_cases import DTYPES, Pages, assert_near, make_heads, qkv_rows

FP8 = torch.float8_e4m3fn


def apply_rope(x, norm, rope):
    """x is [heads, length, D]. RoPE is a product of complex numbers."""
    if norm is not None:
        x = functional.rms_norm(x, x.shape[-1:], norm.weight.cpu().double(), norm.eps)
    if rope is None:
        return x
    half = rope.shape[1] // 2
    angles = torch.complex(*rope[: x.shape[1]].cpu().double().chunk(2, -1))
    rotated = torch.complex(x[..., :half], x[..., half : 2 * half]) * angles
    return torch.cat([rotated.real, rotated.imag, x[..., 2 * half :]], -1)


def split(rows, heads):
    by_head = rows.double().view(len(rows), -1, heads.head_dim).transpose(0, 1)
    q, k, v = by_head.split([heads.num_heads, heads.num_kv_heads, heads.num_kv_heads])
    return apply_rope(q, heads.q_norm, heads.rope), apply_rope(k, heads.k_norm, heads.rope), v


def through_fp8(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(FP8).double() * scale


def oracle(rows, heads, start, fp8=False):
    q, k, v = split(rows, heads)
    if fp8:
        k, v = through_fp8(k, heads.k_scale), through_fp8(v, heads.v_scale)
    q, seen = q[:, start:], torch.ones(len(rows) - start, len(rows), dtype=torch.bool).tril(start)
    if heads.window:
        seen = seen.triu(start + 1 - heads.window)
    bias = torch.zeros(seen.shape, dtype=torch.float64).masked_fill(~seen, -torch.inf)
    if heads.soft_cap:
        scores = q @ k.repeat_interleave(len(q) // len(k), 0).mT * heads.scale
        bias = bias + heads.soft_cap * torch.tanh(scores / heads.soft_cap) - scores
    out = functional.scaled_dot_product_attention(q, k, v, bias, scale=heads.scale, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


def check(kernels, heads, lengths, dtype=torch.float32, block_size=16, scale=1.0, **padding):
    """`lengths` holds each sequence's (cached tokens, new tokens)."""
    sequences = [qkv_rows(heads, old + new, dtype, scale) for old, new in lengths]
    pages = Pages(kernels, heads, dtype, sequences, block_size)
    if history := [(s, 0, old) for s, (old, _) in enumerate(lengths) if old]:
        pages.write(history)
    outs = pages.step([(s, old, old + new) for s, (old, new) in enumerate(lengths)], **padding)
    for out, rows, (old, _) in zip(outs, sequences, lengths, strict=True):
        assert_near(out / scale, oracle(rows, heads, old) / scale, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("head_dim", [16, 64, 80, 96, 128, 256])
def test_head_sizes_in_a_mixed_batch(any_mode, dtype, head_dim):
    check(any_mode, make_heads(any_mode, 2, 1, head_dim), [(70, 1), (5, 45), (0, 2)], dtype)


@pytest.mark.parametrize(("num_heads", "num_kv_heads"), [(3, 3), (9, 3), (7, 1), (16, 2), (24, 1)])
def test_groups(any_mode, num_heads, num_kv_heads):
    check(any_mode, make_heads(any_mode, num_heads, num_kv_heads, 32), [(0, 1), (3, 70), (40, 3)])


@pytest.mark.parametrize("block_size", [1, 4, 16, 64, 256])
def test_lengths_around_block_edges(any_mode, block_size):
    edge = max(block_size, 64)
    lengths = [(edge - 2, 1), (edge - 1, 1), (edge, 1), (block_size - 1, 2), (0, 1), (edge - 3, 5)]
    check(any_mode, make_heads(any_mode, 2, 1, 32), lengths, block_size=block_size)


@pytest.mark.parametrize(
    "lengths",
    [[(1100, 1)], [(4400, 1), (3, 1), (511, 2)], [(600, 150), (520, 1)], [(2100, 40), (9, 1), (700, 2)]],
    ids=str,
)
def test_long_contexts(any_mode, lengths):
    check(any_mode, make_heads(any_mode, 2, 1, 16), lengths)


@pytest.mark.parametrize("window", [1, 5, 64, 100, 1000])
def test_windows(any_mode, window):
    check(any_mode, make_heads(any_mode, 2, 1, 16, window=window), [(600, 1), (30, 140), (254, 4), (0, 3)])


@pytest.mark.parametrize("soft_cap", [2.0, 50.0])
def test_soft_cap(any_mode, soft_cap):
    check(any_mode, make_heads(any_mode, 4, 2, 32, soft_cap=soft_cap, window=40), [(70, 1), (0, 50)], scale=2.0)


def test_scores_too_large_for_a_plain_exponential(any_mode):
    heads = make_heads(any_mode, 2, 1, 16, rotary=0)
    rows = qkv_rows(heads, 300, torch.float32)
    rows[:, :48] = (rows[:, :48] * 12).round()
    pages = Pages(any_mode, heads, torch.float32, [rows])
    pages.write([(0, 0, 297)])
    torch.testing.assert_close(pages.step([(0, 297, 300)])[0].double(), oracle(rows, heads, 297), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("head_dim", "rotary", "norms"), [(64, 0, False), (64, 0, True), (128, 96, False), (80, 20, True), (96, 96, True)]
)
def test_rope_and_head_norms(kernels, dtype, head_dim, rotary, norms):
    heads = make_heads(kernels, 3, 1, head_dim, rotary, norms)
    check(kernels, heads, [(20, 3), (0, 9)], dtype)
    rows = qkv_rows(heads, 40, dtype)
    qkv, _ = Pages(kernels, heads, dtype, [rows]).write([(0, 33, 40)])
    assert_near(qkv[:, : 3 * head_dim], split(rows, heads)[0][:, 33:].transpose(0, 1).flatten(1), qkv.dtype)


@pytest.mark.parametrize(
    ("lengths", "max_query_len"), [([(300, 1), (0, 1), (17, 1)], 1), ([(300, 3), (9, 1)], 5), ([(0, 80), (9, 1)], 512)]
)
def test_padding(any_mode, lengths, max_query_len):
    heads = make_heads(any_mode, 4, 2, 16)
    check(any_mode, heads, lengths, pad_tokens=6, pad_sequences=2, max_query_len=max_query_len)


@pytest.mark.parametrize(
    ("dtype", "block_size", "settings"),
    [
        (torch.float32, 16, {}),
        (torch.bfloat16, 4, {"k_scale": 0.03, "v_scale": 7.0, "soft_cap": 5.0}),
        (torch.float16, 64, {"k_scale": 0.004, "v_scale": 0.003, "window": 300}),  # large numbers saturate
    ],
    ids=str,
)
def test_an_fp8_cache(any_mode, dtype, block_size, settings):
    heads = make_heads(any_mode, 4, 2, 48, rotary=0, **settings)
    sequences = [qkv_rows(heads, length, dtype) for length in (601, 70)]
    pages = Pages(any_mode, heads, dtype, sequences, block_size, FP8)
    assert pages.cache.keys.itemsize == pages.cache.values.itemsize == 1
    pages.write([(0, 0, 600)])
    for out, rows, start in zip(pages.step([(0, 600, 601), (1, 0, 70)], 2, 1), sequences, (600, 0), strict=True):
        assert_near(out, oracle(rows, heads, start, fp8=True), pages.dtype)


def test_an_fp8_cache_rounds_as_torch_does(kernels):
    """A token that sees only itself gets its own value back, as the cache rounded it."""
    numbers = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (numbers[:-1] + numbers[1:]) / 2
    values = torch.cat([numbers, ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), torch.logspace(2.7, 30, 7)])
    heads, qkv = make_heads(kernels, 1, 1, 64, rotary=0, window=1), torch.zeros(16, 3 * 64)
    qkv[:, 128:] = torch.cat([values, -values]).view(16, 64)
    (out,) = Pages(kernels, heads, torch.float32, [qkv], cache_dtype=FP8).step([(0, 0, 16)])
    assert torch.equal(out.double(), through_fp8(qkv[:, 128:], 1))


def test_other_caches_ignore_the_scales(kernels):
    check(kernels, make_heads(kernels, 2, 1, 16, k_scale=1e-4, v_scale=3.0), [(5, 3)], torch.float16)


def test_padding_tokens_write_nothing_to_the_cache(kernels):
    heads = make_heads(kernels, 2, 2, 16)
    pages = Pages(kernels, heads, torch.float32, [qkv_rows(heads, 3, torch.float32)])
    pages.cache.keys.zero_()
    pages.cache.values.zero_()
    pages.write([(0, 0, 3)], pad_tokens=5, pad_sequences=1)
    assert pages.cache.keys.count_nonzero() == pages.cache.values.count_nonzero() == 3 * 2 * 16


def test_a_prompt_behind_many_other_sequences(kernels):
    check(kernels, make_heads(kernels, 1, 1, 16), [(1, 1)] * 35 + [(0, 140), (2, 1), (3, 30)])


def test_a_sequence_reads_blocks_that_another_writes_in_the_same_step(any_mode):
    heads = make_heads(any_mode, 2, 1, 32)
    first, second = qkv_rows(heads, 40, torch.float32), qkv_rows(heads, 37, torch.float32)
    second[:32] = first[:32]
    pages = Pages(any_mode, heads, torch.float32, [first, second])
    pages.table[pages.rows[1], :2] = pages.table[pages.rows[0], :2]
    follower, leader = pages.step([(1, 32, 37), (0, 0, 40)])
    assert_near(leader, oracle(first, heads, 0), torch.float32)
    assert_near(follower, oracle(second, heads, 32), torch.float32)


def test_a_sequence_of_nans_harms_no_other(any_mode):
    heads = make_heads(any_mode, 2, 1, 16)
    sequences = [qkv_rows(heads, length, torch.float32) for length in (5, 6, 7)]
    sequences[1].fill_(torch.nan)
    outs = Pages(any_mode, heads, torch.float32, sequences).step([(0, 0, 5), (1, 0, 6), (2, 0, 7)])
    for s in (0, 2):
        assert_near(outs[s], oracle(sequences[s], heads, 0), torch.float32)


def test_cache_offsets_past_32_bits(kernels):
    """Only the blocks in use are ever touched, so the 8 GiB of cache take no memory on a CPU."""
    heads = make_heads(kernels, 2, 2, 32)
    rows = qkv_rows(heads, 20, torch.float16)
    pages = Pages(kernels, heads, torch.float16, [rows])
    first = 2**31 // (2 * 16 * 32)
    try:
        pages.cache = kernels.new_cache(first + 8, 16, heads, torch.float16)
    except RuntimeError:
        pytest.skip("8 GiB cannot be reserved here")
    pages.table += first
    assert_near(pages.step([(0, 0, 20)])[0], oracle(rows, heads, 0), torch.float16)
