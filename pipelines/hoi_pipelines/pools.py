"""How many actors each stage of `prepare` gets, and with what."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from hoi_core.errors import InputError
from hoi_core.recipe import Actors, Recipe

log = logging.getLogger(__name__)
STAGES = ("track", "encode", "cut")  # the last takes the CPUs that the others leave
# Which stage is the slow one depends on the footage, so they share the hardware and none of it waits.
CPU_SHARE = 0.33  # without GPUs, each core holds one actor of every stage
GPU_SHARE = 0.5  # SAM with a detector, and the VAEs, are small beside an H100's memory
CUTTERS_A_GPU = 8


@dataclass(frozen=True)
class Share:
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
    share: Share
    count: int


def share_of(stage: str, recipe: Recipe) -> Share:
    wish: Actors = getattr(recipe.preparation, stage)
    gpus = GPU_SHARE if recipe.cluster.gpu and stage != "cut" else 0
    return Share(wish.cpus or (1 if recipe.cluster.gpu else CPU_SHARE), gpus if wish.gpus is None else wish.gpus)


def plan_pools(
    recipe: Recipe, most_useful: dict[str, int], nodes: list[dict[str, float]], can_grow: Callable[[], bool]
) -> dict[str, Pool]:
    """Hands out one actor to each stage in turn while there is room. All run at once, so each needs at least one."""
    shares = {stage: share_of(stage, recipe) for stage in STAGES}
    on_gpus = any(share.gpus for share in shares.values())
    units = max(int(sum(node.get("GPU" if on_gpus else "CPU", 0) for node in nodes)), 1)

    def wanted(stage: str, units: int) -> int:
        each = CUTTERS_A_GPU if on_gpus and not shares[stage].gpus else 1
        return min(getattr(recipe.preparation, stage).count or each * units, most_useful[stage])

    free, counts = [dict(node) for node in nodes], dict.fromkeys(STAGES, 0)
    growing = list(STAGES)
    while growing:
        for stage in growing[:]:
            if counts[stage] < wanted(stage, units) and _take(free, shares[stage]):
                counts[stage] += 1
            else:
                growing.remove(stage)

    full = {stage: max(wanted(stage, max(units, recipe.cluster.workers)), 1) for stage in STAGES}
    is_short = (
        not all(counts.values())
        or units < recipe.cluster.workers
        or any(getattr(recipe.preparation, stage).count and counts[stage] < full[stage] for stage in STAGES)
    )
    if is_short and can_grow():
        log.info("the autoscaler is asked for more nodes; work starts as they come")
        return {stage: Pool(shares[stage], full[stage]) for stage in STAGES}
    if starved := [stage for stage in STAGES if not counts[stage]]:
        needs = " and ".join(f"{amount:g} {name}" for name, amount in shares[starved[0]].resources.items())
        raise InputError(
            f"Ray has no room for a {starved[0]} actor with {needs}: see the recipe's cluster.gpu and preparation"
        )
    return {stage: Pool(shares[stage], counts[stage]) for stage in STAGES}


def _take(free: list[dict[str, float]], share: Share) -> bool:
    """From a node without GPUs if one has room, as Ray keeps CPU work off the GPU nodes."""
    for node in sorted(free, key=lambda node: "GPU" in node):
        if all(node.get(name, 0) >= amount - 1e-6 for name, amount in share.resources.items()):
            for name, amount in share.resources.items():
                node[name] -= amount
            return True
    return False
