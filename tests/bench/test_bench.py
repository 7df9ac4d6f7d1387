import asyncio
import json
import random
import time

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer
from matplotlib.image import imread
from scipy import stats

from tests.support.commands import write_lines
from tests.support.fake_backend import FakeBackend
from tests.support.processes import free_port, frontend
from tokenwire.backend.v1 import engine_pb2 as link
from tokenwire.bench import report
from tokenwire.bench.load import RunResult, run_load
from tokenwire.bench.options import LoadPattern
from tokenwire.bench.targets import RequestFailure, RequestResult, openai_target
from tokenwire.client._flags import ConnectionOptions
from tokenwire.v1 import inference_pb2 as pb


@pytest.fixture(scope="module")
def wide():
    """Other servers don't tell their vocabulary, so ids for --url assume a common size."""
    with FakeBackend(vocab_size=32_000) as backend, frontend(backend, "--api-key", "secret") as server:
        yield backend, server


@pytest.fixture
def bench(tokenwire, server):
    def run(*flags, target=("--server", server.address)):
        ran = tokenwire("bench", *target, "--num-prompts", 12, "--output-len", 5, "--output", "-", *flags)
        return ran, json.loads(ran.out) if ran.out else None

    return run


def prompts(backend):
    sent = sorted(list(submit.prompt_token_ids) for submit in backend.submits)
    backend.submits.clear()
    return sent


def test_both_apis_get_the_same_prompts_and_count_alike(bench, wide):
    backend, server = wide
    sent = []
    for target in (("--server", server.address), ("--url", server.url + "/v1/")):
        ran, results = bench("--seed", 3, "--input-len", 9, "--prefix-len", 32, "--api-key", "secret", target=target)
        [run] = results["runs"]
        assert (ran.code, run["succeeded"], run["prompt_tokens"], run["output_tokens"]) == (0, 12, 12 * 41, 12 * 5)
        assert run["cached_tokens"] == 12 * 32  # the warm-up has computed the prefix
        assert "secret" not in ran.out + ran.err
        assert "first token" in ran.err
        sent.append(prompts(backend))
    assert sent[0] == sent[1]
    assert len({tuple(prompt[:32]) for prompt in sent[0]}) == 1
    assert len({prompt[32] for prompt in sent[0]}) == 13


def test_unseeded_runs_and_the_runs_of_a_sweep_share_no_prompt(bench, backend, tmp_path):
    _, results = bench("--max-concurrency", 1, 4, "--request-rate", 500, "inf", "--plot", tmp_path / "plot.png")
    bench()
    loads = [(run["max_concurrency"], run["request_rate"]) for run in results["runs"]]
    assert loads == [(1, 500), (1, None), (4, 500), (4, None)]
    assert len(set(map(tuple, prompts(backend)))) == 5 * 12 + 2
    assert imread(tmp_path / "plot.png").std() > 0.05


def test_a_closed_loop_keeps_its_clients_busy_and_no_more(bench, backend):
    seen = []
    backend.step_seconds, backend.script = 0.05, lambda _: seen.append(len(backend.sequences) + 1)
    bench("--max-concurrency", 3, "--output-len", 10, "--num-prompts", 6, "--num-warmups", 0)
    assert max(seen) == 3


def test_a_data_set_gives_the_same_prompts_over_both_apis(bench, server, backend, tmp_path):
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]
    rows = [{"conversations": turns, "system": "S"}, {"prompt": "Once"}, {"prompt": [1, 2]}, {"question": "?"}]
    flags = ["--dataset", write_lines(tmp_path / "data.jsonl", rows), "--num-prompts", 3, "--num-warmups", 0]
    bench(*flags)
    sent = prompts(backend)
    assert sent == [[1, 2], [*b"Once"], [256, *b"system\nS", 257, 10, 256, *b"user\nHi", 257, 10, 256, *b"assistant\n"]]
    bench(*flags, target=("--url", server.url))
    assert prompts(backend) == sent
    ran, _ = bench(*flags, "--num-prompts", 5)
    assert "row 3 (line 4)" in ran.err
    assert "they repeat" in ran.err


@pytest.mark.parametrize(("api", "kind"), [("--server", "overloaded"), ("--url", "http_429")])
def test_failures_are_counted_and_named(bench, server, backend, tmp_path, api, kind):
    full = link.Error(code=link.ERROR_CODE_OVERLOADED, message="the queue is full")
    backend.script = lambda _: full if len(backend.submits) > 9 else None
    target = (api, server.address if api == "--server" else server.url)
    flags = ["--prompt-form", "chat", "--max-concurrency", 1, "--plot", tmp_path / "plot.svg"]
    ran, results = bench(*flags, target=target)
    [run] = results["runs"]
    assert (ran.code, run["succeeded"], run["output_tokens"], run["failures"][kind]["count"]) == (1, 8, 40, 4)
    assert f"4 failed with {kind}" in ran.err
    assert "the warm-up failed" in bench(*flags, target=target)[0].err
    assert bench(*flags, "--num-warmups", 0, target=target)[1]["runs"][0]["ttft_ms"] is None


def test_a_silent_server_times_out(bench, backend):
    backend.frozen = True
    _, results = bench("--timeout", 0.1, "--num-warmups", 0)
    assert results["runs"][0]["failures"]["timeout"]["count"] == 12


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-concurrency", 0], "above 0"),
        (["--request-rate", "nan"], "above 0"),
        (["--url", "http://127.0.0.1:1"], "not both"),
        (["--dataset", "missing.json"], "cannot read"),
        (["--dataset", "a.json", "--input-len", 5], "synthetic"),
        (["--dataset", "a.json", "--output", "a.json"], "named twice"),
        (["--trace", "a.csv", "--output", "a.csv"], "named twice"),
        (["--trace", "a.csv", "--request-rate", 2], "--time-scale"),
        (["--time-scale", 0], "need --trace"),
        (["--plot", "plot.txt"], ".png"),
        (["--output", "missing/results.json"], "cannot write"),
    ],
)
def test_bad_calls(bench, backend, flags, words):
    ran, _ = bench(*flags)
    assert (ran.code, backend.submits) == (2, [])
    assert words in ran.err


@pytest.mark.parametrize("api", ["--server", "--url"])
def test_no_server(bench, api):
    ran, _ = bench(target=(api, f"127.0.0.1:{free_port()}"))
    assert ran.code == 2
    assert "no answer from" in ran.err


def test_figures_of_a_run_worked_out_by_hand():
    samples = [
        RequestResult(10.0, 10.5, [10.1, 10.2, 10.5], prompt_tokens=7, output_tokens=5),
        RequestResult(11.0, 11.3, [11.3], prompt_tokens=3, output_tokens=1),
        RequestResult(11.0, 12.0, [11.9], failure=RequestFailure("timeout", "slow")),
    ]
    result = report.figures(RunResult(LoadPattern(2, None), samples, 0.1))
    assert (result["requests_per_s"], result["output_tokens_per_s"], result["prompt_tokens_per_s"]) == (1, 3, 5)
    spans = {
        name: (result[f"{name}_ms"]["p50"], result[f"{name}_ms"]["max"]) for name in ("ttft", "itl", "tpot", "e2e")
    }
    assert spans == {"ttft": (100, 300), "itl": (100, 300), "tpot": (100, 100), "e2e": (300, 500)}


@pytest.mark.parametrize("size", [1, 7, 100, 333])
def test_percentiles_equal_numpys(size):
    values = random.Random(size).sample(range(1000), size)
    for share in report.PERCENTILES:
        assert report.spread(values)[f"p{share}"] == np.percentile(values, share, method="inverted_cdf")


async def test_arrivals_are_poisson_however_slow_the_server():
    class Slow:
        async def send(self, request, sample):
            await asyncio.sleep(0.001)

    began = time.perf_counter()
    run = await run_load(Slow(), [None] * 400, LoadPattern(1, 5000), random.Random(0), 60)
    starts = [sample.start for sample in run.samples]
    assert stats.kstest(np.diff(starts), stats.expon(scale=1 / 5000).cdf).pvalue > 0.01
    # The last was due long before its turn came, and that wait is part of its latency.
    assert run.samples[-1].end - starts[-1] > 0.4 - (starts[-1] - began) - 0.01


ROLE = '{"choices": [{"delta": {"role": "assistant", "content": ""}}]}'
WORD = '{"choices": [{"delta": {"content": "a"}}], "usage": null}'
END = '{"choices": [{"delta": {}, "finish_reason": "stop"}]}'


@pytest.mark.parametrize(
    ("events", "kind"),
    [
        ([ROLE, WORD, WORD, END, "[DONE]"], None),
        ([WORD, "[DONE]"], "bad_stream"),
        ([WORD, "<html>"], "bad_stream"),
        ([WORD, "[1]"], "bad_stream"),
        ([WORD, '{"error": {"message": "out of memory"}}'], "stream_error"),
    ],
)
async def test_streams_of_other_servers(events, kind):
    async def complete(_):
        return web.Response(text=": ping\r\n\r\n" + "".join(f"data:{event}\r\n\r\n" for event in events))

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    async with LocalServer(app) as other, openai_target(str(other.make_url("")), ConnectionOptions(), "m") as target:
        request = target.encode(pb.GenerateRequest(prompt="Hi"), {})
        result = report.figures(await run_load(target, [request], LoadPattern(1, None), random.Random(), 60))
    assert list(result["failures"]) == ([kind] if kind else [])
    if not kind:
        assert (result["output_tokens"], result["tokens_from_usage"]) == (2, False)
