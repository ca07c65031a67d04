"""The one writer of job state. Each change is stored before it is shown, so that a restart can take over."""

import asyncio
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from hoi_core.errors import InputError, is_systemic, reason_of
from hoi_core.listing import files_under, remove_folder
from hoi_core.service.admission import admit, for_clients
from hoi_core.service.jobs import JobFiles, JobRequest, StoredJob, Verdict, made_at
from hoi_core.service.metrics import ServiceMetrics
from hoi_core.service.scheduler import Scheduler, Workers
from hoi_core.service.settings import Settings
from hoi_core.store import fingerprint, remove_file

log = logging.getLogger(__name__)
SWEEP_SECONDS, STORE_PAUSE = 60, 5


class QueueFull(Exception):
    pass


class Conflict(InputError):
    pass


class JobManager:
    def __init__(self, settings: Settings, workers: Workers) -> None:
        self.settings, self.metrics, self._files = settings, ServiceMetrics(), JobFiles(settings.store)
        self._scheduler, self._writing = Scheduler(workers, self.metrics), asyncio.Lock()
        self.jobs = {job.id: job for job in self._files.load()}
        self._running: dict[str, asyncio.Task[None]] = {}
        self.metrics.watch_jobs(lambda status: sum(job.status == status for job in self.jobs.values()))

    async def run(self) -> None:
        """Takes up the unfinished jobs, and lets results expire, until it is cancelled."""
        try:
            for job in self.jobs.values():
                self._start(job)
            while True:
                try:
                    await self._sweep()
                except Exception as error:
                    log.warning("expired results were not removed: %s", reason_of(error))
                await asyncio.sleep(min(SWEEP_SECONDS, 3600 * self.settings.keep_hours / 4))
        finally:
            for task in self._running.values():
                task.cancel()

    async def find(self, job_id: str) -> StoredJob | None:
        return self.jobs.get(job_id) or await asyncio.to_thread(self._files.expired, job_id)

    async def submit(self, request: JobRequest, key: str | None) -> tuple[StoredJob, bool]:
        """Accepts a request. Returns the job, and whether it is new."""
        idempotency = None if key is None else fingerprint(key)
        if earlier := self._earlier_or_room(request, idempotency):
            return earlier, False
        job = await asyncio.to_thread(admit, request, self.settings)
        job.idempotency = idempotency

        async def accept() -> tuple[StoredJob, bool]:
            async with self._writing:
                if earlier := self._earlier_or_room(request, idempotency):
                    return earlier, False
                await asyncio.to_thread(self._files.save, job)
                self.jobs[job.id] = job
                self._start(job)
                return job, True

        return await asyncio.shield(accept())  # a client that hangs up must not leave a stored job that nobody runs

    async def cancel(self, job: StoredJob) -> None:
        await self._change(job, lambda: self._ending("cancelled") if job.is_open else {})
        if job.status != "cancelled":
            raise Conflict(f"the job is {job.status} already")
        if task := self._running.get(job.id):
            task.cancel()

    async def judge(self, job: StoredJob, verdict: Verdict) -> None:
        if job.status != "done":
            raise Conflict(f"the job is {job.status}, so it has no result to judge")
        await self._change(job, lambda: {"verdict": verdict})

    def _earlier_or_room(self, request: JobRequest, idempotency: str | None) -> StoredJob | None:
        if idempotency and (job := next((job for job in self.jobs.values() if job.idempotency == idempotency), None)):
            if job.request != request:
                raise Conflict(f"that idempotency key belongs to {job.id}, whose request was another")
            return job
        if job := self._same_source(request):
            return job
        if sum(job.is_open for job in self.jobs.values()) >= self.settings.max_jobs:
            self.metrics.refused.inc()
            raise QueueFull(f"{self.settings.max_jobs} jobs are unfinished, which is the limit")
        return None

    def _same_source(self, request: JobRequest) -> StoredJob | None:
        """Finds an upload's earlier `source` job, which serves every product. A URL's content may change."""
        if request.kind != "source" or not made_at(request.video, "file"):
            return None
        wanted = (request.kind, request.video, request.start, request.end)
        for job in self.jobs.values():
            asked = job.request
            if (job.is_open or job.status == "done") and (asked.kind, asked.video, asked.start, asked.end) == wanted:
                return job
        return None

    def _start(self, job: StoredJob) -> None:
        if job.is_open and job.id not in self._running:
            self._running[job.id] = asyncio.create_task(self._run_job(job))
            self._running[job.id].add_done_callback(lambda _: self._running.pop(job.id))

    async def _run_job(self, job: StoredJob) -> None:
        try:
            plan, outcome = await self._scheduler.run(job)
            ending: dict[str, Any] = {"progress": 1, "renderer": plan.spec.renderer, "model_digest": plan.spec.model}
            ending["warnings"] = [for_clients(line, self.settings) for line in plan.warnings]
            if outcome:
                ending |= {"frames": outcome.frames, "gpu_seconds": outcome.gpu_seconds, "scores": outcome.scores}
                ending["flags"] = outcome.scores.flags if outcome.scores else []
                self.metrics.gpu_seconds.inc(outcome.gpu_seconds)
            ending |= self._ending("done")
        except Exception as error:
            ending = self._ending("failed") | {"reason": for_clients(reason_of(error), self.settings)}
        while job.is_open:
            try:
                await self._change(job, lambda: ending if job.is_open else {})
            except Exception as error:
                if not is_systemic(error):
                    raise
                log.warning("%s has ended, and the store does not take that yet: %s", job.id, reason_of(error))
                await asyncio.sleep(STORE_PAUSE)

    def _ending(self, status: str) -> dict[str, Any]:
        now = datetime.now(UTC)
        return {"status": status, "finished_at": now, "expires_at": now + timedelta(hours=self.settings.keep_hours)}

    async def _change(self, job: StoredJob, changes: Callable[[], dict[str, Any]]) -> None:
        """Stores and applies the fields that `changes` returns. It is called when no other write is under way."""

        async def write() -> None:
            async with self._writing:
                if fields := changes():
                    await asyncio.to_thread(self._files.save, job.model_copy(update=fields))
                    if job.is_open:
                        self.metrics.finished.labels(job.request.kind, fields["status"]).inc()
                    for name, value in fields.items():
                        setattr(job, name, value)

        await asyncio.shield(write())

    async def _sweep(self) -> None:
        for job in [job for job in self.jobs.values() if job.expires_at and job.expires_at <= datetime.now(UTC)]:
            await self._change(job, lambda: {"status": "expired"})
            del self.jobs[job.id]
        await asyncio.to_thread(self._remove_unneeded)

    def _remove_unneeded(self) -> None:
        """Deletes the files that a job's state shows to be obsolete. Those of a job that is unknown here stay."""
        store, oldest = self.settings.store, time.time() - 3600 * self.settings.keep_hours
        work, results, uploads = (files_under(store / folder) for folder in ("work", "results", "files"))
        jobs = dict(self.jobs)

        def status_of(job_id: str) -> str | None:
            job = jobs.get(job_id) or self._files.expired(job_id)
            return job.status if job else None

        for name in {path.split("/")[0] for path in work}:
            if status_of(name) not in (None, "queued", "running"):
                remove_folder(self.settings.work(name))
        for name in results:
            if status_of(name.split(".")[0]) in ("cancelled", "expired"):
                remove_file(store / "results" / name)
        used = {url for job in jobs.values() for url in (*job.video.files, *job.product.files, job.keyframe)}
        for name in uploads:
            if (made := made_at(name, "file")) and made < oldest and str(self.settings.upload(name)) not in used:
                remove_file(self.settings.upload(name))
