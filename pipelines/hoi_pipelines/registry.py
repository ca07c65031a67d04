"""Bundles in MLflow's model registry."""

import logging
import platform
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException

from hoi_core.bundle import Bundle
from hoi_core.dataset.footage import Footage
from hoi_core.dataset.shards import Dataset
from hoi_core.errors import InputError, ModelError, RunFailed
from hoi_core.recipe import Stage
from hoi_core.store import cached_copy, fingerprint, locate
from hoi_core.training.job import read_run_config
from hoi_pipelines.mlflow_runs import connect, tracking_uri

log = logging.getLogger(__name__)
NOT_FOUND = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")  # the latter for an alias


def split_model_name(name: str) -> tuple[str, str]:
    """Splits and checks `NAME[@ALIAS]`."""
    match = re.fullmatch(r"([\w.-]+)(?:@([A-Za-z0-9_-]+))?", name)
    if not match or re.fullmatch(r"latest|v\d+", match[2] or "", re.IGNORECASE):
        raise InputError(
            f"--register takes NAME or NAME@ALIAS (not @latest or @v1, which MLflow reserves), not {name!r}"
        )
    return match[1], match[2] or "candidate"


def register_bundle(bundle: Bundle, name_and_alias: str) -> tuple[str, str]:
    """Registers a bundle, uploading a local one. Returns its `models:/` addresses, by alias and by version."""
    name, alias = split_model_name(name_and_alias)
    client, experiment = connect()
    tags = {f"{stage}.{key}": str(value) for stage, origin in bundle.stages.items() for key, value in origin.items()}
    tags |= {"digest": bundle.digest, "place": "uploaded" if isinstance(bundle.folder, Path) else str(bundle.folder)}
    try:
        client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code not in NOT_FOUND:
            raise RunFailed(f"the registry did not answer: {error.message}") from error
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
    return f"models:/{name}@{alias}", f"models:/{name}/{model.version}"


def registered_bundle(address: str) -> Bundle:
    """Opens `models:/name@alias` or `models:/name/version`. An alias is resolved once.

    It refuses a bundle that is no longer the one that was registered, as one on an object store can be.
    """
    match = re.fullmatch(r"models:/([^@/]+)(?:@(.+)|/(\d+))", address)
    if not match:
        raise InputError(f"{address} is neither models:/name@alias nor models:/name/version")
    name, alias, number = match.groups()
    client, _ = connect()
    try:
        model = client.get_model_version_by_alias(name, alias) if alias else client.get_model_version(name, number)
    except MlflowException as error:
        if error.error_code not in NOT_FOUND:
            raise RunFailed(f"the registry did not answer: {error.message}") from error
        raise InputError(f"the registry has no {address}: {error.message}") from error
    log.info("%s is version %s", address, model.version)
    bundle = _bundle_of(model)
    registered = model.tags.get("digest", bundle.digest)
    if bundle.fetch and bundle.digest != registered:  # this machine's copy may be at fault
        shutil.rmtree(str(bundle.folder))
        bundle = _bundle_of(model)
    if bundle.digest != registered:
        raise ModelError(
            f"{model.source} no longer holds the bundle that was registered as version {model.version} of {name}: "
            "put that back, or register this one"
        )
    return bundle


def trained_on(bundle: Bundle, stage: Stage) -> Footage:
    """A DiT's training footage. MLflow leads to the datasets of those runs, its ancestors' too, that kept no record."""
    recorded = bundle.footage(stage)
    found, todo, seen = Footage(parts=recorded.parts), list(recorded.unrecorded), set()
    while todo:
        if (run := todo.pop()) in seen:
            continue
        seen.add(run)
        try:
            tags = connect()[0].get_run(run.run_id).data.tags
            found |= Footage.of_dataset(Dataset(locate(tags["dataset"]), run.dataset_version))
            if init := (read_run_config(locate(tags["folder"])) or {})["init"]:
                inherited = Bundle.open(locate(init)).footage(stage)
                found |= Footage(parts=inherited.parts)
                todo += inherited.unrecorded
        except (MlflowException, InputError, KeyError, FileNotFoundError) as error:
            if isinstance(error, MlflowException) and error.error_code not in NOT_FOUND:
                raise RunFailed(f"MLflow did not answer: {error.message}") from error
            found |= Footage(unrecorded=[run])
    return found


def _bundle_of(model: Any) -> Bundle:
    if not model.run_id:
        return Bundle.open(locate(model.source))
    if (source := urlsplit(model.source)).scheme in ("", "file"):  # MLflow keeps its artifacts on a disk
        return Bundle.open(locate(unquote(source.path) if source.scheme else model.source))
    fetch = partial(_local_copy, model.run_id, model.source, tracking_uri())
    return replace(Bundle.open(locate(fetch())), fetch=fetch)


def _local_copy(run_id: str, source: str, uri: str) -> Path:
    def download(copy: Path) -> None:
        try:
            Path(download_artifacts(source, dst_path=str(copy.parent), tracking_uri=uri)).rename(copy)
        except MlflowException as error:
            raise ModelError(f"{platform.node()} cannot download the bundle {source}: {error.message}") from error

    return cached_copy(fingerprint(run_id, source), download)
