"""A prefix that comes back from host memory, the disk or a peer gives the bits that computing it gave."""

import asyncio
import contextlib
import os
import random
import shutil

import pytest

from tests.support.blocks import local_server, request_for
from tests.support.engines import assert_idle
from tests.support.stand_in import StandIn
from tests.support.tiny import FAMILIES, tiny_adapter, tiny_checkpoint
from tokenwire import LLM, SamplingParams
from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import SetupError
from tokenwire_backend.cache.groups import Window
from tokenwire_backend.cache.prefix import PrefixLayout, block_key, state_key
from tokenwire_backend.server.blocks.device_entries import EntryBatch

slow = pytest.mark.slow
FAST = ("llama", "gemma3", "qwen3_next", "deepseek_v4")
CASES = {
    **{family: pytest.param(family, {}, marks=() if family in FAST else slow) for family in FAMILIES},
    "an fp8 cache": ("llama", {"kv_cache_dtype": "fp8"}),
    "bfloat16 in large blocks": ("llama", {"dtype": "bfloat16", "block_size": 32}),
    "the reference in small blocks": (
        "qwen3_next",
        {"kernels": "reference", "block_size": 4, "num_gpu_blocks_override": 160},
    ),
    "drafts": ("nemotron_h", {"num_speculative_tokens": 3}),
    "the transformers fallback": ("llama", {"model_impl": "transformers"}),
    "two ranks in each of two stages": pytest.param(
        "qwen3_next", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, marks=slow
    ),
}


@pytest.mark.parametrize(("family", "settings"), CASES.values(), ids=CASES)
async def test_a_restarted_backend_finds_its_prefixes(tmp_path, family, settings):
    folder = tiny_checkpoint(tmp_path / "model", family)
    settings = settings | {"kv_cache_dir": str(tmp_path / "blocks")}
    async with local_server(folder, **settings) as server:
        computed = await server.generate(request_for(1))
        salted = request_for(1, 150, salt="another tenant")
        longer = await server.generate(salted)
    assert computed.usage.cached_tokens == longer.usage.cached_tokens == 0
    async with local_server(folder, **settings) as server:
        extended = await server.generate(request_for(1, 150))
        assert extended.usage.cached_tokens == 96 == server.mover.restored_tokens["store"]
        assert (await server.generate(request_for(1, salt="a third"))).usage.cached_tokens == 0
        again = await server.generate(salted)
        assert again.usage.cached_tokens >= 128
    assert_idle(server.backend.engine)
    if settings.get("kernels") == "reference":  # whose bits depend on the batch
        assert extended.choices[0].token_ids == again.choices[0].token_ids == longer.choices[0].token_ids
    else:
        assert extended.choices == again.choices == longer.choices


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_next"])
async def test_blocks_that_leave_a_small_cache_come_back_from_the_host(tmp_path, family):
    folder = tiny_checkpoint(tmp_path, family)
    async with local_server(folder, kv_offloading_size=0.1, num_gpu_blocks_override=14, max_model_len=200) as server:
        first = [await server.generate(request_for(seed, 180)) for seed in range(4)]
        second = [await server.generate(request_for(seed, 180)) for seed in range(4)]
    assert [each.usage.cached_tokens for each in first + second] == [0] * 4 + [176] * 4
    assert [each.choices for each in first] == [each.choices for each in second]


@pytest.mark.parametrize(
    ("family", "stages"), [("llama", 1), ("gemma3", 1), ("qwen3_next", 1), pytest.param("qwen3_next", 2, marks=slow)]
)
async def test_random_traffic_with_cancels_through_small_tiers_changes_no_token(tmp_path, family, stages):
    folder, chance = tiny_checkpoint(tmp_path / "model", family), random.Random(0)
    requests = [
        request_for(chance.randrange(5), chance.randrange(10, 200), n=chance.choice([1, 1, 3]), max_tokens=20)
        for _ in range(60)
    ]
    async with local_server(folder, enable_prefix_caching=False) as server:
        expected = [(await server.generate(each)).choices for each in requests]
    tiers = {"kv_offloading_size": 0.0002, "kv_cache_dir": str(tmp_path / "blocks"), "kv_cache_dir_size": 0.002}
    async with local_server(
        folder, num_gpu_blocks_override=24, max_model_len=250, pipeline_parallel_size=stages, **tiers
    ) as server:
        for at in range(0, len(requests), 4):
            doomed = asyncio.create_task(server.generate(chance.choice(requests)))
            asyncio.get_running_loop().call_later(chance.random() / 100, doomed.cancel)
            replies = await asyncio.gather(*map(server.generate, requests[at : at + 4]))
            assert [each.choices for each in replies] == expected[at : at + 4]
            await asyncio.wait([doomed])
        assert server.mover.restored_tokens["store"] > 0
        assert 0 < server.mover.store.used_host_bytes <= 0.0002 * 2**30
        while server.backend.engine.busy:
            await asyncio.sleep(0.01)
    assert_idle(server.backend.engine)
    assert sum(path.stat().st_size for path in (tmp_path / "blocks").glob("*/*/*/*")) <= 0.002 * 2**30


@slow
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="it runs Triton's interpreter")
@pytest.mark.parametrize("family", ["llama", "gemma4"])
async def test_the_gpus_layout_and_its_overlapped_loop(tmp_path, family):
    folder = tiny_checkpoint(tmp_path, family)
    settings = {"kernels": "triton", "dtype": "float32", "enforce_eager": True, "max_num_batched_tokens": 64}
    settings |= {"kv_offloading_size": 0.01, "num_gpu_blocks_override": 4, "max_model_len": 48, "max_num_seqs": 1}
    async with local_server(folder, StandIn(), **settings) as server:
        assert server.backend.engine.overlap
        first = await server.generate(request_for(1, 36, max_tokens=2))
        await server.link.mover._between_steps(server.backend.engine.scheduler.cache.pool.forget_hashes)
        for cache in server.backend.worker.runner.caches:
            cache.keys.zero_()
        again = await server.generate(request_for(1, 36, max_tokens=2))
    assert again.usage.cached_tokens == server.mover.restored_tokens["store"] == 32
    actual, expected = (
        [top.logprob for each in reply.choices[0].logprobs for top in each.top] for reply in (again, first)
    )
    assert len(actual) == 6 and actual == pytest.approx(expected, abs=1e-4)


def test_the_llm_class_keeps_its_blocks_too(tiny_folder, tmp_path):
    for cached in (0, 96):
        with LLM(tiny_folder, kv_cache_dir=tmp_path, threads=1) as llm:
            (reply,) = llm.generate({"prompt_token_ids": list(range(40, 140))}, SamplingParams(max_tokens=1))
        assert reply.num_cached_tokens == cached


async def test_damaged_files_cost_only_their_own_tokens(tiny_folder, tmp_path):
    async with local_server(tiny_folder, kv_cache_dir=str(tmp_path)) as server:
        computed = await server.generate(request_for(1))
    files = sorted(tmp_path.glob("*/*/*/*"), key=lambda path: -path.stat().st_mtime_ns)  # in the prompt's order
    shutil.copy(files[0], files[3])
    for cached in (48, 96):  # computing it again mends the file
        async with local_server(tiny_folder, kv_cache_dir=str(tmp_path)) as server:
            reply = await server.generate(request_for(1))
        assert reply.usage.cached_tokens == cached and reply.choices == computed.choices


async def test_blocks_never_serve_other_weights_adapters_or_arithmetic(tmp_path):
    folder, blocks = tiny_checkpoint(tmp_path / "a"), {"kv_cache_dir": str(tmp_path / "blocks")}
    other = tiny_checkpoint(tmp_path / "b", seed=1)
    adapters = [(f"tuned={tiny_adapter(tmp_path / f'lora{seed}', folder, seed)}",) for seed in (0, 1)]
    for model, settings, name in [
        (folder, {}, ""),
        (other, {}, ""),
        (folder, {"kernels": "reference"}, ""),
        (folder, {"block_size": 32}, ""),
        (folder, {"kv_cache_dtype": "fp8"}, ""),
        (folder, {"lora_modules": adapters[0]}, "tuned"),
        (folder, {"lora_modules": adapters[0]}, ""),
        (folder, {"lora_modules": adapters[1]}, "tuned"),
    ]:
        async with local_server(model, **blocks, **settings) as server:
            assert (await server.generate(request_for(1, model=name))).usage.cached_tokens == 0


async def test_new_weights_and_a_reset_leave_nothing_to_find(tmp_path):
    folder, other = tiny_checkpoint(tmp_path / "a"), tiny_checkpoint(tmp_path / "b", seed=1)
    async with local_server(other) as server:
        expected = await server.generate(request_for(1))
    tiers = {"kv_cache_dir": str(tmp_path / "blocks"), "kv_offloading_size": 0.01}
    async with local_server(folder, enable_admin_api=True, **tiers) as server:
        (link,) = server.service._pool.ready
        await server.generate(request_for(1))
        for command in ({"update_weights": str(other)}, {"reset_prefix_cache": True}):
            assert await link.run(engine_pb2.Command(**command)) == ""
            reply = await server.generate(request_for(1))
            assert reply.usage.cached_tokens == 0 and reply.choices == expected.choices
    async with local_server(other, **tiers) as server:
        assert (await server.generate(request_for(1))).usage.cached_tokens == 96


class DirectPeer:
    def __init__(self, mover, change=lambda batch: batch):
        self.mover, self.change, self.entries = mover, change, 0

    async def pull(self, peer, request, max_bytes):
        async with contextlib.aclosing(self.mover.export(list(request.block_hashes), request.start)) as batches:
            async for batch in batches:
                self.entries += len(batch.keys)
                yield self.change(batch)


def pulling(server, source):
    async def find(host, port):
        return engine_pb2.Peer(address="peer")

    server.mover.peers, server.service._pool.peers.find = source, find
    return source


def pulled(request):
    request.kv_transfer_params.do_remote_prefill = True
    return request


@pytest.mark.parametrize(("family", "entries"), [("llama", 6), ("mistral", 1), ("qwen3_next", 7)])
async def test_a_peer_sends_only_what_is_needed(tmp_path, family, entries):
    folder = tiny_checkpoint(tmp_path, family)
    async with local_server(folder) as prefill, local_server(folder) as decode:
        source = pulling(decode, DirectPeer(prefill.mover))
        for length, total in ((100, entries), (100, entries), (196, 2 * entries)):
            expected = await prefill.generate(request_for(1, length))
            reply = await decode.generate(pulled(request_for(1, length)))
            assert reply.choices == expected.choices and reply.usage.cached_tokens == length - 4
            assert source.entries == total


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: EntryBatch([key[::-1] for key in batch.keys], batch.rows),
        lambda batch: EntryBatch([state_key(key) for key in batch.keys], batch.rows),
        lambda batch: EntryBatch(batch.keys, batch.rows[:, :-4]),
    ],
)
async def test_entries_that_were_not_asked_for_are_not_taken(tiny_folder, change):
    async with local_server(tiny_folder) as prefill, local_server(tiny_folder) as decode:
        pulling(decode, DirectPeer(prefill.mover, change))
        expected, reply = await prefill.generate(request_for(1)), await decode.generate(pulled(request_for(1)))
        assert reply.choices == expected.choices and reply.usage.cached_tokens == 0
        assert decode.mover.failed_transfers == 1


@pytest.mark.parametrize("seed", range(20))
def test_the_longest_prefix_is_the_longest_whose_entries_are_all_there(seed):
    chance, hashes = random.Random(seed), [bytes([index]) * 32 for index in range(12)]
    windows = tuple(chance.sample([Window(), Window(9), Window(20), Window(16, chunked=True)], chance.randint(1, 3)))
    layout = PrefixLayout(4, windows, is_recurrent=chance.random() < 0.5)
    there = {block_key(each, group) for each in hashes for group in range(3) if chance.random() < 0.93}
    there |= {state_key(each) for each in hashes if chance.random() < 0.5}
    for start in (0, 3):
        whole = [count for count in range(start, 13) if there.issuperset(layout.keys(hashes[:count], start))]
        assert layout.longest(hashes, there.__contains__, start) == max(whole)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "works through the prefix cache"),
        ({"role": "decode", "block_size": 8, "num_gpu_blocks_override": 80}, "--block-size of at least 16"),
        ({"kv_transfer_host": "192.0.2.1"}, "add --role prefill"),
        ({"kv_offloading_size": 1e6}, "--kv-offloading-size would take"),
        ({"kv_events_config": {"enable_kv_cache_event": True}}, "unknown field `enable_kv_cache_event`"),
        ({"kv_events_config": {"enable_kv_cache_events": True, "endpoint": "5557"}}, "cannot use 5557"),
    ],
)
async def test_flags_that_cannot_work_are_refused(tiny_folder, settings, words):
    with pytest.raises(SetupError, match=words):
        async with local_server(tiny_folder, **settings):
            pass
