"""`--vllm-metrics`: repeats our series under vLLM's names and labels, for its dashboards and for routers."""

import itertools
import re
from collections.abc import Sequence

from tokenwire._common.service_options import ServiceOptions

# `tokenwire_NAME` means what `vllm:NAME` does, for each of these.
SHARED_NAMES = (
    # The frontend's.
    "request_success",
    "time_to_first_token_seconds",
    "inter_token_latency_seconds",
    "request_time_per_output_token_seconds",
    "request_decode_time_seconds",
    "e2e_request_latency_seconds",
    "request_prompt_tokens",
    "request_generation_tokens",
    "request_max_num_generation_tokens",
    # The backend's.
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "prompt_tokens",
    "generation_tokens",
    "iteration_tokens_total",
    "prefix_cache_queries",
    "prefix_cache_hits",
    "num_preemptions",
    "spec_decode_num_draft_tokens",
    "spec_decode_num_accepted_tokens",
    "request_queue_time_seconds",
    "request_prefill_time_seconds",
    "cache_config_info",
    "lora_requests_info",
)

# The Gateway API inference extension reads one sample of each of these, and takes it for the whole pod.
_FOR_THE_POD = (
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "cache_config_info",
    "lora_requests_info",
)

# Routers scrape many times a second, so the page's lines are rewritten: parsing it would hold up streams.
_LINE = re.compile(
    rf"^(# \w+ )?tokenwire_((?:{'|'.join(SHARED_NAMES)})(?:_total|_bucket|_sum|_count)?)(?:\{{(.*)\}})? (.*)$",
    re.MULTILINE,
)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def with_vllm_series(page: bytes, options: ServiceOptions, model: str | None) -> bytes:
    """`page` is in Prometheus's text format. `model` is the served name, or None while that is not known."""
    model = options.metrics_model_name or (model if options.vllm_metrics else None)
    if not model:
        return page
    model_label = f'model_name="{model.translate(_LABEL_ESCAPES)}"'
    lines = []
    for name, rows in itertools.groupby(_LINE.findall(page.decode()), key=lambda row: row[1]):
        of_engines = []
        for comment, _, labels, rest in rows:
            if comment:
                lines.append(f"{comment}vllm:{name} {rest}\n")
            elif not labels.startswith('engine="'):
                lines.append(f'vllm:{name}{{engine="0",{model_label}{labels and ","}{labels}}} {rest}\n')
            elif name in _FOR_THE_POD:
                of_engines.append((dict(_LABEL.findall(labels)), float(rest)))
            else:
                lines.append(f"vllm:{name}{{{model_label},{labels}}} {rest}\n")
        if of_engines:
            combined, value = _combine(name, of_engines)
            selector = "".join(f',{key}="{text}"' for key, text in combined.items())
            lines.append(f"vllm:{name}{{{model_label}{selector}}} {value!r}\n")
    return page + "".join(lines).encode(errors="replace")


def _combine(name: str, samples: Sequence[tuple[dict[str, str], float]]) -> tuple[dict[str, str], float]:
    """One sample from those of `serve`'s several backends. The labels' values stay escaped."""
    values = [value for _, value in samples]
    labels = samples[0][0] | {"engine": "all"}
    if name == "kv_cache_usage_perc":
        return labels, sum(values) / len(values)
    if name == "cache_config_info":
        return labels | {"num_gpu_blocks": str(sum(int(each["num_gpu_blocks"]) for each, _ in samples))}, 1.0
    if name == "lora_requests_info":
        labels["max_lora"] = str(sum(int(each["max_lora"]) for each, _ in samples))
        for key in ("running_lora_adapters", "waiting_lora_adapters"):
            labels[key] = ",".join(sorted({adapter for each, _ in samples for adapter in each[key].split(",")} - {""}))
        return labels, max(values)
    return labels, sum(values)
