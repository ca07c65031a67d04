"""How many actors each stage of a job gets, and with what."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from hoi_core.errors import InputError
from hoi_core.recipe import Actors, Recipe

log = logging.getLogger(__name__)
PREPARE_STAGES = ("track", "encode", "cut")  # the last takes the CPUs that the others leave
# Which stage is the slow one depends on the footage, so they share the hardware and none of it waits.
CPU_SHARE = 0.33  # without GPUs, each core holds one actor of every stage
GPU_SHARE = 0.5  # SAM with a detector, and the VAEs, are small beside an H100's memory
RENDERER_SHARE = 0.75
CUTTERS_A_GPU, ENCODERS_A_GPU = 8, 2


class Capacity(NamedTuple):
    nodes: list[dict[str, float]]  # each one's resources
    can_grow: Callable[[], bool]  # whether an autoscaler can add some; slow to find out

    def total(self, resource: str) -> int:
        return int(sum(node.get(resource, 0) for node in self.nodes))


@dataclass(frozen=True)
class Pool:
    """A stage's actors, and what each of them reserves."""

    count: int
    cpus: float
    gpus: float = 0

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus} if self.gpus else {"CPU": self.cpus}

    @property
    def device(self) -> str:
        """Where its models go. Ray shows the GPUs even to actors that were given none."""
        return "cuda" if self.gpus else "cpu"

    def at_most(self, count: int) -> "Pool":
        return replace(self, count=min(self.count, count))


def preparation_pools(recipe: Recipe, most_useful: dict[str, int], capacity: Capacity) -> dict[str, Pool]:
    """Sizes the stages of `prepare`. They all run at once, so each needs at least one actor."""
    stated: dict[str, Actors] = {stage: getattr(recipe.preparation, stage) for stage in PREPARE_STAGES}
    default_gpus = GPU_SHARE if recipe.cluster.gpu else 0
    gpus = {stage: 0 if stage == "cut" else default_gpus for stage in stated}
    gpus |= {stage: actors.gpus for stage, actors in stated.items() if actors.gpus is not None}
    on_gpus = any(gpus.values())

    def wanted(units: int) -> dict[str, Pool]:
        pools = {}
        for stage, actors in stated.items():
            count = actors.count or units * (CUTTERS_A_GPU if on_gpus and not gpus[stage] else 1)
            cpus = actors.cpus or (1 if recipe.cluster.gpu else CPU_SHARE)
            pools[stage] = Pool(max(min(count, most_useful[stage]), 1), cpus, gpus[stage])
        return pools

    units = max(capacity.total("GPU" if on_gpus else "CPU"), 1)
    placed, full = _placed(wanted(units), capacity), wanted(max(units, recipe.cluster.workers))
    least = {stage: full[stage].count if actors.count else 1 for stage, actors in stated.items()}
    is_short = units < recipe.cluster.workers or any(placed[stage].count < least[stage] for stage in stated)
    return _grown_or_placed(full, placed, is_short and capacity.can_grow(), "cluster.gpu and preparation")


def rendering_pools(recipe: Recipe, denoises: bool, capacity: Capacity, is_service: bool = False) -> dict[str, Pool]:
    """Sizes `inputs`, which tracks and cuts out, `render`, which runs the DiTs, and `encode`, on CPUs.

    A catalog ends its tracking before it renders, so each has all the GPUs. In a service one tracker runs beside them.
    """
    stated, can_grow, gpus, cpus = (
        recipe.rendering,
        cache(capacity.can_grow),
        capacity.total("GPU"),
        capacity.total("CPU"),
    )
    on_gpus = bool(gpus or (recipe.cluster.gpu and can_grow())) if stated.gpu is None else stated.gpu
    each = stated.ulysses if denoises else 1
    units = stated.workers or max(((gpus if on_gpus else cpus) or recipe.cluster.workers) // each, 1)
    if on_gpus:  # SAM is small enough to share a GPU with the DiTs, and two renderers are too large to
        inputs = Pool(1, 1, 1 - RENDERER_SHARE) if is_service else Pool(2 * units * each, 1, GPU_SHARE)
        render = Pool(units, each, each if each > 1 else RENDERER_SHARE)
        encode = Pool(stated.encoders or (ENCODERS_A_GPU * units * each if denoises else max(cpus, 1)), 1)
    else:
        inputs, render = Pool(1 if is_service else units * each, CPU_SHARE), Pool(units, each * CPU_SHARE)
        encode = Pool(stated.encoders or max(cpus, 1), CPU_SHARE)
    others = {"render": render, "encode": encode} if denoises else {"encode": encode}
    wanted = {"inputs": inputs} | others
    placed = (
        _placed(wanted, capacity) if is_service else _placed({"inputs": inputs}, capacity) | _placed(others, capacity)
    )
    least = {"inputs": 1, "render": stated.workers or 1, "encode": stated.encoders or 1}
    is_short = any(pool.count < least[stage] for stage, pool in placed.items())
    return _grown_or_placed(wanted, placed, is_short and can_grow(), "rendering")


def _placed(wanted: dict[str, Pool], capacity: Capacity) -> dict[str, Pool]:
    """Shrinks the pools to what fits on the nodes, placing one actor of each in turn."""
    free, counts, growing = [dict(node) for node in capacity.nodes], dict.fromkeys(wanted, 0), list(wanted)
    while growing:
        for stage in growing[:]:
            if counts[stage] < wanted[stage].count and _reserve(free, wanted[stage].resources):
                counts[stage] += 1
            else:
                growing.remove(stage)
    return {stage: pool.at_most(counts[stage]) for stage, pool in wanted.items()}


def _grown_or_placed(wanted: dict[str, Pool], placed: dict[str, Pool], grows: bool, fields: str) -> dict[str, Pool]:
    if grows:
        log.info("the autoscaler is asked for more nodes; work starts as they come")
        return wanted
    for stage, pool in placed.items():
        if not pool.count:
            needs = " and ".join(f"{amount:g} {name}" for name, amount in pool.resources.items())
            raise InputError(f"Ray has no room for a {stage} actor with {needs}: see the recipe's {fields}")
    return placed


def _reserve(free: list[dict[str, float]], resources: dict[str, float]) -> bool:
    """Takes the resources from a node that has room: first one without GPUs, as Ray keeps CPU work off those."""
    for node in sorted(free, key=lambda node: "GPU" in node):
        if all(node.get(name, 0) >= amount - 1e-6 for name, amount in resources.items()):
            for name, amount in resources.items():
                node[name] -= amount
            return True
    return False
