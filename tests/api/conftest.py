"""A real frontend over a scripted backend whose token ids are bytes."""

import dataclasses

import httpx
import openai
import pytest

from tests.support.fake_backend import FakeBackend, byte_files
from tests.support.processes import frontend

TEMPLATE = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Call one as <tool_call>{"name": ..., "arguments": ...}</tool_call><|im_end|>
{% endif %}
{%- if reasoning_effort is defined %}Effort: {{ reasoning_effort }}
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or "" }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.fixture(scope="module")
def pair():
    files = dataclasses.replace(byte_files(), chat_templates={"default": TEMPLATE})
    info = {"model": "org/fake", "adapters": ["pirate"], "logits_processors": ["Force"], "max_model_len": 512}
    with FakeBackend(files, **info) as backend, frontend(backend, "--disable-log-requests") as server:
        yield backend, server
        assert "Traceback" not in server.logs()


@pytest.fixture
def backend(pair):
    backend, _ = pair
    backend.script, backend.frozen, backend.tokens_per_step, backend.step_seconds = None, False, 1, 0.0
    backend.submits.clear()
    return backend


@pytest.fixture
def server(pair, backend):
    return pair[1]


@pytest.fixture
def say(backend):
    """Sets what the model generates."""

    def say(text):
        backend.script = lambda submit: list(text.encode())

    return say


@pytest.fixture(scope="module")
def clients(pair):
    url = pair[1].url
    with (
        httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client,
    ):
        yield http, client


@pytest.fixture
def http(clients, backend):
    return clients[0]


@pytest.fixture
def client(clients, backend):
    return clients[1]
