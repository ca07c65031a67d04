"""Takes one job through the workers, a task at a time."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from hoi_core.errors import RunFailed
from hoi_core.render.chunks import Outcome
from hoi_core.render.plan import RenderSpec, in_order
from hoi_core.render.steps import WindowTask
from hoi_core.service.jobs import StoredJob
from hoi_core.service.metrics import ServiceMetrics
from hoi_core.service.semaphore import PrioritySemaphore
from hoi_core.service.workers import Todo, Trouble

log = logging.getLogger(__name__)
Call = Callable[..., Awaitable[Any]]
MOST_DEATHS = 4  # more, and it is the task that kills them
MOST_TRIES, LONGEST_PAUSE = 15, 60  # some ten minutes of a store being down


class WorkerLost(Exception):
    pass


@dataclass(frozen=True)
class Workers:
    """The methods of `work.py`'s classes, wherever those live, and the queue before each pool."""

    prepare: Call
    render: Call
    encode: Call
    finish: Call
    gates: dict[str, PrioritySemaphore]  # prepare, render and encode


class Scheduler:
    def __init__(self, workers: Workers, meters: ServiceMetrics) -> None:
        self._workers, self._meters = workers, meters
        self._gates = workers.gates | {"finish": workers.gates["encode"]}
        meters.watch_queues(workers.gates)
        self._tracking: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self, job: StoredJob) -> tuple[RenderSpec, Outcome | None]:
        # Jobs on one video wait for each other here, so that it is tracked once.
        async with self._tracking.setdefault(job.video.model_dump_json(), asyncio.Lock()):
            todo: Todo = await self._call("prepare", job, job)
        left = sum(len(steps) + len(chunks) for steps, chunks in todo.segments)
        # One job never fills a queue, however many shots and chunks it has.
        own = {task: asyncio.Semaphore(self._gates[task].most_slots) for task in ("render", "encode")}

        async def do(task: str, part: WindowTask | range) -> None:
            nonlocal left
            async with own[task]:
                await self._call(task, job, todo.order, part)
            left -= 1
            job.progress = (todo.tasks - left) / (todo.tasks + 1)

        async def do_piece(steps: list[WindowTask], chunks: list[range]) -> None:
            for part in in_order(steps, chunks):
                if isinstance(part, range):
                    group.create_task(do("encode", part))
                else:
                    await do("render", part)

        try:
            async with asyncio.TaskGroup() as group:
                for steps, chunks in todo.segments:
                    group.create_task(do_piece(steps, chunks))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return todo.order, await self._call("finish", job, job, todo.order)

    async def _call(self, task: str, job: StoredJob, *arguments: Any) -> Any:
        is_preview, deaths = job.is_short or (job.request.kind == "keyframe" and task != "prepare"), 0
        for tries in range(MOST_TRIES):
            async with self._gates[task].slot(is_preview):
                job.status = "running" if job.is_open else job.status
                try:
                    with self._meters.task_seconds.labels(task).time():
                        answer = await _to_its_end(getattr(self._workers, task)(*arguments))
                except WorkerLost:
                    deaths += 1
                    answer = Trouble(f"its worker died {deaths} times during {task}", deaths < MOST_DEATHS)
            if not isinstance(answer, Trouble):
                return answer
            if not answer.may_pass:
                break
            log.warning("%s will be tried again: %s", job.id, answer.reason)
            self._meters.retries.labels(task).inc()
            await asyncio.sleep(min(2**tries, LONGEST_PAUSE))
        raise RunFailed(answer.reason)


async def _to_its_end(call: Awaitable[Any]) -> Any:
    """A worker's thread cannot be cancelled, so a cancelled job keeps its slot until the worker is free."""
    running = asyncio.ensure_future(call)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise
