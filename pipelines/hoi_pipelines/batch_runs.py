"""The MLflow runs of catalogs and evaluations."""

import tempfile
import time
from collections import Counter
from dataclasses import asdict
from statistics import fmean
from typing import Any

from mlflow.entities import Metric, Param
from upath import UPath

from hoi_core.catalog.pairs import RESULTS
from hoi_core.catalog.results import CHECKS, STATUSES
from hoi_core.evaluation.report import PAGE, SCORES, SUMMARY, Findings
from hoi_core.recipe import Recipe
from hoi_core.render.model import Model
from hoi_core.store import copy_file, locate
from hoi_pipelines.experiments import code_version, connect, survives_an_outage


class _BatchRun:
    """Runs on one folder share the tag that is named after their kind."""

    def __init__(self, kind: str, out: UPath, recipe: Recipe, params: dict[str, str]) -> None:
        self._client, experiment = connect()
        tags = {"stage": kind, kind: str(out), "code_version": code_version()}
        self._id = self._client.create_run(experiment, run_name=f"{kind} {out.name}", tags=tags).info.run_id
        self._out = out
        self._client.log_batch(self._id, params=[Param(*param) for param in params.items()])
        self._client.log_dict(self._id, recipe.model_dump(mode="json"), "recipe.yaml")

    def _end(self, status: str, figures: dict[str, float], files: list[str]) -> None:
        now = round(1000 * time.time())
        self._client.log_batch(self._id, [Metric(name, value, now, 0) for name, value in figures.items()])
        with tempfile.TemporaryDirectory() as folder:
            for name in files:
                copy_file(self._out / name, locate(folder) / name)
            self._client.log_artifacts(self._id, folder)
        self._client.set_terminated(self._id, status)


class CatalogRun(_BatchRun):
    def __init__(self, model: Model, out: UPath) -> None:
        super().__init__("catalog", out, model.recipe, {"model": model.name, "model_digest": model.digest})

    @survives_an_outage
    def finish(self, status: str, rows: list[dict[str, Any]], rendered: list[str], gpu_seconds: float) -> None:
        """Counts are of the whole catalog; scores are of the pairs that this run `rendered`."""
        outputs = {f"{name}.mp4" for name in rendered}
        own = [row for row in rows if row.get("output") in outputs]
        counts = Counter(row["status"] for row in rows)
        figures: dict[str, float] = {f"pairs_{name}": counts[name] for name in STATUSES}
        figures |= {"pairs_rendered": len(own), "pairs_flagged": sum(bool(row.get("flags")) for row in rows)}
        figures["gpu_hours"] = gpu_seconds / 3600
        checks = {name: [row[name] for row in own if row.get(name) is not None] for name in CHECKS}
        figures |= {name: fmean(values) for name, values in checks.items() if values}
        self._end(status, figures, [RESULTS])


class EvaluationRun(_BatchRun):
    def __init__(self, methods: dict[str, Model | UPath], recipe: Recipe, out: UPath, frames: int | None) -> None:
        params = {"frames": str(frames or "all")}
        for role, method in methods.items():
            params |= (
                {role: method.name, f"{role}_digest": method.digest}
                if isinstance(method, Model)
                else {role: str(method)}
            )
        super().__init__("evaluation", out, recipe, params)

    @survives_an_outage
    def finish(self, findings: Findings | None) -> None:
        """The model's metrics are named `self/psnr`, and the others' `self/baseline/psnr`."""
        if not findings:
            self._end("FAILED", {}, [])
            return
        figures: dict[str, float] = {"not_scored": len(findings.troubles)}
        for line in findings.lines:
            for role, figure in line.figures.items():
                name = f"{line.task}/{f'{role}/' * (role != 'model')}{line.metric.name}"
                ends = {f"{name}.{end}": value for end in ("low", "high") if (value := asdict(figure)[end]) is not None}
                figures |= {name: figure.mean} | ends
        if missing := sorted({line.metric.name for line in findings.lines if line.missing}):
            self._client.set_tag(self._id, "missing_metrics", ",".join(missing))
        if "baseline" in findings.methods:
            self._client.set_tag(self._id, "gate", "failed" if findings.objections else "passed")
        self._end("FINISHED", figures, [SCORES, SUMMARY, PAGE])
