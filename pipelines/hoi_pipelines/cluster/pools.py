"""How many actors each stage of a job gets, and with what."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from hoi_core.errors import InputError
from hoi_core.recipe import Actors, Recipe

log = logging.getLogger(__name__)
PREPARE_STAGES = ("track", "encode", "cut")  # the last takes the CPUs that the others leave
# Which stage is the slow one depends on the footage, so they share the hardware and none of it waits.
CPU_SHARE = 0.33  # without GPUs, each core holds one actor of every stage
GPU_SHARE = 0.5  # SAM with a detector, and the VAEs, are small beside an H100's memory
RENDERER_SHARE = 0.75
CUTTERS_A_GPU, ENCODERS_A_GPU = 8, 2


@dataclass(frozen=True)
class ActorResources:
    cpus: float
    gpus: float

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus} if self.gpus else {"CPU": self.cpus}

    @property
    def device(self) -> str:
        """Ray shows the GPUs even to actors that were given none."""
        return "cuda" if self.gpus else "cpu"


@dataclass(frozen=True)
class Pool:
    share: ActorResources
    count: int

    def at_most(self, count: int) -> "Pool":
        return Pool(self.share, min(self.count, count))


def share_of(stage: str, recipe: Recipe) -> ActorResources:
    wish: Actors = getattr(recipe.preparation, stage)
    gpus = GPU_SHARE if recipe.cluster.gpu and stage != "cut" else 0
    return ActorResources(
        wish.cpus or (1 if recipe.cluster.gpu else CPU_SHARE), gpus if wish.gpus is None else wish.gpus
    )


def plan_pools(
    recipe: Recipe, most_useful: dict[str, int], nodes: list[dict[str, float]], can_grow: Callable[[], bool]
) -> dict[str, Pool]:
    """For `prepare`. Its stages all run at once, so each needs at least one actor."""
    shares = {stage: share_of(stage, recipe) for stage in PREPARE_STAGES}
    on_gpus = any(share.gpus for share in shares.values())
    units = max(int(sum(node.get("GPU" if on_gpus else "CPU", 0) for node in nodes)), 1)

    def wanted(stage: str, units: int) -> int:
        each = CUTTERS_A_GPU if on_gpus and not shares[stage].gpus else 1
        return min(getattr(recipe.preparation, stage).count or each * units, most_useful[stage])

    counts = _hand_out({stage: Pool(shares[stage], wanted(stage, units)) for stage in PREPARE_STAGES}, nodes)
    full = {stage: max(wanted(stage, max(units, recipe.cluster.workers)), 1) for stage in PREPARE_STAGES}
    is_short = (
        not all(counts.values())
        or units < recipe.cluster.workers
        or any(getattr(recipe.preparation, stage).count and counts[stage] < full[stage] for stage in PREPARE_STAGES)
    )
    if is_short and can_grow():
        log.info("the autoscaler is asked for more nodes; work starts as they come")
        return {stage: Pool(shares[stage], full[stage]) for stage in PREPARE_STAGES}
    return _if_all_fit(shares, counts, "cluster.gpu and preparation")


def rendering_pools(
    recipe: Recipe,
    has_dits: bool,
    nodes: list[dict[str, float]],
    can_grow: Callable[[], bool],
    is_service: bool = False,
) -> dict[str, Pool]:
    """`inputs` tracks and cuts out, `render` runs the DiTs, and `encode` does the rest, on CPUs.

    A catalog ends its tracking before it renders, so each has all the GPUs. In a service one tracker runs beside them.
    """
    wish, growing = recipe.rendering, cache(can_grow)
    gpus, cpus = (int(sum(node.get(name, 0) for node in nodes)) for name in ("GPU", "CPU"))
    on_gpus = bool(gpus or (recipe.cluster.gpu and growing())) if wish.gpu is None else wish.gpu
    each = wish.ulysses if has_dits else 1
    units = wish.workers or max(((gpus if on_gpus else cpus) or recipe.cluster.workers) // each, 1)
    renderer = (
        ActorResources(each, each if each > 1 else RENDERER_SHARE) if on_gpus else ActorResources(each * CPU_SHARE, 0)
    )
    on_a_cpu = ActorResources(1 if on_gpus else CPU_SHARE, 0)
    # SAM is small enough to share a GPU with the DiTs, and two renderers are too large to.
    tracker = ActorResources(1, 1 - RENDERER_SHARE if is_service else GPU_SHARE) if on_gpus else on_a_cpu
    inputs = {"inputs": Pool(tracker, 1 if is_service else units * each * (2 if on_gpus else 1))}
    others = {"render": Pool(renderer, units)} if has_dits else {}
    encoders = ENCODERS_A_GPU * units * each if on_gpus and has_dits else max(cpus, 1)
    others["encode"] = Pool(on_a_cpu, wish.encoders or encoders)
    wishes = inputs | others
    counts = _hand_out(wishes, nodes) if is_service else _hand_out(inputs, nodes) | _hand_out(others, nodes)
    stated = {"render": wish.workers, "encode": wish.encoders}
    if any(count < (stated.get(stage) or 1) for stage, count in counts.items()) and growing():
        log.info("the autoscaler is asked for more nodes; work starts as they come")
        return wishes
    return _if_all_fit({stage: pool.share for stage, pool in wishes.items()}, counts, "rendering")


def _hand_out(wishes: dict[str, Pool], nodes: list[dict[str, float]]) -> dict[str, int]:
    """One actor to each stage in turn, while there is room."""
    free, counts, growing = [dict(node) for node in nodes], dict.fromkeys(wishes, 0), list(wishes)
    while growing:
        for stage in growing[:]:
            if counts[stage] < wishes[stage].count and _take(free, wishes[stage].share):
                counts[stage] += 1
            else:
                growing.remove(stage)
    return counts


def _if_all_fit(shares: dict[str, ActorResources], counts: dict[str, int], fields: str) -> dict[str, Pool]:
    if starved := [stage for stage in shares if not counts[stage]]:
        needs = " and ".join(f"{amount:g} {name}" for name, amount in shares[starved[0]].resources.items())
        raise InputError(f"Ray has no room for a {starved[0]} actor with {needs}: see the recipe's {fields}")
    return {stage: Pool(shares[stage], counts[stage]) for stage in shares}


def _take(free: list[dict[str, float]], share: ActorResources) -> bool:
    """From a node without GPUs if one has room, as Ray keeps CPU work off the GPU nodes."""
    for node in sorted(free, key=lambda node: "GPU" in node):
        if all(node.get(name, 0) >= amount - 1e-6 for name, amount in share.resources.items()):
            for name, amount in share.resources.items():
                node[name] -= amount
            return True
    return False
