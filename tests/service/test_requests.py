"""A request's life on one frontend: admission, overload, limits, cancellation and slow clients."""

import asyncio
import json
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import grpc
import httpx
import psutil
import pytest

from tests.support.calls import ask, failure, fake_text, stub, text_of
from tests.support.fake_backend import FakeBackend
from tests.support.processes import wait_until
from tokenwire._common.network import allow_many_connections
from tokenwire.backend.v1 import engine_pb2 as link
from tokenwire.v1 import inference_pb2 as pb

Status = grpc.StatusCode


def complete(server, **body):
    return httpx.post(f"{server.url}/v1/completions", json={"prompt": "Hi", **body}, timeout=120)


def connect(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=120)


def send_post(server, **fields):
    body, connection = json.dumps({"prompt": "Hi", **fields}).encode(), connect(server)
    connection.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
    return connection


@pytest.mark.parametrize("queued", [True, False], ids=["queued", "decoding"])
@pytest.mark.parametrize("way", ["grpc", "grpc stream", "http", "http stream"])
def test_a_client_that_leaves_frees_the_backend_and_is_counted(pair, way, queued):
    backend, server = pair
    backend.frozen, backend.step_seconds = queued, 0.05
    aborted, timed = (
        server.metric("requests_total", outcome="aborted"),
        server.metric("e2e_request_latency_seconds_count"),
    )
    client, request = stub(server), ask(max_tokens=8000, n=3)
    if "grpc" in way:
        leave = [
            (client.GenerateStream if "stream" in way else client.Generate.future)(request).cancel for _ in range(5)
        ]
    else:
        leave = [send_post(server, max_tokens=8000, n=3, stream="stream" in way).close for _ in range(5)]
    wait_until(lambda: sum(queued or each.position > 1 for each in list(backend.sequences.values())) == 15)
    for each in leave:
        each()
    wait_until(lambda: not backend.sequences, 60)
    assert server.metric("requests_total", outcome="aborted") == aborted + 5
    assert queued or server.metric("e2e_request_latency_seconds_count") == timed + 5


@pytest.mark.parametrize("streaming", [True, False])
def test_a_deadline_reaches_the_backend(pair, streaming):
    backend, server = pair
    backend.frozen = True
    before, client = server.metric("requests_total", outcome="deadline_exceeded"), stub(server)
    client.GetModelInfo(pb.GetModelInfoRequest())
    call = (
        (lambda: list(client.GenerateStream(ask(), timeout=2)))
        if streaming
        else (lambda: client.Generate(ask(), timeout=2))
    )
    assert failure(call).code() == Status.DEADLINE_EXCEEDED
    wait_until(lambda: backend.submits and not backend.sequences, 60)
    assert server.metric("requests_total", outcome="deadline_exceeded") == before + 1


def test_a_stop_string_cancels_its_sequence(pair):
    backend, server = pair
    backend.script, backend.step_seconds = lambda _: b"one. two" * 1000, 0.05
    assert text_of([stub(server).Generate(ask(stop=["."], max_tokens=8000))]) == "one"
    wait_until(lambda: not backend.sequences, 60)


def test_what_only_the_backend_refuses_has_one_status_in_both_modes(pair):
    backend, server = pair
    backend.script = lambda _: link.Error(code=link.ERROR_CODE_INVALID, message="no such rule", field="grammar")
    for stream in (False, True):
        reply = complete(server, stream=stream)
        assert (reply.status_code, reply.json()["error"]["message"]) == (400, "no such rule")
    error = failure(list, stub(server).GenerateStream(ask()))
    assert (error.code(), error.details()) == (Status.INVALID_ARGUMENT, "no such rule")
    assert dict(error.trailing_metadata()) == {"tokenwire-code": "invalid_request", "tokenwire-field": "grammar"}


@pytest.mark.slow
async def test_over_a_thousand_requests_wait_and_the_rest_are_refused(pair):
    backend, server = pair
    backend.frozen, backend.max_waiting = True, 2400 - backend.info.max_num_seqs
    allow_many_connections()
    client = stub(server)
    calls = [client.Generate.future(ask(max_tokens=2)) for _ in range(1200)]
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:

        async def post():
            async with session.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2, "seed": 1}) as reply:
                return (await reply.json())["choices"][0]["text"]

        posts = asyncio.gather(*(post() for _ in range(1200)))
        await asyncio.to_thread(wait_until, lambda: len(backend.sequences) == 2400)
        assert failure(client.Generate, ask()).code() == Status.RESOURCE_EXHAUSTED
        for stream in (False, True):
            refusal = complete(server, stream=stream)
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        backend.frozen = False
        assert {*await posts, *(text_of([call.result()]) for call in calls)} == {fake_text(2)}


def test_a_burst_fills_the_queue_exactly(pair):
    backend, server = pair
    backend.frozen, backend.max_waiting = True, 7 - backend.info.max_num_seqs
    client = stub(server)
    calls = [client.Generate.future(ask(max_tokens=2)) for _ in range(70)]
    wait_until(lambda: sum(call.done() for call in calls) >= 63)
    backend.frozen = False
    assert Counter(call.code() for call in calls) == {Status.OK: 7, Status.RESOURCE_EXHAUSTED: 63}


def test_a_full_backend_passes_a_request_on_and_the_frontend_has_its_own_bound(start, fleet):
    full, roomy = start(FakeBackend(max_num_seqs=0, max_waiting=0), FakeBackend())
    server = fleet([full, roomy], "--max-concurrent-requests", 3)
    client = stub(server)
    roomy.frozen = True
    calls = [client.Generate.future(ask(max_tokens=2)) for _ in range(3)]
    wait_until(lambda: len(roomy.sequences) == 3)
    assert full.submits
    assert failure(client.Generate, ask()).code() == Status.RESOURCE_EXHAUSTED
    assert complete(server).status_code == 429
    assert server.status("/health") == 200
    roomy.frozen = False
    assert all(text_of([call.result()]) == fake_text(2) for call in calls)
    assert server.metric("failovers_total") == 0


@pytest.mark.slow
def test_clients_that_stop_reading_are_paused_and_lose_nothing(start, fleet):
    backend = start(FakeBackend(tokens_per_step=8, step_seconds=0.01, max_model_len=1 << 20))
    server = fleet([backend])
    memory = psutil.Process(server.process.pid).memory_info
    before = memory().rss
    client = stub(server, ("grpc.http2.bdp_probe", 0))
    stream = client.GenerateStream(ask(max_tokens=1_000_000, logprobs=20))
    with send_post(server, max_tokens=1_000_000, logprobs=20, stream=True):
        wait_until(lambda: server.metric("slow_reader_pauses_total") >= 2 and not backend.sequences)
        assert memory().rss - before < 64 << 20
        assert text_of([client.Generate(ask(max_tokens=5))]) == fake_text(5)
        submitted, text = len(backend.submits), ""
        while len(backend.submits) == submitted or len(text) < len(backend.submits[-1].output_token_ids) + 100:
            text += text_of([next(stream)])
        assert text == fake_text(len(text))
        stream.cancel()
    assert server.metric("failovers_total") == 0


def test_a_reader_that_is_behind_gets_merged_deltas(pair):
    _, server = pair
    client = stub(server)
    streams = [client.GenerateStream(ask(max_tokens=200, seed=seed)) for seed in range(100)]
    replies = [list(stream) for stream in streams]
    assert [text_of(pieces) for pieces in replies] == [fake_text(200, seed=seed) for seed in range(100)]
    assert sum(map(len, replies)) < 100 * 200


@pytest.mark.slow
def test_a_long_reply_is_split_below_the_default_message_cap(pair):
    _, server = pair
    request = ask("x" * 8000, max_tokens=50, echo=True, logprobs=20, n=40)
    pieces = list(stub(server).GenerateStream(request))
    whole = stub(server, ("grpc.max_receive_message_length", -1)).Generate(request)
    assert sum(len(piece.prompt_logprobs) for piece in pieces) == len(whole.prompt_logprobs) == 8000
    assert max(piece.ByteSize() for piece in pieces) < 2 << 20 < whole.ByteSize()


def test_size_limits(pair):
    _, server = pair
    url, body = f"{server.url}/v1/completions", json.dumps({"prompt": "x" * (9 << 20)}).encode()
    for content in (body, iter([body[: 5 << 20], body[5 << 20 :]])):
        refusal = httpx.post(url, content=content, timeout=120)
        assert refusal.status_code == 413
        assert "--max-request-bytes" in refusal.json()["error"]["message"]
    client = stub(server)
    assert failure(client.Generate, ask("x" * (9 << 20))).code() == Status.RESOURCE_EXHAUSTED
    assert "context" in failure(client.Generate, ask("x" * (5 << 20))).details()

    with connect(server) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nx: ")
        for _ in range(1000):
            connection.sendall(b"x" * (64 << 10))


def test_an_offer_to_upgrade_is_declined_and_the_body_kept(pair):
    _, server = pair
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAA"}
    body = json.dumps({"prompt": "Hi", "max_tokens": 3, "seed": 1}).encode()
    with httpx.Client(base_url=server.url, headers=offer, timeout=120) as client:
        for content in (body, iter([body[:5], body[5:]]), body):
            assert client.post("/v1/completions", content=content).json()["choices"][0]["text"] == fake_text(3)
        assert client.get("/health").status_code == 200
    for nonsense in (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x16\x03\x01"):
        with connect(server) as connection:
            connection.sendall(nonsense)
            assert connection.recv(100).startswith(b"HTTP/1.1 400")


@pytest.mark.slow
def test_small_requests_go_on_while_large_ones_are_prepared(pair):
    _, server = pair
    client = stub(server)
    large = [client.Tokenize.future(pb.TokenizeRequest(prompt="word " * 100_000)) for _ in range(30)]
    wait_until(lambda: any(call.done() for call in large))
    assert server.status("/health") == 200
    assert text_of([client.Generate(ask(max_tokens=3))]) == fake_text(3)
    assert client.Tokenize(pb.TokenizeRequest(prompt="word " * 2000)).token_ids
    assert not all(call.done() for call in large)
    for call in large:
        call.cancel()


@pytest.mark.slow
def test_a_call_survives_pings_during_a_long_silent_wait(pair):
    backend, server = pair
    backend.frozen = True
    client = stub(server, ("grpc.keepalive_time_ms", 500), ("grpc.http2.max_pings_without_data", 0))
    call = client.Generate.future(ask(max_tokens=3))
    time.sleep(5)
    backend.frozen = False
    assert text_of([call.result()]) == fake_text(3)


def test_embeddings_come_back_in_order(pair):
    _, server = pair
    client, texts = stub(server), [f"text {each}" for each in range(300)]

    def embed(some):
        return client.Embed(pb.EmbedRequest(inputs=[{"text": text} for text in some])).embeddings

    with ThreadPoolExecutor(4) as pool:
        assert list(embed(texts)) == [alone for (alone,) in pool.map(embed, ([text] for text in texts))]


def test_many_choices_or_prompts_reach_the_backend_as_bulk(pair):
    backend, server = pair
    for fields, is_bulk in (({"n": 15}, False), ({"n": 16}, True), ({"prompt": ["a", "b"]}, True)):
        backend.submits.clear()
        httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 1} | fields).raise_for_status()
        assert {submit.is_bulk for submit in backend.submits} == {is_bulk}
