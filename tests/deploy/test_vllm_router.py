"""Two `tokenwire serve` behind the real `vllm-router`. Every reply must equal the one that a server gives directly."""

import contextlib
import itertools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.deploy.pods import private_network
from tests.deploy.tools import background, run
from tests.support.endpoint_picker import scrape_as_picker
from tests.support.processes import free_port, serve, wait_until
from tests.support.tiny import tiny_checkpoint

FLAGS = ["--threads", 1, "--device", "cpu", "--served-model-name", "tiny", "--vllm-metrics"]
SAMPLING = {"model": "tiny", "max_tokens": 12, "temperature": 1.0, "seed": 5, "ignore_eos": True}
HTTP = httpx.Client(trust_env=False, timeout=240, limits=httpx.Limits(max_keepalive_connections=0))
POLICIES = ["round_robin", "random", "power_of_two", "cache_aware", "consistent_hash", "sticky_least_loaded"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=4096)


@pytest.fixture(scope="module")
def servers(model):
    one, other = serve(model, *FLAGS), serve(model, *FLAGS, "--data-parallel-size", 2)
    try:
        with one, other:
            yield one, other
    finally:
        other.stop()


@contextlib.contextmanager
def router(*flags):
    """Gives its URL. It exports traces only when a flag asks, and is told not to besides."""
    port = free_port()
    listen = ["--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    env = {"PATH": os.defpath, "OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    before, url = psutil.Process().children(), f"http://127.0.0.1:{port}"
    with background("vllm-router", *listen, "--worker-startup-check-interval=1", *flags, env=env) as alive:
        (process,) = (each for each in psutil.Process().children() if each not in before)

        def ready():
            with contextlib.suppress(httpx.TransportError):
                return alive() and HTTP.get(f"{url}/health").is_success

        wait_until(ready)
        assert {each.laddr.ip for each in process.net_connections()} == {"127.0.0.1"}
        yield url


def generate(url, prompt, *, chat, stream, headers=None, **fields):
    """The reply's text and finish reason."""
    path, body = "/v1/completions", {"prompt": prompt}
    if chat:
        path, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": prompt}]}
    body |= SAMPLING | {"stream": stream} | fields
    reply = HTTP.post(url + path, json=body, headers=headers)
    assert reply.status_code == 200, reply.text
    if stream:
        *events, done = (line.removeprefix("data: ") for line in reply.text.split("\n") if line)
        assert done == "[DONE]" and reply.headers["content-type"].startswith("text/event-stream")
        choices = [choice for event in events for choice in json.loads(event)["choices"]]
    else:
        choices = reply.json()["choices"]
    texts = [(each.get("delta") or each.get("message") or {}).get("content") or each.get("text") for each in choices]
    return "".join(filter(None, texts)), choices[-1]["finish_reason"]


def served(servers):
    return [server.metric("request_success_total") for server in servers]


@pytest.mark.parametrize("policy", POLICIES)
def test_each_policy_serves_chat_and_completions_streamed_or_not(servers, policy):
    kinds = [{"chat": chat, "stream": stream} for chat in (False, True) for stream in (False, True)]
    cases = [(f"{letter * 30} {policy}", kind) for letter in "abcdef" for kind in kinds]
    direct = [generate(servers[0].url, prompt, **kind) for prompt, kind in cases]
    assert len(set(direct)) > len(cases) / 4
    with router("--policy", policy, "--worker-urls", *(each.url for each in servers)) as url:
        before = served(servers)
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda case: generate(url, case[0], **case[1]), cases)) == direct
        shares = [now - then for now, then in zip(served(servers), before, strict=True)]
        assert sum(shares) == len(cases)
        if policy == "round_robin":
            assert shares[0] == shares[1]
        if policy in ("cache_aware", "consistent_hash"):
            before = served(servers)
            for turn in range(1, 7):
                generate(url, "z" * 100 + "y" * turn, chat=False, stream=False, headers={"x-session-id": "one"})
            assert sorted(now - then for now, then in zip(served(servers), before, strict=True)) == [0, 6]


def test_models_errors_and_a_cancelled_stream_pass_through(servers):
    with (
        router("--worker-urls", *(each.url for each in servers)) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=240) as http,
    ):
        assert [each["id"] for each in http.get("/v1/models").json()["data"]] == ["tiny"]
        refusal = http.post("/v1/completions", json=SAMPLING | {"prompt": "a" * 5000})
        assert refusal.status_code == 400 and "maximum context length" in refusal.text
        body = SAMPLING | {"prompt": "Hi", "stream": True, "max_tokens": 4000, "n": 16}
        with http.stream("POST", "/v1/completions", json=body) as reply:
            next(reply.iter_lines())
        wait_until(lambda: sum(each.metric("requests_total", outcome="aborted") for each in servers) == 1)


def test_the_parser_of_go_routers_reads_a_pod_with_one_backend_or_two(servers):
    """promtool reads the page with the library that the Gateway API's endpoint picker uses. Code 3 is for style."""
    for server in servers:
        page = HTTP.get(f"{server.url}/metrics").text
        result = run("promtool", "check", "metrics", input=page, check=False)
        assert result.returncode in (0, 3) and "parsing error" not in result.stderr, result.stderr
        assert "parsing error" in run("promtool", "check", "metrics", input=page + page, check=False).stderr
    one, two = (scrape_as_picker(server.url) for server in servers)
    assert two["blocks"] == 2 * one["blocks"]


def test_its_prefill_and_decode_mode_moves_blocks_and_changes_no_token(model, servers):
    port = free_port()
    prefill = serve(model, *FLAGS, "--role", "prefill", "--kv-transfer-port", port)
    decode = serve(model, *FLAGS, "--role", "decode", "--kv-peers", f"127.0.0.1:{port}")
    with contextlib.ExitStack() as stack:
        stack.callback(decode.stop)
        stack.enter_context(prefill), stack.enter_context(decode)
        url = stack.enter_context(router("--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url))
        for index, (chat, stream) in enumerate([(False, False), (False, True), (True, False), (True, True)]):
            prompt, before = f"{index} is how this long prompt begins. " * 20, decode.metric("kv_transfer_tokens_total")
            kind = {"chat": chat, "stream": stream}
            counted = servers[0].metric("prompt_tokens_total")
            assert generate(url, prompt, **kind) == generate(servers[0].url, prompt, **kind)
            length = servers[0].metric("prompt_tokens_total") - counted
            assert decode.metric("kv_transfer_tokens_total") - before == (length - 1) // 16 * 16 > 400
        assert prefill.metric("generation_tokens_total") <= 4


def test_kv_aware_finds_the_server_that_has_a_prefix_by_its_cache_events(model):
    """A publisher listens on every interface, so this gets a network that has only loopback."""
    with private_network(), contextlib.ExitStack() as stack:
        servers, sources = [], []
        for port in (5557, 5567):
            events = {"enable_kv_cache_events": True, "endpoint": f"tcp://*:{port}", "encoding": "map"}
            servers.append(serve(model, *FLAGS, "--kv-events-config", json.dumps(events)))
            stack.callback(servers[-1].stop)
            sources.append(f"--kv-event-source={servers[-1].url}=tcp://127.0.0.1:{port}")
        for server in servers:
            server.wait_ready()
        flags = ["--policy=kv_aware", "--kv-event-model=tiny", *sources, "--worker-urls"]
        url = stack.enter_context(router(*flags, *(each.url for each in servers)))
        prompts = (f"{index} is how this prompt begins. " * 10 for index in itertools.count())

        def follows(holder, chat):
            """Only the events can tell the router of a prompt that did not pass through it."""
            prompt = next(prompts)
            generate(holder.url, prompt, chat=chat, stream=False)
            time.sleep(0.3)
            before = served([holder])
            generate(url, prompt + "And more.", chat=chat, stream=False)
            return served([holder]) != before

        # Events that were sent before it subscribed are lost. By chance, this would hold once in 4,096 rounds.
        cases = [(holder, chat) for holder in servers for chat in (False, True)] * 3
        assert any(all(follows(*case) for case in cases) for _ in range(4))
