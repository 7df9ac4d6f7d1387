"""What the host launches for a step, counted on a stand-in that computes nothing."""

import gc

import pytest
import torch

from tests.support.engines import request, submit
from tests.support.stand_in import LaunchCounter
from tests.support.tiny import tiny_checkpoint
from tokenwire_backend.build import build_engine
from tokenwire_backend.engine.step import StepInput
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.runtime import warmup
from tokenwire_backend.runtime.graphs import GraphSet, bucket_sizes
from tokenwire_backend.runtime.inputs import StepLimits
from tokenwire_backend.runtime.kernel_choice import KernelChoice

LIMITS = StepLimits(max_tokens=4096, max_seqs=256, max_len=8192, block_size=16, max_drafts=3)
# Llama 8B's layers and heads. Launches do not depend on the widths.
LLAMA = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 16}
LLAMA |= {"hidden_size": 32, "intermediate_size": 16, "max_position_embeddings": 4096}


def launches_of_each_step(folder, monkeypatch, **flags):
    """For 40 streams, some of which loop, among which prompts of many lengths arrive."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the stand-in needs Triton's interpreter")
    monkeypatch.setattr(KernelChoice, "check_ops", lambda self, *_: setattr(self, "capturable", True))
    for name in ("warm_up", "largest_step", "check_graphs"):
        monkeypatch.setattr(warmup, name, lambda *_: None)
    flags |= {"dtype": "float32", "max_num_batched_tokens": 2048, "num_gpu_blocks_override": 600, "max_num_seqs": 64}
    device, counts = LaunchCounter(), []
    with device.skipping_kernels():
        engine = build_engine(EngineOptions(model=str(tiny_checkpoint(folder, **LLAMA)), **flags), device)
        submit(engine, *(request(id, [device.TOKEN] * (1 + id), 99, 0.7, top_p=0.9) for id in range(40)))
        for id, length in enumerate((0, 0, 1, 7, 100, 0, 513, 1900, 2500, 0, 0), 100):
            submit(engine, *[request(id, [id] * length, 2)] * bool(length))
            counts.append(device.count(engine.step))
    return engine, counts


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [0, 3])
def test_any_step_of_a_32_layer_model_takes_under_20_launches(tmp_path, monkeypatch, drafts):
    engine, counts = launches_of_each_step(tmp_path, monkeypatch, num_speculative_tokens=drafts)
    print(counts)
    assert engine.overlap and engine.runner.replays == len(counts)
    assert bool(engine.stats.accepted_tokens) == bool(drafts)
    assert 5 < min(counts) <= max(counts) < 20


@pytest.mark.slow
def test_the_count_sees_each_op_of_an_eager_step(tmp_path, monkeypatch):
    counts = launches_of_each_step(tmp_path, monkeypatch, enforce_eager=True)[1]
    print(counts)
    assert min(counts) > 32 * 9


@pytest.mark.parametrize("largest", [1, 3, 500, 2048, 4096, 20000])
def test_buckets_waste_little(largest):
    sizes = bucket_sizes(largest)
    assert sizes[-1] == largest and sizes == sorted(set(sizes)) and len(sizes) < 100
    for smaller, size in zip([0, *sizes], sizes, strict=False):
        assert size - smaller <= max(16, smaller / (8 if smaller < 2048 else 16))


@pytest.mark.parametrize(
    ("query_lens", "rows", "expected"),
    [
        ([1] * 33, 33, (40, 40, 40, 1)),
        ([4, 1, 2], 7, (8, 8, 8, 4)),
        ([5, 1], 2, (8, 8, 8, 8)),
        ([4] * 200, 800, (832, 256, 832, 832)),
        ([1] * 255 + [3800], 256, (4096, 256, 1024, 4096)),
        ([2000], 2000, None),  # prompt logprobs want more rows than the graph keeps
    ],
)
def test_a_step_takes_the_smallest_graph_that_holds_it(query_lens, rows, expected):
    graphs = GraphSet()
    graphs.capture(LIMITS, lambda shape: None)
    step = StepInput([0] * sum(query_lens), query_lens, query_lens, [], [], [0] * rows, rows)
    assert graphs.bucket_for(step) == expected


def test_the_largest_graph_is_captured_first_and_no_garbage_is_collected_meanwhile():
    seen = []
    GraphSet().capture(LIMITS, lambda shape: seen.append((shape.tokens, gc.isenabled())))
    assert seen[0] == (4096, False) and seen == sorted(seen, reverse=True)
    assert not any(enabled for _, enabled in seen) and gc.isenabled()
