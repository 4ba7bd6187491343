"""/metrics. Every figure comes from the database, so each gateway reports the same ones, for the whole fleet."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.utils import floatToGoString

from inferq_api.gateway import Gateway
from inferq_api.http.dependencies import TheGateway
from inferq_shared.protocol.usage import Usage
from inferq_shared.store import counters

router = APIRouter()


@router.get("/metrics")
def metrics(gateway: TheGateway) -> Response:
    return Response(generate_latest(_Collector(gateway)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Collector:
    def __init__(self, gateway: Gateway) -> None:
        self._database = gateway.database
        self._catalog = gateway.catalogs.read()

    def collect(self) -> Iterator[Metric]:
        yield from self._queues()
        yield from self._totals()
        for name, what in [("memory_bytes", "RAM"), ("vram_bytes", "GPU memory")]:
            gauge = GaugeMetricFamily(f"inferq_worker_{name}", f"A worker's {what}.", labels=["model", "worker"])
            for worker in self._catalog.workers:
                if isinstance(size := worker.details.get(name), int):
                    gauge.add_metric([worker.model, worker.id], size)
            yield gauge

    def _queues(self) -> Iterator[Metric]:
        found = {(model, status): (count, age) for model, status, count, age in self._database.read(counters.depths)}
        for name, about, status, field in [
            ("inferq_queue_depth", "Jobs that are queued.", "queued", 0),
            ("inferq_queue_age_seconds", "How long the oldest queued job has waited.", "queued", 1),
            ("inferq_running_jobs", "Jobs that workers hold.", "running", 0),
        ]:
            gauge = GaugeMetricFamily(name, about, labels=["model"])
            for model in sorted({*self._catalog.names, *(model for model, _ in found)}):
                gauge.add_metric([model], found.get((model, status), (0, 0))[field])
            yield gauge

    def _totals(self) -> Iterator[Metric]:
        totals: dict[str, defaultdict[str, float]] = {model: defaultdict(float) for model in self._catalog.names}
        for model, name, total in self._database.read(counters.totals):
            totals.setdefault(model, defaultdict(float))[name] = total
        jobs = CounterMetricFamily("inferq_jobs", "Jobs that have ended.", labels=["model", "status"])
        failures = CounterMetricFamily("inferq_failures", "Failed jobs, by error code.", labels=["model", "code"])
        tokens = CounterMetricFamily("inferq_tokens", "Tokens of jobs that succeeded.", labels=["model", "kind"])
        reused = CounterMetricFamily("inferq_reused_answers", "Jobs answered without the model.", labels=["model"])
        rate = SummaryMetricFamily("inferq_job_tokens_per_second", "Each job's own speed.", labels=["model"])
        first = HistogramMetricFamily("inferq_time_to_first_token_seconds", "Not for batch lines.", labels=["model"])
        for model, total in totals.items():
            for status in ("succeeded", "failed", "cancelled"):
                jobs.add_metric([model, status], total[status])
            for name in [name for name in total if name.startswith("error:")]:
                failures.add_metric([model, name.removeprefix("error:")], total[name])
            for name in Usage._fields:
                tokens.add_metric([model, name.removesuffix("_tokens")], total[name])
            reused.add_metric([model], total["reused"])
            rate.add_metric([model], int(total["rate_count"]), total["rate_sum"])
            bounds = counters.FIRST_TOKEN_BUCKETS_S
            counts = itertools.accumulate(total[f"first_token:{n}"] for n in range(len(bounds)))
            first.add_metric(
                [model], list(zip(map(floatToGoString, bounds), counts, strict=True)), total["first_token_sum"]
            )
        yield from (jobs, failures, tokens, reused, rate, first)
