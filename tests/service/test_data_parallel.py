"""`serve --data-parallel-size`: each backend's share of the machine, and the loss of one."""

import contextlib
import json
import os
import shutil
import subprocess
import time

import grpc
import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.service.test_commands import SMALL, refusal, wait_for_end
from tests.support import ROOT
from tests.support.calls import ask, failure, stub
from tests.support.commands import read_lines, run_process, write_lines
from tests.support.endpoint_picker import scrape_as_picker
from tests.support.processes import serve, wait_until
from tokenwire._common.replies import join
from tokenwire.cli import replicas
from tokenwire.errors import SetupError
from tokenwire_backend.options import BackendOptions

HOLD = ["--logits-processors", "tests.support.holding:Hold"]
SAMPLING = {"max_tokens": 40, "temperature": 1.0, "return_token_ids": True, "ignore_eos": True, "n": 2}


def backends(server):
    children = psutil.Process(server.process.pid).children()
    return [each for each in children if each.status() != "zombie" and "tokenwire.cli.backend" in each.cmdline()]


def wait_for(server, count):
    wait_until(lambda: server.metric("ready_backends") == count)


def held_stream(server, path):
    """A stream, and the backend that has stopped at its 20th token."""
    hold = {"Hold": json.dumps({"position": 20, "path": str(path)})}
    stream = stub(server).GenerateStream(ask(**SAMPLING, logits_processors=hold))
    wait_until(lambda: os.path.lexists(path))
    return stream, psutil.Process(int(os.readlink(path)))


def test_each_backend_gets_its_own_gpus(monkeypatch):
    counted = subprocess.CompletedProcess([], 0, "a warning\n8\n", "")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: counted)
    options = BackendOptions(data_parallel_size=2, tensor_parallel_size=2, pipeline_parallel_size=2)

    def gpus(options):
        return [share.env["CUDA_VISIBLE_DEVICES"] for share in replicas.plan_shares(options)]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert gpus(options) == ["0,1,2,3", "4,5,6,7"]
    shares = replicas.plan_shares(options)
    assert [(each.options.data_parallel_rank, each.options.gpu_memory_utilization) for each in shares] == [
        (0, 0.9),
        (1, 0.9),
    ]
    assert not any(share.processors for share in shares)
    # CUDA stops reading the list at its first wrong entry.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7, GPU-ab,2,-1,3")
    counted.stdout = "3\n"
    assert gpus(BackendOptions(data_parallel_size=3)) == ["7", "GPU-ab", "2"]
    with pytest.raises(SetupError, match="needs 8 GPUs, 4 for each backend, but 3 are visible"):
        gpus(options)
    assert not any(share.env for share in replicas.plan_shares(BackendOptions(data_parallel_size=4, device="cpu")))


def test_each_backend_gets_whole_cores_of_one_node_and_its_part_of_the_memory(tmp_path, monkeypatch):
    # Two nodes take turns at four cores, and processor N + 4 is the second thread of core N.
    for processor in range(8):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{processor}"
        (folder / f"node{processor % 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{processor % 4},{processor % 4 + 4}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    processors = replicas.ordered_processors(tmp_path)

    def divide(cores=8, **flags):
        shares = replicas.divide(BackendOptions(**flags), [], processors, cores)
        first = shares[0].options
        return [share.processors for share in shares], first.threads, first.gpu_memory_utilization

    assert divide(data_parallel_size=4) == ([(0, 4), (2, 6), (1, 5), (3, 7)], 2, 0.225)
    assert divide(data_parallel_size=2, tensor_parallel_size=2) == ([(0, 4, 2, 6), (1, 5, 3, 7)], 2, 0.45)
    assert divide(data_parallel_size=2, cores=2)[1] == 1
    assert divide(data_parallel_size=2, threads=6)[:2] == ([(), ()], 6)
    assert divide(data_parallel_size=9)[:2] == ([()] * 9, 1)


def test_refusals_come_once_and_say_why():
    assert "is for `tokenwire serve`" in refusal("backend", "./missing", "-dp", 2)
    assert "there is no folder ./missing" in refusal("serve", "./missing", "-dp", 2, "--device", "cpu")


@pytest.mark.slow
def test_a_lost_backend_is_replaced_and_catches_up_with_the_admin_api(start, tiny_folder, tmp_path):
    from tests.support.tiny import tiny_adapter, tiny_checkpoint

    newer = tiny_checkpoint(tmp_path / "newer", seed=1, max_position_embeddings=4096)
    adapters = {name: tiny_adapter(tmp_path / name, newer, seed) for seed, name in enumerate(("kept", "gone"))}
    flags = ["-dp", 2, "--workers", 2, "--enable-admin-api", "--enable-lora", "--vllm-metrics", *HOLD]
    (sockets := tmp_path / "s").mkdir()
    server = start(serve(tiny_folder, *SMALL, *flags, env={"PYTHONPATH": str(ROOT), "TMPDIR": str(sockets)}))

    def admin(path, **body):
        reply = httpx.post(server.url + path, json=body, timeout=240)
        assert reply.is_success, reply.text

    def generate(model=""):
        request = ask(**SAMPLING)
        request.model = model
        return stub(server).Generate(request)

    wait_for(server, 2)
    if len(os.sched_getaffinity(0)) > 1:
        one, other = (set(each.cpu_affinity()) for each in backends(server))
        assert not one & other
    original = generate()
    admin("/update_weights_from_disk", model_path=str(newer))
    for name, folder in adapters.items():
        admin("/v1/load_lora_adapter", lora_name=name, lora_path=str(folder))
    shutil.rmtree(adapters["gone"])
    calm, adapted = generate(), generate("kept")
    assert original.choices != calm.choices != adapted.choices

    families = list(text_string_to_metric_families(httpx.get(f"{server.url}/metrics", timeout=60).text))
    samples = [sample for family in families for sample in family.samples]
    assert len({family.name for family in families}) == len(families)
    assert len({(each.name, *sorted(each.labels.items())) for each in samples}) == len(samples)
    for name in ("tokenwire_generation_tokens_total", "vllm:generation_tokens_total"):
        tokens = {each.labels["engine"]: each.value for each in samples if each.name == name}
        assert set(tokens) == {"0", "1"} and sum(tokens.values()) == 3 * 2 * 40

    stream, first = held_stream(server, tmp_path / "held")
    (second,) = (each for each in backends(server) if each != first)
    pod = scrape_as_picker(server.url)
    assert (pod["running"], pod["blocks"], pod["adapter_slots"]) == (2, 2 * 256, 2 * 4)
    first.kill()
    assert join(stream).choices == calm.choices
    assert server.status("/health") == 200
    server.wait_for_log(r"Backend \d is back")
    assert "goes without the adapter 'gone'" in server.logs()

    # Only the new process can answer now, and the second cannot come back without the files of the weights.
    shutil.rmtree(newer)
    second.kill()
    wait_for(server, 1)
    assert (generate().digest, generate().choices) == (calm.digest, calm.choices)
    assert generate("kept").choices == adapted.choices
    assert failure(generate, "gone").code() == grpc.StatusCode.NOT_FOUND
    server.wait_for_log(r"cannot be read again(.|\n)*It starts again in 2 s")
    assert server.metric("ready_backends") == 1

    children = psutil.Process(server.process.pid).children()
    while server.process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in backends(server):
                each.kill()
        time.sleep(0.1)
    assert server.wait() == 1
    wait_for_end(children)
    assert not list(sockets.glob("tokenwire-*"))


@pytest.mark.slow
def test_a_backend_of_two_ranks_that_hangs_is_replaced_and_sigterm_drains(start, tiny_folder, tmp_path):
    flags = ["-dp", 2, "-tp", 2, "--device", "cpu", "--backend-timeout", 2, *HOLD]
    server = start(serve(tiny_folder, *SMALL, *flags, env={"PYTHONPATH": str(ROOT)}))
    wait_for(server, 2)
    calm = stub(server).Generate(ask(**SAMPLING))
    stream, hung = held_stream(server, tmp_path / "first")
    ranks = [hung, *hung.children()]
    hung.suspend()
    assert join(stream).choices == calm.choices
    server.wait_for_log(r"Backend \d does not respond(.|\n)*Backend \d is back")
    wait_for_end(ranks)
    wait_for(server, 2)

    everything = psutil.Process(server.process.pid).children(recursive=True)
    stream, _ = held_stream(server, tmp_path / "second")
    server.process.terminate()
    server.wait_for_log("Shutting down")
    (tmp_path / "second.go").touch()
    assert join(stream).choices == calm.choices
    assert server.wait() == 0
    wait_for_end(everything)


@pytest.mark.slow
def test_a_batch_on_two_backends_equals_one_on_one(tiny_folder, tmp_path):
    rows = write_lines(tmp_path / "in.jsonl", [{"prompt": f"row {index}"} for index in range(24)])

    def replies(count):
        output = tmp_path / f"{count}.jsonl"
        flags = ["--model", tiny_folder, *SMALL, "--device", "cpu", "-dp", count, "--seed", 1, "--max-tokens", 8]
        ran = run_process("batch", rows, "-o", output, *flags)
        assert ran.code == 0 and ran.err.count("The engine is ready") == count, ran.err
        return [row["outputs"] for row in read_lines(output)]

    assert replies(2) == replies(1)
