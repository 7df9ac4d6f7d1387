"""The life and death of a backend that is several processes."""

import contextlib
import multiprocessing
import signal
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest

from tests.support.processes import Server, backend, free_port, frontend, serve, wait_until
from tests.support.stepping import assert_greedy, oracle_model, some_tokens
from tests.support.tiny import tiny_adapter
from tests.support.vision import noise_image, showing, tiny_vision_checkpoint
from tokenwire import LLM, SamplingParams
from tokenwire.client import Client

pytestmark = pytest.mark.slow

PROMPT = some_tokens(40)
LONG = {"max_tokens": 450, "ignore_eos": True, "return_token_ids": True}


def split(size):
    return ["--tensor-parallel-size", size, "--threads", 1]


def node(port, index, folder, *flags):
    """One of two machines under torchrun."""
    command = ["-m", "tokenwire", "backend", folder, "--port", 0, "--grpc-port", 0, *flags]
    return Server("tests.support.torchrun", port, index, 2, 1, *command)


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def followers(server):
    return [each for each in descendants(server) if "tokenwire_backend.parallel.follower" in each.cmdline()]


def all_end(processes):
    def ended(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return wait_until(lambda: all(map(ended, processes)), timeout=45)  # under the heartbeat's own timeout


def assert_only_on_loopback(server):
    processes = [psutil.Process(server.process.pid), *descendants(server)]
    addresses = {each.laddr.ip for process in processes for each in process.net_connections("inet")}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}


def tokens(pieces):
    return [token for piece in pieces for choice in piece.choices for token in choice.token_ids]


@pytest.fixture
def started():
    """Notes a server, to stop it when the test ends. Servers that are noted together load side by side."""
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.push(server)


def test_four_ranks_serve_experts_with_an_adapter_in_int8_and_sleep_when_idle(checkpoint, tmp_path):
    folder = checkpoint("mixtral")
    lora = tiny_adapter(tmp_path, folder)
    flags = ["--quantization", "int8", "--lora-modules", f"tuned={lora}", "--max-num-batched-tokens", 32]
    flags += ["--cpu-arithmetic", "float32"]  # as the oracle multiplies
    with serve(folder, *split(4), *flags) as server, Client(server.address) as client:
        for name, adapter in (("tuned", lora), (None, None)):
            reply = client.generate(PROMPT, model=name, temperature=0, **LONG | {"max_tokens": 12})
            assert_greedy(oracle_model(folder, adapter, int8=True, ranks=4), PROMPT, tokens([reply]))
        assert_only_on_loopback(server)

        ranks = followers(server)
        assert len(ranks) == 3
        before = [sum(rank.cpu_times()[:2]) for rank in ranks]
        time.sleep(2)
        assert all(sum(rank.cpu_times()[:2]) - used < 0.2 for rank, used in zip(ranks, before, strict=True))
        everyone = descendants(server)
    assert server.process.returncode == 0, server.logs()
    assert all_end(everyone)
    assert "Traceback" not in server.logs()
    assert "CRITICAL" not in server.logs()


@pytest.mark.parametrize("layout", ["-tp", "-pp"])
def test_a_stream_outlives_a_killed_rank_and_the_other_backend_drains(checkpoint, started, layout):
    backends = [started(backend(checkpoint(), layout, 2, "--threads", 1)) for _ in range(2)]
    with frontend(*backends) as front, Client(front.address) as client:
        wait_until(lambda: front.metric("ready_backends") == 2)
        ranks = {each: followers(each)[0] for each in backends}
        expected = tokens([client.generate(PROMPT, seed=1, **LONG)])

        stream = client.stream(PROMPT, seed=1, **LONG)
        pieces = [next(stream)]
        for rank in ranks.values():
            rank.suspend()  # so that the reply can't end while we look for its backend
        doomed, survivor = sorted(backends, key=lambda each: -each.metric("num_requests_running"))
        ranks[survivor].resume()
        ranks[doomed].kill()
        assert tokens([*pieces, *stream]) == expected
        assert front.metric("failovers_total") == 1
        assert doomed.wait() == 1
        assert "Rank 1 was killed by signal 9" in doomed.logs()
        assert "Traceback" not in doomed.logs()

        stream = client.stream(PROMPT, seed=1, **LONG)
        pieces = [next(stream)]
        ranks[survivor].terminate()  # a follower passes it on
        assert tokens([*pieces, *stream]) == expected
        assert survivor.wait() == 0, survivor.logs()
        assert all_end(ranks.values())


@pytest.mark.parametrize("moment", ["before the ranks meet", "idle"])
@pytest.mark.parametrize("victim", ["driver", "follower"])
def test_one_death_ends_every_rank(checkpoint, started, victim, moment):
    server = started(backend(checkpoint(), *split(2)))
    if moment == "idle":
        server.wait_ready()
    ranks = [psutil.Process(server.process.pid), *wait_until(lambda: followers(server))]
    ranks[victim == "follower"].kill()
    assert all_end(ranks)
    assert server.wait() != 0
    assert "Traceback" not in server.logs()


def test_an_error_on_every_rank_is_reported_once(copy, started):
    server = started(backend(copy(intermediate_size=96), *split(2)))
    ranks = wait_until(lambda: followers(server))
    assert server.wait() == 2
    assert all_end(ranks)
    assert server.logs().count("config.json implies") == 1
    assert "Traceback" not in server.logs()
    assert "CRITICAL" not in server.logs()


@pytest.mark.parametrize("ending", ["SIGTERM", "a dead rank"])
def test_torchrun_serves_from_two_machines(checkpoint, started, ending):
    port = free_port()
    first, second = (started(node(port, index, checkpoint(), *split(2))) for index in range(2))
    with frontend(first) as front, Client(front.address) as client:
        assert_only_on_loopback(first)
        ranks = [*descendants(first), *descendants(second)]
        stream = client.stream(PROMPT, temperature=0, **LONG)
        pieces = [next(stream)]
        if ending == "SIGTERM":
            first.signal(signal.SIGTERM)
            second.signal(signal.SIGTERM)
        assert_greedy(oracle_model(checkpoint()), PROMPT, tokens([*pieces, *stream]))
        if ending == "a dead rank":
            descendants(second)[0].kill()
        assert all_end(ranks)
    assert ("lost another rank" in first.logs()) == (ending == "a dead rank")


def test_machines_with_different_flags_are_refused(checkpoint, started):
    port = free_port()
    first = started(node(port, 0, checkpoint(), *split(2)))
    started(node(port, 1, checkpoint(), *split(2), "--block-size", 32))
    assert first.wait() != 0
    assert "--block-size is 16 on rank 0 but 32 on rank 1" in first.logs()


def replies_to_images(folder, stages):
    chats = [showing("Look at", noise_image(56, 24), "and", noise_image(16, 40, seed=1)), showing("No image.")]
    with LLM(folder, threads=1, pipeline_parallel_size=stages, max_num_batched_tokens=7) as llm:
        results = llm.chat(chats, SamplingParams(seed=1, max_tokens=8, ignore_eos=True, logprobs=0), use_tqdm=False)
    return [(list(each.outputs[0].token_ids), each.outputs[0].cumulative_logprob) for each in results]


def test_the_llm_class_reads_images_through_stages(tmp_path):
    tiny_vision_checkpoint(tmp_path, "qwen3_vl")  # its tower feeds the layers of both stages
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # a process joins one group
        staged = process.submit(replies_to_images, tmp_path, 2)
        assert replies_to_images(tmp_path, 1) == staged.result()
