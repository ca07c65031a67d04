"""`hoi prepare`: rows -> cut -> track -> encode -> manifest and report."""

import logging
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from upath import UPath

from hoi_core.dataset.manifest import Manifest
from hoi_core.dataset.shards import Dataset, encoding_of, stored_shards
from hoi_core.errors import MOST_REASONS_PRINTED, RunFailed
from hoi_core.preparation.cut import CutStage
from hoi_core.preparation.encode import LatentStage
from hoi_core.preparation.items import Item, rejoined
from hoi_core.preparation.ledger import Ledger
from hoi_core.preparation.selection import check_splits, select
from hoi_core.preparation.stage import Workspace
from hoi_core.preparation.track import TrackStage
from hoi_core.progress import progress
from hoi_core.recipe import STAGES, Recipe
from hoi_core.reports.dataset_page import write_dataset_page
from hoi_core.tables.rows import VideoRow
from hoi_pipelines.cluster.pools import plan_pools
from hoi_pipelines.cluster.session import ray_session

log = logging.getLogger(__name__)
LEDGER_SECONDS = 300
FEW_FAILURES, FAILED_SHARE = 5, 0.05
BYTES_A_PART = 5e6  # a low guess, to know how many actors a few long recordings can keep busy


def prepare(rows: list[VideoRow], recipe: Recipe, root: UPath, cache: UPath) -> Dataset:
    check_splits(rows)
    workspace = Workspace(recipe, encoding_of(recipe), root, cache)
    ledger = Ledger(workspace, rows)
    items = list(ledger.known.values())
    if new := [row for row in rows if row.id not in ledger.known]:
        log.info("%d clips, %d of them new or changed", len(rows), len(new))
        _work_through(new, workspace, ledger, items)

    manifest = select(items, workspace)
    _print_reasons(manifest)
    if refusal := _refusal(manifest):
        page = write_dataset_page(root, manifest, is_committed=False)
        raise RunFailed(f"{refusal}, so nothing was committed; {page} says why")
    dataset, page = Dataset.commit(root, manifest), write_dataset_page(root, manifest)
    tracked, encoded = sum(item.was_tracked for item in items), sum(item.was_encoded for item in items)
    summary = (manifest.pairs, len(manifest.clips), len(rows), tracked, encoded, page)
    log.info("%d pairs from %d of %d clips; this run tracked %d and encoded %d. The report is %s", *summary)
    return dataset


def _refusal(manifest: Manifest) -> str | None:
    inputs, failed = len(manifest.clips) + len(manifest.rejected), len(manifest.failures)
    if not manifest.clips:
        return f"none of the {inputs} clips can be used"
    if failed > max(FEW_FAILURES, FAILED_SHARE * inputs):
        return f"{failed} of {inputs} clips met an unexpected error, which points to the cluster or the store"
    return None


def _work_through(rows: list[VideoRow], workspace: Workspace, ledger: Ledger, finished: list[Item]) -> None:
    """Adds an item for each row to `finished`."""
    # Ray takes seconds to import, and many reruns need none.
    from hoi_pipelines.cluster.nodes import can_grow, live_nodes
    from hoi_pipelines.cluster.shared_paths import require_shared
    from hoi_pipelines.parcels import stream
    from hoi_pipelines.streaming import TRIES

    waiting, run, saved = {row.id: row for row in rows}, uuid.uuid4().hex, time.monotonic()
    with ray_session():
        models = [*workspace.recipe.tracking.models, *(base.model for base in workspace.recipe.bases(STAGES))]
        require_shared([workspace.root, workspace.cache], [url for row in rows for url in row.files], models)
        for round_ in range(1 + TRIES + workspace.recipe.cluster.restarts):
            if round_:
                log.warning("a worker was lost: another round for %d clips", len(waiting))
            sizes = [ledger.size_of(row) for row in waiting.values()]
            parts = len(waiting) + int(sum(sizes) / BYTES_A_PART)
            useful = {"cut": len(waiting), "track": parts, "encode": parts}
            pools = plan_pools(workspace.recipe, useful, live_nodes(), can_grow)
            stages = [(CutStage, pools["cut"]), (TrackStage, pools["track"]), (LatentStage, pools["encode"])]
            results = stream([Item(row=row) for row in waiting.values()], sizes, stages, workspace, run)
            for item in progress(_whole_rows(results), len(waiting), "preparing clips"):
                finished.append(item)
                del waiting[item.row.id]
                if time.monotonic() - saved > LEDGER_SECONDS:
                    ledger.save(finished)
                    saved = time.monotonic()
            ledger.save(finished)
            if not waiting:
                break
    if waiting:
        raise RunFailed(f"workers keep dying, and {len(waiting)} clips are not done (the others are kept for a rerun)")
    if lost := {part.shard for item in finished for part in item.open_parts} - stored_shards(workspace.root):
        raise RunFailed(f"{len(lost)} shards are not in {workspace.root}: every node must see the same store")


def _whole_rows(items: Iterable[Item]) -> Iterator[Item]:
    waiting = defaultdict(list)
    for item in items:
        waiting[item.row.id].append(item)
        if whole := rejoined(waiting[item.row.id]):
            del waiting[item.row.id]
            yield whole


def _print_reasons(manifest: Manifest) -> None:
    for rejection in manifest.rejected[:MOST_REASONS_PRINTED]:
        log.warning("left out %s: %s", rejection.id, rejection.reason)
    if len(manifest.rejected) > MOST_REASONS_PRINTED:
        kinds = Counter(rejection.kind for rejection in manifest.rejected).most_common()
        log.warning("left out in all: %s", ", ".join(f"{count} {kind}" for kind, count in kinds))
    accepted = {clip.id for clip in manifest.clips}
    for name, reason in [failure for failure in manifest.failures if failure[0] in accepted][:MOST_REASONS_PRINTED]:
        log.warning("left out part of %s: %s", name, reason)
