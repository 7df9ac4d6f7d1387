"""What a load balancer reads: /load, and the ORCA header of a reply."""

import json

import httpx
import pytest

from tests.support.calls import ask, stub
from tests.support.fake_backend import FakeBackend
from tests.support.processes import frontend, serve

BODY = {"prompt": "Hi", "max_tokens": 1}


@pytest.fixture(scope="module")
def server(tiny_folder):
    flags = ["--threads", 1, "--num-gpu-blocks-override", 64, "--max-num-seqs", 1, "--enable-server-load-tracking"]
    with serve(tiny_folder, *flags, "--no-enable-prefix-caching") as server:
        yield server


def test_load_counts_the_sequences_of_every_backend(start):
    backends = [start(FakeBackend()) for _ in range(2)]
    for backend in backends:
        backend.hold_at = 1
    server = start(frontend(*backends, "--api-key", "k"))
    assert httpx.get(f"{server.url}/load").json() == {"server_load": 0}
    streams = [stub(server).GenerateStream(ask(n=n), metadata=[("authorization", "Bearer k")]) for n in (1, 2)]
    for stream in streams:
        next(stream)
    assert httpx.get(f"{server.url}/load").json() == {"server_load": 3}
    for stream in streams:
        stream.cancel()


def report(server, form, body=BODY):
    with httpx.stream(
        "POST", f"{server.url}/v1/completions", json=body, headers={"endpoint-load-metrics-format": form}, timeout=60
    ) as response:
        return response.headers.get("endpoint-load-metrics")


def test_a_reply_carries_the_report_that_its_request_asks_for(server):
    form, _, text = report(server, "text").partition(" ")
    names = [each.partition("=")[0] for each in text.split(", ")]
    assert (form, names) == ("TEXT", ["named_metrics.kv_cache_usage_perc", "named_metrics.num_requests_waiting"])
    assert report(server, "BIN") is None


def test_the_report_has_the_backends_queue_and_cache(start):
    backend = start(FakeBackend(max_num_seqs=1))
    backend.hold_at, backend.kv_cache_usage = 1, 0.25
    server = start(frontend(backend))
    stream = stub(server).GenerateStream(ask(n=3))
    next(stream)
    form, _, text = report(server, "JSON", {"prompt": []}).partition(" ")
    stream.cancel()
    named = {"kv_cache_usage_perc": 0.25, "num_requests_waiting": 2}
    assert (form, json.loads(text)) == ("JSON", {"named_metrics": named})


def test_nothing_enters_a_prefix_cache_that_is_off(server):
    usage = httpx.post(f"{server.url}/v1/completions", json=BODY | {"prompt": [5] * 40}, timeout=60).json()["usage"]
    assert usage["prompt_tokens_details"] == {"cached_tokens": 0, "created_cache_tokens": 0}
