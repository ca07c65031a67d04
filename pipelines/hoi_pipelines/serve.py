"""`hoi serve`: the API and three pools of workers as Ray Serve deployments."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException

from hoi_core.errors import InputError, RunFailed, last_line
from hoi_core.lease import lease
from hoi_core.render.model import Model
from hoi_core.render.order import Order
from hoi_core.render.steps import Step
from hoi_core.service.api import build_api
from hoi_core.service.gate import Gate
from hoi_core.service.jobs import open_store
from hoi_core.service.office import Office
from hoi_core.service.runner import WorkerLost, Workers
from hoi_core.service.settings import Settings
from hoi_core.service.work import Finisher, Painter, Preparer, Trouble
from hoi_core.store import fingerprint
from hoi_pipelines.pools import Pool, rendering_pools
from hoi_pipelines.resources import can_grow, live_nodes
from hoi_pipelines.runtime import is_embedded, ray_session
from hoi_pipelines.shared_paths import require_shared

log = logging.getLogger(__name__)
TRACKING_THREADS = 3
QUIET = {"log_level": "WARNING", "enable_access_log": False}
# A replica that loads 60 GB is slow to answer, and one that is scaled down may finish its window.
PATIENCE = {"health_check_timeout_s": 300, "graceful_shutdown_timeout_s": 600, "graceful_shutdown_wait_loop_s": 0.5}


def run_service(model: Model, settings: Settings, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Until it is interrupted."""
    name = f"hoi-{fingerprint(str(settings.store))[:8]}"
    with _sole_use(settings):
        _check_address(host, port)
        with ray_session():
            logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
            _check_paths(model, settings)
            pools = rendering_pools(model.recipe, model.denoises, live_nodes(), can_grow, is_service=True)
            http = {"host": host, "port": port}
            serve.start(proxy_location="HeadOnly", http_options=http, logging_config=QUIET)
            live = serve.context._get_global_client().http_config
            if (live.host, live.port) != (host, port):
                raise InputError(
                    f"this cluster's Serve listens on {live.host}:{live.port}: give those, or run `serve shutdown`"
                )
            serve.delete(name)  # left by a command that was killed; two would both write the jobs
            try:
                try:
                    serve.run(application(model, settings, pools), name=name, logging_config=QUIET)
                except (RuntimeError, RayServeException) as error:
                    raise RunFailed(f"the service did not start: {last_line(error)}") from error
                announce(f"http://{f'[{host}]' if ':' in host else host}:{port}")
                while name in serve.status().applications:
                    time.sleep(5)
                raise RunFailed("the service was deleted from the cluster")
            except KeyboardInterrupt:
                log.info("stopping; unfinished jobs go on at the next start")
            finally:
                serve.delete(name, _blocking=False)


def unattended_application(model: Model, settings: Settings) -> Any:
    """For a cluster that runs it with no command beside it. Workers may join later, so the recipe sizes the pools."""
    _check_paths(model, settings)
    pools = rendering_pools(model.recipe, model.denoises, [], lambda: True, is_service=True)
    return application(model, settings, pools, takes_the_store=True)


@contextmanager
def _sole_use(settings: Settings) -> Iterator[None]:
    with lease(settings.store / "lease", f"another service is using {settings.store}"):
        open_store(settings)
        yield


def _check_paths(model: Model, settings: Settings) -> None:
    folders = [root for root in settings.allowed if "://" not in root]
    require_shared([settings.store, settings.cache], folders + model.files, model.pretrained)


def application(model: Model, settings: Settings, pools: dict[str, Pool], takes_the_store: bool = False) -> Any:
    wish = model.recipe.rendering

    def deployed(replica: type, pool: Pool, slots: int, idle: int, *arguments: Any) -> Any:
        # Half full is the target, so the replicas double for as long as their gate keeps them full.
        scaling = {
            "min_replicas": min(idle, pool.count),
            "max_replicas": pool.count,
            "target_ongoing_requests": slots / 2,
        }
        return serve.deployment(
            replica,
            ray_actor_options={"num_cpus": pool.share.cpus, "num_gpus": pool.share.gpus},
            max_ongoing_requests=slots,
            autoscaling_config=scaling | {"initial_replicas": 1, "upscale_delay_s": 10, "downscale_delay_s": 600},
            **PATIENCE,
        ).bind(model, *arguments)

    inputs, render, encode = pools["inputs"], pools.get("render"), pools["encode"]
    handles = (
        deployed(Tracker, inputs, TRACKING_THREADS, 1, settings, inputs.share.device),
        render and deployed(Renderer, render, wish.batch, wish.idle_workers, render.share.device),
        deployed(Encoder, encode, 1, 1, settings),
    )
    counts = {"render": render.count if render else 1, "encode": encode.count}
    # One replica, since it alone writes the jobs. If it dies, Serve starts another, which reads them back.
    api = serve.deployment(
        serve.ingress()(Api), name="Api", ray_actor_options={"num_cpus": 0}, max_ongoing_requests=1000
    )
    return api.options(graceful_shutdown_timeout_s=5).bind(model, settings, counts, takes_the_store, *handles)


class Api:
    async def __init__(  # type: ignore[misc]
        self, model: Model, settings: Settings, most_replicas: dict[str, int], takes_the_store: bool, *handles: Any
    ) -> None:
        _listen_on_this_node_only()
        self._held = ExitStack()
        if takes_the_store:
            self._held.enter_context(_sole_use(settings))
        tracker, renderer, encoder = handles
        methods = ((tracker, "prepare"), (renderer, "render"), (encoder, "encode"), (encoder, "finish"))
        prepare, render, encode, finish = (partial(_call, handle, method) for handle, method in methods)
        self._slots_each = {"render": model.recipe.rendering.batch, "encode": 1}
        self._gates = {task: Gate(slots * most_replicas[task]) for task, slots in self._slots_each.items()}
        self._fit_gates({})
        # Tracking is not cut into tasks, so one of its threads is kept for short videos.
        gates = self._gates | {"prepare": Gate(TRACKING_THREADS, kept_for_previews=1)}
        self._api = build_api(Office(settings, Workers(prepare, render, encode, finish, gates)), model)
        self._watch = asyncio.create_task(self._watch_replicas(serve.get_replica_context().app_name))

    def __del__(self) -> None:
        self._held.close()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api

    async def _watch_replicas(self, name: str) -> None:
        while True:
            await asyncio.sleep(2)
            with suppress(KeyError, RayError):  # the controller is restarting
                deployments = (await asyncio.to_thread(serve.status)).applications[name].deployments
                self._fit_gates({kind: status.replica_states.get("RUNNING", 0) for kind, status in deployments.items()})

    def _fit_gates(self, running: dict[str, int]) -> None:
        for task, deployment in (("render", "Renderer"), ("encode", "Encoder")):
            self._gates[task].resize(self._slots_each[task] * max(running.get(deployment, 0), 1))


async def _call(handle: Any, method: str, *arguments: Any) -> Any:
    try:
        return await getattr(handle, method).remote(*arguments)
    except RayActorError as error:
        raise WorkerLost from error
    except (RayError, RayServeException) as error:
        return Trouble(f"Ray Serve: {last_line(error)}", may_pass=True)


class Tracker:
    def __init__(self, model: Model, settings: Settings, device: str) -> None:
        _listen_on_this_node_only()
        self._preparer = Preparer(model, settings, device)

    async def prepare(self, *arguments: Any) -> Any:
        return await asyncio.to_thread(self._preparer.prepare, *arguments)


class Renderer:
    def __init__(self, model: Model, device: str) -> None:
        _listen_on_this_node_only()
        self._painter = Painter(model, device)
        self._render.set_max_batch_size(model.recipe.rendering.batch)

    async def render(self, order: Order, step: Step) -> Trouble | None:
        trouble: Trouble | None = await self._render((order, step))
        return trouble

    @serve.batch(max_batch_size=1, batch_wait_timeout_s=0.05)
    async def _render(self, batch: list[tuple[Order, Step]]) -> Any:
        return await asyncio.to_thread(self._painter.render, batch)


class Encoder:
    def __init__(self, model: Model, settings: Settings) -> None:
        _listen_on_this_node_only()
        self._finisher = Finisher(model, settings)

    async def encode(self, *arguments: Any) -> Any:
        return await asyncio.to_thread(self._finisher.encode, *arguments)

    async def finish(self, *arguments: Any) -> Any:
        return await asyncio.to_thread(self._finisher.finish, *arguments)


def _listen_on_this_node_only() -> None:
    """Each replica opens a gRPC port on all interfaces, with no setting for it. The embedded node is on loopback."""
    from ray._common.network_utils import build_address
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    address = build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)


def _check_address(host: str, port: int) -> None:
    try:
        if is_embedded():  # on a cluster, the address is the head node's
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}:{port}: {error}") from error
