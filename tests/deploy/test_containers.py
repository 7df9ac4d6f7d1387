"""Each container's command, as rendered and with what KServe adds, starts, answers its probes and stops cleanly."""

import base64
import json
import shutil
import ssl

import httpx
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.images import image
from tests.deploy.pods import Pod, new_address, private_network
from tests.deploy.tools import EVERYTHING, component_pod, find, kserve, render, runtime_pod
from tests.support import SMOL
from tests.support.processes import wait_until
from tests.support.tiny import tiny_checkpoint

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}
LONG_PROMPT = HI | {"messages": [{"role": "user", "content": "A prompt of many blocks. " * 30}]}
LONG = {"prompt": "Once", "ignore_eos": True, "stream": True}


def chat(url, body=HI, path="/v1/chat/completions"):
    response = httpx.post(f"http://{url}{path}", json=body, trust_env=False, timeout=240)
    assert response.status_code == 200, response.text
    return response.json()


def metric(url, name):
    page = httpx.get(f"http://{url}/metrics", trust_env=False, timeout=60).text
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == f"tokenwire_{name}")


def stream_through_stop(http, *pods, tokens=40):
    """Tells the pods to stop in the middle of a reply, which must still end well."""
    with http.stream("POST", "/v1/completions", json=LONG | {"max_tokens": tokens}) as response:
        lines = filter(None, response.iter_lines())
        next(lines)
        for pod in pods:
            pod.terminate()
        *_, last, done = lines
    assert done == "data: [DONE]", "\n".join([done, *(pod.logs() for pod in pods)])
    assert json.loads(last[6:])["choices"][0]["finish_reason"] == "length"


def with_small_model(service):
    return json.loads(json.dumps(service).replace("meta-llama/Meta-Llama-3-8B-Instruct", SMOL))


def tls_secret(folder, authority, *names):
    folder.mkdir()
    certificate = authority.issue_cert(*names)
    certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    certificate.private_key_pem.write_to_path(folder / "tls.key")
    authority.cert_pem.write_to_path(folder / "ca.crt")
    return folder


def test_the_chart_serves_with_a_key_tls_on_both_links_and_a_template(tmp_path, cache):
    objects = render(EVERYTHING, {"model": {"name": SMOL}, "backend": {"device": "cpu", "ranks": 1}})
    front, back = (find(objects, "Deployment", side)["spec"]["template"]["spec"] for side in ("frontend", "backend"))
    name, address, authority = find(objects, "Service", "backend")["metadata"]["name"], new_address(), trustme.CA()
    link = {"/etc/tokenwire/link": tls_secret(tmp_path / "link", authority, name)}
    (tmp_path / "template").mkdir()
    for file, text in find(objects, "ConfigMap", "template")["data"].items():
        (tmp_path / "template" / file).write_text(text)
    volumes = link | {
        "/etc/tokenwire/tls": tls_secret(tmp_path / "tls", authority, address),
        "/etc/tokenwire/template": tmp_path / "template",
    }
    (variable,) = front["containers"][0]["env"]
    reference = variable["valueFrom"]["secretKeyRef"]
    env = {
        variable["name"]: base64.b64decode(
            find(objects, "Secret", reference["name"])["data"][reference["key"]]
        ).decode()
    }
    trust = ssl.create_default_context()
    authority.configure_trust(trust)

    backend_address = new_address()
    with Pod(front, tmp_path, address=address, hosts={name: backend_address}, volumes=volumes, env=env) as frontend:
        wait_until(lambda: frontend.passes("startupProbe"))
        assert frontend.passes("livenessProbe") and not frontend.passes("readinessProbe")
        with (
            Pod(back, tmp_path, address=backend_address, volumes=link | cache) as backend,
            httpx.Client(
                base_url=f"https://{frontend.url('http')}", verify=trust, trust_env=False, timeout=240
            ) as http,
        ):
            backend.wait_ready()
            frontend.wait_ready()
            assert http.get("/v1/models").status_code == 401
            http.headers["authorization"] = "Bearer second"
            assert [model["id"] for model in http.get("/v1/models").json()["data"]] == ["smol", "a: b"]
            assert http.post("/v1/render", json=HI).json()["prompt"].strip() == "Hi"
            stream_through_stop(http, frontend, backend)
            assert (frontend.wait(), backend.wait()) == (0, 0)


def test_a_decode_pod_pulls_over_tls_and_a_new_prefill_pod_finds_its_blocks_on_the_volume(tmp_path):
    values = {"model": {"name": "/mnt/models"}, "tls": {"linkSecretName": "link"}, "backend": {"device": "cpu"}}
    objects = render(values, {"prefill": {"enabled": True, "kvCache": {"hostMemoryGiB": 0.1, "diskGiB": 0.1}}})
    specs = {
        name: find(objects, "Deployment", name)["spec"]["template"]["spec"]
        for name in ("frontend", "backend", "prefill")
    }
    addresses = {name: new_address() for name in ("backend", "prefill")}
    hosts = {find(objects, "Service", name)["metadata"]["name"]: address for name, address in addresses.items()}
    link = {"/etc/tokenwire/link": tls_secret(tmp_path / "link", trustme.CA(), *hosts)}
    volumes = link | {"/mnt/models": tiny_checkpoint(tmp_path / "model", max_position_embeddings=4096)}
    for folder in ("kv", "later"):
        (tmp_path / folder).mkdir()
    kept = {"address": addresses["prefill"], "volumes": volumes | {"/kv-cache": tmp_path / "kv"}}

    def wait_for(count):
        wait_until(lambda: metric(frontend.url("http"), "ready_backends") == count)

    with (
        Pod(specs["frontend"], tmp_path, hosts=hosts, volumes=link) as frontend,
        Pod(specs["backend"], tmp_path, address=addresses["backend"], volumes=volumes) as decode,
    ):
        with Pod(specs["prefill"], tmp_path, **kept) as prefill:
            for pod in (prefill, decode, frontend):
                pod.wait_ready()
            wait_for(2)
            reply = chat(frontend.url("http"), LONG_PROMPT)
            most = reply["usage"]["prompt_tokens"] - 16
            assert metric(decode.url("http"), "kv_transfer_tokens_total") >= most, decode.logs()
            for pod in (prefill, decode):
                pod.terminate()
                assert pod.wait() == 0, pod.logs()
        wait_for(0)
        with Pod(specs["prefill"], tmp_path / "later", **kept) as prefill:
            prefill.wait_ready()
            wait_for(1)
            again = chat(frontend.url("http"), LONG_PROMPT)
            assert again["choices"] == reply["choices"]
            assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= most


@pytest.mark.parametrize(
    ("family", "layout"), [("qwen3_moe", {"expertParallel": True}), ("llama", {"pipelineStages": 2})]
)
def test_a_leader_and_a_worker_serve_one_model_and_drain_together(tmp_path, family, layout):
    objects = render({"model": {"name": "/mnt/models"}, "backend": {"device": "cpu", "nodes": 2} | layout})
    group = find(objects, "LeaderWorkerSet")["spec"]["leaderWorkerTemplate"]
    address, name = new_address(), find(objects, "Service", "backend")["metadata"]["name"]
    model = {"/mnt/models": tiny_checkpoint(tmp_path / "model", family)}
    image("tokenwire-frontend"), image("tokenwire-backend-cpu")  # built while there is a network

    def member(template, index, **settings):
        env = {"WORKER_INDEX": str(index), "LWS_LEADER_ADDRESS": address, "GLOO_SOCKET_IFNAME": "lo"}
        return Pod(group[template]["spec"], tmp_path, volumes=model, env=env, **settings)

    with (
        private_network(),
        member("leaderTemplate", 0, address=address) as leader,
        member("workerTemplate", 1) as worker,
        Pod(find(objects, "Deployment")["spec"]["template"]["spec"], tmp_path, hosts={name: address}) as frontend,
        httpx.Client(base_url=f"http://{frontend.url('http')}", trust_env=False, timeout=240) as http,
    ):
        leader.wait_ready()
        frontend.wait_ready()
        stream_through_stop(http, worker, leader, tokens=500)
        # torchrun exits with 1 after any signal, so only the time that it takes can be checked.
        leader.wait(), worker.wait()


@pytest.mark.parametrize("source", ["model_id", "storageUri"])
def test_a_hugging_face_inference_service_only_has_to_name_the_runtime(tmp_path, cache, smol_folder, source):
    service, volumes = with_small_model(kserve("one-pod")[0]), dict(cache)
    name = "llama3"
    if source == "storageUri":
        name, service["spec"]["predictor"]["model"]["args"] = service["metadata"]["name"], []
        volumes["/mnt/models"] = shutil.copytree(smol_folder, tmp_path / "models")
    with Pod(runtime_pod(service), tmp_path, volumes=volumes, env={"TOKENWIRE_PORT": "tcp://10.0.0.1:80"}) as pod:
        pod.wait_ready()
        body = HI | {"model": name}
        assert chat(pod.url(8080), body, "/openai/v1/render")["prompt"].endswith("<|im_start|>assistant\n")
        reply = chat(pod.url(8080), body, "/openai/v1/chat/completions")
        text = reply["choices"][0]["message"]["content"]
        assert reply["model"] == name and text and "assistant" not in text and "<|" not in text
        with httpx.Client(base_url=f"http://{pod.url(8080)}", trust_env=False, timeout=240) as http:
            assert http.get(f"/v2/models/{name}/ready").status_code == 200
            stream_through_stop(http, pod)
        assert pod.wait() == 0, pod.logs()


def test_a_transformer_finds_its_predictor_through_the_headless_service(tmp_path, cache):
    objects = with_small_model(kserve("transformer-predictor"))
    service, name = find(objects, "InferenceService"), find(objects, "Service")["metadata"]["name"]
    with (
        Pod(component_pod(service, "predictor"), tmp_path, volumes=cache) as predictor,
        Pod(component_pod(service, "transformer"), tmp_path, hosts={name: predictor.address}) as transformer,
    ):
        predictor.wait_ready()
        transformer.wait_ready()
        reply = chat(transformer.url("http"), HI | {"model": "llama3"}, "/openai/v1/chat/completions")
        assert reply["choices"][0]["message"]["content"]
        for pod in (transformer, predictor):
            pod.terminate()
            assert pod.wait() == 0, pod.logs()
