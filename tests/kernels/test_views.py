"""The ops on views, routing, and what experts and attention do for newer models, against float64 oracles."""

import dataclasses

import pytest
import torch
from torch.nn import functional

from tests.support.kernel_cases import DTYPES, Pages, assert_near, ints, make_heads, noise, poisoned, qkv_rows, route
from tokenwire_kernels.ops import BIAS_MARGIN, LoraStack, RoutingParams
from tokenwire_kernels.weight import FusedWeight, Weight


def activations(kernels, dtype, *shape):
    return noise(*shape, dtype=kernels.activation_dtype(dtype)).to(kernels.device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("weight_shape", [None, (21,), (3, 21)], ids=str)
def test_norm_groups_changes_only_its_view(kernels, dtype, weight_shape):
    whole, weight = activations(kernels, dtype, 5, 4, 30), weight_shape and noise(*weight_shape)
    expected = whole.cpu().double()
    part = expected[:, 1:, 2:23]
    part *= (part.square().mean(-1, keepdim=True) + 0.1).rsqrt() * (1 if weight is None else weight)
    view = whole[:, 1:, 2:23]
    kernels.norm_groups(view, view, None if weight is None else weight.to(kernels.device), 0.1)
    assert_near(whole, expected, whole.dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("gate_shape", "activation", "function"),
    [((5, 3, 21), "silu", functional.silu), ((5, 1, 1), "sigmoid", torch.sigmoid), ((1,), None, torch.clone)],
)
def test_multiply_add(kernels, dtype, gate_shape, activation, function):
    x, out = activations(kernels, dtype, 5, 3, 40)[..., 7:28], activations(kernels, dtype, 5, 3, 21)
    gate = noise(*gate_shape)
    expected = x.cpu().double() * function(gate.double()) + out.cpu().double()
    kernels.multiply_add(out, x, gate.to(kernels.device), activation, addend=out)
    assert_near(out, expected, out.dtype)
    kernels.multiply_add(out[:, 0], x[:, 2])
    assert torch.equal(out[:, 0], x[:, 2])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotate(kernels, interleaved):
    x, angles, positions = noise(3, 2, 30), noise(9, 6), [8, 0, 3]
    first, second = (slice(4, 16, 2), slice(5, 16, 2)) if interleaved else (slice(4, 10), slice(10, 16))
    expected = x.double()
    turned = torch.complex(expected[..., first], expected[..., second]) * (1j * angles[positions, None]).exp()
    expected[..., first], expected[..., second] = turned.real, turned.imag
    x, table = x.to(kernels.device), torch.cat([angles.cos(), angles.sin()], 1).to(kernels.device)
    kernels.rotate(x[..., 4:], table, ints(kernels, positions), interleaved)
    assert_near(x, expected, torch.float32)


def routed(logits, top_k, scoring="softmax", normalize=False, scale=1, groups=1, top_groups=1, **vectors):
    scores = (logits.softmax(0) if scoring == "softmax" else logits.sigmoid()).tolist()
    keys = (torch.tensor(scores) + vectors["bias"]).tolist() if "bias" in vectors else scores
    members = [each.tolist() for each in torch.arange(len(keys)).chunk(groups)]
    members.sort(key=lambda group: -sum(sorted(keys[expert] for expert in group)[-2 if "bias" in vectors else -1 :]))
    chosen = sorted((expert for group in members[:top_groups] for expert in group), key=lambda each: -keys[each])[
        :top_k
    ]
    weights = torch.tensor([scores[expert] for expert in chosen])
    weights = weights / (weights.sum() if normalize else 1) * scale
    return chosen, weights * vectors.get("expert_scales", torch.ones(len(keys)))[chosen]


@pytest.mark.parametrize(
    ("count", "top_k", "vector", "settings"),
    [
        (256, 8, "bias", {"scoring": "sigmoid", "normalize": True, "scale": 2.5, "groups": 8, "top_groups": 4}),
        (15, 4, "", {"groups": 5, "top_groups": 2, "scale": 16.0}),
        (7, 3, "bias", {}),
        (7, 7, "expert_scales", {"normalize": True}),
        (16, 1, "", {"scoring": "sigmoid"}),
    ],
)
def test_route(kernels, count, top_k, vector, settings):
    logits, vectors = noise(9, count), {vector: noise(count, scale=0.3)} if vector else {}
    logits[8] = torch.nan  # as a padding row may be
    on_device = {name: each.to(kernels.device) for name, each in vectors.items()}
    chosen, weights = route(kernels, logits.to(kernels.device), top_k, **settings, **on_device)
    for row in range(8):
        experts, shares = routed(logits[row].double(), top_k, **settings, **vectors)
        assert chosen[row].tolist() == experts
        assert_near(weights[row], shares, torch.float32)
    assert len(set(chosen[8].tolist()) & set(range(count))) == top_k


@pytest.mark.parametrize(
    ("activation", "split"), [("clamped_swiglu", False), ("clamped_swiglu", True), ("relu2", False)]
)
def test_experts_with_biases_and_other_activations(kernels, activation, split):
    gated = activation != "relu2"
    x, up, down = noise(9, 40), noise(3, 24 * (1 + gated), 40), noise(3, 40, 24, scale=0.01)
    up_bias, down_bias, chosen = noise(*up.shape[:2]), noise(3, 40), torch.rand(9, 3).argsort()[:, :2]
    inner = (up.double()[chosen] @ x.double()[:, None, :, None])[..., 0] + up_bias[chosen]
    if gated:
        gate = inner[..., :24].clamp(max=7)
        inner = gate * (1.702 * gate).sigmoid() * (inner[..., 24:].clamp(-7, 7) + 1)
    else:
        inner = inner.relu() ** 2
    expected = ((down.double()[chosen] @ inner[..., None])[..., 0] + down_bias[chosen]).sum(1)
    weight = FusedWeight((Weight(up[:, :24]), Weight(up[:, 24:]))) if split else Weight(up)
    stacks = kernels.pack(weight, bias=up_bias, gated=gated), kernels.pack(Weight(down), bias=down_bias)
    out = poisoned(kernels, 9, 40, dtype=torch.float32)
    kernels.experts(out, x.to(kernels.device), ints(kernels, chosen.tolist()), None, *stacks, activation=activation)
    assert_near(out, expected, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_linear_by_head(kernels, dtype):
    x, adapters = activations(kernels, dtype, 19, 3, 40), torch.randint(-1, 2, (19,))
    stack, a, b = (noise(*shape, dtype=dtype, scale=0.2) for shape in ((3, 24, 40), (6, 5, 40), (6, 24, 5)))
    updates = torch.cat([(b.double() @ a.double()).view(2, 3, 24, 40), torch.zeros(1, 3, 24, 40)])
    expected = ((stack.double() + updates[adapters]) @ x.cpu().double()[..., None])[..., 0]
    out = poisoned(kernels, 19, 3, 24, dtype=x.dtype)
    kernels.linear_by_head(out, x, kernels.pack(Weight(stack), lora=LoraStack(a, b)), ints(kernels, adapters.tolist()))
    assert_near(out, expected, x.dtype)


@pytest.mark.parametrize("chunked", [False, True])
def test_attention_with_sinks_chunks_and_interleaved_rope(any_mode, chunked):
    sinks, window, length = torch.tensor([3.0, -2, 0, 200]), 270 if chunked else 0, 300
    settings = {"sinks": sinks.to(any_mode.device), "window": window, "chunked": chunked, "rope_interleaved": True}
    heads = make_heads(any_mode, 4, 2, 16, **settings)
    rows = qkv_rows(heads, length, torch.float32)
    by_head, turns = (
        rows.double().view(length, 8, 16),
        torch.complex(*heads.rope.cpu().double()[:length, None].chunk(2, -1)),
    )
    turned = torch.view_as_real(torch.view_as_complex(by_head.view(length, 8, 8, 2)) * turns).flatten(-2)
    queries, keys, values = turned[:, :4], turned[:, [4, 4, 5, 5]], by_head[:, [6, 6, 7, 7]]
    at = torch.arange(length)
    seen = (at <= at[:, None]) & (at // (window or length) == at[:, None] // (window or length))
    weights = (torch.einsum("qhd,khd->hqk", queries, keys) / 4).exp() * seen
    weights /= weights.sum(-1, keepdim=True) + sinks.double().exp()[:, None, None]
    expected = torch.einsum("hqk,khd->qhd", weights, values).flatten(1)

    pages = Pages(any_mode, heads, torch.float32, [rows])
    pages.write([(0, 0, 250)])
    [prefill], [decode] = pages.step([(0, 250, length)]), pages.step([(0, length - 1, length)])
    assert_near(prefill, expected[250:], torch.float32)
    assert_near(decode, expected[-1:], torch.float32)
    assert not any_mode.batch_invariant or torch.equal(decode, prefill[-1:])


def test_attention_reads_no_block_that_its_window_has_left(any_mode):
    heads = make_heads(any_mode, 2, 1, 16, window=20)
    pages = Pages(any_mode, heads, torch.float32, [qkv_rows(heads, 100, torch.float32)])
    pages.write([(0, 0, 83)])
    [expected] = pages.step([(0, 83, 100)])
    pages.table[pages.rows[0], :4] = pages.table[pages.rows[0], -1]  # a block of NaN
    assert torch.equal(pages.step([(0, 83, 100)])[0], expected)


@pytest.mark.parametrize(("window", "biased"), [(0, False), (0, True), (40, False)])
def test_attention_that_looks_ahead(any_mode, window, biased):
    lengths, reach = [290, 21], 290 + BIAS_MARGIN
    bias = noise(4, 2 * reach) * biased
    heads = make_heads(any_mode, 4, 2, 16, 0, window=window, position_bias=bias.to(any_mode.device) if biased else None)
    sequences = [qkv_rows(heads, length, torch.float32) for length in lengths]
    # The first is causal but for a run of tokens that see each other. The second is an encoder's.
    ends = [[*range(1, 231), *[280] * 50, *range(281, 291)], [21] * 21]
    pages = Pages(any_mode, heads, torch.float32, sequences)
    pages.write([(0, 0, 220)])
    qkv, batch = pages.write([(0, 220, 290), (1, 0, 21)])
    out = poisoned(any_mode, len(qkv), 64, dtype=qkv.dtype)
    batch = dataclasses.replace(batch, visible_ends=ints(any_mode, ends[0][220:] + ends[1]))
    any_mode.attention(out, qkv, pages.cache, batch, heads)

    expected = []
    for rows, own_ends in zip(sequences, ends, strict=True):
        by_head, at = rows.double().view(-1, 8, 16), torch.arange(len(rows))
        offsets = at - at[:, None]
        scores = torch.einsum("qhd,khd->hqk", by_head[:, :4], by_head[:, [4, 4, 5, 5]]) / 4 + bias[:, reach + offsets]
        seen = (at < torch.tensor(own_ends)[:, None]) & (offsets.abs() < (window or reach))
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        expected.append(torch.einsum("hqk,khd->qhd", weights, by_head[:, [6, 6, 7, 7]]).flatten(1))
    assert_near(out, torch.cat(expected)[220:], torch.float32)


def test_preset_experts_may_repeat_and_are_weighed_by_their_scores(kernels):
    logits, preset = 3 * noise(3, 5), torch.tensor([[4, 0, 2], [1, 1, 1], [1, 1, 3]])
    chosen, weights = ints(kernels, [[0] * 3] * 3), poisoned(kernels, 3, 3, dtype=torch.float32)
    params = RoutingParams("sqrt_softplus", normalize=True, scale=1.5)
    kernels.route(chosen, weights, logits.to(kernels.device), params, preset.float().to(kernels.device))
    scores = functional.softplus(logits.double()).sqrt().gather(1, preset)
    assert chosen.tolist() == preset.tolist()
    assert_near(weights, 1.5 * scores / scores.sum(1, keepdim=True), torch.float32)

    x, up, down = noise(3, 40), noise(5, 48, 40), noise(5, 40, 24, scale=0.01)
    gate, linear = (up.double()[preset] @ x.double()[:, None, :, None]).chunk(2, -2)
    results = down.double()[preset] @ (functional.silu(gate.clamp(max=10)) * linear.clamp(-10, 10))
    out, stacks = (
        poisoned(kernels, 3, 40, dtype=torch.float32),
        (kernels.pack(Weight(up), gated=True), kernels.pack(Weight(down))),
    )
    kernels.experts(out, x.to(kernels.device), chosen, weights, *stacks, activation="clamped_silu")
    assert_near(out, (weights.cpu()[..., None] * results[..., 0]).sum(1), torch.float32)


@pytest.mark.parametrize("n", [3, 4])
def test_stream_weights(kernels, n):
    x, scales, bias = noise(19, n * (2 + n)), torch.tensor([0.5, 2, 0.7]), noise(n * (2 + n))
    logits = x.double() * scales.repeat_interleave(torch.tensor([n, n, n * n])) + bias

    def weights(x, scales, bias):
        x = x.to(kernels.device, copy=True).contiguous()
        kernels.stream_weights(x, n, scales.to(kernels.device), bias.to(kernels.device), 200, 1e-7)
        return x.cpu()

    whole = weights(x, scales, bias)
    assert_near(whole[:, : 2 * n], logits[:, : 2 * n].sigmoid() * torch.tensor([1] * n + [2] * n), torch.float32)
    # Sinkhorn's limit is the one doubly stochastic matrix whose logarithm differs by a term for each row and column.
    mix = whole[:, 2 * n :].view(-1, n, n)
    assert_near(torch.cat([mix.sum(1), mix.sum(2)]), torch.ones(38, n), torch.float32)
    assert_near(
        (mix.log() - logits[:, 2 * n :].view(-1, n, n)).diff(dim=1).diff(dim=2),
        torch.zeros(19, n - 1, n - 1),
        torch.float16,
    )
    assert_near(weights(x[:, :n], scales[:1], bias[:n]), whole[:, :n], torch.float32)
    assert not kernels.batch_invariant or torch.equal(weights(x[17:18], scales, bias), whole[17:18])
