"""A real backend process, spoken to over the link as a frontend would."""

import queue
import signal
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.processes import backend, wait_until
from tokenwire._common.model_files import ModelFiles
from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire.backend.v1.engine_pb2_grpc import EngineServiceStub

FLAGS = ["--threads", 1, "--max-num-seqs", 2, "--max-waiting-requests", 2, "--stall-timeout", 3]
FLAGS += ["--logits-processors", "tests.support.faulty:Hold", "tests.support.faulty:Crash", "--shutdown-grace", 2]


class Exchange:
    def __init__(self, server):
        self.channel = grpc.insecure_channel(server.address)
        self._requests = queue.SimpleQueue()
        self.responses = EngineServiceStub(self.channel).Exchange(iter(self._requests.get, None), timeout=240)
        self.info = next(self.responses).info
        self.admitted = []

    def submit(self, *ids, prompt=(5, 6), user="", **sampling):
        sampling = {"max_tokens": 400, "top_p": 1, "repetition_penalty": 1, "ignore_eos": True} | sampling
        submits = [pb.Submit(id=id, prompt_token_ids=prompt, sampling=sampling, tenant_user=user) for id in ids]
        self._requests.put(pb.ExchangeRequest(submits=submits))

    def cancel(self, *ids):
        self._requests.put(pb.ExchangeRequest(cancels=ids))

    def until(self, condition):
        """The outputs up to the first response for which the condition holds."""
        outputs = []
        for response in self.responses:
            self.admitted += response.admitted
            outputs += response.outputs
            if condition(response):
                return outputs
        raise AssertionError("the stream ended")

    def until_ended(self, id):
        return self.until(lambda r: any(o.id == id and (o.finish or o.HasField("error")) for o in r.outputs))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._requests.put(None)
        self.channel.close()


def slow(seconds=0.05):
    return {"logits_processors": {"Hold": f'{{"seconds": {seconds}}}'}}


def wait_until_empty(server):
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    wait_until(lambda: not any(map(server.metric, gauges)))


@pytest.fixture(scope="module")
def server(tiny):
    with backend(tiny, *FLAGS) as server:
        yield server
        assert server.stop() == 0 and "Traceback" not in server.logs()


def test_it_describes_itself_and_serves_its_files(server):
    with Exchange(server) as link:
        assert (link.info.kernels, link.info.max_model_len, link.info.eos_token_ids) == ("cpu", 512, [2])
        fetch = EngineServiceStub(link.channel).FetchFiles
        data = b"".join(each.chunk for each in fetch(pb.FetchFilesRequest(digest=link.info.digest)))
        assert "im_start" in ModelFiles.from_bytes(data).chat_templates["default"]
        with pytest.raises(grpc.RpcError, match="FAILED_PRECONDITION"):
            list(fetch(pb.FetchFilesRequest(digest="another")))


def test_frontends_may_use_the_same_ids(server):
    before = server.metric("generation_tokens_total")
    with Exchange(server) as first, Exchange(server) as second:
        first.submit(1, max_tokens=7)
        second.submit(1, max_tokens=3)
        assert [sum(len(o.token_ids) for o in link.until_ended(1)) for link in (first, second)] == [7, 3]
        assert first.admitted == second.admitted == [1]
    assert server.metric("generation_tokens_total") - before == 10
    assert server.metric("request_queue_time_seconds_count") >= 2 and server.metric("step_time_seconds_count") >= 7


def test_a_bad_submit_is_refused_and_never_admitted(server):
    with Exchange(server) as link:
        link.submit(1, logit_bias={100257: -100})
        [output] = link.until_ended(1)
        assert (output.error.code, output.error.field, link.admitted) == (pb.ERROR_CODE_INVALID, "logit_bias", [])


def test_a_full_queue_refuses_whole_groups_and_cancels_make_room(server):
    with Exchange(server) as link:
        link.submit(1, 2, 3, **slow())
        link.submit(4, 5, **slow())
        refused = [o for o in link.until_ended(5) if o.HasField("error")]
        assert [(o.id, o.error.code) for o in refused] == [(4, pb.ERROR_CODE_OVERLOADED), (5, pb.ERROR_CODE_OVERLOADED)]
        wait_until(lambda: (server.metric("num_requests_running"), server.metric("num_requests_waiting")) == (2, 1))
        link.cancel(1, 2, 3, 999)
        link.submit(6, 7, 8, 9, max_tokens=1)
        assert link.until_ended(9)[-1].finish == pb.FINISH_LENGTH
        wait_until_empty(server)


def test_a_full_queue_still_takes_another_tenant_and_an_idle_one_takes_any_request(server):
    with Exchange(server) as link:
        link.submit(1, 2, 3, 4, 5, 6, **slow())  # more than the running and the waiting together
        link.until(lambda response: response.outputs)
        assert sorted(link.admitted) == [1, 2, 3, 4, 5, 6]
        link.submit(7, max_tokens=1)
        assert link.until_ended(7)[-1].error.code == pb.ERROR_CODE_OVERLOADED
        link.submit(8, max_tokens=1, user="another")
        link.cancel(1)
        assert [each.finish for each in link.until_ended(8) if each.id == 8] == [pb.FINISH_LENGTH]
    wait_until_empty(server)


def test_a_closed_stream_cancels_its_sequences(server):
    before = server.metric("generation_tokens_total")
    with Exchange(server) as link:
        link.submit(1, 2, 3, **slow())
        link.until(lambda response: response.outputs)
    wait_until_empty(server)
    assert server.metric("generation_tokens_total") - before < 400


def test_a_slow_preparation_delays_no_other_sequence(server, tmp_path):
    with Exchange(server) as link:
        link.submit(1, max_tokens=1, logits_processors={"Hold": f'{{"start_when": "{tmp_path}/go"}}'})
        link.submit(2, max_tokens=50)
        assert {output.id for output in link.until_ended(2)} == {2} and link.admitted == [2]
        Path(tmp_path, "go").touch()
        assert link.until_ended(1)[-1].finish == pb.FINISH_LENGTH


def test_long_prompt_logprobs_come_in_bounded_messages(server):
    with Exchange(server) as link:
        link.submit(1, prompt=[5] * 511, max_tokens=1, prompt_logprobs=284)
        sizes = []
        outputs = link.until(lambda r: sizes.append(r.ByteSize()) or any(o.finish for o in r.outputs))
        assert sum(len(output.prompt_logprobs) for output in outputs) == 510
        assert outputs[0].HasField("cached_tokens") and max(sizes) < 1 << 20


def test_liveness_follows_the_engines_progress(server, tmp_path):
    with Exchange(server) as link:
        check = health_pb2_grpc.HealthStub(link.channel).Check
        link.submit(1, max_tokens=2, logits_processors={"Hold": f'{{"step_when": "{tmp_path}/go"}}'})
        link.until(lambda response: response.load.state == pb.STATE_STALLED)
        assert (server.status("/live"), server.status("/health")) == (503, 503)
        wait_until(lambda: check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.NOT_SERVING)
        Path(tmp_path, "go").touch()
        link.until_ended(1)
        assert (server.status("/live"), server.status("/health")) == (200, 200)


@pytest.mark.slow
def test_sigterm_finishes_what_it_can_and_hands_back_the_rest(tiny):
    with backend(tiny, *FLAGS) as server, Exchange(server) as link:
        link.submit(1, **slow(0.1))
        link.until(lambda response: response.outputs)
        server.signal(signal.SIGTERM)
        link.until(lambda response: response.load.state == pb.STATE_DRAINING)
        link.submit(2)
        assert link.until_ended(2)[-1].error.code == pb.ERROR_CODE_UNAVAILABLE
        outputs = link.until_ended(1)
        assert outputs[-1].error.code == pb.ERROR_CODE_UNAVAILABLE and outputs[0].token_ids
        assert server.wait() == 0


@pytest.mark.slow
def test_an_engine_that_dies_ends_the_process(tiny):
    with backend(tiny, *FLAGS) as server, Exchange(server) as link:
        link.submit(1, logits_processors={"Crash": "{}"})
        with pytest.raises(grpc.RpcError):
            link.until_ended(1)
        assert server.wait() == 1 and "The engine failed" in server.logs()


def test_a_port_in_use_is_one_clear_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = [sys.executable, "-m", "tokenwire", "backend", "./no-model", "--port", "0", "--grpc-port", port]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert ran.returncode == 2
    [line] = ran.stderr.splitlines()
    assert f"port {port} is already in use" in line and "--grpc-port" in line
