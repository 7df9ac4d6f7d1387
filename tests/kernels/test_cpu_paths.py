"""Every instruction set and thread count runs one awkward workload: against the reference, and bit for bit."""

import functools
import itertools

import pytest
import torch

from tests.support import foreign_kernels
from tests.support.kernel_cases import (
    DTYPES,
    Pages,
    ints,
    make_draws,
    make_heads,
    make_norm,
    mix,
    noise,
    poisoned,
    qkv_rows,
)
from tests.support.weight_cases import LAYOUTS, random_weight
from tokenwire_kernels.cpu import CpuKernels
from tokenwire_kernels.ops import LoraStack
from tokenwire_kernels.reference import ReferenceKernels
from tokenwire_kernels.weight import Weight

ISAS = CpuKernels.available_isas()
FUSED = [isa for isa in ISAS if isa != "portable"]


def matrices(kernels):
    for dtype, int8, gated in itertools.product(DTYPES, [False, True], [False, True]):
        weight, x = noise(331, 74, dtype=dtype, scale=0.05).T, noise(110, 331)
        lora = LoraStack(noise(3, 20, 331, dtype=dtype, scale=0.05), noise(3, 74, 20, dtype=dtype, scale=0.2))
        matrix = kernels.pack(Weight(weight), bias=noise(74), gated=gated, lora=lora, quantize="int8" if int8 else None)
        adapters = torch.randint(-1, 3, (110,), dtype=torch.int32)
        settings = {"activation": "gelu_tanh" if int8 else "silu"} if gated else {"soft_cap": 2.0}
        for rows in [*range(1, 14), 110]:  # every height of tile, and two bands
            out = poisoned(kernels, rows, 74 // (1 + gated), dtype=torch.float32)
            kernels.linear(out, x[:rows], matrix, adapters=adapters[:rows], **settings)
            yield f"linear {dtype} {int8} {gated} {rows}", out
        if not gated:
            out = torch.empty(4, 331)
            kernels.embed(out, matrix, ints(kernels, [0, 73, 17, 40]), 1.5)
            yield f"embed {dtype} {int8}", out
    for int8 in [False, True]:  # deep and wide enough that a piece takes several strips
        matrix, out = (
            kernels.pack(
                Weight(noise(1600, 1700, dtype=torch.bfloat16, scale=0.02)), quantize="int8" if int8 else None
            ),
            torch.empty(40, 1600),
        )
        kernels.linear(out, noise(40, 1700), matrix)
        yield f"large linear {int8}", out
        up, down = (
            kernels.pack(Weight(noise(5, 42, 70, scale=0.1)), gated=True, quantize="int8" if int8 else None),
            kernels.pack(Weight(noise(5, 70, 21))),
        )
        out = torch.empty(200, 70)
        mix(kernels, out, noise(200, 70), noise(200, 5), up, down, top_k=3, normalize=int8, activation="silu")
        yield f"experts {int8}", out
        up = kernels.pack(
            Weight(noise(5, 42, 70, scale=0.1)),
            gated=True,
            lora=LoraStack(noise(10, 19, 70), noise(10, 42, 19, scale=0.01)),
            quantize="int8" if int8 else None,
        )
        down = kernels.pack(Weight(noise(5, 70, 21)), lora=LoraStack(noise(10, 3, 21, scale=0.1), noise(10, 70, 3)))
        out, adapters = torch.empty(200, 70), torch.randint(-1, 2, (200,), dtype=torch.int32)
        inputs = noise(200, 70), noise(200, 5), up, down
        mix(kernels, out, *inputs, top_k=3, normalize=True, activation="silu", adapters=adapters)
        yield f"experts with adapters {int8}", out


def quantized_matrices(kernels):
    x = noise(110, 587)
    for layout in LAYOUTS:
        matrix = kernels.pack(random_weight(layout, 37, 700).columns(slice(96, 683)))
        for rows in [1, 2, 3, 4, 5, 110]:  # every fused tile, and the way through fp32
            out = poisoned(kernels, rows, 37, dtype=torch.float32)
            kernels.linear(out, x[:rows], matrix)
            yield f"linear {layout} {rows}", out
        out = torch.empty(2, 587)
        kernels.embed(out, matrix, ints(kernels, [36, 3]))
        yield f"embed {layout}", out
    for layout in ["q4_k", "gptq-act-order"]:  # large enough that a piece could take several strips
        out = torch.empty(40, 520)
        kernels.linear(out, noise(40, 1700), kernels.pack(random_weight(layout, 520, 1700)))
        yield f"large linear {layout}", out


def rows(kernels):
    for center, size in itertools.product([False, True], [3, 203]):
        out, residual = torch.empty(90, size), noise(90, size)
        kernels.norm(out, noise(90, size), make_norm(kernels, size, center), residual)
        yield f"norm {center} {size}", torch.cat([out, residual])
    logits = noise(24, 5100, scale=3)[:, :5003]
    kernels.mask(logits, ints(kernels, [1, 7]), torch.randint(-(2**31), 2**31, (2, 157), dtype=torch.int32))
    kernels.adjust(logits, ints(kernels, [0, 3]), ints(kernels, [5002, 9]), torch.full((2,), 1.3), noise(2))
    yield "log_softmax", kernels.log_softmax(logits)
    settings = torch.tensor(list(itertools.product([0.0, 0.7, 5.0], [0, 40], [1.0, 0.8], [0.0, 0.05])))
    yield "sample", kernels.sample(logits, make_draws(kernels, 24, *settings.T))


def attention(kernels):
    for dtype, block_size, shape, settings in [
        (torch.bfloat16, 16, (6, 2, 64), {}),
        (torch.float16, 4, (5, 1, 48), {"rotary": 20, "window": 270, "soft_cap": 5.0}),
        (torch.float8_e4m3fn, 8, (3, 1, 32), {"rotary": 0, "k_scale": 0.5, "v_scale": 20.0}),
        (torch.float32, 64, (2, 2, 16), {"norms": True, "window": 7}),
    ]:
        heads = make_heads(kernels, *shape, **settings)
        sequences = [qkv_rows(heads, length, torch.float32) for length in (600, 45, 1)]
        pages = Pages(kernels, heads, dtype, sequences, block_size)
        pages.write([(0, 0, 500)])
        yield f"attention {dtype} prefill", torch.cat(pages.step([(0, 500, 599), (1, 0, 44)], 3, 1))
        yield f"attention {dtype} decode", torch.cat(pages.step([(2, 0, 1), (0, 599, 600), (1, 44, 45)]))


def workload(kernels):
    torch.manual_seed(0)
    return dict(itertools.chain(matrices(kernels), quantized_matrices(kernels), rows(kernels), attention(kernels)))


@functools.cache
def results(isa, threads=1):
    return workload(CpuKernels(threads, isa) if isa else ReferenceKernels(torch.device("cpu")))


def assert_near_reference(actual):
    for name, expected in results(None).items():
        # A key that differs in its last bit may round the other way in a 16-bit cache.
        tolerance = 2e-3 if name.startswith("attention") and "16 " in name else 3e-5
        torch.testing.assert_close(actual[name], expected, atol=tolerance, rtol=tolerance, msg=f"{name}: {{}}".format)


def differing(first, second):
    return [name for name in first if not torch.equal(first[name].view(torch.int32), second[name].view(torch.int32))]


@pytest.mark.parametrize("isa", ISAS)
def test_agrees_with_the_reference(isa):
    assert_near_reference(results(isa))


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("isa", ISAS)
def test_threads_change_no_bit(isa, threads):
    assert not differing(results(isa, threads), results(isa))


@pytest.mark.parametrize("isa", ISAS)
def test_the_number_of_rows_changes_no_bit(isa):
    for name, out in results(isa).items():
        if name.startswith("linear"):
            assert torch.equal(out, results(isa)[f"{name.rpartition(' ')[0]} 110"][: len(out)]), name


@pytest.mark.parametrize("isa", FUSED[1:])
def test_instruction_sets_that_fuse_give_the_same_bits(isa):
    assert not differing(results(isa), results(FUSED[0]))


@pytest.mark.slow
@foreign_kernels.needs_arm_tools
def test_neon_under_emulation(tmp_path):
    kernels = foreign_kernels.ForeignKernels(foreign_kernels.arm_command(tmp_path))
    actual = workload(kernels)
    kernels.close()
    assert_near_reference(actual)
    for isa in FUSED[:1]:
        assert not differing(actual, results(isa))


def test_an_instruction_set_that_the_processor_lacks_is_refused():
    with pytest.raises(ValueError, match="cannot run the 'mmx' kernels"):
        CpuKernels(1, "mmx")


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_numbers_are_widened_and_rounded_exactly(isa, dtype):
    kernels = CpuKernels(1, isa)
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(16, 4096)
    out = torch.empty(16, 4096)
    kernels.embed(out, kernels.pack(Weight(every)), ints(kernels, range(16)))
    normal = every.float().masked_fill(every.float().abs() < 2**-126, 0)
    torch.testing.assert_close(out, normal, atol=0, rtol=0, equal_nan=True)

    # A token that sees only itself gets its own value back, as the cache rounded it.
    heads = make_heads(kernels, 1, 1, 256, rotary=0, window=1)
    numbers = every[every.isfinite() & (every.float().abs() > 2**-100)].float().sort().values
    ties = numbers[:-1] / 2 + numbers[1:] / 2
    values = torch.cat([ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), torch.tensor([65519.0, 65520.0])])
    qkv = torch.zeros(len(values) // 256, 3 * 256)
    qkv[:, 512:] = values[-len(qkv) * 256 :].view(-1, 256)
    (out,) = Pages(kernels, heads, dtype, [qkv]).step([(0, 0, len(qkv))])
    assert torch.equal(out, qkv[:, 512:].to(dtype).float())


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_int8_weights_equal_the_references(isa, dtype):
    weight = noise(70, 300, dtype=dtype) * torch.logspace(-3, 2, 70, dtype=dtype)[:, None]
    weight[3] = 0
    tables = []
    for kernels in CpuKernels(2, isa), ReferenceKernels(torch.device("cpu")):
        tables.append(torch.empty(70, 300))
        kernels.embed(tables[-1], kernels.pack(Weight(weight), quantize="int8"), ints(kernels, range(70)))
    assert torch.equal(*tables)
