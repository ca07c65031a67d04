"""The loss and the sampler against an oracle that knows the clean latents, so that both share one convention."""

import pytest
import torch

from hoi_core.models.families import family_of
from hoi_core.models.flow import Denoiser, flow_loss, sample
from hoi_core.recipe import STAGES
from support import for_both, recipe_of

SEEDS = [3, 4]
DATA, CONDITION = torch.randn(2, 2, 16, 1, 4, 8, generator=torch.Generator().manual_seed(0))
HOLE = torch.zeros(2, 4, 1, 4, 8)
HOLE[..., :2] = 1  # a quarter of the cells
INSIDE = HOLE[:, :1]
BATCH = {"latents": DATA, "condition": CONDITION, "hole": HOLE}


class NoTransformer:
    is_cache_enabled = False


def oracle(stage, *overrides, name="wan14b", error=0.0):
    """A denoiser whose DiT is replaced by the right answer plus `error`."""
    denoiser = Denoiser(family_of(recipe_of(name, *overrides), stage), NoTransformer(), {})

    def predict(transformer, noisy, sigma, cond):
        if name == "small":  # it predicts a correction to the condition
            return DATA - cond["condition"] + error
        # noisy = (1 - sigma) data + sigma noise, and the velocity is noise - data.
        return (noisy - DATA) / sigma.view(-1, 1, 1, 1, 1) + error

    denoiser.family.predict = predict
    return denoiser


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ["wan14b", "paper", "small"])
def test_the_oracle_has_no_loss(stage, name):
    assert flow_loss(oracle(stage, name=name), BATCH, SEEDS).max() < 1e-6


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ["wan14b", "small"])
@pytest.mark.parametrize("euler", [False, True])
def test_sampling_with_the_oracle_gives_the_data(stage, name, euler):
    denoiser = oracle(stage, *for_both(f"sampling.euler={euler}"), name=name)
    sampled = sample(denoiser, {"condition": CONDITION, "hole": HOLE}, SEEDS)
    assert torch.allclose(sampled, DATA, atol=2e-3)  # UniPC rounds its timesteps to thousandths


@pytest.mark.parametrize("outside_weight", [0, 0.3, 1])
def test_an_error_counts_fully_inside_the_hole_and_by_its_weight_outside(outside_weight):
    inside, outside = (
        flow_loss(oracle("video", f"video.training.outside_weight={outside_weight}", error=2 * where), BATCH, SEEDS)
        for where in (INSIDE, 1 - INSIDE)
    )
    total_weight = 0.25 + 0.75 * outside_weight
    assert inside.tolist() == pytest.approx([4 * 0.25 / total_weight] * 2, abs=1e-4)
    assert outside.tolist() == pytest.approx([4 * 0.75 * outside_weight / total_weight] * 2, abs=1e-4)


def test_the_huber_loss_is_linear_in_large_errors():
    loss = flow_loss(oracle("video", "video.training.huber=0.1", error=50.0), BATCH, SEEDS)
    assert loss.tolist() == pytest.approx([2 * 0.1 * 50] * 2, rel=0.01)


def test_guidance_moves_away_from_the_negative_prompt():
    denoiser = oracle("video", "video={sampling: {guidance: 3, euler: true}}")
    denoiser.prompts = {"text": torch.tensor([1.0, 0.0]).view(2, 1, 1, 1, 1)}  # the clean value that each asks for
    denoiser.family.predict = lambda _, noisy, sigma, cond: (noisy - cond["text"]) / sigma.view(-1, 1, 1, 1, 1)
    assert torch.allclose(sample(denoiser, {"condition": CONDITION}, SEEDS), torch.tensor(3.0), atol=1e-4)


def test_product_guidance_moves_away_from_the_hole_without_its_product_and_adds_to_the_prompts():
    settings = "video={sampling: {guidance: 3, product_guidance: 2, euler: true}, training: {product_dropout: 0.1}}"
    denoiser = oracle("video", settings)
    denoiser.prompts = {"text": torch.tensor([1.0, 0.0]).view(2, 1, 1, 1, 1)}
    denoiser.family.predict = lambda _, noisy, sigma, cond: (
        (noisy - cond["text"] - cond["condition"]) / sigma.view(-1, 1, 1, 1, 1)
    )
    condition = (10 + 5 * INSIDE).expand_as(DATA)  # the product adds 5 to its surroundings
    sampled = sample(denoiser, {"condition": condition, "hole": HOLE}, SEEDS)
    assert torch.allclose(sampled, 3 + 10 + 2 * 5 * INSIDE, atol=1e-3)


def test_dropout_takes_the_product_and_its_photo_from_that_share_of_samples():
    denoiser, seen = oracle("keyframe", "keyframe.training.product_dropout=0.25"), []
    denoiser.family.predict = lambda _, noisy, sigma, cond: seen.append(cond) or noisy
    batch = {name: tensor[:1].expand(400, -1, -1, -1, -1) for name, tensor in (BATCH | {"photo": DATA}).items()}
    flow_loss(denoiser, batch, range(400))
    (cond,) = seen
    is_dropped = ~cond["photo"].flatten(1).any(dim=1)
    assert is_dropped.float().mean() == pytest.approx(0.25, abs=0.06)
    assert torch.equal(cond["condition"][~is_dropped], batch["condition"][~is_dropped])
    assert torch.equal(cond["condition"][..., 2:], batch["condition"][..., 2:])
    assert cond["condition"][is_dropped][..., :2].std(dim=(3, 4)).max() < 1e-6
