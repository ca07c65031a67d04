"""`hoi serve`: the API and three pools of workers as Ray Serve deployments."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException

from hoi_core.errors import InputError, RunFailed, TaskError, last_line
from hoi_core.lease import Lease, lease
from hoi_core.render.plan import RenderSpec
from hoi_core.render.renderer import Renderer
from hoi_core.render.tasks import WindowTask
from hoi_core.service.api import build_api
from hoi_core.service.jobs import open_store
from hoi_core.service.manager import JobManager
from hoi_core.service.scheduler import PrioritySemaphore, WorkerLost, Workers
from hoi_core.service.settings import Settings
from hoi_core.service.workers import EncodeWorker, RenderWorker, TrackWorker
from hoi_core.store import fingerprint
from hoi_pipelines.cluster.nodes import live_capacity
from hoi_pipelines.cluster.pools import Capacity, Pool, rendering_pools
from hoi_pipelines.cluster.ray_internals import delete_without_waiting, listen_on_this_node_only, serve_address
from hoi_pipelines.cluster.session import is_embedded, ray_session
from hoi_pipelines.cluster.shared_paths import require_shared

log = logging.getLogger(__name__)
TRACKING_THREADS = 3
QUIET = {"log_level": "WARNING", "enable_access_log": False}
# A replica that loads 60 GB is slow to answer, and one that is scaled down may finish its window.
PATIENCE = {"health_check_timeout_s": 300, "graceful_shutdown_timeout_s": 600, "graceful_shutdown_wait_loop_s": 0.5}


def run_service(model: Renderer, settings: Settings, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Runs the service until it is interrupted."""
    name = f"hoi-{fingerprint(str(settings.store))[:8]}"
    with _sole_use(settings) as held:
        _check_address(host, port)
        with ray_session():
            logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
            _check_paths(model, settings)
            pools = rendering_pools(model.recipe, model.denoises, live_capacity(), is_service=True)
            http = {"host": host, "port": port}
            serve.start(proxy_location="HeadOnly", http_options=http, logging_config=QUIET)
            if (live := serve_address()) != f"{host}:{port}":
                raise InputError(f"this cluster's Serve listens on {live}: give those, or run `serve shutdown`")
            serve.delete(name)  # left by a command that was killed; two would both write the jobs
            ours = None
            try:
                try:
                    serve.run(application(model, settings, pools), name=name, logging_config=QUIET)
                except (RuntimeError, RayServeException) as error:
                    raise RunFailed(f"the service did not start: {last_line(error)}") from error
                ours = _deployed_at(name)
                announce(f"http://{f'[{host}]' if ':' in host else host}:{port}")
                while ours and _deployed_at(name) == ours:
                    held.raise_if_lost()
                    time.sleep(5)
                raise RunFailed("the service was deleted from the cluster")
            except KeyboardInterrupt:
                log.info("stopping; unfinished jobs go on at the next start")
            finally:
                if ours is None or _deployed_at(name) == ours:  # not a successor's, on the same cluster
                    delete_without_waiting(name)


def _deployed_at(name: str) -> float | None:
    application = serve.status().applications.get(name)
    return float(application.last_deployed_time_s) if application else None


def unattended_application(model: Renderer, settings: Settings) -> Any:
    """Builds the application for a RayService. Workers may join later, so the recipe sizes the pools."""
    _check_paths(model, settings)
    pools = rendering_pools(model.recipe, model.denoises, Capacity([], lambda: True), is_service=True)
    return application(model, settings, pools, takes_the_store=True)


@contextmanager
def _sole_use(settings: Settings) -> Iterator[Lease]:
    with lease(settings.store / "lease", f"another service is using {settings.store}") as held:
        open_store(settings)
        yield held


def _check_paths(model: Renderer, settings: Settings) -> None:
    folders = [root for root in settings.allowed if "://" not in root]
    require_shared([settings.store, settings.cache], folders + model.files, model.pretrained)


def application(model: Renderer, settings: Settings, pools: dict[str, Pool], takes_the_store: bool = False) -> Any:
    wish = model.recipe.rendering

    def deployed(name: str, replica: type, pool: Pool, slots: int, idle: int, *arguments: Any) -> Any:
        # Half full is the target, so the replicas double for as long as the scheduler keeps them full.
        scaling = {
            "min_replicas": min(idle, pool.count),
            "max_replicas": pool.count,
            "target_ongoing_requests": slots / 2,
        }
        return serve.deployment(
            replica,
            name=name,
            ray_actor_options={"num_cpus": pool.cpus, "num_gpus": pool.gpus},
            max_ongoing_requests=slots,
            autoscaling_config=scaling | {"initial_replicas": 1, "upscale_delay_s": 10, "downscale_delay_s": 600},
            **PATIENCE,
        ).bind(model, *arguments)

    inputs, render, encode = pools["inputs"], pools.get("render"), pools["encode"]
    handles = (
        deployed("Tracker", TrackReplica, inputs, TRACKING_THREADS, 1, settings, inputs.device),
        render and deployed("Renderer", RenderReplica, render, wish.batch, wish.idle_workers, render.device),
        deployed("Encoder", EncodeReplica, encode, 1, 1, settings),
    )
    counts = {"render": render.count if render else 1, "encode": encode.count}
    # One replica, since it alone writes the jobs. If it dies, Serve starts another, which reads them back.
    api = serve.deployment(
        serve.ingress()(Api), name="Api", ray_actor_options={"num_cpus": 0}, max_ongoing_requests=1000
    )
    return api.options(graceful_shutdown_timeout_s=5).bind(model, settings, counts, takes_the_store, *handles)


class Api:
    async def __init__(  # type: ignore[misc]
        self, model: Renderer, settings: Settings, most_replicas: dict[str, int], takes_the_store: bool, *handles: Any
    ) -> None:
        listen_on_this_node_only()
        self._held = ExitStack()
        self._lease = self._held.enter_context(_sole_use(settings)) if takes_the_store else Lease()
        tracker, renderer, encoder = handles
        methods = ((tracker, "prepare"), (renderer, "render"), (encoder, "encode"), (encoder, "finish"))
        prepare, render, encode, finish = (partial(_call, handle, method) for handle, method in methods)
        self._slots_a_replica = {"render": model.recipe.rendering.batch, "encode": 1}
        self._slots = {
            task: PrioritySemaphore(slots * most_replicas[task]) for task, slots in self._slots_a_replica.items()
        }
        self._resize_slots({})
        # Tracking is not cut into tasks, so one of its threads is kept for short videos.
        slots = self._slots | {"prepare": PrioritySemaphore(TRACKING_THREADS, kept_for_previews=1)}
        self._api = build_api(JobManager(settings, Workers(prepare, render, encode, finish, slots)), model)
        self._watch = asyncio.create_task(self._watch_replicas(serve.get_replica_context().app_name))

    def check_health(self) -> None:
        """Serve stops a replica for which this raises."""
        self._lease.raise_if_lost()

    def __del__(self) -> None:
        self._held.close()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api

    async def _watch_replicas(self, name: str) -> None:
        while True:
            await asyncio.sleep(2)
            with suppress(KeyError, RayError):  # the controller is restarting
                deployments = (await asyncio.to_thread(serve.status)).applications[name].deployments
                self._resize_slots(
                    {kind: status.replica_states.get("RUNNING", 0) for kind, status in deployments.items()}
                )

    def _resize_slots(self, running: dict[str, int]) -> None:
        for task, deployment in (("render", "Renderer"), ("encode", "Encoder")):
            self._slots[task].resize(self._slots_a_replica[task] * max(running.get(deployment, 0), 1))


async def _call(handle: Any, method: str, *arguments: Any) -> Any:
    try:
        return await getattr(handle, method).remote(*arguments)
    except RayActorError as error:
        raise WorkerLost from error
    except (RayError, RayServeException) as error:
        return TaskError("retryable", f"Ray Serve: {last_line(error)}")


class TrackReplica:
    def __init__(self, model: Renderer, settings: Settings, device: str) -> None:
        listen_on_this_node_only()
        self._worker = TrackWorker(model, settings, device)

    async def prepare(self, *arguments: Any) -> Any:
        return await asyncio.to_thread(self._worker.prepare, *arguments)


class RenderReplica:
    def __init__(self, model: Renderer, device: str) -> None:
        listen_on_this_node_only()
        self._worker = RenderWorker(model, device)
        self._render.set_max_batch_size(model.recipe.rendering.batch)

    async def render(self, spec: RenderSpec, task: WindowTask) -> TaskError | None:
        error: TaskError | None = await self._render((spec, task))
        return error

    @serve.batch(max_batch_size=1, batch_wait_timeout_s=0.05)
    async def _render(self, batch: list[tuple[RenderSpec, WindowTask]]) -> Any:
        return await asyncio.to_thread(self._worker.render, batch)


class EncodeReplica:
    def __init__(self, model: Renderer, settings: Settings) -> None:
        listen_on_this_node_only()
        self._worker = EncodeWorker(model, settings)

    async def encode(self, *arguments: Any) -> Any:
        return await asyncio.to_thread(self._worker.encode, *arguments)

    async def finish(self, *arguments: Any) -> Any:
        return await asyncio.to_thread(self._worker.finish, *arguments)


def _check_address(host: str, port: int) -> None:
    try:
        if is_embedded():  # on a cluster, the address is the head node's
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}:{port}: {error}") from error
