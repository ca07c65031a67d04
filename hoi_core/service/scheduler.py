"""Walks each job's render plan: a task goes to a worker when the tasks that it needs are done."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from hoi_core.errors import RunFailed, TaskError
from hoi_core.render.chunks import Outcome
from hoi_core.render.tasks import ChunkTask, Task
from hoi_core.service.jobs import StoredJob
from hoi_core.service.metrics import ServiceMetrics
from hoi_core.service.workers import JobPlan

log = logging.getLogger(__name__)
Call = Callable[..., Awaitable[Any]]
MOST_DEATHS = 4  # more, and it is the task that kills them
MOST_TRIES, LONGEST_PAUSE = 15, 60  # some ten minutes of a store being down


class WorkerLost(Exception):
    """A replica died during a call."""


class PrioritySemaphore:
    """Limits the calls to a pool of workers. Previews go first, and the rest in order of arrival."""

    def __init__(self, slots: int, kept_for_previews: int = 0) -> None:
        self.most_slots, self._slots, self._kept, self._busy = slots, slots, kept_for_previews, 0
        self._queues: dict[bool, deque[asyncio.Future[None]]] = {True: deque(), False: deque()}

    @property
    def waiting(self) -> int:
        return sum(not turn.done() for queue in self._queues.values() for turn in queue)

    def resize(self, slots: int) -> None:
        """Sets the slots to those of the workers that are up. A call that queued in Serve could not be overtaken."""
        self._slots = slots
        self._admit()

    @asynccontextmanager
    async def slot(self, is_preview: bool) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._queues[is_preview].append(turn)
        self._admit()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._busy -= 1
                self._admit()

    def _admit(self) -> None:
        for is_preview, queue in self._queues.items():
            while queue and self._busy < self._slots - (0 if is_preview else self._kept):
                if not (turn := queue.popleft()).cancelled():
                    self._busy += 1
                    turn.set_result(None)


@dataclass(frozen=True)
class Workers:
    """The methods of `workers.py`'s classes, wherever those live, and each pool's slots."""

    prepare: Call
    render: Call
    encode: Call
    finish: Call
    slots: dict[str, PrioritySemaphore]  # prepare, render and encode


class Scheduler:
    def __init__(self, workers: Workers, metrics: ServiceMetrics) -> None:
        self._workers, self._metrics = workers, metrics
        self._slots = workers.slots | {"finish": workers.slots["encode"]}
        metrics.watch_queues(workers.slots, lambda pool: workers.slots[pool].waiting)
        self._tracking: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self, job: StoredJob) -> tuple[JobPlan, Outcome | None]:
        # Jobs on one video wait for each other here, so that it is tracked once.
        async with self._tracking.setdefault(job.video.model_dump_json(), asyncio.Lock()):
            plan: JobPlan = await self._call("prepare", job, job)
        done, running = plan.total - len(plan.pending), dict[str, asyncio.Task[None]]()
        # One job never fills a queue, however many shots and chunks it has.
        own = {pool: asyncio.Semaphore(self._slots[pool].most_slots) for pool in ("render", "encode")}

        async def run_task(task: Task) -> None:
            nonlocal done
            for name in running.keys() & task.needs:  # the others are stored already
                await running[name]
            pool = "encode" if isinstance(task, ChunkTask) else "render"
            async with own[pool]:
                await self._call(pool, job, plan.spec, task)
            done += 1
            job.progress = done / (plan.total + 1)

        try:
            async with asyncio.TaskGroup() as group:
                for task in plan.pending:
                    running[task.name] = group.create_task(run_task(task))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return plan, await self._call("finish", job, job, plan.spec)

    async def _call(self, task: str, job: StoredJob, *arguments: Any) -> Any:
        """Calls a worker once it has a free slot, and retries with back-off."""
        is_preview, deaths = job.is_short or (job.request.kind == "keyframe" and task != "prepare"), 0
        for tries in range(MOST_TRIES):
            async with self._slots[task].slot(is_preview):
                job.status = "running" if job.is_open else job.status
                try:
                    with self._metrics.task_seconds.labels(task).time():
                        answer = await _uncancellable(getattr(self._workers, task)(*arguments))
                except WorkerLost:
                    deaths += 1
                    kind = "retryable" if deaths < MOST_DEATHS else "failed"
                    answer = TaskError(kind, f"its worker died {deaths} times during {task}")
            if not isinstance(answer, TaskError):
                return answer
            if not answer.retryable:
                break
            log.warning("%s will be tried again: %s", job.id, answer.reason)
            self._metrics.retries.labels(task).inc()
            await asyncio.sleep(min(2**tries, LONGEST_PAUSE))
        raise RunFailed(answer.reason)


async def _uncancellable(call: Awaitable[Any]) -> Any:
    """Awaits a call even if the job is cancelled, since a worker's thread cannot be, and keeps its slot."""
    running = asyncio.ensure_future(call)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise
