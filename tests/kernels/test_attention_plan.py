"""How attention's work is divided between programs, at an H100's size. Only the plan is computed."""

import itertools
import random
from collections import Counter
from unittest import mock

import pytest
import torch

from tests.support.kernel_cases import ints
from tokenwire_kernels.ops import AttentionParams, TokenBatch

pytestmark = pytest.mark.slow

SMS, KV_HEADS, GROUP = 132, 8, 4


def plans(kernels, lengths, tokens, sequences, layers=1, window=0):
    """Each launch's division and items, for Llama 8B's heads and (cached, new) tokens, padded as in a mixed graph."""
    from tokenwire_kernels.triton import attention

    starts, spare = [0, *itertools.accumulate(new for _, new in lengths)], sequences - len(lengths)
    per_token, table = ints(kernels, [0] * tokens), ints(kernels, [[0] * 8192])
    contexts = ints(kernels, [old + new for old, new in lengths] + [0] * spare)
    starts = ints(kernels, starts + starts[-1:] * spare)
    batch = TokenBatch(*[per_token] * 4, starts, contexts, 0 * contexts, table, per_token[:0], tokens)
    params = AttentionParams(KV_HEADS * GROUP, KV_HEADS, 128, 1.0, window)
    qkv = torch.empty(tokens, 48 * 128, dtype=torch.bfloat16, device=kernels.device)
    cache = kernels.new_cache(1, 16, params, qkv.dtype)
    with mock.patch.object(attention, "_attend", mock.MagicMock()), mock.patch.object(attention, "_merge"):
        for _ in range(layers):
            attention.attention(qkv, qkv, cache, batch, params, SMS, kernels.batch_invariant)
        scratch_sizes = [len(call.args[1]) for call in attention._attend.__getitem__.return_value.call_args_list]
    assert max(scratch_sizes) * 4 <= 64 << 20
    found = []
    for (division, plan), size in zip(batch.derived.items(), scratch_sizes, strict=False):
        assert int(plan[0, 0]) <= division.max_items
        items = plan[1 : 1 + int(plan[0, 0])].tolist()
        num_split = sum(splits > 1 for *_, splits in items)
        assert all(splits > 1 for *_, splits in items[:num_split])
        assert num_split * KV_HEADS * min(division.rows, division.longest * GROUP) * (128 + 4) <= size
        found.append((division, items))
    return found


@pytest.fixture(params=["fresh_triton", "fresh_deterministic"])
def mode(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("turn", [1, 20, 100, 200])
def test_a_short_turn_on_a_long_prefix_fills_the_card(mode, turn):
    items = [item for _, items in plans(mode, [(32768, turn), (50, 1)], 256, 4) for item in items if item[0] == 0]
    assert len(items) * KV_HEADS >= 0.95 * SMS


def test_one_long_context_among_short_ones_is_split_and_they_are_not(mode):
    items = [item for _, items in plans(mode, [(60, 1)] * 9 + [(100_000, 1)], 32, 12) for item in items]
    assert {sequence for sequence, *_, splits in items if splits > 1} == {9} and len(items) >= 9 + 16


@pytest.mark.parametrize(("lengths", "window"), [([(0, 2048)], 0), ([(32768, 2048)], 0), ([(32768, 100)], 128)])
def test_nothing_is_split_where_that_would_not_pay(mode, lengths, window):
    assert {item[3] for _, items in plans(mode, lengths, 2048, 2, window=window) for item in items} == {1}


def test_every_split_of_every_tile_is_listed_once_and_layers_share_the_list(mode):
    rng = random.Random(0)
    for count in (1, 5, 12):
        lengths = [(int(2 ** rng.uniform(0, 16)), rng.choice([1, 1, 4, 16, 17, 130])) for _ in range(count)]
        found = plans(mode, lengths, sum(new for _, new in lengths) + 17, count + 1, layers=3)
        assert len(found) == (1 if mode.batch_invariant else 2)
        rows = Counter()
        for division, items in found:
            for (sequence, tile), splits in itertools.groupby(items, key=lambda item: item[:2]):
                splits = [item[2:] for item in splits]
                assert splits == [[index, len(splits)] for index in range(len(splits))]
                rows[sequence] += len(range(lengths[sequence][1] * GROUP)[tile * division.rows :][: division.rows])
        assert rows == {sequence: new * GROUP for sequence, (_, new) in enumerate(lengths)}
