"""`hoi prepare`: rows -> cut -> track -> encode -> manifest and report."""

import logging
import time
from collections import Counter
from dataclasses import replace
from functools import partial

from upath import UPath

from hoi_core.dataset.encoding import encoding_of, reusable_encodings
from hoi_core.dataset.manifest import Manifest, write_sources
from hoi_core.dataset.shards import Dataset, stored_shards
from hoi_core.errors import MOST_REASONS_PRINTED, RunFailed
from hoi_core.preparation.items import Item, Workspace, has_all_parts, rejoined
from hoi_core.preparation.ledger import Ledger
from hoi_core.preparation.missing import refusal_over_missing
from hoi_core.preparation.selection import check_splits, select
from hoi_core.preparation.stages import CutStage, LatentStage
from hoi_core.preparation.tracks import TrackStage
from hoi_core.progress import progress
from hoi_core.recipe import Recipe
from hoi_core.reports.dataset_page import write_dataset_page
from hoi_core.reports.ownership import has_own_page
from hoi_core.tables.rows import VideoRow
from hoi_pipelines.cluster.pools import preparation_pools
from hoi_pipelines.executor import JobStage, open_executor

log = logging.getLogger(__name__)
LEDGER_SECONDS = 300
FEW_FAILURES, FAILED_SHARE = 5, 0.05
BYTES_A_PART = 5e6  # a low guess, to know how many actors a few long recordings can keep busy


def prepare(rows: list[VideoRow], recipe: Recipe, root: UPath, cache: UPath, source: UPath | None = None) -> Dataset:
    """Commits a version of the dataset with these rows. `source` is the table, folder or glob that they came from."""
    check_splits(rows)
    for name in ("report.html", "failed.html"):
        has_own_page(root / name, "dataset")
    workspace = Workspace(recipe, encoding_of(recipe), root, cache)
    ledger = Ledger(workspace, rows)
    items = list(ledger.known.values())
    if new := [row for row in rows if row.id not in ledger.known]:
        log.info("%d clips, %d of them new or changed", len(rows), len(new))
        _run_stages(
            new, replace(workspace, reusable=reusable_encodings(root, recipe, workspace.encoding)), ledger, items
        )

    manifest = select(items, workspace)
    warnings = sorted((item.row.id, line) for item in items for line in item.warnings)
    _print_reasons(manifest)
    _print_warnings(warnings)
    if refusal := _refusal(manifest) or refusal_over_missing(root, source, items, manifest):
        page = write_dataset_page(root, manifest, warnings, is_committed=False)
        raise RunFailed(f"{refusal}, so nothing was committed; {page} says why")
    write_sources(root, manifest.fingerprint, {item.row.id: item.source for item in items if item.open_parts})
    dataset, page = Dataset.commit(root, manifest), write_dataset_page(root, manifest, warnings)
    ledger.forget_other_rows()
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


def _run_stages(rows: list[VideoRow], workspace: Workspace, ledger: Ledger, finished: list[Item]) -> None:
    """Adds an item for each row to `finished`, and keeps the ledger up to date."""

    def stages(items: list[Item]) -> list[JobStage]:
        parts = len(items) + int(sum(item.size for item in items) / BYTES_A_PART)
        pools = preparation_pools(recipe, {"cut": len(items), "track": parts, "encode": parts}, executor.capacity())
        return [
            JobStage(partial(CutStage, workspace), pools["cut"]),
            JobStage(partial(TrackStage, workspace, pools["track"].device), pools["track"]),
            JobStage(partial(LatentStage, workspace, pools["encode"].device), pools["encode"]),
        ]

    recipe, saved = workspace.recipe, time.monotonic()
    with open_executor(recipe) as executor:
        models = [*recipe.tracking.models, *(base.model for base in recipe.bases(recipe.stages))]
        executor.require_shared([workspace.root, workspace.cache], [url for row in rows for url in row.files], models)
        items = [Item(row=row, size=ledger.size_of(row)) for row in rows]
        try:
            for results in progress(executor.run(items, stages, has_all_parts), len(items), "preparing clips"):
                finished.append(rejoined(results))
                if time.monotonic() - saved > LEDGER_SECONDS:
                    ledger.save(finished)
                    saved = time.monotonic()
        finally:
            ledger.save(finished)
    shards = {key for item in finished for part in item.open_parts for key in part.shards}
    if lost := shards - stored_shards(workspace.root):
        raise RunFailed(f"{len(lost)} shards are not in {workspace.root}: every node must see the same store")


def _print_warnings(warnings: list[tuple[str, str]]) -> None:
    for name, line in warnings[:MOST_REASONS_PRINTED]:
        log.warning("%s: %s", name, line)
    if len(warnings) > MOST_REASONS_PRINTED:
        log.warning("the report has %d more warnings", len(warnings) - MOST_REASONS_PRINTED)


def _print_reasons(manifest: Manifest) -> None:
    for rejection in manifest.rejected[:MOST_REASONS_PRINTED]:
        log.warning("left out %s: %s", rejection.id, rejection.reason)
    if len(manifest.rejected) > MOST_REASONS_PRINTED:
        kinds = Counter(rejection.kind for rejection in manifest.rejected).most_common()
        log.warning("left out in all: %s", ", ".join(f"{count} {kind}" for kind, count in kinds))
    accepted = {clip.id for clip in manifest.clips}
    for name, reason in [failure for failure in manifest.failures if failure[0] in accepted][:MOST_REASONS_PRINTED]:
        log.warning("left out part of %s: %s", name, reason)
