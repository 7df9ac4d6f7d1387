"""The frontend's Prometheus series. Every label has a fixed set of values, so none holds a request's text."""

from collections.abc import Iterable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families

from tokenwire._common.notes import REQUEST_NOTE_KINDS
from tokenwire.errors import ErrorCode

OUTCOMES = ("success", "aborted", *(code.value for code in ErrorCode))
FINISHED_REASONS = ("stop", "length", "abort", "error")
FAILOVER_REASONS = ("lost", "stalled", "drained")

_FINE = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20)
_COARSE = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1280)
_TOKENS = tuple(4**power for power in range(10))

disable_created_metrics()  # type: ignore[no-untyped-call]
_registry = CollectorRegistry()


def _histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
    return Histogram(f"tokenwire_{name}", meaning, buckets=buckets, registry=_registry)


def _gauge(name: str, meaning: str) -> Gauge:
    return Gauge(f"tokenwire_{name}", meaning, registry=_registry)


requests = Counter("tokenwire_requests", "Requests that have ended.", ("api", "outcome"), registry=_registry)
notes = Counter("tokenwire_request_notes", "Parts of requests adapted or left out.", ("kind",), registry=_registry)
failovers = Counter("tokenwire_failovers", "Requests that had to leave a backend.", ("reason",), registry=_registry)
finished = Counter("tokenwire_request_success", "Choices that have ended.", ("finished_reason",), registry=_registry)
pauses = Counter("tokenwire_slow_reader_pauses", "Pauses for a client that was not reading.", registry=_registry)
in_flight = _gauge("num_requests_in_flight", "Requests that have begun and not ended.")
ready_backends = _gauge("ready_backends", "Backends that take requests.")
known_backends = _gauge("known_backends", "Backend addresses, ready or not.")
first_token = _histogram("time_to_first_token_seconds", "From arrival to the first token.", (*_FINE, 40, 80, 160, 640))
inter_token = _histogram("inter_token_latency_seconds", "Between one choice's outputs from its backend.", _FINE)
time_per_token = _histogram("request_time_per_output_token_seconds", "A choice's mean, after its first.", _FINE)
decode_time = _histogram("request_decode_time_seconds", "From a choice's first token to its last.", _COARSE)
latency = _histogram("e2e_request_latency_seconds", "From arrival to the end, aborted or not.", _COARSE)
render_time = _histogram("render_time_seconds", "Checking, rendering and tokenizing.", (1e-4, 2.5e-4, 5e-4, *_FINE))
prompt_tokens = _histogram("request_prompt_tokens", "Prompt tokens of a request.", _TOKENS)
generation_tokens = _histogram("request_generation_tokens", "Tokens generated for a request.", _TOKENS)
longest_choice = _histogram("request_max_num_generation_tokens", "Tokens in a request's longest choice.", _TOKENS)

# A series that first appears at 1 shows no increase, so all start at 0.
for _kind in REQUEST_NOTE_KINDS:
    notes.labels(_kind)
for _reason in FAILOVER_REASONS:
    failovers.labels(_reason)
for _reason in FINISHED_REASONS:
    finished.labels(_reason)

# Every worker sees the same backends.
_NOT_SUMMED = ("tokenwire_ready_backends", "tokenwire_known_backends")


def add_api(name: str) -> None:
    """Starts an API's series at 0. Every worker must add the same APIs in the same order."""
    for outcome in OUTCOMES:
        requests.labels(name, outcome)


def page() -> bytes:
    """This process's series, in Prometheus's text format."""
    return generate_latest(_registry)


def add_up(pages: Iterable[bytes]) -> bytes:
    """One page from those of several workers."""
    families: dict[str, Metric] = {}
    for text in pages:
        for family in text_string_to_metric_families(text.decode()):
            total = families.setdefault(family.name, family)
            if total is not family:
                combine = min if family.name in _NOT_SUMMED else sum
                # Workers run the same code and make every series at start, so their samples line up.
                pairs = zip(total.samples, family.samples, strict=True)
                total.samples = [ours._replace(value=combine((ours.value, theirs.value))) for ours, theirs in pairs]
    return generate_latest(_FixedCollector(families.values()))


def label_by_engine(pages: Sequence[bytes]) -> bytes:
    """One page from those of several backends, whose series get the label `engine`. A lost backend's page is empty.

    Routers scrape many times a second, so this rewrites lines and parses no values.
    """
    families: dict[bytes, list[bytes]] = {}
    for index, text in enumerate(pages):
        label = b'engine="%d"' % index
        for family in (b"\n" + text).split(b"\n# HELP ")[1:]:
            help_text, kind, *samples = family.rstrip(b"\n").split(b"\n")
            lines = families.setdefault(kind, [b"# HELP " + help_text, kind])
            for sample in samples:
                name, brace, rest = sample.partition(b"{")
                lines.append(b"%s{%s,%s" % (name, label, rest) if brace else name.replace(b" ", b"{%s} " % label, 1))
    return b"".join(line + b"\n" for lines in families.values() for line in lines)


class _FixedCollector:
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families
