"""Faults with real engines: a moved stream must have the very tokens that it would have had.

Starting a backend is slow, so the tests share two, linked by mutual TLS, and each leaves both in order.
"""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support import ROOT
from tests.support.calls import ask, failure, stub
from tests.support.collector import Collector
from tests.support.processes import backend, frontend, wait_until
from tokenwire._common.replies import join

pytestmark = pytest.mark.slow

BASE = {"max_tokens": 60, "temperature": 1.0, "return_token_ids": True, "seed": 7}
SETTINGS = [
    {"n": 3, "ignore_eos": True, "frequency_penalty": 0.7, "presence_penalty": 0.4, "repetition_penalty": 1.3},
    {"n": 2, "structured_outputs": {"regex": r"([a-f]{3}[0-9]{2} ){9}end"}},
    {"structured_outputs": {"regex": "[a-c]{17}QRSTUVWXYZ[a-c]{9}"}, "stop": ["QRSTUVWXYZ"]},
    {"min_tokens": 40, "logit_bias": {2: 100}, "logprobs": 2, "echo": True, "top_k": 20},
]


class Cluster:
    def __init__(self, folder, certificates, collector):
        self.folder, self.collector = folder, collector
        self.flags = [
            *("--link-certfile", certificates / "own.pem", "--link-keyfile", certificates / "own.key"),
            *("--link-ca-certs", certificates / "ca.pem", "--otlp-traces-endpoint", collector.endpoint),
        ]
        self.env = {"PYTHONPATH": str(ROOT), "OTEL_BSP_SCHEDULE_DELAY": "200"}
        self.started = []
        self.backends = [self._backend(folder), self._backend(folder)]

    def open(self):
        flags = ["--backend-timeout", 5, "--served-model-name", "tiny", "--failover-timeout", 2, *self.flags]
        self.frontend = frontend(*self.backends, *flags, env=self.env)
        self.started.append(self.frontend)
        self.client = stub(self.frontend)
        self.wait_for(2)

    def _backend(self, folder, *flags):
        engine = ["--threads", 1, "--num-gpu-blocks-override", 256, "--logits-processors", "tests.support.holding:Hold"]
        limits = ["--shutdown-grace", 0.5, "--stall-timeout", 8]
        self.started.append(backend(folder, *engine, *limits, *self.flags, *flags, env=self.env))
        return self.started[-1]

    def replace(self, old, folder=None):
        self.wait_for(1)
        self.backends[self.backends.index(old)] = new = self._backend(
            folder or self.folder, "--grpc-port", old.grpc_port
        )
        new.wait_ready()
        self.wait_for(2)
        return new

    def wait_for(self, count):
        wait_until(lambda: self.frontend.metric("ready_backends") == count)

    def failovers(self):
        return self.frontend.metric("failovers_total")

    def hold(self, path, settings=SETTINGS[0], metadata=()):
        """Returns a stream, and the backend that has stopped at its 20th token."""
        arguments = {"Hold": json.dumps({"position": 20, "path": str(path)})}
        stream = self.client.GenerateStream(ask(**BASE | settings, logits_processors=arguments), metadata=metadata)
        wait_until(lambda: os.path.lexists(path))
        return stream, next(each for each in self.backends if each.process.pid == int(os.readlink(path)))

    def assert_undisturbed(self, stream, settings=SETTINGS[0]):
        moved, calm = join(stream), self.client.Generate(ask(**BASE | settings))
        assert list(moved.choices) == list(calm.choices)
        assert list(moved.prompt_logprobs) == list(calm.prompt_logprobs)
        assert moved.usage.completion_tokens == calm.usage.completion_tokens > 20


@pytest.fixture(scope="module")
def cluster(tiny_folder, certificates):
    with Collector() as collector:
        cluster = Cluster(tiny_folder, certificates, collector)
        try:
            cluster.open()
            yield cluster
        finally:
            for server in cluster.started:
                server.kill()
    for server in cluster.started:
        assert "Traceback" not in server.logs(), server.logs()


def release(path):
    path.with_suffix(".go").touch()


def test_a_killed_backend_and_a_trace_across_both_sides(cluster, tmp_path):
    trace, parent = "ab" * 16, "cd" * 8
    before = cluster.failovers()
    stream, victim = cluster.hold(tmp_path / "held", metadata=[("traceparent", f"00-{trace}-{parent}-01")])
    victim.kill()
    cluster.assert_undisturbed(stream)
    assert cluster.failovers() == before + 1
    cluster.replace(victim)

    (request,) = wait_until(lambda: cluster.collector.spans("tokenwire-frontend", trace))
    wait_until(lambda: len(cluster.collector.spans("tokenwire-backend", trace)) == 3)
    assert request.parent_span_id.hex() == parent
    assert {span.parent_span_id for span in cluster.collector.spans("tokenwire-backend", trace)} == {request.span_id}
    assert "failover" in [event.name for event in request.events]


@pytest.mark.parametrize("settings", SETTINGS[1:], ids=["grammar", "held-back stop", "min_tokens and logprobs"])
def test_a_backend_that_is_stopped(cluster, tmp_path, settings):
    before = cluster.failovers()
    stream, victim = cluster.hold(tmp_path / "held", settings)
    victim.signal(signal.SIGSTOP)
    cluster.assert_undisturbed(stream, settings)
    assert cluster.failovers() == before + 1

    release(tmp_path / "held")
    victim.signal(signal.SIGCONT)
    cluster.wait_for(2)
    wait_until(lambda: victim.metric("num_requests_running") == victim.metric("kv_cache_usage_perc") == 0)


def test_an_engine_that_hangs_fails_liveness_and_loses_its_streams(cluster, tmp_path):
    stream, victim = cluster.hold(tmp_path / "held")
    cluster.assert_undisturbed(stream)
    assert cluster.frontend.metric("failovers_total", reason="stalled") == 1
    assert (victim.status("/live"), victim.status("/health")) == (503, 503)
    release(tmp_path / "held")
    cluster.wait_for(2)
    assert victim.status("/live") == 200


def test_a_cancelled_request_frees_the_cache_within_two_steps(cluster, tmp_path):
    def total(name):
        return sum(each.metric(name) for each in cluster.backends)

    before = total("generation_tokens_total")
    stream, held = cluster.hold(tmp_path / "held", {"ignore_eos": True})
    aborted = cluster.frontend.metric("requests_total", outcome="aborted")
    assert held.metric("kv_cache_usage_perc") > 0
    stream.cancel()
    wait_until(lambda: cluster.frontend.metric("requests_total", outcome="aborted") == aborted + 1)
    # The link keeps its order, so once the held backend admits a later request it has heard of the cancel.
    later = [cluster.client.GenerateStream(ask(max_tokens=0, echo=True)) for _ in range(20)]
    for each in later:
        each.initial_metadata()
    release(tmp_path / "held")
    assert all(list(each) for each in later)
    wait_until(lambda: total("kv_cache_usage_perc") == total("num_requests_running") == 0)
    assert total("generation_tokens_total") - before <= 20 + 2


def test_a_rolling_restart_and_then_a_rollout_under_load(cluster, tmp_path):
    from tests.support.tiny import tiny_checkpoint

    changed = tiny_checkpoint(tmp_path / "changed", seed=1)
    requests = [ask(**BASE | each) for each in SETTINGS]
    replies, done = [], threading.Event()

    def keep_asking():
        while not done.wait(0.2):
            streams = [cluster.client.GenerateStream(request) for request in requests]
            replies.extend(enumerate(map(join, streams)))

    old = [cluster.client.Generate(request) for request in requests]
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(keep_asking)
        try:
            stream, first = cluster.hold(tmp_path / "held")
            (second,) = (each for each in cluster.backends if each is not first)
            first.signal(signal.SIGTERM)
            cluster.assert_undisturbed(stream)
            release(tmp_path / "held")
            assert first.wait() == 0
            assert cluster.frontend.metric("failovers_total", reason="drained") >= 1
            first = cluster.replace(first)
            assert second.stop() == 0
            cluster.replace(second, changed)
            wait_until(lambda: load.done() or len({reply.digest for _, reply in replies}) == 2)
        finally:
            done.set()
        load.result()

    # The last backend of the old model leaves in the middle of a reply, which the new model must not finish.
    for attempt in range(100):
        stream, held = cluster.hold(tmp_path / f"held-{attempt}")
        if held is first:
            break
        release(tmp_path / f"held-{attempt}")
        list(stream)
    first.kill()
    assert failure(list, stream).code() == grpc.StatusCode.UNAVAILABLE
    new = [cluster.client.Generate(request) for request in requests]
    assert new[0].digest != old[0].digest
    assert list(new[0].choices) != list(old[0].choices)
    for index, reply in replies:
        assert list(reply.choices) == list((old if reply.digest == old[0].digest else new)[index].choices)
