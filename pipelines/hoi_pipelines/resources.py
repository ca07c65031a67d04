"""What the cluster can hold."""

import logging

import ray

from hoi_core.errors import InputError
from hoi_core.recipe import Cluster

log = logging.getLogger(__name__)


def worker_resources(cluster: Cluster) -> dict[str, int]:
    return {"CPU": cluster.cpus, "GPU": 1} if cluster.gpu else {"CPU": cluster.cpus}


def slots(each: dict[str, int]) -> int:
    """How many workers of this size the nodes that are up now can hold."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return sum(int(min(node.get(name, 0) // amount for name, amount in each.items())) for node in nodes)


def require(count: int, each: dict[str, int]) -> None:
    """Refuses what the cluster can never hold, since Ray would wait for ever."""
    if (available := slots(each)) >= count:
        return
    wanted = f"{count} worker{'s' * (count > 1)} with {' and '.join(f'{n} {name}' for name, n in each.items())} each"
    limits = autoscaler_limits()
    if limits is None or any(limits.get(name, 0) < count * amount for name, amount in each.items()):
        capacity = f"it has room for {available}" if limits is None else "its autoscaler's limits are lower"
        raise InputError(f"the recipe's cluster section asks Ray for {wanted}, but {capacity}")
    log.info("waiting for the autoscaler: the job needs %s, and there is room for %d now", wanted, available)


def autoscaler_limits() -> dict[str, int] | None:
    """The most of each resource that the cluster can grow to; None if it is fixed. Ray has no public call for this."""
    limits: dict[str, int] | None = ray._private.state.state.get_max_resources_from_cluster_config()
    return limits
