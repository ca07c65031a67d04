"""An evaluation's findings as two Parquet tables, a page and lines of text."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from hoi_core.evaluation.summary import METRICS, MetricRow, ScoredCase, objections
from hoi_core.reports.pages import encodable, write_html
from hoi_core.store import atomic_write

VERSION = 1
SCORES, SUMMARY, PAGE = "scores.parquet", "summary.parquet", "index.html"
MOST_SHOWN = 200
SCORE_COLUMNS = dict.fromkeys(("task", "video_id", "product_id", "role", "method", "result", "reason"), pa.string()) | {
    metric.name: pa.float64() for metric in METRICS if not metric.of_the_set
}
SUMMARY_COLUMNS = {
    **dict.fromkeys(("task", "metric", "role", "method", "missing"), pa.string()),
    **dict.fromkeys(("mean", "low", "high"), pa.float64()),
    "clips": pa.int64(),
    "clearly_worse": pa.bool_(),
}


@dataclass(frozen=True)
class Findings:
    methods: dict[str, str]  # the names of `model` and perhaps `baseline`
    scored: list[ScoredCase]
    lines: list[MetricRow]
    photos: int  # among which products are ranked
    left_out: dict[str, str] = field(default_factory=dict)  # why each clip that was trained on is, by id
    unchecked: list[str] = field(default_factory=list)  # the roles whose training footage is not all known

    @cached_property
    def objections(self) -> list[str]:
        return objections(self.scored, self.lines) if "baseline" in self.methods else []

    @property
    def columns(self) -> list[str]:
        return [*self.methods, "difference"] if "baseline" in self.methods else list(self.methods)

    @property
    def errors(self) -> list[tuple[ScoredCase, str, str]]:
        return [(one, role, reason) for one in self.scored for role, reason in one.errors.items()]

    @property
    def warnings(self) -> list[str]:
        return sorted({line for one in self.scored for line in one.warnings})

    def as_text(self) -> Iterator[str]:
        for clip, reason in self.left_out.items():
            yield f"left out {clip}: {reason}"
        for role in self.unchecked:
            yield f"the {role} may have been trained on these clips: no record of its footage can be found"
        yield "".join(f"{word:22}" for word in ("metric", *self.columns)).rstrip()
        for task in dict.fromkeys(line.task for line in self.lines):
            yield f"-- {task}-reenactment"
            for line in (line for line in self.lines if line.task == task):
                verdict = "clearly worse" if line.is_clearly_worse else ""
                cells = (line.metric.name, *map(line.cell, self.columns), verdict)
                yield "".join(f"{cell:22}" for cell in cells).rstrip()

    def write(self, out: UPath) -> None:
        _write_table(out / SCORES, SCORE_COLUMNS, list(self._scores()))
        _write_table(out / SUMMARY, SUMMARY_COLUMNS, list(self.summary()))
        shown = sorted((one for one in self.scored if one.comparison), key=_product_score)[:MOST_SHOWN]
        write_html(out / PAGE, "evaluation_page.html", findings=self, shown=shown, metrics=METRICS)

    def _scores(self) -> Iterator[dict[str, Any]]:
        for one in self.scored:
            ids = {"task": one.case.task, "video_id": one.case.pair.video.id, "product_id": one.case.pair.product.id}
            for role, method in self.methods.items():
                about = {"role": role, "method": method, "result": one.videos.get(role), "reason": one.errors.get(role)}
                yield ids | about | (one.cards[role].scores if role in one.cards else {})

    def summary(self) -> Iterator[dict[str, Any]]:
        for line in self.lines:
            for role in self.columns:
                figure = asdict(line.figures[role]) if role in line.figures else {}
                verdict = {"clearly_worse": line.is_clearly_worse} if role == "difference" else {}
                about = {"task": line.task, "metric": line.metric.name, "role": role, "method": self.methods.get(role)}
                yield about | {"missing": line.missing} | figure | verdict


def _product_score(one: ScoredCase) -> float:
    return one.cards["model"].scores["product_score"] if "model" in one.cards else -1


def _write_table(path: UPath, columns: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    arrays = {name: pa.array([encodable(row.get(name)) for row in rows], kind) for name, kind in columns.items()}
    with atomic_write(path) as partial:
        pq.write_table(pa.table(arrays, metadata={"version": str(VERSION)}), partial)
