"""`hoi catalog`: plan, prune, work through what is due, and report."""

import logging
from collections import Counter
from typing import Any

from hoi_core.catalog.pairs import REVIEW
from hoi_core.catalog.plan import Plan, Request
from hoi_core.catalog.results import write_results
from hoi_core.catalog.summary import counted, reasons
from hoi_core.lease import lease
from hoi_pipelines.batch_runs import CatalogRun
from hoi_pipelines.catalog_rounds import Rounds
from hoi_pipelines.runtime import ray_session

log = logging.getLogger(__name__)


def catalog(request: Request) -> list[dict[str, Any]]:
    """Returns the rows of `results.parquet`."""
    folder = request.folder
    with lease(folder.state / "lease", f"another catalog job is writing to {folder.root}"):
        plan = Plan(request)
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
                    rounds.work_through(due, request.max_gpu_hours)
            status = "FINISHED"
        finally:
            rows = write_results(plan)
            tracked.finish(status, rows, rounds.finished, rounds.gpu_seconds)

    for line in reasons([entry for entry in plan.entries.values() if entry.reason]):
        log.warning("%s", line)
    counts = ", ".join(f"{count:,} {status}" for status, count in Counter(row["status"] for row in rows).most_common())
    log.info(
        "this run rendered %d pairs; now %s. Review them at %s", len(rounds.finished), counts, folder.root / REVIEW
    )
    return rows
