"""The service's Prometheus metrics. Counters start at 0 with the process."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from hoi_core.service.jobs import Status

SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000)


class ServiceMetrics:
    def __init__(self) -> None:
        own = self.registry = CollectorRegistry()
        self.finished = Counter("hoi_jobs_finished", "Jobs that ended", ["kind", "status"], registry=own)
        self.refused = Counter("hoi_jobs_refused", "Jobs that met a full queue", registry=own)
        self.retries = Counter("hoi_task_retries", "Tasks that lost their worker or store", ["task"], registry=own)
        self.task_seconds = Histogram("hoi_task_seconds", "Time with a worker", ["task"], buckets=SECONDS, registry=own)
        self.gpu_seconds = Counter("hoi_gpu_seconds", "The DiTs' time on finished results", registry=own)

    def watch_jobs(self, count: Callable[[str], int]) -> None:
        jobs = Gauge("hoi_jobs", "Jobs that have not expired", ["status"], registry=self.registry)
        for status in set(get_args(Status)) - {"expired"}:
            jobs.labels(status).set_function(partial(count, status))

    def watch_queues(self, pools: Iterable[str], count: Callable[[str], int]) -> None:
        waiting = Gauge("hoi_tasks_waiting", "Tasks that wait for a worker", ["task"], registry=self.registry)
        for pool in pools:
            waiting.labels(pool).set_function(partial(count, pool))
