"""Every use of Ray's private API. pyproject.toml caps Ray's version for this file: check it before raising the cap."""

import json
import os
import re
import tempfile
import time
import uuid
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental.internal_kv import _internal_kv_get

from hoi_pipelines.cluster.session import is_embedded

REPORT_SECONDS = 12  # an autoscaler reports every five


def can_grow() -> bool:
    """Whether an autoscaler can add nodes. Ray has no public call for this."""
    if is_embedded():
        return False
    if is_autoscaler_v2(fetch_from_server=True):  # KubeRay turns it on for fixed clusters too
        on_the_head = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})
        return not ray.get(on_the_head(_autoscaler_only_watches).remote())
    # Version 1 also watches fixed clusters, where it names each node's type after the node.
    for _ in range(REPORT_SECONDS):
        report = json.loads(_internal_kv_get("__autoscaling_status") or "{}").get("autoscaler_report", {})
        if node_types := [*report.get("active_nodes", ()), *(report.get("idle_nodes") or ())]:
            return not {f"node_{node['NodeID']}" for node in ray.nodes()}.issuperset(node_types)
        time.sleep(1)
    return False


def _autoscaler_only_watches() -> bool:
    """Whether the autoscaler is read-only. One that can add nodes has a configuration, or its own container."""
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    commands = (" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
    ours = re.compile(rf"autoscaler/v2/monitor\.py .*--gcs-address=\S+:{port}\b")
    return any(ours.search(command) and "--autoscaling-config" not in command for command in commands)


def listen_on_this_node_only() -> None:
    """Binds a Serve replica's gRPC port to its node's address. Ray would open it on all interfaces."""
    from ray._common.network_utils import build_address
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    address = build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)


def serve_address() -> str:
    """The `host:port` of the cluster's Serve proxy, which may have been started by someone else."""
    from ray.serve.context import _get_global_client

    return "{0.host}:{0.port}".format(_get_global_client().http_config)


def delete_without_waiting(application: str) -> None:
    from ray import serve

    serve.delete(application, _blocking=False)


def file_rendezvous() -> Any:
    """A Ray Train config that starts torch's process group through a file. Its TCP store listens on every interface."""
    from ray.train.torch import TorchConfig

    class FileBackend(TorchConfig().backend_cls):  # type: ignore[misc]
        def on_start(self, worker_group: Any, config: TorchConfig) -> None:
            self._folder = tempfile.TemporaryDirectory()
            store = Path(self._folder.name, uuid.uuid4().hex).as_uri()
            backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
            worker_group.execute(_init_process_group, backend, store, config.timeout_s)

    class FileConfig(TorchConfig):
        backend_cls = FileBackend

    return FileConfig()


def _init_process_group(backend: str, store: str, timeout_seconds: int) -> None:
    import torch.distributed as dist

    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(context.get_local_rank()), WORLD_SIZE=str(size))  # for DeepSpeed
    dist.init_process_group(backend, store, timedelta(seconds=timeout_seconds), size, rank)
