"""`hoi prepare` on Ray Data: table -> track -> encode -> manifest."""

import logging
from collections.abc import Callable
from typing import Any

import ray.data
import torch
from pydantic import TypeAdapter
from upath import UPath

from hoi_core.errors import InputError, ModelError, RunFailed
from hoi_core.media.tables import VideoRow
from hoi_core.preparation import Item, Preparation, assign_splits
from hoi_core.progress import progress
from hoi_core.recipe import Recipe
from hoi_core.training.dataset import Clip, Dataset, Manifest, Rejection, encoding_of
from hoi_pipelines.resources import can_grow, require, slots
from hoi_pipelines.runtime import ray_session

log = logging.getLogger(__name__)
ITEM = TypeAdapter(Item)
# A broken GPU or store fails fast, so it would take most of the queue and leave a dataset that looks finished.
NO_FAULT_OF_THE_CLIP = (ModelError, OSError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError)


def prepare(rows: list[VideoRow], recipe: Recipe, root: UPath, cache: UPath | None = None) -> Dataset:
    preparation = Preparation(recipe, encoding_of(recipe), root, cache or root / "cache")
    items = [Item(row) for row in rows]
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    with ray_session():
        # One step after the other, so that each has every GPU: their costs differ too much to share them evenly.
        items = _map(preparation, Preparation.track, items, "tracking clips")
        items = _map(preparation, Preparation.encode, items, "encoding clips")

    accepted = [item for item in items if not item.error]
    rejected = [Rejection(id=item.row.id, reason=item.error) for item in items if item.error]
    if not accepted:
        raise InputError(f"none of the {len(rows)} clips can be used; {rejected[0].id}: {rejected[0].reason}")
    clips = [
        Clip(id=item.row.id, video=item.row.video, split=split, shard=item.shard, buckets=item.buckets or [])
        for item, split in zip(accepted, assign_splits(accepted, recipe.pairs.validation_share), strict=True)
    ]
    for rejection in rejected:
        log.warning("left out %s: %s", rejection.id, rejection.reason)
    pairs, encoded = sum(len(clip.buckets) for clip in clips), sum(item.was_encoded for item in accepted)
    log.info("%d pairs from %d of %d clips, %d of them newly encoded", pairs, len(clips), len(rows), encoded)
    manifest = Manifest(
        recipe=recipe.model_dump(mode="json"), encoding=preparation.encoding, clips=clips, rejected=rejected
    )
    return Dataset.commit(root, manifest)


class _Step:
    """An actor that keeps its models loaded. A clip's failure travels with the clip and costs no other."""

    def __init__(self, preparation: Preparation, step: Callable[[Preparation, Item], None]) -> None:
        self.preparation, self.step = preparation, step

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        item = ITEM.validate_json(row["item"])
        try:
            if not item.error:
                self.step(self.preparation, item)
        except NO_FAULT_OF_THE_CLIP as error:
            return {"item": "", "fatal": f"{item.row.id}: {error}", "is_input": isinstance(error, InputError)}
        except InputError as error:
            item.error = str(error)
        except Exception as error:
            item.error = f"{type(error).__name__}: {error}"
        return {"item": ITEM.dump_json(item).decode(), "fatal": "", "is_input": False}


def _item(row: dict[str, Any]) -> Item:
    if row["fatal"]:
        kind = InputError if row["is_input"] else RunFailed
        raise kind(f"stopped at clip {row['fatal']} (finished clips are kept for a rerun)")
    return ITEM.validate_json(row["item"])


def _map(
    preparation: Preparation, step: Callable[[Preparation, Item], None], items: list[Item], label: str
) -> list[Item]:
    cluster = preparation.recipe.cluster
    each = {"CPU": 1, "GPU": 1} if cluster.gpu else {"CPU": 1}
    require(1, each)
    actors = min(max(slots(each), 1), len(items))
    most = cluster.workers if actors < cluster.workers <= len(items) and can_grow() else actors
    rows = [{"item": ITEM.dump_json(item).decode()} for item in items]
    results = ray.data.from_items(rows, override_num_blocks=min(len(items), 16 * most)).map(
        _Step,
        fn_constructor_args=(preparation, step),
        # With more in flight, one actor would queue the few long clips while another stood idle.
        compute=ray.data.ActorPoolStrategy(min_size=actors, max_size=most, max_tasks_in_flight_per_actor=1),
        num_cpus=each["CPU"],
        num_gpus=each.get("GPU", 0),
    )
    done = map(_item, progress(results.iter_rows(), len(items), label))
    return sorted(done, key=lambda item: item.row.id)
