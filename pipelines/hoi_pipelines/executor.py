"""Runs a job's stages over its items: on Ray Data, or with HOI_EXECUTOR=local in this process. The retry policy:

- An item's own error fails that item, and the others go on.
- A retryable error, or a lost worker, sends the item into another round. After `TRIES` of either, it fails.
- A fatal error stops the job. So do workers that keep failing or dying while nothing gets done.
"""

import logging
import os
import pickle
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

from upath import UPath

from hoi_core.errors import InputError, RunFailed, TaskError, last_line
from hoi_core.recipe import Recipe
from hoi_core.stages import Counters, StageWorker, WorkItem
from hoi_pipelines.cluster.pools import Capacity, Pool
from hoi_pipelines.cluster.session import ray_session

log = logging.getLogger(__name__)
Item = TypeVar("Item", bound=WorkItem)
TRIES = 3
ERRORS_A_WORKER = 6  # retryable ones in a row in one stage; the back-off before the last is a minute
LONGEST_BACKOFF = 900  # seconds
LARGEST_BATCH, BATCHES_A_WORKER = 32, 16  # the latter at the least, so that all workers finish together
ITEMS_A_WAVE = 20_000  # the driver holds a block for each


class JobStage(NamedTuple):
    make_worker: Callable[[], StageWorker]  # called once in each actor
    pool: Pool


class Result(NamedTuple, Generic[Item]):
    item: Item
    error: TaskError | None = None


class Executor:
    """Runs the stages in this process, one item at a time. `RayExecutor` spreads them over a cluster."""

    def __init__(self, restarts: int) -> None:
        self._restarts, self.counters = restarts, Counters()

    def run(
        self,
        items: Iterable[Item],
        stages: Callable[[list[Item]], list[JobStage]],
        is_complete: Callable[[list[Item]], bool] = lambda results: True,
        count_stored: Callable[[], int] = lambda: 0,
        outages_fail_items: bool = False,
    ) -> Iterator[list[Result[Item]]]:
        """Yields, once for each name, what the last stage made of it. An item that failed comes with its error.

        `stages` is asked anew for each wave of items, since nodes come and go. `is_complete` tells whether all of a
        name's results are in. `count_stored` shows progress in a round that finished no name. An item whose error is
        still retryable in its last round fails the job once the others are done, unless `outages_fail_items`.
        """
        todo, failed_rounds, outages, rounds_in_vain = defaultdict(list), Counter[str](), [], 0
        for item in items:
            todo[item.name].append(item)
        while todo:
            before, results, retrying = (len(todo), count_stored()), defaultdict(list), set()
            for result in self._round(list(todo.values()), stages):
                if (name := result.item.name) not in todo:
                    continue
                if result.error and result.error.retryable:
                    if name not in retrying:
                        log.warning("%s: %s", name, result.error)
                        retrying.add(name)
                        failed_rounds[name] += 1
                    if failed_rounds[name] < TRIES:
                        continue
                    if not outages_fail_items:
                        outages.append(f"{name}: {result.error}")
                        del todo[name]
                        continue
                results[name].append(result)
                if is_complete([one.item for one in results[name]]):
                    del todo[name]
                    yield results.pop(name)
            if todo:
                rounds_in_vain = rounds_in_vain + 1 if (len(todo), count_stored()) == before else 0
                if rounds_in_vain > TRIES + self._restarts:
                    raise RunFailed(f"workers keep dying, and {len(todo)} items are not done (a rerun resumes them)")
                log.warning("a worker was lost or failed: another round for %d items", len(todo))
        if outages:
            raise RunFailed(f"{len(outages)} items met a failing store or machine (a rerun resumes them): {outages[0]}")

    def capacity(self) -> Capacity:
        import torch

        return Capacity([{"CPU": os.cpu_count() or 1, "GPU": torch.cuda.device_count()}], can_grow=lambda: False)

    def require_shared(self, folders: Iterable[UPath], files: Iterable[str], pretrained: Iterable[str]) -> None:
        """Refuses paths that some worker cannot see."""

    def _stream(self, batches: Iterable[bytes], stages: Sequence[JobStage]) -> Iterable[bytes]:
        """What the last stage hands on, in any order. What a dead worker held is missing."""
        for position, stage in enumerate(stages):
            batches = _Worker(stage.make_worker, position, self.counters).map(batches)
        return batches

    def _round(self, todo: list[list[Item]], stages: Callable[[list[Item]], list[JobStage]]) -> Iterator[Result[Item]]:
        for wave in _waves(todo):
            chosen, errors_in_a_row = stages(wave), Counter[int]()  # by the stage's position
            workers = max(stage.pool.count for stage in chosen)
            size = min(max(len(wave) // (BATCHES_A_WORKER * workers), 1), LARGEST_BATCH)
            for batch in self._stream(_batched(map(Result, wave), size), chosen):
                for item, error in pickle.loads(batch):
                    if error and error.kind == "fatal":
                        raise InputError(f"stopped at {item.name}: {error} (finished work is kept)")
                    for passed in range(error.position if error else len(chosen)):
                        errors_in_a_row[passed] = 0
                    if error and error.retryable:
                        errors_in_a_row[error.position] += 1
                        if errors_in_a_row[error.position] > ERRORS_A_WORKER * chosen[error.position].pool.count:
                            raise RunFailed(f"the workers keep failing (a rerun resumes): {error}")
                    yield Result(item, error)


class RayExecutor(Executor):
    """Runs each stage as a pool of Ray Data actors, all at once, with one batch a block."""

    def __init__(self, restarts: int) -> None:
        super().__init__(restarts)
        self.counters = _ActorCounters()

    def capacity(self) -> Capacity:
        from hoi_pipelines.cluster.nodes import live_capacity

        return live_capacity()

    def require_shared(self, folders: Iterable[UPath], files: Iterable[str], pretrained: Iterable[str]) -> None:
        from hoi_pipelines.cluster.shared_paths import require_shared

        require_shared(folders, files, pretrained)

    def _stream(self, batches: Iterable[bytes], stages: Sequence[JobStage]) -> Iterator[bytes]:
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # it would print a stack trace for each lost block
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # max_restarts has no other way in yet
        warnings.filterwarnings("ignore", "The minimum number of concurrent actors")  # one item may lead to many
        rows = [{"batch": batch} for batch in batches]
        data = ray.data.from_items(rows, override_num_blocks=len(rows))
        data.context.target_max_block_size = 1  # so each batch is handed on as soon as it is yielded, to any actor
        data.context.max_errored_blocks = -1
        for position, (make_worker, pool) in enumerate(stages):
            data = data.flat_map(
                _Worker,
                fn_constructor_args=(make_worker, position, self.counters),
                # With more in flight, one actor would queue the few long clips while another stood idle.
                compute=ray.data.ActorPoolStrategy(size=pool.count, max_tasks_in_flight_per_actor=1),
                num_cpus=pool.cpus,
                num_gpus=pool.gpus,
                max_restarts=0,  # after a lost node there may never be room for it; the next round plans anew
            )
        try:
            for block in data.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
                yield from block["batch"].to_pylist()
        except ray.exceptions.RayError as error:  # such as an actor that was starting on the lost node
            log.warning("Ray ended the round early: %s", last_line(error))


@contextmanager
def open_executor(recipe: Recipe) -> Iterator[Executor]:
    kind = os.environ.get("HOI_EXECUTOR") or "ray"
    if kind == "local":
        yield Executor(recipe.cluster.restarts)
    elif kind == "ray":
        with ray_session():
            yield RayExecutor(recipe.cluster.restarts)
    else:
        raise InputError(f"HOI_EXECUTOR must be ray or local, not {kind!r}")


class _Worker:
    """Runs one stage over batches, and turns its exceptions into results. Failed items pass through."""

    def __init__(self, make_worker: Callable[[], StageWorker], position: int, counters: Counters) -> None:
        self._stage, self._position, self._counters, self._errors_in_a_row = make_worker(), position, counters, 0

    def __call__(self, row: dict[str, bytes]) -> Iterator[dict[str, bytes]]:
        return ({"batch": batch} for batch in self.map([row["batch"]]))

    def map(self, batches: Iterable[bytes]) -> Iterator[bytes]:
        for batch in batches:
            yield from _batched((out for result in pickle.loads(batch) for out in self._attempt(result)), LARGEST_BATCH)

    def _attempt(self, given: Result[Any]) -> Iterator[Result[Any]]:
        if given.error:
            yield given
            return
        if self._errors_in_a_row:  # a broken GPU fails at once, so it would take most of the queue
            time.sleep(min(2**self._errors_in_a_row, LONGEST_BACKOFF))
        try:
            with self._counting_deaths(given.item):
                yield from map(Result, self._stage(given.item))
            self._errors_in_a_row = 0
        except Exception as error:
            failure = TaskError.of(error)
            failure.position = self._position
            self._errors_in_a_row += failure.retryable
            yield Result(given.item, failure)

    @contextmanager
    def _counting_deaths(self, item: WorkItem) -> Iterator[None]:
        """Fails an item that has killed its worker too often. A worker that dies never takes its count back."""
        key = (type(self._stage).__name__, item.name, item.attempt_key())
        tries = self._counters.add(key, 1)
        try:
            if tries > TRIES:
                raise TaskError(
                    "failed", f"its worker died {TRIES} times: the file crashes a decoder or exhausts memory"
                )
            yield
        except Exception:
            self._counters.add(key, -1)
            raise
        self._counters.add(key, -1)


class _ActorCounters(Counters):
    """Counters in an actor on the driver's node, which outlives any worker's."""

    def __init__(self) -> None:
        import ray

        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._actor = ray.remote(num_cpus=0, label_selector=here)(Counters).remote()

    def add(self, key: Hashable, amount: float) -> float:
        import ray

        return float(ray.get(self._actor.add.remote(key, amount)))


def _waves(todo: list[list[Item]]) -> Iterator[list[Item]]:
    wave: list[Item] = []
    for items in todo:
        if len(wave) >= ITEMS_A_WAVE:
            yield wave
            wave = []
        wave += items
    yield wave


def _batched(results: Iterable[Result[Any]], largest: int) -> Iterator[bytes]:
    """Packs results into batches that weigh about 1. A chunk weighs 1, so it never waits for the next."""
    batch, weight = [], 0.0
    for result in results:
        batch.append(result)
        weight += result.item.weight
        if weight >= 1 or len(batch) == largest:
            yield pickle.dumps(batch)
            batch, weight = [], 0.0
    if batch:
        yield pickle.dumps(batch)
