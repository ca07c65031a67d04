"""`hoi doctor`: asks every node what a job would otherwise find out hours later."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Literal, NamedTuple, TypeVar
from unittest.mock import patch

import ray
from upath import UPath

from hoi_core.errors import InputError, RunFailed, last_line, reason_of
from hoi_core.machine import Machine, describe_machine, installed_versions
from hoi_core.models.loading import ModelRef, check_access, revision_of, unreachable
from hoi_core.recipe import Recipe
from hoi_core.render.renderer import Renderer
from hoi_core.store import atomic_write, home, require_folder
from hoi_core.studio.trial import VIDEO, Trial, TrialStage
from hoi_pipelines.cluster.nodes import ask, node_ids, slots, worker_resources
from hoi_pipelines.cluster.pools import rendering_pools
from hoi_pipelines.cluster.ray_internals import can_grow
from hoi_pipelines.cluster.session import is_embedded, ray_session
from hoi_pipelines.cluster.shared_paths import REMEDY, on_the_drivers_disk, troubles_by_node
from hoi_pipelines.executor import JobStage, open_executor
from hoi_pipelines.mlflow_runs import connect, tracking_uri

Verdict = Literal["ok", "warn", "fail"]
Finding = TypeVar("Finding")
GIB = 1 << 30
LEAST_SHARED_MEMORY = 8 * GIB  # for Ray's object store and NCCL; a container gets 64 MiB unless it asks
SAME_IMAGE = "run the driver and every node from one image, or install with constraints.txt"
IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


class Check(NamedTuple):
    topic: str
    verdict: Verdict
    finding: str
    remedy: str = ""


class _Node(NamedTuple):
    machine: Machine
    offered_gpus: int  # to Ray
    home_trouble: str | None


def diagnose(recipe: Recipe, storage: list[UPath], renderer: Renderer | None, out: UPath) -> Iterator[Check]:
    """With a `renderer`, it checks for rendering and not for training, and leaves a trial's pictures in `out`."""
    with ExitStack() as stack:
        try:
            stack.enter_context(ray_session())
        except InputError as error:
            yield Check("ray", "fail", str(error), "run this through `ray job submit`, or unset RAY_ADDRESS")
        else:
            yield from (checks := list(_check_cluster(recipe, storage, renderer)))
            if renderer and not any(check.verdict == "fail" and check.topic != "storage" for check in checks):
                yield from try_renderer(renderer, out)
    yield _check_mlflow()


def _check_cluster(recipe: Recipe, storage: list[UPath], renderer: Renderer | None) -> Iterator[Check]:
    answers = ask(ids := node_ids(), _describe_node)
    nodes = {name: answer for name, answer in answers.items() if isinstance(answer, _Node)}
    where = "embedded in this process" if is_embedded() else f"a cluster of {len(answers)}"
    yield Check("ray", "ok", f"{ray.__version__}, {where}")
    mute = {name: last_line(answer) for name, answer in answers.items() if isinstance(answer, Exception)}
    for cause, names in _grouped(mute):
        yield Check("ray", "fail", f"{names} cannot run idit-hoi: {cause}", SAME_IMAGE)
    if nodes:
        yield from _check_versions(nodes)
        yield from _check_gpus(nodes)
        yield from _check_models({name: ids[name] for name in nodes}, recipe, renderer)
    if not renderer:
        yield _check_room(recipe)
    for trouble, names in _grouped({name: node.home_trouble for name, node in nodes.items()}):
        yield Check("storage", "fail", f"on {names}, {trouble}", "point HOI_HOME at a writable disk")
    for folder in storage:
        yield from _check_storage(ids, folder)
    if not storage and not is_embedded():
        yield Check("storage", "warn", "none was checked", "name the jobs' folder with --storage URL")


def _describe_node() -> _Node:
    here = ray.get_runtime_context().get_node_id()
    offered = next(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["NodeID"] == here)
    try:
        require_folder(home())
        home_trouble = None
    except InputError as error:
        home_trouble = str(error)
    return _Node(describe_machine(), int(offered), home_trouble)


def _check_versions(nodes: dict[str, _Node]) -> Iterator[Check]:
    ours = installed_versions()
    differing = {
        name: ", ".join(
            f"{package} {found}, not {ours.get(package)}"
            for package, found in node.machine.versions.items()
            if found != ours.get(package)
        )
        for name, node in nodes.items()
    }
    for difference, names in _grouped(differing):
        yield Check("versions", "fail", f"{names}: {difference} as on the driver", SAME_IMAGE)
    if not any(differing.values()):
        shown = ", ".join(f"{package} {ours[package]}" for package in ("idit-hoi", "python", "torch", "diffusers"))
        yield Check("versions", "ok", f"alike on every node: {shown}")


def _check_gpus(nodes: dict[str, _Node]) -> Iterator[Check]:
    lacking, cramped = {}, {}
    for name, node in nodes.items():
        machine, offered = node.machine, node.offered_gpus
        if len(machine.gpus) < offered:
            lacking[name] = f"Ray offers {offered}, but torch can use {len(machine.gpus)}"
        if offered and machine.shared_memory and machine.shared_memory < LEAST_SHARED_MEMORY:
            cramped[name] = f"/dev/shm has {machine.shared_memory / GIB:.1f} GiB"
    for finding, names in _grouped(lacking):
        remedy = "give the container its GPUs, and check with nvidia-smi that the driver supports torch's CUDA"
        yield Check("gpus", "fail", f"on {names}, {finding}", remedy)
    for finding, names in _grouped(cramped):
        yield Check("gpus", "warn", f"on {names}, {finding}", "mount more there, as with docker's --shm-size=64g")
    if not lacking:
        kinds = Counter(gpu for node in nodes.values() for gpu in node.machine.gpus)
        listed = ", ".join(f"{count} x {name} ({size / GIB:.0f} GiB)" for (name, size), count in kinds.items())
        yield Check("gpus", "ok", listed or "none")


def _check_models(ids: dict[str, str], recipe: Recipe, renderer: Renderer | None) -> Iterator[Check]:
    wanted = [ModelRef(name, None, "config.json") for name in recipe.tracking.models]
    bases = [ModelRef(base.model, revision_of(base), "transformer/config.json") for base in recipe.bases(recipe.stages)]
    wanted += renderer.downloads if renderer else bases
    answers = ask(ids, check_access, wanted)
    for index, (model, *_) in enumerate(wanted):
        obstacles = {
            name: unreachable(last_line(answer)) if isinstance(answer, Exception) else answer[index]
            for name, answer in answers.items()
        }
        for (finding, remedy, may_work), names in _grouped(obstacles):
            yield Check("models", "warn" if may_work else "fail", f"on {names}, {model} {finding}", remedy)
        if not any(obstacles.values()):
            yield Check("models", "ok", f"every node can get {model}")


def _check_room(recipe: Recipe) -> Check:
    cluster = recipe.cluster
    room = slots(worker_resources(cluster))
    finding = f"the recipe trains on {cluster.workers} {'GPU' if cluster.gpu else 'CPU'} workers, and {room} fit"
    if room >= cluster.workers:
        return Check("room", "ok", finding)
    if can_grow():
        return Check("room", "warn", finding, "the autoscaler may add nodes: run this again when they are up")
    return Check("room", "fail", finding, "add nodes, or choose another --recipe or --set cluster.workers=N")


def _check_storage(ids: dict[str, str], folder: UPath) -> Iterator[Check]:
    try:
        answers = troubles_by_node(ids, [require_folder(folder)], {})
    except Exception as error:
        remedy = "check that the bucket or mount exists, and that these credentials may write to it"
        yield Check("storage", "fail", f"the driver cannot write to {folder}: {reason_of(error)}", remedy)
        return
    troubles = {
        name: f"did not answer about {folder}" if isinstance(answer, Exception) else answer
        for name, answer in answers.items()
    }
    for trouble, names in _grouped(troubles):
        yield Check("storage", "fail", f"{names} {trouble}", REMEDY)
    if trouble_to_come := on_the_drivers_disk(ids, [folder]):
        yield Check("storage", "fail", trouble_to_come, REMEDY)
    elif not any(troubles.values()):
        yield Check("storage", "ok", f"every node can write to {folder}")


def try_renderer(renderer: Renderer, out: UPath) -> Iterator[Check]:
    """Renders a studio swap on a worker such as a catalog's, and judges it against the truth."""
    try:
        with open_executor(renderer.recipe) as executor:
            pools = rendering_pools(renderer.recipe, renderer.denoises, executor.capacity())
            pool = pools["render" if renderer.denoises else "encode"].at_most(1)
            stages = [JobStage(partial(TrialStage, renderer, pool.device), pool)]
            (((trial, error),),) = executor.run([Trial()], lambda _: stages)
        if error:
            raise RunFailed(error.reason)
    except (InputError, RunFailed) as failure:
        yield Check("swap", "fail", f"{renderer.name} did not render: {failure}", "mend that, and run this again")
        return
    for name, content in trial.files.items():
        with atomic_write(out / name) as file:
            file.write_bytes(content)
    speed = (
        f"{trial.frames} frames in {trial.seconds:.1f} s on {trial.device}, after {trial.load_seconds:.0f} s to load"
    )
    yield Check("swap", "ok", f"{speed}; peak memory {trial.peak_bytes / GIB:.1f} GiB")
    assert trial.scores
    scores = (
        f"{trial.psnr:.1f} dB against the truth in the hole, where the unedited video has {trial.unedited_psnr:.1f}"
    )
    scores += f"; product {trial.scores.product:.0%}" + "".join(f"; flagged {flag}" for flag in trial.scores.flags)
    is_wrong = trial.psnr <= trial.unedited_psnr or "product" in trial.scores.flags
    verdict: Verdict = "fail" if is_wrong else "warn" if trial.scores.flags else "ok"
    yield Check("swap", verdict, scores, "" if verdict == "ok" else "look at the pictures before you spend GPU hours")
    yield Check("swap", "ok", f"pictures: {out / VIDEO}")


def _check_mlflow() -> Check:
    """Logs a run and an artifact, since a server may well answer and not store them."""
    try:
        with patch.dict(os.environ, IMPATIENT):
            client, experiment = connect()
            run = client.create_run(experiment, run_name="hoi doctor").info.run_id
            client.log_text(run, "hoi doctor", "doctor.txt")
            client.set_terminated(run)
            client.delete_run(run)
    except Exception as error:
        remedy = "check MLFLOW_TRACKING_URI and its credentials, and the server's --allowed-hosts and artifact store"
        return Check("mlflow", "fail", _without_passwords(f"{tracking_uri()}: {' '.join(str(error).split())}"), remedy)
    if not is_embedded() and tracking_uri().startswith("sqlite:"):
        return Check("mlflow", "warn", "runs and models stay on the driver's disk", "set MLFLOW_TRACKING_URI")
    return Check("mlflow", "ok", _without_passwords(tracking_uri()))


def _without_passwords(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)


def _grouped(findings: Mapping[str, Finding | None]) -> Iterator[tuple[Finding, str]]:
    """Yields each finding once, with the nodes that have it."""
    names = defaultdict(list)
    for name, finding in findings.items():
        if finding:
            names[finding].append(name)
    for finding, (first, *others) in names.items():
        yield finding, f"{first} and {len(others)} more" if others else first
