"""`--vllm-metrics`: repeats our series under vLLM's names and labels, for its dashboards and for routers."""

import re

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

# Routers scrape many times a second, so the page's lines are rewritten: parsing it would hold up streams.
_LINE = re.compile(
    rf"^(# \w+ )?tokenwire_((?:{'|'.join(SHARED_NAMES)})(?:_total|_bucket|_sum|_count)?)(?:\{{(.*)\}})? (.*)$",
    re.MULTILINE,
)
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def with_vllm_series(page: bytes, options: ServiceOptions, model: str | None) -> bytes:
    """`page` is in Prometheus's text format. `model` is the served name, or None while that is not known."""
    model = options.metrics_model_name or (model if options.vllm_metrics else None)
    if not model:
        return page
    common = f'engine="0",model_name="{model.translate(_LABEL_ESCAPES)}"'
    lines = []
    for comment, name, labels, rest in _LINE.findall(page.decode()):
        selector = "" if comment else f"{{{common},{labels}}}" if labels else f"{{{common}}}"
        lines.append(f"{comment}vllm:{name}{selector} {rest}\n")
    return page + "".join(lines).encode(errors="replace")
