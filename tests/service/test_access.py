"""Keys, TLS, logs and what outside tools see."""

import json
import re
import ssl

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from tests.support import ROOT
from tests.support.calls import ask, failure, fake_text, stub, text_of
from tests.support.fake_backend import FakeBackend
from tests.support.processes import frontend
from tokenwire._common.network import Tls
from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1 import inference_pb2_grpc

BODY = {"prompt": "Hi", "max_tokens": 3, "seed": 1}


def tls_flags(prefix, folder, name="own"):
    files = {"certfile": f"{name}.pem", "keyfile": f"{name}.key", "ca-certs": "ca.pem"}
    return [f"{prefix}-{flag}={folder / file}" for flag, file in files.items()]


def tls(folder, name="own"):
    return Tls(str(folder / f"{name}.pem"), str(folder / f"{name}.key"), str(folder / "ca.pem"))


def test_keys_guard_everything_but_probes_and_metrics(start):
    server = start(frontend(start(FakeBackend()), "--api-key", "first-key", "second-key", "--log-level", "debug"))
    channel = grpc.insecure_channel(server.address)
    methods = [
        f"/tokenwire.v1.InferenceService/{name}"
        for name in pb.DESCRIPTOR.services_by_name["InferenceService"].methods_by_name
    ]
    methods += [
        f"/inference.GRPCInferenceService/{name}" for name in ("ModelInfer", "ModelStreamInfer", "ModelMetadata")
    ]
    for wrong in ("", "Bearer", "Bearer first", "Bearer first-key2", "Basic first-key", "first-key"):
        for method in methods:
            error = failure(channel.unary_unary(method), b"", metadata=[("authorization", wrong)])
            assert error.code() == grpc.StatusCode.UNAUTHENTICATED
    with httpx.Client(base_url=server.url, timeout=60) as http:
        for headers in ({}, {"authorization": "Bearer third-key"}, {"authorization": b"Bearer \xff"}):
            for path in ("/v1/completions", "/openai/v1/completions", "/tokenize", "/v2/models/fake/infer", "/health"):
                assert http.post(path, json=BODY, headers=headers).status_code == 401
            for path in ("/v1/models", "/version", "/v2/models/fake", "/v1/models/fake/ready"):
                assert http.get(path, headers=headers).status_code == 401
        for key in ("Bearer first-key", "bearer second-key"):
            assert http.post("/v1/completions", json=BODY, headers={"authorization": key}).status_code == 200
            assert stub(server).Generate(ask(max_tokens=1), metadata=[("authorization", key)]).choices
        for path in ("/health", "/live", "/metrics", "/v2/health/ready", "/v2/models/fake/ready"):
            assert http.get(path).status_code == 200
    assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
    assert "-key" not in server.logs()


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(start, certificates, mutual):
    flags = tls_flags("--ssl", certificates)[: 3 if mutual else 2]
    server = start(frontend(start(FakeBackend()), *flags, ready=False))
    server.wait_for_log("Ready at https://")

    def over_grpc(credentials):
        client = inference_pb2_grpc.InferenceServiceStub(grpc.secure_channel(server.address, credentials))
        return text_of([client.Generate(ask(max_tokens=3))])

    def over_http(name=None):
        context = ssl.create_default_context(cafile=certificates / "ca.pem")
        if name:
            context.load_cert_chain(certificates / f"{name}.pem", certificates / f"{name}.key")
        url = server.url.replace("http", "https") + "/v1/completions"
        return httpx.post(url, json=BODY, verify=context, timeout=60).json()["choices"][0]["text"]

    assert over_grpc(tls(certificates).channel_credentials()) == over_http("own") == fake_text(3)
    assert failure(stub(server).Generate, ask()).code() == grpc.StatusCode.UNAVAILABLE
    anonymous = grpc.ssl_channel_credentials((certificates / "ca.pem").read_bytes())
    if not mutual:
        assert over_grpc(anonymous) == over_http() == fake_text(3)
        return
    for credentials, name in ((anonymous, None), (tls(certificates, "stranger").channel_credentials(), "stranger")):
        assert failure(over_grpc, credentials).code() == grpc.StatusCode.UNAVAILABLE
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            over_http(name)


@pytest.mark.slow
def test_the_link_needs_a_trusted_certificate_on_both_ends(start, certificates):
    trusted, stranger = start(FakeBackend(tls=tls(certificates)), FakeBackend(tls=tls(certificates, "stranger")))
    by_name = frontend("--backend", f"localhost:{trusted.port}", *tls_flags("--link", certificates))
    refused = [
        frontend(trusted, ready=False),
        frontend(trusted, *tls_flags("--link", certificates, "stranger"), ready=False),
        frontend(stranger, *tls_flags("--link", certificates), ready=False),
    ]
    start(by_name, *refused)
    assert text_of([stub(by_name).Generate(ask(max_tokens=3))]) == fake_text(3)
    for server in refused:
        server.wait_for_log("Waiting for backend")
        assert server.status("/health") == 503


def test_reflection_describes_every_service(pair):
    database = ProtoReflectionDescriptorDatabase(grpc.insecure_channel(pair[1].address))
    services = database.get_services()
    assert {"tokenwire.v1.InferenceService", "grpc.health.v1.Health"} <= set(services)
    assert all(database.FindFileContainingSymbol(service).service for service in services)
    symbols = ("InferenceService.Generate", "Sampling.seed", "Nothing")
    questions = (ServerReflectionRequest(file_containing_symbol=f"tokenwire.v1.{symbol}") for symbol in symbols)
    answers = ServerReflectionStub(grpc.insecure_channel(pair[1].address)).ServerReflectionInfo(questions)
    assert [answer.HasField("file_descriptor_response") for answer in answers] == [True, True, False]


def test_reflection_answers_in_version_1_too(pair):
    with grpc.insecure_channel(pair[1].address) as channel:
        ask = channel.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
        [answer] = ask(iter([ServerReflectionRequest(list_services="").SerializeToString()]))
    services = ServerReflectionResponse.FromString(answer).list_services_response.service
    assert "tokenwire.v1.InferenceService" in [service.name for service in services]


def test_request_ids_and_no_text_in_logs_by_default(pair):
    _, server = pair
    reply = httpx.post(f"{server.url}/v1/completions", json=BODY | {"prompt": "private words"}, timeout=60)
    assert reply.headers["x-request-id"] in reply.json()["id"]
    server.wait_for_log(rf"\[{reply.headers['x-request-id']}\] openai success: 13 prompt tokens, 3 generated")
    assert "private words" not in server.logs()

    refusal = httpx.post(f"{server.url}/v1/completions", content=b"{", headers={"x-request-id": "mine-1"}, timeout=60)
    assert refusal.headers["x-request-id"] == "mine-1"
    server.wait_for_log(r"\[mine-1\] openai invalid_request")
    assert stub(server).Generate(ask(max_tokens=1), metadata=[("x-request-id", "mine-2")]).id == "mine-2"
    for unsafe in ("a b", "x" * 200, "] ERROR"):
        reply = stub(server).Generate(ask(max_tokens=1), metadata=[("x-request-id", unsafe)])
        assert re.fullmatch("[0-9a-f]{32}", reply.id)


@pytest.mark.parametrize("form", ["text", "json"])
def test_logged_prompts_stay_on_one_line(start, form):
    server = start(frontend(start(FakeBackend()), "--enable-log-requests", "--log-format", form))
    chat = pb.Chat(messages=[{"role": "user", "content": "one\n\x1b[31m\u2028two %s"}])
    reply = stub(server).Generate(pb.GenerateRequest(chat=chat, sampling={"max_tokens": 1}))
    server.stop()
    lines = server.logs().splitlines()
    if form == "json":
        records = [json.loads(line) for line in lines]
        prompt, summary = (record for record in records if record.get("request_id") == reply.id)
        assert (summary["outcome"], summary["generated_tokens"], summary["side"]) == ("success", 1, "frontend")
        prompt = prompt["message"]
    else:
        assert all(re.match(r"\d{4}-\d\d-\d\d ", line) for line in lines)
        prompt, _ = (line for line in lines if reply.id in line)
    assert r"'<|im_start|>user\none\n\x1b[31m\u2028two %s<|im_end|>\n<|im_start|>assistant\n'" in prompt


def test_disable_log_requests(start):
    server = start(frontend(start(FakeBackend()), "--disable-log-requests"))
    reply = stub(server).Generate(ask(max_tokens=1))
    server.stop()
    assert reply.id not in server.logs()


def test_metrics_count_what_happened_and_are_all_documented(pair):
    _, server = pair
    names = ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count", "render_time_seconds_count"]
    names += ["e2e_request_latency_seconds_count", "request_prompt_tokens_sum", "request_generation_tokens_sum"]
    before = [server.metric(name) for name in names]
    stub(server).Generate(ask("Hello", max_tokens=10, n=2))
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [1, 18, 1, 1, 5, 20]
    manual = (ROOT / "docs" / "metrics.md").read_text()
    for name in re.findall(r"# TYPE tokenwire_(\w+)", httpx.get(f"{server.url}/metrics").text):
        assert f"`{name}`" in manual
