"""`results.parquet` and the review page. Both are made anew from the records, so either may be edited or deleted."""

from collections import Counter
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq

from hoi_core.catalog.folder import KEYFRAME, Provenance, Record
from hoi_core.catalog.plan import CatalogPlan, Entry
from hoi_core.metrics.scores import FAULTS, HIGHER_IS_WORSE
from hoi_core.reports.pages import encodable, write_html
from hoi_core.store import atomic_write
from hoi_core.tables.pairs import RESULTS, REVIEW, STATE, Pair

CHECKS = ("product_score", "fidelity", *HIGHER_IS_WORSE)
COLUMNS = {
    **dict.fromkeys(("video_id", "product_id", "status", "reason", "output", "keyframe", "flags"), pa.string()),
    **dict.fromkeys(("risk", *CHECKS, "edited_share", "worst_at", "seconds", "gpu_seconds"), pa.float64()),
    **dict.fromkeys(("dropouts", "frames", "seed"), pa.int64()),
    "finished_at": pa.timestamp("ms", "UTC"),
    **dict.fromkeys(("video_sha256", "image_sha256", "inputs_hash", "model", "model_digest"), pa.string()),
    "warnings": pa.string(),
}
IDS_AND_STATUS = ("video_id", "product_id", "status", "reason", "flags")
ON_THE_PAGE = (*IDS_AND_STATUS, "warnings", *CHECKS, "edited_share", "dropouts", "worst_at")
STATUSES = ("failed", "done", "stale", "pending", "removed")


def write_results(plan: CatalogPlan) -> list[dict[str, Any]]:
    rows = [_row(entry) | {"warnings": "; ".join(entry.warnings) or None} for entry in plan.entries.values()]
    rows += [_of_record(name, record) | {"status": "removed"} for name, record in plan.removed.items()]
    extras = _passed_through([entry.pair for entry in plan.entries.values()])
    columns = {name: ([row.get(name) for row in rows], kind) for name, kind in COLUMNS.items()}
    columns |= {name: ([*cells, *[None] * len(plan.removed)], pa.string()) for name, cells in extras.items()}
    table = pa.table({name: pa.array(map(encodable, cells), kind) for name, (cells, kind) in columns.items()})
    with atomic_write(plan.folder.root / RESULTS) as partial:
        pq.write_table(table, partial)
    _write_page(plan, rows)
    plan.folder.save_failures(plan.failures())
    return rows


def _row(entry: Entry) -> dict[str, Any]:
    pair, record = entry.pair, entry.record
    keyframe = {"keyframe": f"{pair.name}{KEYFRAME}"} if entry.has_keyframe and entry.state != "current" else {}
    if record and not entry.reason and entry.state in ("current", "stale"):
        is_stale = entry.state == "stale"
        reason = "another model or recipe made it; --refresh all redoes it" if is_stale else None
        return _of_record(pair.name, record) | keyframe | {"status": "stale" if is_stale else "done", "reason": reason}
    reason = (entry.reason or "not rendered yet") + ("; an earlier result is still in its place" if record else "")
    known = _of_origin(entry.origin) if entry.origin else {"video_id": pair.video.id, "product_id": pair.product.id}
    return known | keyframe | {"status": "failed" if entry.reason else "pending", "reason": reason}


def _of_origin(origin: Provenance) -> dict[str, Any]:
    return origin.model_dump(exclude={"flops", "fingers_hash", "description_hash"})


def _of_record(name: str, record: Record) -> dict[str, Any]:
    row = _of_origin(record.origin) | record.outcome.model_dump(exclude={"scores", "size"})
    if scores := record.outcome.scores:
        row |= {"product_score": scores.product} | scores.model_dump(include=set(CHECKS))
        row |= {"edited_share": scores.edited, "dropouts": scores.dropouts}
        row |= {"risk": scores.risk, "flags": ",".join(scores.flags)}
    return row | {"output": f"{name}.mp4", "finished_at": record.finished_at}


def _passed_through(pairs: list[Pair]) -> dict[str, list[str | None]]:
    """The tables' other columns. A name that is taken twice gets its table's before it, as in `product.name`."""
    tables = {
        "video": [p.video.extra | p.video.model_dump(include={"group", "split"}, exclude_none=True) for p in pairs],
        "product": [p.product.extra | p.product.model_dump(include={"description"}, exclude_none=True) for p in pairs],
        "pair": [pair.extra for pair in pairs],
    }
    names = {table: dict.fromkeys(name for row in rows for name in row) for table, rows in tables.items()}
    uses = Counter(name.lower() for own in (COLUMNS, *names.values()) for name in own)
    return {
        name if uses[name.lower()] == 1 else f"{table}.{name}": [row.get(name) for row in rows]
        for table, rows in tables.items()
        for name in names[table]
    }


def _write_page(plan: CatalogPlan, rows: list[dict[str, Any]]) -> None:
    def rank(row: dict[str, Any]) -> tuple[int, float]:
        return STATUSES.index("done" if row["status"] == "stale" else row["status"]), -row.get("risk", 0)

    shown = [
        {
            name: round(cell, 3) if isinstance(cell, float) else cell
            for name in ON_THE_PAGE
            if (cell := row.get(name)) is not None
        }
        | ({"path": quote(row["output"].removesuffix(".mp4"))} if "output" in row else {})
        | ({"keyframe": quote(row["keyframe"])} if "keyframe" in row else {})
        for row in sorted(rows, key=rank)
    ]
    counts = Counter(row["status"] for row in rows)
    values = {"rows": shown, "counts": counts, "flagged": sum(bool(row.get("flags")) for row in rows)}
    values |= {"model": plan.renderer, "previews": f"{STATE}/previews", "faults": FAULTS}
    write_html(plan.folder.root / REVIEW, "review_page.html", **values)
