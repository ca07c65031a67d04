"""Streams texts through pools of actors on Ray Data, one text a block."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray.data
from ray.exceptions import RayError
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put

from hoi_core.errors import last_line
from hoi_core.store import fingerprint
from hoi_pipelines.cluster.pools import Pool

log = logging.getLogger(__name__)
Worker = Callable[[str], list[str]]
TRIES = 3
CRASHED = f"its worker died {TRIES} times: the file crashes a decoder or exhausts memory"


def flow(texts: list[str], stages: Sequence[tuple[Callable[[], Worker], Pool]]) -> Iterator[str]:
    """What the last stage hands on, in any order; what a dead actor held is missing.

    Ray could wait for the actor to restart, but after a lost node there may never be room for it.
    """
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # it would print a stack trace for each lost block
    rows = ray.data.from_items([{"text": text} for text in texts], override_num_blocks=len(texts))
    rows.context.target_max_block_size = 1  # or all that one text leads to would go to one actor
    rows.context.max_errored_blocks = -1
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # max_restarts has no other way in yet
    for make_worker, pool in stages:
        rows = rows.flat_map(
            _Actor,
            fn_constructor_args=(make_worker,),
            # With more in flight, one actor would queue the few long clips while another stood idle.
            compute=ray.data.ActorPoolStrategy(size=pool.count, max_tasks_in_flight_per_actor=1),
            num_cpus=pool.share.cpus,
            num_gpus=pool.share.gpus,
            max_restarts=0,
        )
    try:
        for batch in rows.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
            yield from batch["text"].to_pylist()
    except RayError as error:  # such as an actor that was starting on the lost node
        log.warning("Ray ended the round early: %s", last_line(error))


class _Actor:
    def __init__(self, make_worker: Callable[[], Worker]) -> None:
        self.worker = make_worker()

    def __call__(self, row: dict[str, Any]) -> list[dict[str, str]]:
        return [{"text": text} for text in self.worker(row["text"])]


@contextmanager
def counted_try(*name: Any) -> Iterator[bool]:
    """Whether to try. A file that kills its actor comes again in the next round, so the count outlives both."""
    key = fingerprint(*name)
    if (tries := int(_internal_kv_get(key) or 0)) >= TRIES:
        yield False
        return
    _internal_kv_put(key, str(tries + 1))
    try:
        yield True
    finally:
        _internal_kv_del(key)
