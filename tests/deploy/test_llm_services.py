"""The pods of each example LLMInferenceService start, answer their probes, serve and stop cleanly."""

import ssl

import httpx
import pytest
import trustme

from tests.deploy import llm_services
from tests.deploy.images import image
from tests.deploy.pods import Pod, new_address, private_network
from tests.deploy.test_containers import LONG_PROMPT, chat, metric, stream_through_stop, tls_secret
from tests.deploy.tools import find, kserve
from tests.support.endpoint_picker import read_as_picker
from tests.support.tiny import tiny_adapter, tiny_checkpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return {"/mnt/models": tiny_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)}


def test_one_pod_serves_over_tls_with_an_adapter_and_the_schedulers_metrics(tmp_path, model):
    _, spec = llm_services.pods("llm-service", tls=True)["both"]
    spec["containers"][0]["args"][:0] = llm_services.adapter_arguments("tuned", "/mnt/lora/tuned")
    address, authority, trust = new_address(), trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    volumes = model | {
        "/mnt/lora/tuned": tiny_adapter(tmp_path / "adapter", model["/mnt/models"]),
        llm_services.TLS_FOLDER: tls_secret(tmp_path / "tls", authority, address),
    }
    with (
        Pod(spec, tmp_path, address=address, volumes=volumes) as pod,
        httpx.Client(base_url=f"https://{pod.url(8000)}", verify=trust, trust_env=False, timeout=240) as http,
    ):
        pod.wait_ready()
        for name in ("Qwen/Qwen3-8B", "publishers/default/models/Qwen/Qwen3-8B", "tuned"):
            assert http.post("/v1/completions", json={"model": name, "prompt": "Hi", "max_tokens": 2}).is_success
        seen = read_as_picker(http.get("/metrics").text)
        assert seen["adapter_slots"] == 1 and seen["blocks"] * seen["block_size"] >= 4096
        stream_through_stop(http, pod, tokens=500)
        assert pod.wait() == 0, pod.logs()


def test_a_leader_and_a_worker_serve_one_model_and_drain_together(tmp_path, model):
    service = find(kserve("llm-service-multi-node"), "LLMInferenceService")
    service["spec"]["parallelism"] = {"pipeline": 2, "tensor": 2}
    pods, address = llm_services.pods("llm-service-multi-node", service), new_address()
    image("tokenwire-backend-cuda")  # built while there is a network

    def member(role, index, **settings):
        env = {"LWS_WORKER_INDEX": str(index), "LWS_LEADER_ADDRESS": address, "GLOO_SOCKET_IFNAME": "lo"}
        return Pod(pods[role][1], tmp_path, volumes=model, env=env, **settings)

    with (
        private_network(),
        member("both", 0, address=address) as leader,
        member("worker", 1) as worker,
        httpx.Client(base_url=f"http://{leader.url(8000)}", trust_env=False, timeout=240) as http,
    ):
        leader.wait_ready()
        stream_through_stop(http, worker, leader, tokens=200)
        leader.wait(), worker.wait()
        assert "Traceback" not in leader.logs().partition("Shutting down")[0]


def test_a_decode_pod_pulls_from_a_pod_of_the_peers_service(tmp_path, model):
    pods = llm_services.pods("llm-service-split")
    peers = find(kserve("llm-service-split"), "Service")["metadata"]["name"]
    with (
        Pod(pods["prefill"][1], tmp_path, volumes=model) as prefill,
        Pod(pods["decode"][1], tmp_path, volumes=model, hosts={peers: prefill.address}) as decode,
    ):
        prefill.wait_ready()
        decode.wait_ready()
        # As llm-d's sidecar does.
        first = LONG_PROMPT | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        params = chat(prefill.url(8000), first)["kv_transfer_params"]
        reply = chat(decode.url(8001), LONG_PROMPT | {"kv_transfer_params": params})
        assert metric(decode.url(8001), "kv_transfer_tokens_total") >= reply["usage"]["prompt_tokens"] - 16
        assert reply["choices"] == chat(prefill.url(8000), LONG_PROMPT)["choices"]
        for pod in (decode, prefill):
            pod.terminate()
            assert pod.wait() == 0, pod.logs()
