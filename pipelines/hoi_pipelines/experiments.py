"""MLflow: runs, metrics, sample videos and the model registry."""

import logging
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

import hoi_core
from hoi_core.bundle import Bundle
from hoi_core.errors import InputError
from hoi_core.media.mp4 import write_mp4
from hoi_core.media.video import Timeline
from hoi_core.recipe import Recipe, Stage
from hoi_core.store import home, locate
from hoi_core.training.loop import Report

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


class Run:
    """One stage's MLflow run. Steps that a resumed job repeats are logged once."""

    def __init__(self, run_id: str) -> None:
        self.id, self._client = run_id, connect()[0]
        try:
            names = self._client.get_run(run_id).data.metrics
        except MlflowException as error:
            raise InputError(
                f"this run was started with another MLflow: {tracking_uri()} has no run {run_id}"
            ) from error
        self._last_step = {name: max(m.step for m in self._client.get_metric_history(run_id, name)) for name in names}

    @classmethod
    def create(cls, name: str, stage: Stage, recipe: Recipe, tags: dict[str, str]) -> "Run":
        client, experiment = connect()
        run_id = client.create_run(
            experiment, run_name=name, tags={"stage": stage, "code_version": _code_version(), **tags}
        ).info.run_id
        fields = recipe.model_dump(mode="json")
        client.log_batch(run_id, params=[Param(name, str(value)[:6000]) for name, value in _flat(fields, stage)])
        client.log_dict(run_id, fields, "recipe.yaml")
        return cls(run_id)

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

    def set_status(self, status: str) -> None:
        if status == "RUNNING":
            self._client.update_run(self.id, status)
        else:
            self._client.set_terminated(self.id, status)


def split_model_name(name: str) -> tuple[str, str]:
    """`NAME[@ALIAS]`, checked before the work whose result it names."""
    match = re.fullmatch(r"([\w.-]+)(?:@([A-Za-z0-9_-]+))?", name)
    if not match or re.fullmatch(r"latest|v\d+", match[2] or "", re.IGNORECASE):
        raise InputError(
            f"--register takes NAME or NAME@ALIAS (not @latest or @v1, which MLflow reserves), not {name!r}"
        )
    return match[1], match[2] or "candidate"


def register(bundle: Bundle, name_and_alias: str) -> str:
    """Returns the `models:/` address. A local bundle is uploaded, since only this machine can see it."""
    name, alias = split_model_name(name_and_alias)
    client, experiment = connect()
    tags = {f"{stage}.{key}": str(value) for stage, origin in bundle.stages.items() for key, value in origin.items()}
    try:
        client.get_registered_model(name)
    except MlflowException:
        client.create_registered_model(name)
    model = next((v for v in client.search_model_versions(f"name='{name}'") if tags.items() <= v.tags.items()), None)
    if model is None:
        source, run_id = str(bundle.folder), None
        if isinstance(bundle.folder, Path):
            run = client.create_run(experiment, run_name=f"export {name}", tags=tags).info
            client.log_artifacts(run.run_id, source, "bundle")
            client.set_terminated(run.run_id)
            source, run_id = f"{run.artifact_uri}/bundle", run.run_id
        model = client.create_model_version(name, source, run_id, tags)
    client.set_registered_model_alias(name, alias, model.version)
    log.info("registered version %s of %s", model.version, name)
    return f"models:/{name}@{alias}"


@contextmanager
def registered_bundle(address: str) -> Iterator[Bundle]:
    """`models:/name@alias` or `models:/name/version`, resolved once."""
    match = re.fullmatch(r"models:/([^@/]+)(?:@(.+)|/(\d+))", address)
    if not match:
        raise InputError(f"{address} is neither models:/name@alias nor models:/name/version")
    name, alias, number = match.groups()
    client, _ = connect()
    try:
        model = client.get_model_version_by_alias(name, alias) if alias else client.get_model_version(name, number)
    except MlflowException as error:
        raise InputError(f"the registry has no {address}: {error.message}") from error
    log.info("%s is version %s", address, model.version)
    if not model.run_id:
        yield Bundle.open(locate(model.source))
        return
    with tempfile.TemporaryDirectory() as folder:
        yield Bundle.open(locate(download_artifacts(model.source, dst_path=folder, tracking_uri=tracking_uri())))


def _flat(fields: dict[str, Any], stage: Stage, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The other stage is left out: it has its own run."""
    for name, value in fields.items():
        if not isinstance(value, dict):
            yield prefix + name, value
        elif prefix or name == stage or name not in ("keyframe", "video"):
            yield from _flat(value, stage, f"{prefix}{name}.")


def _code_version() -> str:
    """The release, and the commit if this is a checkout."""
    checkout = Path(hoi_core.__file__).parents[1]
    if not (checkout / ".git").exists():
        return version("idit-hoi")
    commit = subprocess.run("git describe --always --dirty", shell=True, cwd=checkout, capture_output=True, text=True)
    return f"{version('idit-hoi')} {commit.stdout}".strip()
