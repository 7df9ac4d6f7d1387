"""Recording, and mistakes that must be exceptions rather than wild reads and writes."""

import dataclasses
import gc
import weakref

import pytest
import torch

from tests.support.kernel_cases import Pages, ints, make_draws, make_heads, make_norm, mix, noise, qkv_rows
from tokenwire_kernels.cpu import CpuKernels
from tokenwire_kernels.ops import LoraStack
from tokenwire_kernels.reference import ReferenceKernels
from tokenwire_kernels.weight import Weight


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(2)


class TinyLayer:
    def __init__(self, cpu):
        self.cpu, self.heads, self.norm = cpu, make_heads(cpu, 2, 1, 16), make_norm(cpu, 32)
        self.table = cpu.pack(Weight(noise(50, 32)))
        self.qkv = cpu.pack(
            Weight(noise(64, 32, scale=0.2)), lora=LoraStack(noise(2, 4, 32), noise(2, 64, 4, scale=0.1))
        )
        self.pages = Pages(cpu, self.heads, torch.bfloat16, [qkv_rows(self.heads, 300, torch.float32)] * 2)
        self.pages.write([(0, 0, 300), (1, 0, 300)])

    def batch(self, spans, pad_tokens=0, pad_sequences=0):
        batch = self.pages.batch(spans, pad_tokens, pad_sequences)
        ids = torch.randint(50, (4,), dtype=torch.int32)
        return dataclasses.replace(batch, token_ids=ids, adapters=ids % 3 - 1, output_rows=ids[:2] % 3)

    def run(self, out, batch):
        cpu, cache, x, qkv = self.cpu, self.pages.cache, torch.empty(4, 32), torch.empty(4, 64)
        cpu.embed(x, self.table, batch.token_ids)
        cpu.norm(x, x, self.norm)
        cpu.linear(qkv, x, self.qkv, adapters=batch.adapters)
        cpu.rope_and_cache(qkv, cache, batch, self.heads)
        cpu.attention(x, qkv, cache, batch, self.heads)
        cpu.gather(out, x, batch.output_rows)


def test_a_recording_computes_nothing_and_replays_with_what_the_tensors_hold_then(cpu):
    layer, out, expected = TinyLayer(cpu), torch.zeros(2, 32), torch.empty(2, 32)
    static = layer.batch([(0, 0, 2), (1, 0, 2)])
    replay = cpu.record(lambda: layer.run(out, static))
    assert not out.any()
    for batch in layer.batch([(1, 290, 293), (0, 7, 8)]), layer.batch([(0, 255, 258)], 1, 1):
        for name, tensor in vars(batch).items():
            if isinstance(tensor, torch.Tensor):
                getattr(static, name).copy_(tensor)
        replay()
        layer.run(expected, batch)
        assert torch.equal(out, expected)


def test_a_recording_keeps_its_tensors_and_threads_for_as_long_as_it_lives():
    cpu, x, weight, out = CpuKernels(2), noise(3, 40), noise(70, 40), torch.empty(3, 70)
    bias = noise(70)
    expected, alive = x @ weight.T + bias, weakref.ref(x)
    replay = cpu.record(lambda cpu=cpu, x=x: cpu.linear(out, x, cpu.pack(Weight(weight), bias=bias)))
    del cpu, x
    gc.collect()
    replay()
    torch.testing.assert_close(out, expected)
    assert alive() is not None
    del replay
    assert alive() is None


def test_actions_run_in_order_between_the_ops_of_each_replay(cpu):
    a, b, first = torch.ones(1, 4), torch.zeros(1, 4), ints(cpu, [0])

    def step():
        cpu.gather(b, a, first)
        cpu.between_ops(lambda: b.mul_(2))
        cpu.gather(a, b, first)

    replay = cpu.record(step)
    assert a[0, 0] == 1
    replay()
    replay()
    step()
    assert a[0, 0] == 8


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_torch_op_that_a_replay_would_leave_out_is_an_error(cpu, mode):
    x = torch.ones(2, 4)
    for step in [
        lambda: x + 1,
        lambda: x.mul_(2),
        lambda: x[:1].copy_(x[1:]),
        lambda: x.__setitem__(0, 3),
        lambda: torch.zeros(3),
        lambda: x.T.reshape(-1),
        lambda: x.T.contiguous(),
        lambda: x.half(),
        lambda: x[0, 0].item(),
        lambda: x.tolist(),
        lambda: x[[1, 0]],
    ]:
        with mode(), pytest.raises(RuntimeError, match="recorded CPU step"):
            cpu.record(step)
    assert torch.equal(x, torch.ones(2, 4))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_and_empty_tensors_are_allowed_in_a_recording(cpu, mode):
    x, out, first = noise(2, 4), torch.zeros(8), ints(cpu, [0])

    def step():
        scratch = torch.empty(1, 8)
        cpu.gather(scratch, x.reshape(-1)[None].contiguous().float(), first)
        cpu.gather(out.split(4)[1].view(1, 4), scratch.view(2, 4)[1:], first)

    with mode():
        cpu.record(step)()
    assert torch.equal(out[4:], x[1])


def test_a_failed_recording_leaves_the_kernels_computing(cpu):
    out, x, int64_rows = torch.zeros(1, 4), torch.ones(1, 4), torch.tensor([0])
    with pytest.raises(ValueError, match="rows must be"):
        cpu.record(lambda: cpu.gather(out, x, int64_rows))
    cpu.gather(out, x, ints(cpu, [0]))
    assert out.all()


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("token_ids", 50, "outside the table"),
        ("token_ids", -1, "outside the table"),
        ("adapters", 2, "adapter does not exist"),
        ("positions", 8192, "outside the RoPE table"),
        ("positions", -1, "outside the RoPE table"),
        ("slots", 41 * 16, "outside the cache"),
        ("query_starts", 5, "do not fit"),
        ("query_starts", -1, "do not fit"),
        ("context_lens", 1, "shorter than its queries"),
        ("context_lens", 2**31 - 1, "outside the block table"),
        ("table_rows", 4, "outside the block table"),
        ("block_table", 41, "outside the cache"),
        ("block_table", -1, "outside the cache"),
        ("output_rows", 4, "row does not exist"),
    ],
)
def test_an_index_out_of_range_is_an_error_at_replay(cpu, field, value, message):
    layer = TinyLayer(cpu)
    batch = layer.batch([(0, 0, 2), (1, 0, 2)])
    replay = cpu.record(lambda: layer.run(torch.empty(2, 32), batch))
    replay()
    getattr(batch, field).fill_(value)
    with pytest.raises(IndexError, match=message):
        replay()


@pytest.mark.parametrize("adapter", [2, 2**31 - 1])
def test_an_adapter_that_experts_lack_is_an_error_at_replay(cpu, adapter):
    up, down = (
        cpu.pack(Weight(noise(3, 16, 8)), gated=True),
        cpu.pack(Weight(noise(3, 8, 8)), lora=LoraStack(noise(6, 2, 8), noise(6, 8, 2))),
    )
    tensors, adapters = (torch.empty(2, 8), noise(2, 8), noise(2, 3), up, down), ints(cpu, [-(2**31), 1])
    replay = cpu.record(lambda: mix(cpu, *tensors, top_k=2, normalize=True, activation="silu", adapters=adapters))
    replay()
    adapters[1] = adapter
    with pytest.raises(IndexError, match="adapter does not exist"):
        replay()


def test_an_index_outside_the_logits_is_an_error(cpu):
    logits, one = noise(2, 40), torch.ones(1)
    for row, token in (2, 0), (0, 40), (0, -1):
        with pytest.raises(IndexError, match="outside the logits"):
            cpu.adjust(logits, ints(cpu, [row]), ints(cpu, [token]), one, one)
    with pytest.raises(IndexError, match="outside the logits"):
        cpu.mask(logits, ints(cpu, [2]), ints(cpu, [[0, 0]]))


def test_a_wrong_tensor_is_an_error_when_the_op_is_built(cpu):
    layer, x, out = TinyLayer(cpu), noise(4, 32), torch.empty(4, 64)
    heads, cache, batch = layer.heads, layer.pages.cache, layer.batch([(0, 0, 4)])
    reference, stack, replace = ReferenceKernels(cpu.device), cpu.pack(Weight(noise(2, 64, 32))), dataclasses.replace
    for message, mistake in [
        ("x must be torch.float32", lambda: cpu.linear(out, x.half(), layer.qkv)),
        (r"x must be torch.float32 \[4, 32\]", lambda: cpu.linear(out, x[:3], layer.qkv)),
        ("x must be contiguous", lambda: cpu.linear(out, noise(32, 4).T, layer.qkv)),
        ("on meta", lambda: cpu.linear(out, x.to("meta"), layer.qkv)),
        ("out must be", lambda: cpu.linear(out[:, :63], x, layer.qkv)),
        ("out must be contiguous", lambda: cpu.linear(out[:1].expand(4, 64), x, layer.qkv)),
        ("adapters must be", lambda: cpu.linear(out, x, layer.qkv, adapters=ints(cpu, [0]))),
        ("over its input", lambda: cpu.linear(x, x, cpu.pack(Weight(noise(32, 32))))),
        ("not a stack", lambda: cpu.linear(out, x, stack)),
        ("not packed by", lambda: cpu.linear(out, x, reference.pack(Weight(noise(64, 32))))),
        ("packed weight must be", lambda: cpu.linear(out, noise(4, 99), replace(layer.qkv, in_features=99))),
        ("weight must be", lambda: cpu.norm(out, out, layer.norm)),
        ("residual must be", lambda: cpu.norm(x, x, layer.norm, out)),
        ("bias must be", lambda: cpu.pack(Weight(noise(8, 8)), bias=noise(7))),
        ("do not fit", lambda: cpu.pack(Weight(noise(8, 8)), lora=LoraStack(noise(1, 2, 8), noise(1, 8, 3)))),
        ("every expert", lambda: cpu.pack(Weight(noise(2, 8, 8)), lora=LoraStack(noise(3, 2, 8), noise(3, 8, 2)))),
        ("cannot pack torch.float64", lambda: cpu.pack(Weight(noise(8, 8).double()))),
        ("even number", lambda: cpu.pack(Weight(noise(7, 8)), gated=True)),
        ("top_k", lambda: mix(cpu, x, x, noise(4, 2), stack, stack, top_k=3, normalize=True, activation="silu")),
        ("multiple of 16", lambda: cpu.new_cache(4, 16, replace(heads, head_dim=24), torch.float32)),
        ("no power of two", lambda: cpu.new_cache(4, 12, heads, torch.float32)),
        ("not made by", lambda: cpu.attention(x, out, reference.new_cache(4, 16, heads, x.dtype), batch, heads)),
        ("keys must be", lambda: cpu.attention(x, noise(4, 96), cache, batch, replace(heads, num_kv_heads=2))),
        ("RoPE must rotate", lambda: cpu.rope_and_cache(out, cache, batch, replace(heads, rope=noise(9, 18)))),
        ("bitmask must be", lambda: cpu.mask(out, ints(cpu, [0]), ints(cpu, [[0]]))),
        ("temperature must be", lambda: cpu.sample(out, make_draws(cpu, 3))),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()


def test_no_rows_is_no_work(cpu):
    layer, none = TinyLayer(cpu), ints(cpu, [])
    cpu.embed(torch.empty(0, 32), layer.table, none)
    cpu.norm(torch.empty(0, 32), torch.empty(0, 32), layer.norm)
    cpu.linear(torch.empty(0, 64), torch.empty(0, 32), layer.qkv, adapters=none)
    assert cpu.sample(torch.empty(0, 9), make_draws(cpu, 0)).shape == (0,)


def test_a_cache_too_large_to_address_is_a_memory_error(cpu):
    with pytest.raises(MemoryError, match="could not allocate"):
        cpu.new_cache(2**48, 16, make_heads(cpu, 1, 1, 16), torch.float32)
