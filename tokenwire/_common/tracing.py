"""OpenTelemetry spans, joined across processes by W3C `traceparent` strings.

Until `configure` is given an endpoint, OpenTelemetry is not imported and a Span only passes on
its parent's traceparent. Spans hold ids, counts and outcomes, never a request's text.
"""

import re
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tokenwire import __version__
from tokenwire.errors import SetupError

if TYPE_CHECKING:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

Attributes = Mapping[str, str | int | float | bool]

_TRACEPARENT = re.compile(r"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_provider: "TracerProvider | None" = None
_tracer: "trace.Tracer | None" = None


def configure(endpoint: str | None, side: str) -> None:
    """Sends this process's spans to an OTLP/gRPC collector. Only an https:// endpoint uses TLS."""
    global _provider, _tracer
    if not endpoint:
        return
    try:
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise SetupError("--otlp-traces-endpoint needs an extra: pip install '.[tracing]' in a checkout") from None
    resource = Resource.create({"service.name": f"tokenwire-{side}", "service.version": __version__})
    url = endpoint if "://" in endpoint else f"http://{endpoint}"
    _provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    _provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, insecure=not url.startswith("https://"))))
    _tracer = _provider.get_tracer("tokenwire")


def shutdown() -> None:
    """Flushes the remaining spans. A collector that is down delays the exit by a second at most."""
    if _provider is not None:
        sender = threading.Thread(target=_provider.shutdown, daemon=True)
        sender.start()
        sender.join(1.0)


class Span:
    """Starts on construction. `parent` is a traceparent; one that is empty or malformed starts a new trace."""

    __slots__ = ("_span", "traceparent")

    def __init__(self, name: str, parent: str = "", attributes: Attributes | None = None) -> None:
        self.traceparent = parent if parent and _TRACEPARENT.fullmatch(parent) else ""
        self._span: trace.Span | None = None
        if _tracer is not None:
            from opentelemetry.trace import SpanKind
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            context = TraceContextTextMapPropagator().extract({"traceparent": self.traceparent})
            self._span = _tracer.start_span(name, context, SpanKind.SERVER, attributes)
            own = self._span.get_span_context()
            self.traceparent = f"00-{own.trace_id:032x}-{own.span_id:016x}-{own.trace_flags:02x}"

    def event(self, name: str, attributes: Attributes | None = None) -> None:
        if self._span is not None:
            self._span.add_event(name, attributes)

    def end(self, attributes: Attributes | None = None, *, error: str = "") -> None:
        if self._span is not None:
            from opentelemetry.trace import StatusCode

            self._span.set_attributes(attributes or {})
            if error:
                self._span.set_status(StatusCode.ERROR, error)
            self._span.end()
            self._span = None
