"""The bits of a query's result depend on its own tokens alone, on every instruction set and bf16 unit."""

import itertools
import random

import pytest
import torch

from tests.support.kernel_cases import DTYPES, Pages, make_heads, qkv_rows
from tokenwire_kernels.cpu import CpuKernels
from tokenwire_kernels.cpu.arithmetic import BFLOAT16_UNITS, FLOAT32, Arithmetic, available_units

PATHS = [(isa, FLOAT32) for isa in CpuKernels.available_isas()]
PATHS += [(None, Arithmetic(bfloat16=unit)) for unit in available_units(BFLOAT16_UNITS)]
every_path = pytest.mark.parametrize("path", PATHS, ids=lambda path: path[0] or path[1].bfloat16)


@pytest.mark.parametrize("seed", range(12))
@every_path
def test_chunking_blocks_neighbours_and_threads_change_no_bit(path, seed):
    pick = random.Random(seed)
    kv_heads, group, dtype = pick.choice([1, 2]), pick.choice([1, 3, 7, 13]), [*DTYPES, torch.float8_e4m3fn][seed % 4]
    settings = {"window": pick.choice([0, 0, 1, 21, 256, 300]), "soft_cap": pick.choice([0.0, 8.0])}
    kernels = CpuKernels(1, *path)
    heads = make_heads(kernels, kv_heads * group, kv_heads, pick.choice([16, 48, 64]), **settings)
    sequences = [qkv_rows(heads, 560, torch.float32), qkv_rows(heads, 100, torch.float32)]
    (whole,) = Pages(kernels, heads, dtype, sequences).step([(0, 0, 560)])
    assert whole.isfinite().all()

    for block_size, threads in [(1, 2), (8, 1), (16, 5), (512, 3)]:
        pages = Pages(CpuKernels(threads, *path), heads, dtype, sequences, block_size)
        cuts = sorted({0, 255, 256, 257, 511, 513, 559, 560, *pick.sample(range(560), 8)})
        parts = []
        for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
            beside = [(1, 0, pick.choice([1, 100]))] if number % 2 else []
            parts.append(pages.step([*beside, (0, start, stop)], number % 3, number % 2)[-1])
        assert torch.equal(torch.cat(parts).view(torch.int32), whole.view(torch.int32)), (block_size, threads)


@every_path
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_broken_token_spoils_only_the_queries_that_see_it(path, poison):
    kernels = CpuKernels(2, *path)
    heads = make_heads(kernels, 2, 1, 32, window=50)
    rows = qkv_rows(heads, 120, torch.float32)
    (clean,) = Pages(kernels, heads, torch.bfloat16, [rows]).step([(0, 0, 120)])
    rows[39] = poison
    (out,) = Pages(kernels, heads, torch.bfloat16, [rows]).step([(0, 0, 120)])
    assert torch.equal(out[:39], clean[:39]) and torch.equal(out[89:], clean[89:])
    assert out[39:89].isnan().all()


@every_path
@pytest.mark.parametrize(("block_size", "window", "threads"), [(16, 0, 1), (16, 0, 3), (4, 530, 2), (512, 290, 1)])
def test_sequences_that_share_blocks_get_the_bits_that_each_gets_alone(path, block_size, window, threads):
    kernels = CpuKernels(threads, *path)
    heads = make_heads(kernels, 6, 2, 32, window=window)
    # The length, the tokens shared with the first sequence, and the queries in the step.
    shapes = [(800, 0, 1), (770, 768, 2), (513, 512, 1), (790, 512, 4), (1100, 768, 1), (600, 0, 1), (514, 512, 2)]
    shapes += [(785, 768, 3), (769, 768, 1), (300, 272, 1), (770, 496, 4), (800, 768, 20), (801, 768, 1)]
    pages = Pages(kernels, heads, torch.bfloat16, [qkv_rows(heads, n, torch.float32) for n, *_ in shapes], block_size)
    pages.write([(s, 0, length) for s, (length, *_) in enumerate(shapes)])
    for row, (_, shared, _) in zip(pages.rows, shapes, strict=False):
        pages.table[row, : shared // block_size] = pages.table[pages.rows[0], : shared // block_size].clone()
    spans = [(s, length - queries, length) for s, (length, _, queries) in enumerate(shapes)]
    alone = torch.cat([pages.step([span])[0] for span in spans])
    assert alone.isfinite().all()
    assert torch.equal(torch.cat(pages.step(spans)), alone)
