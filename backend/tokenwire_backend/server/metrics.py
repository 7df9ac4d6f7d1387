"""The backend's Prometheus series. Gauges and counters are read from the engine at scrape time."""

import time
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenwire_backend.build import Backend
from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.server.blocks.mover import BlockMover

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)
_TOKENS = tuple(2**power for power in range(15))


class BackendMetrics(Collector):
    def __init__(self, backend: Backend, mover: BlockMover | None = None) -> None:
        self._backend, self._mover = backend, mover
        self.registry = CollectorRegistry()
        self.queue_time = self._histogram("request_queue_time_seconds", "From a sequence's arrival to its first step")
        self.prefill_time = self._histogram("request_prefill_time_seconds", "From its first step to its first token")
        self._step_time = self._histogram("step_time_seconds", "The time of one engine step")
        self._step_tokens = self._histogram("iteration_tokens_total", "Prompt and generated tokens of a step", _TOKENS)
        self._tokens_so_far = self._tokens()
        self.registry.register(self)

    def observe_step(self, seconds: float) -> None:
        self._step_time.observe(seconds)
        before, self._tokens_so_far = self._tokens_so_far, self._tokens()
        self._step_tokens.observe(self._tokens_so_far - before)

    def collect(self) -> Iterator[Metric]:
        engine = self._backend.engine
        scheduler, stats, runner = engine.scheduler, engine.stats, engine.runner
        waiting = [*scheduler.waiting.snapshot(), *scheduler.adapter_slots.parked()]
        for name, text, value in (
            ("num_requests_running", "Sequences that hold cache blocks", len(scheduler.running)),
            ("num_requests_waiting", "Sequences in the queue", len(waiting)),
            ("kv_cache_usage_perc", "The share of blocks in use, from 0 to 1", scheduler.cache.usage),
            (
                "kv_cache_tokens",
                "The size of the cache in tokens",
                scheduler.cache.num_blocks * scheduler.cache.block_size,
            ),
        ):
            yield GaugeMetricFamily(f"tokenwire_{name}", text, value)
        for name, text, value in (
            ("prompt_tokens", "Prompt tokens of the sequences that started, cached or not", stats.prompt_tokens),
            ("generation_tokens", "Generated tokens", stats.generation_tokens),
            ("prefix_cache_queries", "Tokens looked up in the prefix cache", stats.prefix_cache_queries),
            ("prefix_cache_hits", "Tokens found in the prefix cache", stats.prefix_cache_hits),
            ("num_preemptions", "Times that a sequence gave up its blocks to others", stats.preemptions),
            ("partial_prefills", "Times that a step's token budget cut a prompt short", stats.partial_chunks),
            ("spec_decode_num_draft_tokens", "Drafted tokens", stats.draft_tokens),
            ("spec_decode_num_accepted_tokens", "Drafted tokens that were right", stats.accepted_tokens),
        ):
            yield CounterMetricFamily(f"tokenwire_{name}", text, value)
        yield CounterMetricFamily(
            "tokenwire_kernel_fallbacks",
            "Parts that fell back to a slower way at start-up; the log names them",
            len(self._backend.worker.fallbacks),
        )
        yield from self._block_series()
        yield _info("backend_info", "What it runs on", 1, device=runner.device.kind, kernels=runner.kernels.name)
        sizes = {"block_size": scheduler.cache.block_size, "num_gpu_blocks": scheduler.cache.num_blocks}
        yield _info("cache_config_info", "The cache's blocks", 1, **sizes)
        yield _info(
            "lora_requests_info",
            "The adapters in use. The value is the time, since routers take the newest sample",
            time.time(),
            max_lora=scheduler.adapter_slots.num_slots,
            running_lora_adapters=_adapters_of(list(scheduler.running.values())),
            waiting_lora_adapters=_adapters_of(waiting),
        )

    def _block_series(self) -> Iterator[Metric]:
        mover = self._mover
        store = mover.store if mover else None
        disk = store.disk if store else None
        for name, text, count in (
            (
                "kv_transfer_tokens",
                "Tokens whose blocks came from another backend",
                mover and mover.restored_tokens["peer"],
            ),
            ("kv_transfer_failures", "Pulls from another backend that failed", mover and mover.failed_transfers),
            (
                "kv_store_hit_tokens",
                "Tokens whose blocks came from the store",
                mover and mover.restored_tokens["store"],
            ),
            ("kv_store_failures", "Damaged files, and failed reads and writes of the disk", disk and disk.failures),
        ):
            yield CounterMetricFamily(f"tokenwire_{name}", text, count or 0)
        sizes = GaugeMetricFamily("tokenwire_kv_store_bytes", "What the block store holds", labels=["tier"])
        sizes.add_metric(["host"], store.used_host_bytes if store else 0)
        sizes.add_metric(["disk"], disk.used_bytes if disk else 0)
        yield sizes

    def _tokens(self) -> int:
        stats = self._backend.engine.stats
        return stats.prompt_tokens + stats.generation_tokens

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
        return Histogram(f"tokenwire_{name}", text, buckets=buckets, registry=self.registry)


def _info(name: str, text: str, value: float, **labels: object) -> Metric:
    family = GaugeMetricFamily(f"tokenwire_{name}", text, labels=list(labels))
    family.add_metric([str(each) for each in labels.values()], value)
    return family


def _adapters_of(sequences: Iterable[Sequence]) -> str:
    return ",".join(sorted({sequence.request.adapter for sequence in sequences} - {""}))
