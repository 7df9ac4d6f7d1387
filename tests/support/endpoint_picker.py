"""What the endpoint picker of the Gateway API inference extension (1.5) learns of a pod from its /metrics."""

import re

import httpx
from prometheus_client.parser import text_string_to_metric_families


def scrape_as_picker(url):
    return read_as_picker(httpx.get(f"{url}/metrics", timeout=60, trust_env=False).text)


def read_as_picker(page):
    """It adds nothing up: it takes a family's first sample, or for adapters the one with the highest value."""
    declared = re.findall(r"^# TYPE (\S+)", page, re.MULTILINE)
    assert len(set(declared)) == len(declared), "its parser refuses a page that declares a family twice"
    gauges = {each.name: each.samples for each in text_string_to_metric_families(page) if each.type == "gauge"}
    adapters = max(gauges["vllm:lora_requests_info"], key=lambda sample: sample.value).labels
    cache = gauges["vllm:cache_config_info"][0].labels
    return {
        "waiting": int(gauges["vllm:num_requests_waiting"][0].value),
        "running": int(gauges["vllm:num_requests_running"][0].value),
        "cache_usage": gauges["vllm:kv_cache_usage_perc"][0].value,
        "block_size": int(cache["block_size"]),
        "blocks": int(cache["num_gpu_blocks"]),
        "adapter_slots": int(adapters["max_lora"]),
        "running_adapters": _names(adapters["running_lora_adapters"]),
        "waiting_adapters": _names(adapters["waiting_lora_adapters"]),
    }


def _names(text):
    return {name.strip() for name in text.split(",")} - {""}
