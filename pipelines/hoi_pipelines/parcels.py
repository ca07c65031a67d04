"""Carries `prepare`'s items through its stages in parcels, so that tiny clips share Ray's overhead."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from hoi_core.errors import InputError, RunFailed, is_systemic
from hoi_core.preparation.items import Item, Problem
from hoi_core.preparation.stage import ClipStage, Workspace
from hoi_pipelines.cluster.pools import Pool
from hoi_pipelines.streaming import CRASHED, counted_try, flow

PARCEL_ITEMS, PARCEL_BYTES, PARCEL_FRAMES = 32, 1 << 20, 400
PARCELS_AN_ACTOR = 16  # at the least, so that all finish together


def stream(
    items: list[Item], sizes: list[int], stages: list[tuple[type[ClipStage], Pool]], workspace: Workspace, run: str
) -> Iterator[Item]:
    """What the last stage hands on, in any order; a dead actor's parcel is missing. `sizes` are the items' bytes."""
    most = min(max(len(items) // (PARCELS_AN_ACTOR * max(pool.count for _, pool in stages)), 1), PARCEL_ITEMS)
    actors = [(partial(_Actor, stage, workspace, pool.share.device, run), pool) for stage, pool in stages]
    for parcel in flow(list(_parcels(zip(items, sizes, strict=True), PARCEL_BYTES, most)), actors):
        yield from _unpacked(json.loads(parcel))


def _unpacked(content: dict[str, Any]) -> list[Item]:
    if "fatal" in content:
        kind = InputError if content["is_input"] else RunFailed
        raise kind(f"stopped at clip {content['fatal']} (finished clips are kept for a rerun)")
    return [Item.model_validate(item) for item in content["items"]]


class _Actor:
    def __init__(self, stage: type[ClipStage], workspace: Workspace, device: str, run: str) -> None:
        self.stage, self.run = stage(workspace, device), run

    def __call__(self, parcel: str) -> list[str]:
        content, results = json.loads(parcel), []
        if "fatal" in content:
            return [parcel]
        for item in _unpacked(content):
            try:
                results += self._survive(item)
            except Exception as error:
                if not is_systemic(error):
                    raise
                return [json.dumps({"fatal": f"{item.row.id}: {error}", "is_input": isinstance(error, InputError)})]
        frames = (sum(len(part.frames) for part in item.open_parts) for item in results)
        return list(_parcels(zip(results, frames, strict=True), PARCEL_FRAMES, PARCEL_ITEMS))

    def _survive(self, item: Item) -> list[Item]:
        first = [part.first for part in item.parts[:1]]
        with counted_try(self.run, type(self.stage).__name__, item.row.id, first) as may_try:
            if may_try:
                return self.stage(item)
        item.fail(Problem(kind="failed", reason=CRASHED))
        return item.apart()


def _parcels(weighed: Iterable[tuple[Item, int]], most_weight: int, most_items: int) -> Iterator[str]:
    parcels: list[list[Item]] = [[]]
    load = 0
    for item, weight in weighed:
        if parcels[-1] and (load + weight > most_weight or len(parcels[-1]) == most_items):
            parcels.append([])
            load = 0
        parcels[-1].append(item)
        load += weight
    return (json.dumps({"items": [item.model_dump() for item in items]}) for items in parcels)
