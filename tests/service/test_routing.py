"""Discovery, and the choice of a backend."""

import json
import random

import grpc
import httpx
import pytest

from tests.support.calls import ask, failure, fake_text, stub, text_of
from tests.support.fake_backend import FakeBackend
from tests.support.processes import free_port, frontend, wait_until
from tokenwire.v1 import inference_pb2 as pb

# Answers for one name from a file, in the frontend's process, where a test cannot run a DNS server.
RESOLVER = """
import json, pathlib, socket

real = socket.getaddrinfo

def getaddrinfo(host, *rest, **named):
    if host != "backends.test":
        return real(host, *rest, **named)
    addresses = json.loads(pathlib.Path(__file__).with_name("hosts.json").read_text())
    if not addresses:
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
    return [entry for address in addresses for entry in real(address, *rest, **named)]

socket.getaddrinfo = getaddrinfo
"""


def hit_rate(stubs, salt):
    """Twelve conversations with one system prompt take five turns together, each turn at any of the frontends."""
    rng = random.Random(0)
    chats = [pb.Chat(messages=[pb.Message(role="system", content="Be brief. " * 10)]) for _ in range(12)]
    cached = total = 0
    for _ in range(5):
        for chat in chats:
            chat.messages.add(role="user", content=rng.randbytes(100).hex())
        requests = [pb.GenerateRequest(chat=chat, cache_salt=salt, sampling={"max_tokens": 8}) for chat in chats]
        calls = [stubs[rng.randrange(2) % len(stubs)].Generate.future(request) for request in requests]
        for chat, call in zip(chats, calls, strict=True):
            reply = call.result()
            chat.messages.add(role="assistant", content=reply.choices[0].text)
            cached, total = cached + reply.usage.cached_tokens, total + reply.usage.prompt_tokens
    return cached / total


def test_conversations_keep_their_cache_across_frontends(start, fleet):
    alone, *two = start(*(FakeBackend(step_seconds=0.005) for _ in range(3)))
    one_backend = hit_rate([stub(fleet([alone]))], "")
    two_backends = hit_rate([stub(fleet(two)), stub(fleet(two[::-1]))], "")
    assert one_backend > 0.5
    assert two_backends >= 0.9 * one_backend
    assert sum(len(backend.submits) for backend in two) == 60


def test_a_hot_prefix_and_reported_load_both_spread_work(start, fleet):
    backends = start(FakeBackend(), FakeBackend())
    server = fleet(backends)
    client = stub(server)
    for backend in backends:
        backend.frozen = True
    calls = [client.Generate.future(ask("the same long opening " * 20 + str(each), max_tokens=2)) for each in range(8)]
    wait_until(lambda: sum(len(backend.sequences) for backend in backends) == 8)
    assert [len(backend.sequences) for backend in backends] == [4, 4]
    for backend in backends:
        backend.frozen = False
    assert all(call.result().choices for call in calls)

    # Another frontend fills the first backend. This one knows that only from the backend's reports.
    busy, free = backends
    busy.frozen = True
    held = stub(fleet([busy])).GenerateStream(ask(n=100, max_tokens=2))
    held.initial_metadata()

    def ten_avoid_the_busy_one():
        before = len(free.submits)
        for each in range(10):
            client.GenerateStream(ask(f"{each} distinct " * 20, max_tokens=1)).initial_metadata()
        return len(free.submits) == before + 10

    wait_until(ten_avoid_the_busy_one, 60)
    held.cancel()


@pytest.mark.slow
def test_a_backend_may_start_later_leave_and_return(start):
    port = free_port()
    server = start(frontend("--backend", f"localhost:{port}", ready=False))
    client = stub(server)
    for _ in range(2):
        wait_until(lambda: server.status("/health") == 503)
        assert server.status("/live") == 200
        assert failure(client.Generate, ask(max_tokens=1)).code() == grpc.StatusCode.UNAVAILABLE
        refusal = httpx.post(f"{server.url}/v1/completions", json={"prompt": "Hi", "stream": True}, timeout=60)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        with FakeBackend(port=port):
            server.wait_ready()
            assert text_of([client.Generate(ask(max_tokens=5))]) == fake_text(5)


@pytest.mark.slow
def test_a_name_stands_for_all_its_addresses(start, tmp_path):
    def publish(*backends):
        (tmp_path / "next").write_text(json.dumps([backend.address.split(":")[0] for backend in backends]))
        (tmp_path / "next").replace(tmp_path / "hosts.json")

    port = free_port()
    try:
        first, second, third = start(*(FakeBackend(host=f"127.0.0.{each}", port=port) for each in (1, 2, 3)))
    except RuntimeError:
        pytest.skip("needs more than one loopback address")
    (tmp_path / "sitecustomize.py").write_text(RESOLVER)
    publish()
    flags = ["--backend", f"backends.test:{port}", "--discovery-interval", 0.1]
    server = start(frontend(*flags, env={"PYTHONPATH": str(tmp_path)}, ready=False))
    server.wait_for_log("Waiting for backends.test")
    client = stub(server)

    def served_by(count):
        wait_until(lambda: server.metric("ready_backends") == server.metric("known_backends") == count)
        for backend in (first, second, third):
            backend.submits.clear()
        for _ in range(100):
            client.Generate(ask(max_tokens=1))
        return [backend for backend in (first, second, third) if backend.submits]

    publish(first)
    assert served_by(1) == [first]
    first.frozen = True
    stream = client.GenerateStream(ask(max_tokens=20))
    stream.initial_metadata()
    publish(second, third)
    assert served_by(2) == [second, third]
    first.frozen = False
    assert text_of(stream) == fake_text(20)
    assert server.metric("failovers_total") == 0

    publish(first, second, third)
    assert served_by(3) == [first, second, third]
    publish()
    wait_until(lambda: server.logs().count("Waiting for backends.test") == 2)
    assert served_by(3) == [first, second, third]
