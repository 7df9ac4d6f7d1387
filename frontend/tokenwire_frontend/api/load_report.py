"""The load of the ready backends, as load balancers read it from vLLM: at /load, and in a reply's ORCA header."""

import json
from collections.abc import Sequence

from tokenwire_frontend.routing.link import BackendLink

ORCA_REQUEST_HEADER = "endpoint-load-metrics-format"


def server_load(links: Sequence[BackendLink]) -> dict[str, int]:
    return {"server_load": sum(link.load for link in links)}


def orca_headers(wanted: str, links: Sequence[BackendLink]) -> list[tuple[bytes, bytes]]:
    """`wanted` is the request's header. Any format but TEXT and JSON gets no report, as in vLLM."""
    if (form := wanted.upper()) not in ("TEXT", "JSON") or not links:
        return []
    named = {
        "kv_cache_usage_perc": round(sum(link.kv_cache_usage for link in links) / len(links), 4),
        "num_requests_waiting": float(sum(link.num_waiting for link in links)),
    }
    if form == "JSON":
        report = json.dumps({"named_metrics": named})
    else:
        report = ", ".join(f"named_metrics.{name}={value}" for name, value in named.items())
    return [(b"endpoint-load-metrics", f"{form} {report}".encode())]
