"""MLflow: the connection, and the runs that training, catalogs and evaluations log to."""

import logging
import os
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cache, wraps
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException
from upath import UPath

import hoi_core
from hoi_core.catalog.results import CHECKS, STATUSES
from hoi_core.evaluation.report import PAGE, SCORES, SUMMARY, Findings
from hoi_core.media.mp4 import write_mp4
from hoi_core.media.video import Timeline
from hoi_core.recipe import Recipe, Stage
from hoi_core.render.renderer import Renderer
from hoi_core.store import copy_file, home, locate
from hoi_core.tables.pairs import RESULTS
from hoi_core.training.trainer import Report

log = logging.getLogger(__name__)


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home()}/mlflow.db"


@cache
def _connect(uri: str, experiment_name: str) -> tuple[Any, str]:
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    logging.getLogger("alembic").setLevel(logging.ERROR)
    home().mkdir(parents=True, exist_ok=True)
    with FileLock(str(home() / "mlflow.lock")):  # two jobs that start together would both create the tables
        client = MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)
        if experiment := client.get_experiment_by_name(experiment_name):
            return client, experiment.experiment_id
        # Without a server, artifacts would land in whatever folder the command ran in.
        location = Path(str(home()), "artifacts").as_uri() if uri.startswith("sqlite:") else None
        return client, client.create_experiment(experiment_name, location)


def connect() -> tuple[Any, str]:
    """The client, and the experiment's id."""
    return _connect(tracking_uri(), os.environ.get("MLFLOW_EXPERIMENT_NAME") or "idit-hoi")


def survives_an_outage(send: Callable[..., None]) -> Callable[..., None]:
    """Logs and swallows MLflow's errors: a tracking server that is down must not end a week of training."""

    @wraps(send)
    def tolerant(*arguments: Any) -> None:
        try:
            send(*arguments)
        except Exception as error:
            log.warning("MLflow missed an update: %s", error)

    return tolerant


class Run:
    """One stage's MLflow run. Steps that a resumed job repeats are logged once."""

    def __init__(self, run_id: str) -> None:
        self.id, self._client = run_id, connect()[0]
        names = self._client.get_run(run_id).data.metrics
        self._last_step = {name: max(m.step for m in self._client.get_metric_history(run_id, name)) for name in names}

    @classmethod
    def find(cls, run_id: str) -> "Run | None":
        """Opens a run; None if this MLflow lacks it, as when a driver with its own SQLite file is replaced."""
        try:
            return cls(run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    @classmethod
    def create(cls, name: str, stage: Stage, recipe: Recipe, tags: dict[str, str]) -> "Run":
        client, experiment = connect()
        run_id = client.create_run(
            experiment, run_name=name, tags={"stage": stage, "code_version": code_version(), **tags}
        ).info.run_id
        fields = recipe.model_dump(mode="json")
        client.log_batch(run_id, params=[Param(name, str(value)[:6000]) for name, value in _flat(fields, stage)])
        client.log_dict(run_id, fields, "recipe.yaml")
        return cls(run_id)

    @survives_an_outage
    def log(self, report: Report) -> None:
        fresh = {name: value for name, value in report.metrics.items() if report.step > self._last_step.get(name, -1)}
        now = round(1000 * time.time())
        self._client.log_batch(self.id, [Metric(name, value, now, report.step) for name, value in fresh.items()])
        self._last_step |= dict.fromkeys(fresh, report.step)
        if report.sample is not None:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"step-{report.step:08}.mp4")
                write_mp4(locate(path), report.sample, Timeline.constant(len(report.sample), 16))
                self._client.log_artifact(self.id, str(path), "samples")

    @survives_an_outage
    def set_status(self, status: str) -> None:
        if status == "RUNNING":
            self._client.update_run(self.id, status)
        else:
            self._client.set_terminated(self.id, status)


def _flat(fields: dict[str, Any], stage: Stage, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flattens a recipe into dotted names. The other stage is left out: it has its own run."""
    for name, value in fields.items():
        if not isinstance(value, dict):
            yield prefix + name, value
        elif prefix or name == stage or name not in ("keyframe", "video"):
            yield from _flat(value, stage, f"{prefix}{name}.")


def code_version() -> str:
    """The release, and the commit if this is a checkout."""
    checkout = Path(hoi_core.__file__).parents[1]
    if not (checkout / ".git").exists():
        return version("idit-hoi")
    commit = subprocess.run("git describe --always --dirty", shell=True, cwd=checkout, capture_output=True, text=True)
    return f"{version('idit-hoi')} {commit.stdout}".strip()


class _BatchRun:
    """The run of a catalog or an evaluation. Those on one folder share a tag that is named after their kind."""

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
    def __init__(self, model: Renderer, out: UPath) -> None:
        super().__init__("catalog", out, model.recipe, {"model": model.name, "model_digest": model.digest})

    @survives_an_outage
    def finish(self, status: str, rows: list[dict[str, Any]], rendered: list[str], gpu_seconds: float) -> None:
        """Logs the whole catalog's counts, and the scores of the pairs that this run `rendered`."""
        outputs = {f"{name}.mp4" for name in rendered}
        own = [row for row in rows if row.get("output") in outputs]
        counts = Counter(row["status"] for row in rows)
        figures: dict[str, float] = {f"pairs_{name}": counts[name] for name in STATUSES}
        figures |= {"pairs_rendered": len(own), "pairs_flagged": sum(bool(row.get("flags")) for row in rows)}
        figures["gpu_hours"] = gpu_seconds / 3600
        checks = {name: [row[name] for row in own if row.get(name) is not None] for name in CHECKS}
        figures |= {name: fmean(values) for name, values in checks.items() if values}
        self._end(status, figures, [RESULTS] if rows else [])


class EvaluationRun(_BatchRun):
    def __init__(self, methods: dict[str, Renderer | UPath], recipe: Recipe, out: UPath, frames: int | None) -> None:
        params = {"frames": str(frames or "all")}
        for role, method in methods.items():
            params |= (
                {role: method.name, f"{role}_digest": method.digest}
                if isinstance(method, Renderer)
                else {role: str(method)}
            )
        super().__init__("evaluation", out, recipe, params)

    @survives_an_outage
    def finish(self, findings: Findings | None) -> None:
        """Logs the model's metrics as `self/psnr`, and the others' as `self/baseline/psnr`."""
        if not findings:
            self._end("FAILED", {}, [])
            return
        figures: dict[str, float] = {"not_scored": len(findings.errors)}
        for line in findings.lines:
            for role, figure in line.figures.items():
                name = "/".join(part for part in (line.task, role, line.metric.name) if part != "model")
                ends = {f"{name}.{end}": value for end in ("low", "high") if (value := asdict(figure)[end]) is not None}
                figures |= {name: figure.mean} | ends
        if missing := sorted({line.metric.name for line in findings.lines if line.missing}):
            self._client.set_tag(self._id, "missing_metrics", ",".join(missing))
        if "baseline" in findings.methods:
            self._client.set_tag(self._id, "gate", "failed" if findings.objections else "passed")
        self._end("FINISHED", figures, [SCORES, SUMMARY, PAGE])
