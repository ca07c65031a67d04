"""What the cluster can hold, and asking each of its nodes."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError

from hoi_core.errors import InputError
from hoi_core.recipe import Cluster
from hoi_pipelines.cluster.pools import Capacity
from hoi_pipelines.cluster.ray_internals import can_grow

log = logging.getLogger(__name__)
ANSWER_SECONDS = 120
Answer = TypeVar("Answer")


def worker_resources(cluster: Cluster) -> dict[str, int]:
    return {"CPU": cluster.cpus, "GPU": 1} if cluster.gpu else {"CPU": cluster.cpus}


def live_capacity() -> Capacity:
    return Capacity([node["Resources"] for node in ray.nodes() if node["Alive"]], can_grow)


def node_ids(with_room_for: dict[str, int] | None = None) -> dict[str, str]:
    """The live nodes' ids, by a name for messages."""
    return {
        f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})": node["NodeID"]
        for node in ray.nodes()
        if node["Alive"] and all(node["Resources"].get(name, 0) >= n for name, n in (with_room_for or {}).items())
    }


def ask(nodes: dict[str, str], question: Callable[..., Answer], *arguments: Any) -> dict[str, Answer | Exception]:
    """Runs `question` on each node, and returns the answers by name. It needs no free CPU."""
    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(question)
    asked = {
        name: task.options(label_selector={"ray.io/node-id": node}).remote(*arguments) for name, node in nodes.items()
    }
    _, silent = ray.wait(list(asked.values()), num_returns=len(asked), timeout=ANSWER_SECONDS) if asked else ([], [])
    answers: dict[str, Answer | Exception] = {}
    for name, reference in sorted(asked.items()):
        if reference in silent:
            ray.cancel(reference, force=True)
            answers[name] = TimeoutError(f"no answer in {ANSWER_SECONDS} s")
            continue
        try:
            answers[name] = ray.get(reference)
        except RayError as error:
            answers[name] = error
    return answers


def slots(each: dict[str, int]) -> int:
    """How many workers of this size the nodes that are up now can hold."""
    return sum(int(min(node.get(name, 0) // amount for name, amount in each.items())) for node in live_capacity().nodes)


def require(count: int, each: dict[str, int]) -> None:
    """Refuses what the cluster can never hold, since Ray would wait for ever."""
    if (available := slots(each)) >= count:
        return
    needs = " and ".join(f"{amount} {name}" for name, amount in each.items())
    wanted = f"{count} {'workers' if count > 1 else 'worker'} with {needs} each"
    if not can_grow():
        raise InputError(f"the recipe's cluster section asks Ray for {wanted}, but it has room for {available}")
    log.info("waiting for the autoscaler: the job needs %s, and there is room for %d now", wanted, available)


def is_on_one_machine() -> bool:
    """Whether every node is bound to loopback, as the embedded Ray is."""
    return all(node["NodeManagerAddress"] in ("127.0.0.1", "::1", "localhost") for node in ray.nodes())
