"""Flags that both servers have."""

from dataclasses import dataclass
from typing import Literal

from tokenwire._common.flags import flag

DEFAULT_TRANSFER_PORT = 50053


@dataclass(frozen=True)
class ServiceOptions:
    host: str = flag("127.0.0.1", "The address to listen on", metavar="HOST")
    shutdown_grace: float = flag(25.0, "Seconds that work may go on after SIGTERM", metavar="SECONDS", low=0)
    log_level: Literal["debug", "info", "warning", "error"] = flag("info", "The least severe messages to log")
    log_format: Literal["text", "json"] = flag("text", "The form of log lines")
    otlp_traces_endpoint: str | None = flag(None, "Send OpenTelemetry traces to this collector", metavar="URL")
    vllm_metrics: bool = flag(False, "Repeat the series that vLLM also has, under its names and labels")
    metrics_model_name: str | None = flag(None, "Their model_name label; it implies --vllm-metrics", metavar="NAME")
    kv_transfer_port: int | None = flag(
        None,
        "The port on which `serve --role prefill` offers its blocks; 50053 by default",
        metavar="PORT",
        low=0,
        high=65535,
    )
