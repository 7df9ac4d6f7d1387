"""Split prefill with real processes: behind our frontend, and between two servers by kv_transfer_params."""

import importlib.util
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.blocks import request_for
from tests.support.calls import stub
from tests.support.processes import backend, free_port, frontend, serve, wait_until
from tests.support.tiny import tiny_checkpoint
from tokenwire.client import Client
from tokenwire.v1 import inference_pb2 as pb

pytestmark = pytest.mark.slow

ENGINE = ("--threads", 1, "--num-gpu-blocks-override", 128, "--max-model-len", 400, "--shutdown-grace", 0.5)
SPLIT = ("--split-prefill-tokens", 64, "--backend-timeout", 3)
# UCX would otherwise listen on every interface.
LOOPBACK_NIXL = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_next")


def link_flags(certificates, name="own"):
    files = {"certfile": f"{name}.pem", "keyfile": f"{name}.key", "ca-certs": "ca.pem"}
    return [f"--link-{flag}={certificates / file}" for flag, file in files.items()]


def unsplit(client, seed, length=200, **sampling):
    """Prompt logprobs make one backend compute the whole request."""
    return client.Generate(request_for(seed, length, salt="unsplit", prompt_logprobs=0, **sampling)).choices


def test_long_prompts_are_split_and_any_failure_falls_back(start, hybrid, certificates):
    tls = link_flags(certificates)
    prefill, decode = start(*(backend(hybrid, *ENGINE, *tls, "--role", role) for role in ("prefill", "decode")))
    server = start(frontend(prefill, decode, *tls, *SPLIT))
    wait_until(lambda: server.metric("ready_backends") == 2)
    client = stub(server)

    def check(seed, cached, length=200, **sampling):
        reply = client.Generate(request_for(seed, length, **sampling))
        assert (reply.usage.cached_tokens, reply.choices) == (cached, unsplit(client, seed, length, **sampling))

    check(1, 192)
    check(2, 192, n=3, structured_outputs={"regex": "[a-f]{6}"})
    check(3, 0, length=63)
    assert decode.metric("kv_transfer_tokens_total") == 384
    assert (prefill.metric("prompt_tokens_total"), prefill.metric("generation_tokens_total")) == (400, 0)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda seed: client.Generate(request_for(seed, 100)), range(10, 18)))
    assert decode.metric("kv_transfer_tokens_total") == 384 + 8 * 96

    expected = unsplit(client, 5)
    for lost, seed in ((decode, 5), (prefill, 6)):
        lost.signal(signal.SIGSTOP)  # it still looks ready, so it gets its half
        reply = client.Generate(request_for(seed, 200))
        lost.signal(signal.SIGCONT)
        assert reply.choices == expected
        wait_until(lambda: server.metric("ready_backends") == 2)
        expected = unsplit(client, 6)
    check(7, 192)
    prefill.kill()
    check(8, 0)


@pytest.mark.skipif(not any(map(importlib.util.find_spec, ("nixl", "nixl_cu12"))), reason="needs NIXL")
def test_nixl_carries_the_blocks_and_a_peer_without_it_costs_only_time(start, hybrid):
    nixl = ("--kv-transfer", "nixl")
    prefill, plain, decode = start(
        backend(hybrid, *ENGINE, "--role", "prefill", *nixl, env=LOOPBACK_NIXL),
        backend(hybrid, *ENGINE, "--role", "prefill"),
        backend(hybrid, *ENGINE, "--role", "decode", *nixl, env=LOOPBACK_NIXL),
    )
    for source, cached, seeds in ((prefill, 192, range(3)), (plain, 0, [3])):
        server = start(frontend(source, decode, *SPLIT))
        wait_until(lambda server=server: server.metric("ready_backends") == 2)
        for seed in seeds:
            reply = stub(server).Generate(request_for(seed, 200))
            assert (reply.usage.cached_tokens, reply.choices) == (cached, unsplit(stub(server), seed))
    assert decode.metric("kv_transfer_failures_total") == 1 and "without --kv-transfer nixl" in decode.logs()


def test_a_router_splits_a_request_between_two_servers(start, tiny_folder, certificates):
    with socket.create_server(("127.0.0.1", 0)) as outsider:
        port, stranger_port = free_port(), free_port()
        peers = ("--kv-peers", f"localhost:{port},127.0.0.0/8:{stranger_port}")
        prefill, stranger, decode = start(
            serve(tiny_folder, *ENGINE, *link_flags(certificates), "--role", "prefill", "--kv-transfer-port", port),
            serve(
                tiny_folder,
                *ENGINE,
                *link_flags(certificates, "stranger"),
                *("--kv-transfer-config", '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'),
                *("--kv-transfer-port", stranger_port),
            ),
            serve(tiny_folder, *ENGINE, *link_flags(certificates), "--role", "decode", *peers),
        )
        nulls = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
        opening = {"do_remote_decode": True, "do_remote_prefill": False, **nulls}

        def post(server, path, body, params):
            reply = httpx.post(
                server.url + path, json=body | {"kv_transfer_params": params}, trust_env=False, timeout=60
            )
            assert reply.status_code == 200, reply.text
            return reply.json(), reply.headers.get("x-tokenwire-notes")

        def transferred():
            return decode.metric("kv_transfer_tokens_total")

        for word, path, limit, key, body in (
            ("one ", "/v1/completions", "max_tokens", "choices", lambda text: {"prompt": text}),
            (
                "two ",
                "/v1/chat/completions",
                "max_tokens",
                "choices",
                lambda text: {"messages": [{"role": "user", "content": text}]},
            ),
            ("six ", "/v1/responses", "max_output_tokens", "usage", lambda text: {"input": text}),
        ):
            body, before = body(word * 40) | {"seed": 1, limit: 16}, transferred()
            first, notes = post(prefill, path, body | {limit: 1}, opening)
            reply, more_notes = post(decode, path, body, first["kv_transfer_params"])
            assert reply[key] == post(prefill, path, body, None)[0][key]
            assert transferred() >= before + 64 and notes is more_notes is None

        with Client(prefill.address) as one, Client(decode.address) as other:
            prompt = list(range(40, 140))
            params = one.generate(
                prompt, max_tokens=1, kv_transfer_params={"do_remote_decode": True}
            ).kv_transfer_params
            assert params == pb.KvTransferParams(do_remote_prefill=True, remote_host="127.0.0.1", remote_port=port)
            assert other.generate(prompt, max_tokens=1, kv_transfer_params=params).usage.cached_tokens == 96

        body, before = {"prompt": "ten " * 40, "seed": 1}, transferred()
        expected, _ = post(stranger, "/v1/completions", body, opening)
        reply, notes = post(decode, "/v1/completions", body, expected["kv_transfer_params"])
        assert (reply["choices"], notes, decode.metric("kv_transfer_failures_total")) == (expected["choices"], None, 1)

        outside = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": outsider.getsockname()[1]}
        assert post(decode, "/v1/completions", {"prompt": "new " * 40}, outside)[1] == "ignored_field"
        assert post(decode, "/v1/completions", body, opening)[1] == "ignored_field"
        outsider.setblocking(False)
        with pytest.raises(BlockingIOError):
            outsider.accept()
        assert transferred() == before


def test_a_full_disk_harms_no_request(tiny_folder, tmp_path, monkeypatch):
    mount = f"mount -t tmpfs -o size=64k tmpfs {tmp_path}"
    if subprocess.run(["sh", "-c", f"unshare -rm {mount}"], capture_output=True).returncode:
        pytest.skip("needs a private mount namespace")
    launcher = tmp_path.with_name(tmp_path.name + "-python")
    launcher.write_text(f'#!/bin/sh\nexec unshare -rm sh -c \'{mount} && exec "$0" "$@"\' {sys.executable} "$@"\n')
    launcher.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(launcher))
    flags = ("--num-gpu-blocks-override", 25, "--kv-cache-dir", tmp_path)
    with serve(tiny_folder, *ENGINE, *flags) as server:
        first = [stub(server).Generate(request_for(seed, 300)).choices for seed in range(3)]
        server.wait_for_log("No space left on device")
        assert [stub(server).Generate(request_for(seed, 300)).choices for seed in range(3)] == first
        assert server.metric("kv_store_failures_total") > 0
    assert server.logs().count("No space left") == 1 and "Traceback" not in server.logs()
