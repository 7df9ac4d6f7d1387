"""Moving requests between backends. The tokens of real engines are in test_real_backends.py."""

import signal
import time

import grpc
import httpx
import pytest

from tests.support.calls import ask, failure, fake_text, stub, text_of
from tests.support.fake_backend import FakeBackend
from tests.support.processes import fake_backend, wait_until
from tokenwire._common.replies import join
from tokenwire.backend.v1 import engine_pb2 as link

PACE = {"step_seconds": 0.01}


def run_to(position, backends):
    """Lets sequences reach `position` and no further, and returns the backend that has them."""

    def there(backend):
        return {each.position for each in list(backend.sequences.values())} == {position}

    for backend in backends:
        backend.hold_at = position
    return wait_until(lambda: next(filter(there, backends), None))


def begin(client, backends, request, position=5):
    """Returns the first piece, the rest of the stream, and its backend, which holds it at `position`."""
    for backend in backends:
        backend.hold_at = position
    stream = client.GenerateStream(request)
    return next(stream), stream, run_to(position, backends)


def test_a_stream_survives_a_crash_a_stall_and_a_drain(start, fleet):
    backends = list(start(*(FakeBackend(**PACE) for _ in range(4))))
    server = fleet(backends)
    client = stub(server)
    request = ask(max_tokens=100, n=3, logprobs=2, echo=True, return_token_ids=True)
    first, stream, backend = begin(client, backends, request)
    faults = (FakeBackend.stop, lambda it: setattr(it, "state", link.STATE_STALLED), FakeBackend.evict)
    for position, fault in zip((20, 40, 60), faults, strict=True):
        backends.remove(backend)
        fault(backend)
        backend = run_to(position, backends)
        assert [bool(submit.output_token_ids) for submit in backend.submits] == [True] * 3
    backend.hold_at = 100
    moved, undisturbed = join([first, *stream]), client.Generate(request)
    assert list(moved.choices) == list(undisturbed.choices)
    assert list(moved.prompt_logprobs) == list(undisturbed.prompt_logprobs)
    assert moved.usage.completion_tokens == 300
    assert [server.metric("failovers_total", reason=each) for each in ("lost", "stalled", "drained")] == [1, 1, 1]


def test_half_a_character_and_held_back_text_move_too(start, fleet):
    backends = start(*(FakeBackend(script=lambda _: "a 🌶 STOP never".encode()) for _ in range(3)))
    first, stream, backend = begin(stub(fleet(backends)), backends, ask(stop=["STOP"]), position=4)
    backend.evict()
    run_to(9, backends).evict()
    for backend in backends:
        backend.hold_at = 100
    assert text_of([first, *stream]) == "a 🌶 "


@pytest.mark.slow
def test_with_no_backend_left_a_stream_waits_and_then_says_so(start, fleet):
    backend = start(FakeBackend(**PACE))
    patient, hasty = fleet([backend], "--failover-timeout", 200), fleet([backend], "--failover-timeout", 0.5)
    streams = [stub(server).GenerateStream(ask(max_tokens=3000)) for server in (patient, hasty)]
    firsts = [next(stream) for stream in streams]
    with httpx.stream(
        "POST", f"{hasty.url}/v1/completions", json={"prompt": "Hi", "stream": True, "max_tokens": 3000}, timeout=60
    ) as events:
        backend.stop()
        assert '"code":"unavailable"' in events.read().decode().replace(" ", "")
    error = failure(list, streams[1])
    assert error.code() == grpc.StatusCode.UNAVAILABLE
    assert "0.5 s (--failover-timeout)" in error.details()
    assert hasty.metric("requests_total", outcome="unavailable") == 2
    start(FakeBackend(port=backend.port, tokens_per_step=100))
    assert text_of([firsts[0], *streams[0]]) == fake_text(3000)


def test_a_rollout_never_mixes_two_models_in_one_reply(start, fleet):
    old, new = start(
        FakeBackend(digest="old", max_num_seqs=1, **PACE), FakeBackend(digest="new", script=lambda _: b"new")
    )
    server = fleet([old, new], "--failover-timeout", 1)
    client = stub(server)
    assert {client.Generate(ask(max_tokens=1)).digest for _ in range(40)} == {"old", "new"}

    new.state = link.STATE_DRAINING
    wait_until(lambda: server.metric("ready_backends") == 1)
    first, begun, _ = begin(client, [old], ask(max_tokens=5000))
    queued = client.GenerateStream(ask())
    queued.initial_metadata()
    new.state = link.STATE_SERVING
    wait_until(lambda: server.metric("ready_backends") == 2)
    old.evict()

    assert first.digest == "old"
    assert failure(list, begun).code() == grpc.StatusCode.UNAVAILABLE
    restarted = join(queued)
    assert (restarted.digest, text_of([restarted])) == ("new", "new")
    assert not any(submit.output_token_ids for submit in new.submits)


@pytest.mark.slow
def test_a_request_that_kills_backends_is_found_and_the_rest_of_a_fleet_of_three_finishes_the_others(start, fleet):
    backends = start(*(fake_backend("--poison", "deadly", "--step-seconds", 0.002) for _ in range(3)))
    client = stub(fleet(backends))
    neighbours = [client.GenerateStream(ask(max_tokens=1000, seed=seed)) for seed in range(12)]
    firsts = [next(stream) for stream in neighbours]
    error = failure(client.Generate, ask(salt="deadly", max_tokens=5000))
    assert error.code() == grpc.StatusCode.INTERNAL
    assert "crashes backends" in error.details() and "not tried again" in error.details()
    for seed, (first, stream) in enumerate(zip(firsts, neighbours, strict=True)):
        assert text_of([first, *stream]) == fake_text(1000, seed=seed)
    assert sum(backend.process.poll() is None for backend in backends) == 1
    assert text_of([client.Generate(ask(max_tokens=3))]) == fake_text(3)


@pytest.mark.slow
def test_requests_queued_beside_a_deadly_one_are_retried_apart_from_it(start, fleet):
    backends = start(*(FakeBackend() for _ in range(3)))
    server = fleet(backends)
    client = stub(server)
    for backend in backends[:2]:
        backend.frozen = True
    for backend in backends[1:]:
        backend.state = link.STATE_STALLED
    wait_until(lambda: server.metric("ready_backends") == 1)
    calls = {seed: client.Generate.future(ask(max_tokens=5, seed=seed)) for seed in range(4)}
    for now, following, expected in zip(backends, backends[1:], (4, 1), strict=False):
        wait_until(lambda at=now, count=expected: len(at.sequences) == count)
        now.state = link.STATE_STALLED
        wait_until(lambda: server.metric("ready_backends") == 0)
        following.state = link.STATE_SERVING
    (suspect,) = backends[1].submits
    assert suspect.lost_backend
    assert failure(calls.pop(suspect.sampling.seed).result).code() == grpc.StatusCode.INTERNAL
    assert all(text_of([call.result()]) == fake_text(5, seed=seed) for seed, call in calls.items())


@pytest.mark.slow
def test_a_backend_that_goes_silent_convicts_no_one(start, fleet):
    first, last = start(FakeBackend(**PACE), FakeBackend(**PACE))
    silent = start(fake_backend())
    server = fleet([first, silent, last], "--backend-timeout", 4)
    last.state = link.STATE_STALLED
    wait_until(lambda: server.metric("ready_backends") == 2)
    first.hold_at, client = 5, stub(server)
    while not first.sequences:  # until a request lands on the first backend
        stream = client.GenerateStream(ask(max_tokens=50))
        next(stream)
    silent.signal(signal.SIGSTOP)
    try:
        first.stop()
        wait_until(lambda: server.metric("failovers_total") == 1)
        time.sleep(0.5)  # it is now on the silent backend
        last.state = link.STATE_SERVING
        wait_until(lambda: server.metric("failovers_total") == 2)
        assert text_of(stream).endswith(fake_text(50)[-10:])
    finally:
        silent.signal(signal.SIGCONT)


def test_max_failovers_bounds_a_request_that_makes_progress(start, fleet):
    backends = start(FakeBackend(**PACE), FakeBackend(**PACE))
    _, stream, backend = begin(stub(fleet(backends, "--max-failovers", 0)), backends, ask(max_tokens=5000))
    backend.stop()
    assert failure(list, stream).code() == grpc.StatusCode.INTERNAL
    assert sum(len(each.submits) for each in backends) == 1


@pytest.mark.slow
def test_a_frontend_that_was_paused_does_not_blame_its_backend(start, fleet):
    server = fleet([start(FakeBackend(**PACE))], "--backend-timeout", 2)
    stream = stub(server).GenerateStream(ask(max_tokens=200))
    first = next(stream)
    server.signal(signal.SIGSTOP)
    time.sleep(3)
    server.signal(signal.SIGCONT)
    assert text_of([first, *stream]) == fake_text(200)
    assert server.metric("failovers_total") == 0


def test_a_moved_request_prefers_a_backend_with_the_same_arithmetic(start, fleet):
    backends = start(*(FakeBackend(fingerprint=name) for name in ("avx2", "amx", "amx", "avx2", "amx", "avx2")))
    first, stream, backend = begin(stub(fleet(backends)), backends, ask(max_tokens=50))
    visited, left = [backend.info.fingerprint], list(backends)
    for position in (10, 15, 20):
        left.remove(backend)
        backend.evict()
        backend = run_to(position, left)
        visited.append(backend.info.fingerprint)
    backend.hold_at = 50
    assert visited[0] == visited[1] == visited[2] != visited[3]
    assert text_of([first, *stream]) == fake_text(50)
