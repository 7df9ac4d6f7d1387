"""A real frontend with a key, over a scripted backend whose token ids are bytes."""

import os

import anthropic
import httpx
import openai
import pytest

from tests.support.agents import KEY, agent_files
from tests.support.fake_backend import FakeBackend
from tests.support.processes import frontend

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"


@pytest.fixture(scope="session")
def _agent_servers():
    with FakeBackend(agent_files(), model="org/fake", max_model_len=4096) as backend:
        flags = ("--api-key", KEY, "--max-request-bytes", 1 << 20, "--disable-log-requests")
        with frontend(backend, *flags) as server:
            yield backend, server
            assert "Traceback" not in server.logs(), server.logs()


@pytest.fixture
def backend(_agent_servers):
    backend, _ = _agent_servers
    backend.script, backend.tokens_per_step, backend.hold_at = None, 1, 1 << 31
    backend.submits.clear()
    return backend


@pytest.fixture
def server(_agent_servers, backend):
    return _agent_servers[1]


@pytest.fixture
def say(backend):
    """Sets what the model generates for each request in turn. The last text repeats."""

    def say(*texts):
        left = list(texts)
        backend.script = lambda submit: list((left.pop(0) if len(left) > 1 else left[0]).encode())

    return say


@pytest.fixture(scope="session")
def _agent_clients(_agent_servers):
    url, settings = _agent_servers[1].url, {"api_key": KEY, "max_retries": 0, "timeout": 120}
    with (
        httpx.Client(base_url=url, headers={"authorization": f"Bearer {KEY}"}, timeout=120, trust_env=False) as http,
        openai.OpenAI(base_url=f"{url}/v1", **settings) as openai_client,
        anthropic.Anthropic(base_url=url, **settings) as anthropic_client,
    ):
        yield http, openai_client, anthropic_client


@pytest.fixture
def http(_agent_clients, backend):
    return _agent_clients[0]


@pytest.fixture
def responses(_agent_clients, backend):
    return _agent_clients[1].responses


@pytest.fixture
def anthropic_client(_agent_clients, backend):
    return _agent_clients[2]
