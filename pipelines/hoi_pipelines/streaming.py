"""Streams items through stages on Ray Data. A Ray row is a parcel of items, so tiny clips share its overhead."""

import json
import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import ray.data
from ray.exceptions import RayError
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put

from hoi_core.errors import InputError, RunFailed
from hoi_core.preparation.items import Item, Problem
from hoi_core.preparation.stage import Stage, Workspace
from hoi_pipelines.pools import Pool

log = logging.getLogger(__name__)
PARCEL_ITEMS, PARCEL_BYTES, PARCEL_FRAMES = 32, 1 << 20, 400
PARCELS_AN_ACTOR = 16  # at the least, so that all finish together
TRIES = 3
CRASHED = Problem(kind="failed", reason=f"its worker died {TRIES} times: the file crashes a decoder or exhausts memory")


def stream(
    items: list[Item], sizes: list[int], stages: list[tuple[type[Stage], Pool]], workspace: Workspace, run: str
) -> Iterator[Item]:
    """What the last stage hands on, in any order; a dead actor's parcel is missing. `sizes` are the items' bytes.

    Ray could wait for the actor to restart, but after a lost node there may never be room for it.
    """
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # it would print a stack trace for each lost parcel
    most = min(max(len(items) // (PARCELS_AN_ACTOR * max(pool.count for _, pool in stages)), 1), PARCEL_ITEMS)
    parcels = list(_parcels(zip(items, sizes, strict=True), PARCEL_BYTES, most))
    flow = ray.data.from_items(parcels, override_num_blocks=len(parcels))
    flow.context.target_max_block_size = 1  # a block a parcel, or all parts of a recording would go to one actor
    flow.context.max_errored_blocks = -1
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # max_restarts has no other way in yet
    for stage, pool in stages:
        flow = flow.flat_map(
            _Actor,
            fn_constructor_args=(stage, workspace, pool.share.device, run),
            # With more in flight, one actor would queue the few long clips while another stood idle.
            compute=ray.data.ActorPoolStrategy(size=pool.count, max_tasks_in_flight_per_actor=1),
            num_cpus=pool.share.cpus,
            num_gpus=pool.share.gpus,
            max_restarts=0,
        )
    try:
        for batch in flow.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
            for parcel in batch["parcel"].to_pylist():
                yield from _unpacked(json.loads(parcel))
    except RayError as error:  # such as an actor that was starting on the lost node
        log.warning("Ray ended the round early: %s", str(error).strip().splitlines()[-1].strip())


def _unpacked(content: dict[str, Any]) -> list[Item]:
    if "fatal" in content:
        kind = InputError if content["is_input"] else RunFailed
        raise kind(f"stopped at clip {content['fatal']} (finished clips are kept for a rerun)")
    return [Item.model_validate(item) for item in content["items"]]


class _Actor:
    def __init__(self, stage: type[Stage], workspace: Workspace, device: str, run: str) -> None:
        self.stage, self.run = stage(workspace, device), run

    def __call__(self, row: dict[str, Any]) -> list[dict[str, str]]:
        content, results = json.loads(row["parcel"]), []
        if "fatal" in content:
            return [row]
        for item in _unpacked(content):
            try:
                results += self._survive(item)
            except self.stage.no_fault_of_the_clip as error:
                fatal = {"fatal": f"{item.row.id}: {error}", "is_input": isinstance(error, InputError)}
                return [{"parcel": json.dumps(fatal)}]
        frames = (sum(len(part.frames) for part in item.open_parts) for item in results)
        return list(_parcels(zip(results, frames, strict=True), PARCEL_FRAMES, PARCEL_ITEMS))

    def _survive(self, item: Item) -> list[Item]:
        """A file that kills its actor comes again in the next round, so tries are counted where they outlive both."""
        key = json.dumps([self.run, type(self.stage).__name__, item.row.id, [part.first for part in item.parts[:1]]])
        tries = int(_internal_kv_get(key) or 0)
        if tries >= TRIES:
            item.fail(CRASHED)
            return item.apart()
        _internal_kv_put(key, str(tries + 1))
        try:
            return self.stage(item)
        finally:
            _internal_kv_del(key)


def _parcels(weighed: Iterable[tuple[Item, int]], most_weight: int, most_items: int) -> Iterator[dict[str, str]]:
    parcels: list[list[Item]] = [[]]
    load = 0
    for item, weight in weighed:
        if parcels[-1] and (load + weight > most_weight or len(parcels[-1]) == most_items):
            parcels.append([])
            load = 0
        parcels[-1].append(item)
        load += weight
    return ({"parcel": json.dumps({"items": [item.model_dump() for item in items]})} for items in parcels)
