"""Pipeline stages on two machines, which are network namespaces. The test runs this file as a program on the first."""

import contextlib
import signal
import sys
import time

import psutil
import pytest

from tests.support import namespaces
from tests.support.processes import backend, frontend, wait_until
from tokenwire.client import Client

PROMPT = list(range(40, 80))
LONG = {"max_tokens": 450, "ignore_eos": True, "return_token_ids": True, "seed": 1}


@pytest.mark.slow
def test_streams_outlive_a_killed_rank_and_a_cut_link(checkpoint):
    if not namespaces.are_available():
        pytest.skip("needs unshare, nsenter, ip and user namespaces")
    ran = namespaces.run_privately(__name__, checkpoint())
    assert ran.returncode == 0, ran.stdout + ran.stderr


def tokens(pieces):
    return [token for piece in pieces for choice in piece.choices for token in choice.token_ids]


def main(folder):
    """Two backends span both machines. Each has a frontend, which also knows a spare backend of one process."""
    program = ["-m", "tokenwire", "backend", folder, "--port", 0, "--grpc-port", 0, "-pp", 2, "--threads", 1]
    with contextlib.ExitStack() as stack:
        machine = stack.enter_context(namespaces.SecondMachine())
        pairs = [[stack.push(node) for node in machine.start_pair(link, *program)] for link in range(2)]
        spare = stack.enter_context(backend(folder, "--threads", 1))
        spare.signal(signal.SIGSTOP)  # so that the streams start on the others
        fronts = [stack.push(frontend(near, spare)) for near, _ in pairs]
        for front in fronts:
            front.wait_ready()
        clients = [stack.enter_context(Client(front.address)) for front in fronts]
        whole = tokens([clients[0].generate(PROMPT, **LONG)])

        ranks, streams = [psutil.Process(far.process.pid).children()[0] for _, far in pairs], []
        for client, rank in zip(clients, ranks, strict=True):
            stream = client.stream(PROMPT, **LONG)
            streams.append((next(stream), stream))
            rank.suspend()  # so that the reply cannot end yet
        spare.signal(signal.SIGCONT)
        wait_until(lambda: all(front.metric("ready_backends") == 2 for front in fronts))
        ranks[0].kill()
        machine.cut(1)
        ranks[1].resume()
        started = time.monotonic()

        for (first, stream), front, (near, far) in zip(streams, fronts, pairs, strict=True):
            assert tokens([first, *stream]) == whole
            assert front.metric("failovers_total") == 1
            assert time.monotonic() - started < 45  # under the timeout that holds during start-up
            assert near.wait() != 0 and far.wait() != 0
            assert "Rank 0 lost another rank" in near.logs(), near.logs()
        assert "Rank 1 lost another rank" in pairs[1][1].logs()
        assert tokens([clients[0].generate(PROMPT, **LONG)]) == whole  # from one process alone


if __name__ == "__main__":
    main(sys.argv[1])
