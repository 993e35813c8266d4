"""GET /metrics. The engine's own counters are read when asked for, so serving a batch costs nothing more."""

from collections import Counter
from collections.abc import Iterator, Mapping

from fastapi import APIRouter, Response
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dataservice.server.service import Served, Service
from dataservice.server.status_routes import VERSION, describe_streams
from dataservice_client.stats import CAUSES

router = APIRouter(tags=["status"])

_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_TRANSPORTS = ("http", "websocket", "shared")
_COUNTERS = {
    "batches": ("batches", "Batches sent."),
    "samples": ("samples", "Samples sent."),
    "sent_bytes": ("bytes", "Bytes of batches sent."),
    "starved_seconds": ("starved", "Time that streams spent waiting for workers."),
    "cache_hits": ("hits", "Samples found in the cache."),
    "cache_misses": ("misses", "Samples that could have been cached, but had to be read."),
    "failed_samples": ("failed", "Samples that failed, skipped or not."),
    "stalled_streams_cut": ("cut", "Stalled streams that were cut to free their memory."),
}


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily], name: str, about: str, label: str, values: Mapping[str, float]
) -> Metric:
    family = kind(f"dataservice_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(f"dataservice_{name}", about, value)


class _Figures(Collector):
    """Labels take only fixed values and the config's pool names: requests can register any number of other names."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        service, engine = self._service, self._service.engine
        yield _family(GaugeMetricFamily, "build_info", "Always 1.", "version", {VERSION: 1})
        yield _gauge("ready", "1 once the datasets are open.", service.ready and not engine.stopping)
        yield from self._work()
        yield from self._streams()
        yield from self._pools()
        states = Counter(dict.fromkeys(("ready", "opening", "failed"), 0))
        for entry in service.catalog.datasets.values():
            states["ready" if entry.current else "failed" if entry.error and not entry.progress else "opening"] += 1
        yield _family(GaugeMetricFamily, "datasets", "Datasets by status.", "status", states)
        yield _gauge("cache_bytes", "Bytes in the sample cache.", engine.cache.used)
        yield _gauge("cache_capacity_bytes", "The size of the sample cache.", engine.cache.capacity)
        yield _gauge("batch_memory_bytes", "Bytes held for batches.", engine.slots.leased + engine.slots.idle)
        yield _gauge("batch_memory_capacity_bytes", "The budget for batches.", engine.slots.budget)

    def _work(self) -> Iterator[Metric]:
        streams = self._service.engine.streams
        totals = streams.totals.copy()
        for each in streams.open.values():  # These join the totals only when the stream ends.
            totals.update(batches=each.batches, samples=each.samples, bytes=each.bytes, starved=each.counts["starved"])
        for name, (key, about) in _COUNTERS.items():
            yield CounterMetricFamily(f"dataservice_{name}", about, totals[key])
        stages = {stage: totals[stage] for stage in ("read", "decode", "transform")}
        yield _family(CounterMetricFamily, "worker_seconds", "Workers' time by stage.", "stage", stages)

    def _streams(self) -> Iterator[Metric]:
        streams = describe_streams(self._service)
        transports = {name: sum(each.transport == name for each in streams) for name in _TRANSPORTS}
        causes = {name: sum(each.bottleneck == name for each in streams) for name in CAUSES}
        yield _family(GaugeMetricFamily, "streams", "Open streams.", "transport", transports)
        yield _family(GaugeMetricFamily, "stream_bottlenecks", "Open streams by what limits them.", "cause", causes)
        lag = max((each.lag for each in streams), default=0)
        yield _gauge("rank_lag_steps", "The most steps that any rank is behind its job's foremost.", lag)

    def _pools(self) -> Iterator[Metric]:
        pools = self._service.engine.pools
        workers = {name: sum(each.available for each in pool.members) for name, pool in pools.items()}
        busy = {name: sum(bool(each.calls) for each in pool.members) for name, pool in pools.items()}
        restarts = {name: pool.restarts for name, pool in pools.items()}
        yield _family(GaugeMetricFamily, "workers", "Worker processes.", "pool", workers)
        yield _family(GaugeMetricFamily, "busy_workers", "Workers that have a task.", "pool", busy)
        yield _family(CounterMetricFamily, "worker_restarts", "Workers replaced after a fault.", "pool", restarts)


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(service: Served) -> Response:
    """Counters and gauges in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_Figures(service))
    ProcessCollector(namespace="dataservice", registry=registry)
    return Response(generate_latest(registry), media_type=_MEDIA_TYPE)
