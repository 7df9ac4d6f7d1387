"""A frontend that is started with the flags and variables of a vLLM deployment."""

import json
import ssl

import grpc
import httpx
import pytest
import trustme

from tests.support.calls import ask, failure, stub
from tests.support.fake_backend import FakeBackend
from tests.support.processes import frontend
from tokenwire.v1 import inference_pb2_grpc

BODY = {"prompt": "Hi", "max_tokens": 2, "logprobs": 0}
PAGE = {"origin": "https://app.example"}


@pytest.fixture(scope="module")
def server():
    flags = ["--allowed-origins", '["https://app.example"]', "--root-path", "/llm/", "--disable-log-stats"]
    flags += ["--enable-log-requests", "--max-log-len", 4, "--log-format", "json", "-asc", 1]
    flags += ["--enable-force-include-usage", "--return-tokens-as-token-ids"]
    variables = {"VLLM_API_KEY": "k", "VLLM_MAX_COMPLETION_PROMPTS": "2"}
    with FakeBackend() as backend, frontend(backend, *flags, ready=False, env=variables) as server:
        server.wait_for_log("Ready at")
        yield server


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, headers={"authorization": "Bearer k"}, trust_env=False, timeout=60) as http:
        yield http


def test_vllms_variable_guards_the_server(server, http):
    assert server.status("/v1/models") == 401 and http.get("/v1/models").status_code == 200
    assert failure(stub(server).Generate, ask()).code() == grpc.StatusCode.UNAUTHENTICATED
    messages = [json.loads(line)["message"] for line in server.logs().splitlines()]
    assert messages[0].startswith("--disable-log-stats is not needed")
    assert messages[1] == "VLLM_API_KEY acts as --api-key"


def test_cors(http, pair):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    no_key = PAGE | {"authorization": ""}
    preflight = http.options("/v1/completions", headers=no_key | asking)
    refused = http.post("/v1/completions", json=BODY, headers=no_key)
    assert (preflight.status_code, refused.status_code) == (200, 401)
    assert {reply.headers["access-control-allow-origin"] for reply in (preflight, refused)} == {PAGE["origin"]}
    assert "x-request-id" in refused.headers["access-control-expose-headers"]
    stranger = http.options("/v1/completions", headers={"origin": "https://other.example"} | asking)
    by_default = http.get(pair[1].url + "/v1/models", headers=PAGE)
    assert not any("access-control-allow-origin" in reply.headers for reply in (stranger, by_default))


def test_every_reply_has_a_request_id(server, http):
    assert http.get("/health", headers={"x-request-id": "mine"}).headers["x-request-id"] == "mine"
    refused = http.get("/v1/models", headers={"authorization": "", "x-request-id": "not safe"})
    assert (refused.status_code, len(refused.headers["x-request-id"])) == (401, 32)


def test_vllms_limit_on_prompts_holds(http):
    assert http.post("/v1/completions", json=BODY | {"prompt": ["a"] * 2}).status_code == 200
    refused = http.post("/v1/completions", json=BODY | {"prompt": ["a"] * 3})
    assert refused.status_code == 400 and "3 prompts, and the limit is 2 (--max-prompts" in refused.text
    chats = [[{"role": "user", "content": "a"}]] * 3
    assert "3 conversations" in http.post("/v1/chat/completions/batch", json={"messages": chats}).text


def test_root_path(server, http):
    assert http.post("/llm/v1/completions", json=BODY).status_code == 200
    statuses = [server.status(path) for path in ("/llm/health", "/health", "/llm/v1/models")]
    assert statuses == [200, 200, 401] and http.get("/llmx/v1/models").status_code == 404


def test_flags_that_shape_replies_and_logs(server, http):
    def first_token(**fields):
        return http.post("/v1/completions", json=BODY | fields).json()["choices"][0]["logprobs"]["tokens"][0]

    assert first_token().startswith("token_id:") and not first_token(return_tokens_as_token_ids=False).startswith(
        "token"
    )
    events = http.post("/v1/completions", json=BODY | {"prompt": "Mary's secret", "stream": True}).text.split("\n\n")
    assert json.loads(events[-3].removeprefix("data: "))["usage"]["completion_tokens"] == 2
    assert "Prompt 'Mary' with" in server.logs() and "secret" not in server.logs()


def test_renewed_certificates_are_used_at_once(start, tmp_path):
    def issue(authority, files=("cert", "key")):
        certificate = authority.issue_cert("127.0.0.1")
        for name in files:
            (certificate.private_key_pem if name == "key" else certificate.cert_chain_pems[0]).write_to_path(
                tmp_path / name
            )

    def trusted_with(authority):
        context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        reply = httpx.get(server.url.replace("http", "https") + "/health", verify=context, trust_env=False, timeout=60)
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
        with grpc.secure_channel(server.address, credentials) as channel:
            return reply.is_success and inference_pb2_grpc.InferenceServiceStub(channel).Generate(ask(max_tokens=1))

    old, new = trustme.CA(), trustme.CA()
    issue(old)
    flags = ["--ssl-certfile", tmp_path / "cert", "--ssl-keyfile", tmp_path / "key", "--enable-ssl-refresh"]
    old.cert_pem.write_to_path(tmp_path / "ca")
    flags += ["--ssl-ca-certs", tmp_path / "ca", "--ssl-cert-reqs", 0]  # so clients need no certificate
    server = start(frontend(start(FakeBackend()), *flags, ready=False))
    server.wait_for_log("Ready at")
    assert trusted_with(old)
    issue(new, files=["cert"])
    assert trusted_with(old) and "the old ones stay in use" in server.logs()
    issue(new)
    assert trusted_with(new)
