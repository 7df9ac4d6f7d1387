"""--vllm-metrics, and the series about choices that it repeats."""

import httpx
import pytest
from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.calls import ask, stub
from tests.support.endpoint_picker import read_as_picker, scrape_as_picker
from tests.support.fake_backend import FakeBackend
from tests.support.processes import backend as real_backend
from tests.support.processes import serve, wait_until
from tokenwire._common.service_options import ServiceOptions
from tokenwire._common.vllm_metrics import with_vllm_series
from tokenwire_frontend.core.metrics import label_by_engine

# What the dashboards in vLLM 0.36's examples/observability query.
DASHBOARDS = """
e2e_request_latency_seconds_bucket e2e_request_latency_seconds_count e2e_request_latency_seconds_sum
generation_tokens_total inter_token_latency_seconds_bucket inter_token_latency_seconds_count
inter_token_latency_seconds_sum iteration_tokens_total_count kv_cache_usage_perc num_requests_running
num_requests_waiting prompt_tokens_total request_decode_time_seconds_sum request_generation_tokens_bucket
request_max_num_generation_tokens_sum request_prefill_time_seconds_sum request_prompt_tokens_bucket
request_queue_time_seconds_sum request_success_total request_time_per_output_token_seconds_bucket
request_time_per_output_token_seconds_count request_time_per_output_token_seconds_sum
time_to_first_token_seconds_bucket time_to_first_token_seconds_count time_to_first_token_seconds_sum
""".split()  # noqa: SIM905


def scrape(server):
    """The samples under vLLM's prefix, by their names without it."""
    found = {}
    for family in text_string_to_metric_families(httpx.get(f"{server.url}/metrics", timeout=60).text):
        for sample in family.samples:
            if sample.name.startswith("vllm:"):
                found.setdefault(sample.name.removeprefix("vllm:"), []).append(sample)
    return found


def test_they_are_off_by_default(pair):
    assert scrape(pair[1]) == {}


def test_each_choice_counts_once_by_how_it_ended(start, fleet):
    name = 'a "model"\\{x} 1'
    backend = start(FakeBackend())
    server = fleet([backend], "--vllm-metrics", "--served-model-name", name, "--workers", 2)
    stub(server).Generate(ask(max_tokens=5, n=3))
    backend.script = lambda submit: list(b"one. two")
    stub(server).Generate(ask(max_tokens=50, stop=["."]))
    assert httpx.post(f"{server.url}/v1/render", json={"prompt": "Hi", "guided_regex": "a+"}).is_success
    backend.frozen = True
    stream = stub(server).GenerateStream(ask(max_tokens=5, n=2))
    wait_until(lambda: len(backend.sequences) == 2)
    stream.initial_metadata()  # sent once the request is admitted
    stream.cancel()
    wait_until(lambda: server.metric("num_requests_in_flight") == 0)

    series = scrape(server)
    ended = {sample.labels["finished_reason"]: sample.value for sample in series["request_success_total"]}
    assert ended == {"stop": 1, "length": 3, "abort": 2, "error": 0}
    assert {sample.labels["model_name"] for samples in series.values() for sample in samples} == {name}
    value = {key: samples[0].value for key, samples in series.items()}
    assert value["request_max_num_generation_tokens_count"] == value["time_to_first_token_seconds_count"] == 2
    assert value["request_time_per_output_token_seconds_count"] == value["request_decode_time_seconds_count"] == 4
    assert value["request_decode_time_seconds_sum"] == pytest.approx(value["inter_token_latency_seconds_sum"])


def backend_page(waiting, usage, blocks, running_adapters):
    registry = CollectorRegistry()

    def gauge(name, value, **labels):
        series = Gauge(f"tokenwire_{name}", "Text", labels, registry=registry)
        (series.labels(**labels) if labels else series).set(value)

    gauge("num_requests_running", 1)
    gauge("num_requests_waiting", waiting)
    gauge("kv_cache_usage_perc", usage)
    gauge("cache_config_info", 1, block_size=16, num_gpu_blocks=blocks)
    gauge("lora_requests_info", 1.8e9, max_lora=2, running_lora_adapters=running_adapters, waiting_lora_adapters="")
    Histogram("tokenwire_request_queue_time_seconds", "Text", buckets=[1], registry=registry).observe(waiting)
    return generate_latest(registry)


def test_a_router_sees_several_backends_as_one_pod():
    odd = 'a "b" {c} \\'
    pages = [backend_page(0, 0.25, 100, f"x,{odd}"), b"", backend_page(7, 0.75, 120, "x,y")]
    page = with_vllm_series(label_by_engine(pages), ServiceOptions(vllm_metrics=True), "m").decode()
    assert read_as_picker(page) == {
        "waiting": 7,
        "running": 2,
        "cache_usage": 0.5,
        "block_size": 16,
        "blocks": 220,
        "adapter_slots": 4,
        "running_adapters": {"x", "y", odd},
        "waiting_adapters": set(),
    }
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    for name in ("tokenwire_num_requests_waiting", "vllm:request_queue_time_seconds_sum"):
        assert {each.labels["engine"]: each.value for each in samples if each.name == name} == {"0": 0, "2": 7}


@pytest.mark.slow
def test_serve_has_all_that_dashboards_and_routers_read(start, tiny_folder, tmp_path):
    from tests.support.tiny import tiny_adapter

    flags = ["--threads", 1, "--num-gpu-blocks-override", 256, "--max-num-seqs", 1]
    adapters = ["--lora-modules", *(f"{name}={tiny_adapter(tmp_path / name, tiny_folder)}" for name in "ab")]
    server, engine = start(
        serve(tiny_folder, *flags, *adapters, "--vllm-metrics", "--served-model-name", "m"),
        real_backend(tiny_folder, *flags, "--metrics-model-name", "m"),
    )
    usage = stub(server).Generate(ask(max_tokens=7, ignore_eos=True)).usage
    series = scrape(server)
    assert set(DASHBOARDS) <= set(series)
    samples = [(sample.name, *sample.labels.items()) for each in series.values() for sample in each]
    assert len(set(samples)) == len(samples), "Prometheus refuses a sample that comes twice"
    assert all({("model_name", "m"), ("engine", "0")} <= set(sample) for sample in samples)
    value = {key: each[0].value for key, each in series.items()}
    assert (value["prompt_tokens_total"], value["generation_tokens_total"]) == (usage.prompt_tokens, 7)
    assert (value["iteration_tokens_total_sum"], value["request_max_num_generation_tokens_sum"]) == (
        usage.total_tokens,
        7,
    )
    before_first_token = value["request_queue_time_seconds_sum"] + value["request_prefill_time_seconds_sum"]
    assert value["request_queue_time_seconds_sum"] < before_first_token < value["time_to_first_token_seconds_sum"]
    for page in (series, scrape(engine)):
        wanted = {"model_name": "m", "engine": "0", "block_size": "16", "num_gpu_blocks": "256"}
        assert [sample.labels for sample in page["cache_config_info"]] == [wanted]
    assert scrape_as_picker(server.url) == {
        "waiting": 0,
        "running": 0,
        "cache_usage": 0,
        "block_size": 16,
        "blocks": 256,
        "adapter_slots": 2,
        "running_adapters": set(),
        "waiting_adapters": set(),
    }

    streams = []
    for name, label in (("a", "running_lora_adapters"), ("b", "waiting_lora_adapters")):
        request = ask(max_tokens=4000, ignore_eos=True, n=32)
        request.model = name
        streams.append(stub(server).GenerateStream(request))
        wait_until(lambda: name in scrape(server)["lora_requests_info"][0].labels[label].split(","), 60)  # noqa: B023
    busy = scrape_as_picker(server.url)
    assert (busy["running"], busy["running_adapters"], busy["waiting_adapters"]) == (1, {"a"}, {"a", "b"})
    assert 32 < busy["waiting"] < 64 and 0 < busy["cache_usage"] <= 1
    for stream in streams:
        stream.cancel()
