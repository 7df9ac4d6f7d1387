"""A program written against release 1 keeps working. Never edit release_1.json to make these pass."""

import json
from pathlib import Path

import httpx
import pytest

from tests.compatibility import surface
from tests.support.processes import backend as real_backend
from tests.support.processes import frontend

RELEASE_1 = json.loads((Path(__file__).parent / "release_1.json").read_text())

TEXT = {"prompt": "Hi", "max_tokens": 1}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
TENSORS = {
    "inputs": [{"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["Hi"]}],
    "parameters": {"max_tokens": 1},
}
GENERATE = {"text_input": "Hi", "parameters": {"max_tokens": 1}}
# A path with a body is a POST, and one without is a GET.
OPENAI_ROUTES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": TEXT,
    "/v1/embeddings": {"input": "Hi"},
    "/v1/render": CHAT,
    "/v1/models": None,
    "/v1/models/{model}": None,
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [72]},
}
KSERVE_ACTIONS = {"": None, "/ready": None, "/infer": TENSORS, "/generate": GENERATE, "/generate_stream": GENERATE}
ROUTES = {
    **dict.fromkeys(["/health", "/live", "/version", "/metrics", "/v2", "/v2/health/live", "/v2/health/ready"]),
    **{root + path: body for root in ("", "/openai") for path, body in OPENAI_ROUTES.items()},
    **{
        f"/v2/models/{{model}}{version}{action}": body
        for version in ("", "/versions/1")
        for action, body in KSERVE_ACTIONS.items()
    },
}


def lost(section, today):
    missing = {
        subject: [fact for fact in facts if fact not in today[subject]] if subject in today else ["all of it"]
        for subject, facts in RELEASE_1[section].items()
    }
    return {subject: facts for subject, facts in missing.items() if facts}


@pytest.mark.parametrize("section", ["python_names", "flags", "variables", "grpc"])
def test_nothing_public_is_lost(section):
    assert lost(section, getattr(surface, section)()) == {}


def test_every_route_answers(server):
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http:
        model = http.get("/v1/models").json()["data"][0]["id"]
        for path, body in ROUTES.items():
            reply = http.request("POST" if body else "GET", path.format(model=model), json=body)
            assert reply.status_code == 200, (path, reply.text)


@pytest.mark.slow
def test_every_metric_keeps_its_name_type_and_labels(tmp_path):
    from tests.support.tiny import tiny_checkpoint

    with real_backend(tiny_checkpoint(tmp_path), "--threads", 1) as engine, frontend(engine) as server:
        assert engine.status("/live") == 200
        assert lost("metrics", surface.metrics(engine.url) | surface.metrics(server.url)) == {}
