import contextlib

import pytest
import trustme

from tests.support.fake_backend import FakeBackend
from tests.support.processes import frontend, wait_until


@pytest.fixture
def start():
    """Enters servers, and stops them all at the end. None may have logged a traceback."""
    entered = []
    with contextlib.ExitStack() as stack:

        def enter(*servers):
            for server in servers:
                stack.callback(server.stop)
            entered.extend(server.__enter__() for server in servers)
            return servers if len(servers) > 1 else servers[0]

        yield enter
    for server in entered:
        assert isinstance(server, FakeBackend) or "Traceback" not in server.logs(), server.logs()


@pytest.fixture
def fleet(start):
    """`fleet(backends, *flags)` is a frontend that has all of those backends ready."""

    def build(backends, *flags, **settings):
        server = start(frontend(*backends, *flags, **settings))
        wait_until(lambda: server.metric("ready_backends") == len(backends))
        return server

    return build


@pytest.fixture(scope="session")
def _shared_pair():
    with FakeBackend() as backend, frontend(backend, "--max-request-bytes", 8 << 20) as server:
        yield backend, server
    assert "Traceback" not in server.logs(), server.logs()


@pytest.fixture
def pair(_shared_pair):
    """One fake backend and its frontend, shared between tests. A test must leave nothing running."""
    backend, server = _shared_pair
    backend.submits.clear()
    yield backend, server
    backend.script, backend.frozen, backend.step_seconds = None, False, 0.0
    backend.tokens_per_step, backend.max_waiting = 1, 4096
    wait_until(lambda: not backend.sequences and server.metric("num_requests_in_flight") == 0, 60)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.support.tiny import tiny_checkpoint

    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=4096)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """A folder with ca.pem, and own.pem and own.key signed by it; stranger.pem and stranger.key are not."""
    folder = tmp_path_factory.mktemp("certificates")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name, signer in (("own", authority), ("stranger", trustme.CA())):
        certificate = signer.issue_cert("localhost", "127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        certificate.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder
