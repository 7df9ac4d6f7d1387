"""`frontend` and `serve` as processes: flags, signals, workers, and how they end."""

import os
import signal
import socket
import subprocess
import sys
from functools import partial

import grpc
import httpx
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support import ROOT
from tests.support.calls import ask, failure, fake_text, stub, text_of
from tests.support.fake_backend import FakeBackend
from tests.support.processes import free_port, frontend, serve, wait_until
from tokenwire.kserve.inference_pb2 import ServerLiveRequest
from tokenwire.kserve.inference_pb2_grpc import GRPCInferenceServiceStub
from tokenwire.v1 import inference_pb2 as pb

BACKEND = ["--backend", "127.0.0.1:1"]
SMALL = ["--threads", 1, "--num-gpu-blocks-override", 256]


def refusal(*arguments):
    """The one line that a command prints as it exits with code 2."""
    words = [sys.executable, "-m", "tokenwire", arguments[0], "--port", 0, "--grpc-port", 0, *arguments[1:]]
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=240)
    (line,) = (line for line in result.stderr.splitlines() if " INFO " not in line)
    assert (result.returncode, result.stdout) == (2, "")
    return line


def family(server, count):
    parent = psutil.Process(server.process.pid)
    return wait_until(lambda: len(found := parent.children()) == count and found)


def wait_for_end(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, processes)))


def grpc_health(server):
    with grpc.insecure_channel(server.address) as channel:
        return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["frontend"], "add --backend HOST:PORT"),
        (["frontend", "--backend", "http://127.0.0.1:1"], "--backend must be HOST:PORT"),
        (["frontend", *BACKEND, "--api-key", ""], "--api-key must be"),
        (["frontend", *BACKEND, "--ssl-certfile", "missing.pem"], "missing.pem"),
        (["frontend", *BACKEND, "--link-ca-certs", "ca.pem"], "needs all of"),
        (["frontend", *BACKEND, "--chat-template", "missing.jinja"], "missing.jinja"),
        (["serve"], "no model was given"),
        (["serve", "./missing"], "there is no folder ./missing"),
    ],
)
def test_bad_flags_get_one_message(arguments, message):
    assert message in refusal(*arguments)


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_in_use_is_refused_before_the_model_is_looked_at(flag):
    # As another gRPC server would hold it, and as workers would share it.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        message = refusal("serve", "./missing", "--workers", 2, flag, holder.getsockname()[1])
    assert "already in use" in message
    assert message.endswith(flag)


def test_flags_that_do_not_suit_the_model_end_the_frontend(start):
    backend = start(FakeBackend())
    assert "tool_use" in refusal("frontend", "--backend", backend.address, "--chat-template", "tool_use")


def test_the_flags_that_kserve_passes(start):
    backend, port = start(FakeBackend()), free_port()
    flags = ["--model_name", "isvc", "--predictor_host", backend.address, "--http_port", port, "--workers", 1]
    server = start(frontend(*flags, env={"TOKENWIRE_HOST": "localhost", "TOKENWIRE_BACKEND": "tcp://127.0.0.1:80"}))
    assert httpx.get(f"http://127.0.0.1:{port}/v1/models").json()["data"][0]["id"] == "isvc"
    assert server.metric("known_backends") == 1


def test_ipv6(start):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs an IPv6 loopback address")
    server = start(frontend(start(FakeBackend(host="::1")), "--host", "::1"))
    assert server.url.startswith("http://[::1]:")
    assert text_of([stub(server).Generate(ask(max_tokens=3))]) == fake_text(3)


def test_sigterm_turns_unready_lets_streams_finish_and_exits_0(start, fleet):
    backend = start(FakeBackend())
    backend.frozen = True
    server = fleet([backend], "--shutdown-grace", 200)
    assert grpc_health(server) == health_pb2.HealthCheckResponse.SERVING
    client, body = stub(server), {"prompt": "Hi", "max_tokens": 50, "stream": True}
    streams = [client.GenerateStream(ask(max_tokens=50)) for _ in range(10)]
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=240) as events:
        wait_until(lambda: len(backend.sequences) == 11)
        server.signal(signal.SIGTERM)
        server.wait_for_log("Shutting down")
        assert (server.status("/health"), server.status("/live")) == (503, 200)
        assert grpc_health(server) == health_pb2.HealthCheckResponse.NOT_SERVING
        assert failure(client.Generate, ask()).code() == grpc.StatusCode.UNAVAILABLE
        backend.frozen = False
        assert events.read().endswith(b"data: [DONE]\n\n")
    assert [text_of(stream) for stream in streams] == [fake_text(50)] * 10
    assert server.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize(("grace", "signals"), [(0.2, 1), (200, 2)], ids=["grace ends", "second signal"])
def test_work_that_cannot_finish_ends_in_an_error(start, fleet, grace, signals):
    backend = start(FakeBackend())
    backend.frozen = True
    server = fleet([backend], "--shutdown-grace", grace)
    stream = stub(server).GenerateStream(ask())
    with httpx.stream(
        "POST", f"{server.url}/v1/completions", json={"prompt": "Hi", "stream": True}, timeout=240
    ) as events:
        stream.initial_metadata()
        for _ in range(signals):
            server.signal(signal.SIGINT)
            server.wait_for_log("Shutting down")
        assert b"send the request again" in events.read()
    assert "send the request again" in failure(list, stream).details()
    assert server.wait() == 0


@pytest.mark.slow
def test_workers_share_the_ports_sum_their_metrics_and_drain_together(start, fleet):
    backend = start(FakeBackend())
    server = fleet([backend], "--workers", 3, "--seed", 1)
    workers = family(server, 2)
    unseeded = pb.GenerateRequest(prompt="Hi", sampling={"max_tokens": 1})
    seeds = {stub(server).Generate(unseeded).choices[0].seed for _ in range(60)}
    assert len(seeds) == 60
    for _ in range(5):
        assert server.metric("requests_total", outcome="success") == 60
        assert server.metric("time_to_first_token_seconds_bucket", le="+Inf") == 60
        assert server.metric("ready_backends") == 1

    backend.frozen = True
    streams = [stub(server).GenerateStream(ask(max_tokens=9)) for _ in range(60)]
    wait_until(lambda: len(backend.sequences) == 60)
    assert len({link for link, _ in backend.sequences}) == 3
    assert server.metric("num_requests_in_flight") == 60
    server.signal(signal.SIGTERM)
    server.wait_for_log("Shutting down")
    backend.frozen = False
    assert {text_of(stream) for stream in streams} == {fake_text(9)}
    assert server.wait() == 0
    wait_for_end(workers)


def test_counters_do_not_fall_as_workers_end(start, fleet, tmp_path_factory):
    def first_workers_own_page():
        transport = httpx.HTTPTransport(uds=str(next(folder.glob("*/worker-0.sock"))))
        with httpx.Client(transport=transport) as http:
            return http.get("http://worker/metrics").text

    backend, folder = start(FakeBackend()), tmp_path_factory.mktemp("w")
    server = fleet([backend], "--workers", 2, env={"TMPDIR": str(folder)})
    (other,) = family(server, 1)
    for _ in range(30):
        stub(server).Generate(ask(max_tokens=1))
    # One open request keeps the first worker draining after the other has ended.
    backend.frozen = True
    while True:
        stream = stub(server).GenerateStream(ask(max_tokens=1))
        wait_until(lambda: backend.sequences)
        if "tokenwire_num_requests_in_flight 1.0" in first_workers_own_page():
            break
        stream.cancel()
        wait_until(lambda: not backend.sequences)
    server.signal(signal.SIGTERM)
    wait_for_end([other])
    assert server.metric("requests_total", outcome="success") == 30
    backend.frozen = False


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["first", "other"])
def test_when_one_worker_dies_all_end(start, victim, tmp_path):
    server = start(frontend(start(FakeBackend()), "--workers", 2, env={"TMPDIR": str(tmp_path)}))
    workers = family(server, 1)
    (server if victim == "first" else workers[0]).kill()
    assert server.wait() != 0
    wait_for_end(workers)
    assert not list(tmp_path.iterdir())


def test_seed_makes_the_chosen_seeds_repeat(start):
    backend = start(FakeBackend())
    servers = start(*(frontend(backend, *flags) for flags in (["--seed", 5], ["--seed", 5], [], [])))
    unseeded = pb.GenerateRequest(prompt="Hi", sampling={"max_tokens": 1})
    seeds = [tuple(stub(server).Generate(unseeded).choices[0].seed for _ in range(2)) for server in servers]
    assert seeds[0] == seeds[1]
    assert len({seed for two in seeds for seed in two}) == 6


@pytest.mark.slow
def test_serve_has_both_sides_and_ends_when_its_backend_is_killed(start, tiny_folder, tmp_path):
    flags = ["--workers", 2, "--api-key", "s3cret", "--logits-processors", "tests.support.holding:Hold"]
    server = start(serve(f"--model_dir={tiny_folder}", *SMALL, *flags, env={"PYTHONPATH": str(ROOT)}))
    client, key = stub(server), [("authorization", "Bearer s3cret")]
    client.Generate(ask(max_tokens=7, ignore_eos=True), metadata=key)
    assert server.metric("generation_tokens_total") == 7
    assert server.metric("requests_total", outcome="success") == 1

    children = family(server, 2)
    assert not any("s3cret" in word for child in children for word in child.cmdline())
    held = tmp_path / "held"
    hold = {"Hold": f'{{"position": 3, "path": "{held}"}}'}
    stream = client.GenerateStream(ask(max_tokens=9, ignore_eos=True, logits_processors=hold), metadata=key)
    wait_until(lambda: os.path.lexists(held))
    (backend,) = (child for child in children if child.pid == int(os.readlink(held)))
    assert not backend.net_connections("tcp")
    backend.kill()
    assert failure(list, stream).code() == grpc.StatusCode.UNAVAILABLE
    assert server.wait() == 1
    wait_for_end(children)
    assert "The backend process was killed by SIGKILL" in server.logs()
    assert "s3cret" not in server.logs()


@pytest.mark.slow
def test_serve_is_not_live_while_its_backend_hangs_and_ctrl_c_is_clean(start, tiny_folder):
    server = start(serve(tiny_folder, *SMALL, "--backend-timeout", 2))
    (backend,) = family(server, 1)
    backend.suspend()
    wait_until(lambda: server.status("/live") == 503)
    with grpc.insecure_channel(server.address) as channel:
        is_live = partial(GRPCInferenceServiceStub(channel).ServerLive, ServerLiveRequest())
        assert (server.status("/v2/health/live"), server.status("/"), is_live().live) == (503, 503, False)
        backend.resume()
        server.wait_ready()
        assert (server.status("/live"), server.status("/v2/health/live"), is_live().live) == (200, 200, True)
    server.signal(signal.SIGINT)
    assert server.wait() == 0
    assert not backend.is_running()
    assert "ERROR" not in server.logs()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_backend_that_is_still_loading_does_not_outlive_serve(start, tiny_folder, number):
    server = start(serve(tiny_folder, *SMALL, ready=False))
    children = family(server, 1)
    server.signal(number)
    assert server.wait() == (0 if number == signal.SIGTERM else -number)
    wait_for_end(children)
