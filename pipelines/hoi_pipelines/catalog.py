"""`hoi catalog`: plan, prune, work through what is due, and report."""

import logging
from collections import Counter
from typing import Any

from hoi_core.catalog.pairs import REVIEW
from hoi_core.catalog.plan import CatalogPlan, Request
from hoi_core.catalog.results import STATUSES, write_results
from hoi_core.catalog.summary import Tally, counted, reasons
from hoi_core.lease import lease
from hoi_pipelines.catalog_rounds import Rounds
from hoi_pipelines.cluster.session import ray_session
from hoi_pipelines.cluster.shared_paths import require_shared
from hoi_pipelines.mlflow_runs import CatalogRun

log = logging.getLogger(__name__)


def catalog(request: Request) -> tuple[Tally, list[dict[str, Any]]]:
    """Also returns the rows of `results.parquet`."""
    folder = request.folder
    with lease(folder.state / "lease", f"another catalog job is writing to {folder.root}"):
        plan = CatalogPlan(request)
        log.info("%s", counted(plan))
        folder.remove_partial_files()
        if request.prune:
            for name in list(plan.removed):
                folder.remove(name)
                del plan.removed[name]
            folder.remove_work_but(set(plan.entries))
        tracked, rounds, status = CatalogRun(request.model, folder.root), Rounds(plan), "FAILED"
        try:
            if due := plan.due()[: request.limit]:
                with ray_session():
                    files = [url for entry in due for url in (*entry.pair.video.files, *entry.pair.product.files)]
                    require_shared([folder.root, request.cache], files + request.model.files, request.model.pretrained)
                    rounds.work_through(due, request.max_gpu_hours)
            status = "FINISHED"
        finally:
            rows = write_results(plan)
            tracked.finish(status, rows, rounds.finished, rounds.gpu_seconds)

    for line in reasons([entry for entry in plan.entries.values() if entry.reason]):
        log.warning("%s", line)
    counts = Counter(row["status"] for row in rows)
    now = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    log.info("this run rendered %d pairs; now %s. Review them at %s", len(rounds.finished), now, folder.root / REVIEW)
    return Tally({name: counts[name] for name in STATUSES}, len(rounds.finished), rounds.gpu_seconds / 3600), rows
