"""How a job divides a cluster among its stages."""

import pytest

from hoi_core.errors import InputError
from hoi_pipelines.cluster.pools import Capacity, preparation_pools, rendering_pools
from support import recipe_of

MANY = dict.fromkeys(("cut", "track", "encode"), 19_000)
H100S = {"CPU": 96, "GPU": 8}


def sizes(recipe, nodes, useful=MANY, grows=False):
    pools = preparation_pools(recipe, useful, Capacity(nodes, lambda: grows))
    return [(pools[stage].count, pools[stage].device) for stage in MANY]


def test_each_gpu_holds_a_tracker_and_an_encoder_and_cutting_takes_cpus():
    assert sizes(recipe_of("wan14b"), [H100S] * 2) == [(128, "cpu"), (16, "cuda"), (16, "cuda")]
    assert sizes(recipe_of("wan14b"), [{"CPU": 20, "GPU": 8}]) == [(6, "cpu"), (7, "cuda"), (7, "cuda")]


def test_a_stage_takes_what_the_recipe_says_and_no_more_than_it_can_use():
    recipe = recipe_of("wan14b", "preparation={track: {count: 6, gpus: 1}, encode: {count: 2, gpus: 1}}")
    assert sizes(recipe, [H100S], MANY | {"cut": 3}) == [(3, "cpu"), (6, "cuda"), (2, "cuda")]


def test_a_cluster_without_gpus_is_refused_unless_it_can_grow():
    with pytest.raises(InputError, match=r"no room for a track actor with 1 CPU and 0\.5 GPU"):
        sizes(recipe_of("wan14b"), [{"CPU": 4}])
    assert sizes(recipe_of("wan14b"), [{"CPU": 4}], grows=True) == [(64, "cpu"), (8, "cuda"), (8, "cuda")]


@pytest.mark.parametrize("has_dits", [True, False])
@pytest.mark.parametrize(("name", "device"), [("wan14b", "cuda"), ("small", "cpu")])
def test_an_idle_autoscaler_is_asked_for_the_recipes_device_to_track_on(has_dits, name, device):
    assert rendering_pools(recipe_of(name), has_dits, Capacity([{}], lambda: True))["inputs"].device == device


def test_rendering_takes_every_gpu_and_a_service_fits_on_one():
    def counts(nodes, *overrides, grows=False, **kind):
        pools = rendering_pools(recipe_of("wan14b", *overrides), True, Capacity(nodes, lambda: grows), **kind)
        return {stage: (pool.count, pool.device) for stage, pool in pools.items()}

    assert counts([H100S] * 2) == {"inputs": (32, "cuda"), "render": (16, "cuda"), "encode": (32, "cpu")}
    one = counts([{"CPU": 8, "GPU": 1}], is_service=True)
    assert one == {"inputs": (1, "cuda"), "render": (1, "cuda"), "encode": (2, "cpu")}
    assert counts([H100S] * 2, "rendering.ulysses=4")["render"] == (4, "cuda")
    assert counts([H100S], "rendering.ulysses=2", is_service=True)["render"] == (3, "cuda")  # one GPU has the tracker
    assert counts([{"CPU": 2}])["render"] == (2, "cpu")
    assert counts([{"CPU": 2}], "rendering.workers=24", grows=True)["render"] == (24, "cuda")
    with pytest.raises(InputError, match="no room"):
        counts([{"CPU": 2}], "rendering.gpu=true")
