"""The driver's side of training: it starts the stages, logs their reports, and stops them if it is interrupted."""

import logging
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.queue import Empty, Queue

from hoi_core.errors import RunFailed, last_line
from hoi_core.progress import bar
from hoi_core.training import loop
from hoi_core.training.job import TrainingJob
from hoi_pipelines.experiments import Run
from hoi_pipelines.fitting import fit
from hoi_pipelines.resources import slots, worker_resources

log = logging.getLogger(__name__)
STOP_SECONDS = 20
LOST_NODE = (
    "a node was lost, leaving room for %d of %d workers: waiting for another (or rerun with fewer cluster.workers)"
)


def supervise(jobs: list[tuple[TrainingJob, Run]]) -> None:
    """Runs the jobs side by side, logging their reports until each has ended."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # it must outlive any worker's node
    queue = Queue(actor_options={"num_cpus": 0, "label_selector": here})
    running = {job.stage: (job, run) for job, run in jobs}
    cluster, failures, had_room = jobs[0][0].recipe.cluster, [], False
    bars: dict[str, Any] = {}
    # Tasks, since a thread cannot be stopped: its workers would go on, and its next call to Ray would end the process.
    task = ray.remote(num_cpus=0, label_selector=here, max_calls=1, max_retries=0)(fit)
    tasks = [task.remote(job, queue) for job, _ in jobs]
    try:
        for _, run in running.values():
            run.set_status("RUNNING")
        while running:
            try:
                stage, message = queue.get(timeout=1)
            except Empty:
                ray.get(ray.wait(tasks, num_returns=len(tasks), timeout=0)[0])  # raises if one was killed
                room = slots(worker_resources(cluster))
                if had_room and room < cluster.workers:
                    log.warning(LOST_NODE, room, cluster.workers)
                had_room = room >= cluster.workers
                continue
            if stage not in running:
                continue
            job, run = running[stage]
            if isinstance(message, loop.Report):
                if stage not in bars:  # only now is it known where a resumed run stands
                    bars[stage] = bar(job.recipe.model_of(stage).training.steps, f"training {stage}", message.step)
                bars[stage].update(message.step - bars[stage].n)
                _log(job, run, message)
                continue
            run.set_status("FAILED" if message else "FINISHED")
            failures += [f"{stage}: {message}"] if message else []
            del running[stage]
    except RayError as error:
        raise RunFailed(
            f"training lost a process on the driver's node (a rerun resumes): {last_line(error)}"
        ) from error
    finally:
        _stop(tasks)
        for drawn in bars.values():
            drawn.close()
        for _, run in running.values():
            run.set_status("KILLED")
    if failures:
        raise RunFailed("\n".join(failures))


def _stop(tasks: list[Any]) -> None:
    """Gently first, since only then does Ray Train give the workers' resources back."""
    for task in tasks:
        ray.cancel(task, recursive=False)
    for task in ray.wait(tasks, num_returns=len(tasks), timeout=STOP_SECONDS)[1]:
        ray.cancel(task, force=True)


def _log(job: TrainingJob, run: Run, report: loop.Report) -> None:
    shown = ("loss", "validation_loss", "tokens_per_second", "mfu")
    if figures := [f"{name.replace('_', ' ')} {report.metrics[name]:.4g}" for name in shown if name in report.metrics]:
        log.info(
            "%s: step %d of %d, %s",
            job.stage,
            report.step,
            job.recipe.model_of(job.stage).training.steps,
            ", ".join(figures),
        )
    run.log(report)
