"""Takes one job through the workers, a task at a time."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from hoi_core.errors import RunFailed
from hoi_core.render.chunks import Outcome
from hoi_core.render.order import Order
from hoi_core.render.steps import Step
from hoi_core.service.gate import Gate
from hoi_core.service.jobs import StoredJob
from hoi_core.service.meters import Meters
from hoi_core.service.work import Todo, Trouble

log = logging.getLogger(__name__)
Call = Callable[..., Awaitable[Any]]
MOST_DEATHS = 4  # more, and it is the task that kills them
MOST_TRIES, LONGEST_PAUSE = 15, 60  # some ten minutes of a store being down


class WorkerLost(Exception):
    pass


@dataclass(frozen=True)
class Workers:
    """The methods of `work.py`'s classes, wherever those live, and how many calls each pool takes at once."""

    prepare: Call
    render: Call
    encode: Call
    finish: Call
    preparing_slots: int
    rendering_slots: int
    encoding_slots: int


class Runner:
    def __init__(self, workers: Workers, meters: Meters) -> None:
        self._workers, self._meters = workers, meters
        # Tracking is not cut into tasks, so one of its slots is always kept for short videos.
        preparing, encoding = Gate(workers.preparing_slots, kept_for_previews=1), Gate(workers.encoding_slots)
        self._gates = {"prepare": preparing, "render": Gate(workers.rendering_slots), "encode": encoding}
        meters.watch_queues(self._gates)
        self._gates["finish"] = encoding
        self._tracking: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self, job: StoredJob) -> tuple[Order, Outcome | None]:
        # Jobs on one video wait for each other here, so that it is tracked once.
        async with self._tracking.setdefault(job.video.model_dump_json(), asyncio.Lock()):
            todo: Todo = await self._call("prepare", job, job)
        left = sum(len(steps) + len(chunks) for steps, chunks in todo.pieces)
        # One job never fills a queue, however many shots and chunks it has.
        own = {task: asyncio.Semaphore(self._gates[task].slots) for task in ("render", "encode")}

        async def do(task: str, part: Step | range) -> None:
            nonlocal left
            async with own[task]:
                await self._call(task, job, todo.order, part)
            left -= 1
            job.progress = (todo.tasks - left) / (todo.tasks + 1)

        async def do_piece(steps: list[Step], chunks: list[range]) -> None:
            for step in steps:
                while chunks and chunks[0].stop <= step.made.start:
                    group.create_task(do("encode", chunks.pop(0)))
                await do("render", step)
            for chunk in chunks:
                group.create_task(do("encode", chunk))

        try:
            async with asyncio.TaskGroup() as group:
                for steps, chunks in todo.pieces:
                    group.create_task(do_piece(steps, list(chunks)))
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
                        answer = await getattr(self._workers, task)(*arguments)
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
