"""With our additions off, each stage is its base model's own pipeline."""

import diffusers
import numpy as np
import pytest
import torch
from einops import rearrange
from PIL import Image

from hoi_core.layout.product import Product
from hoi_core.models.conditioning import Conditioner, Window, _panel, to_pixels
from hoi_core.models.families import family_of
from hoi_core.models.flow import Denoiser, sample
from hoi_core.models.loading import load_strictly
from hoi_core.recipe import STAGES
from hoi_core.studio.products import make_product
from support import for_both, on_tiny_hub, recipe_of

TOLERANCE = 1e-4
FRAMES = np.random.default_rng(0).integers(0, 256, (9, 32, 48, 3), np.uint8)
SETTINGS = [
    "fusion=false",
    "keyframe.panel=0",
    "keyframe.embedded_guidance=30",
    "video.sampling.guidance=5",
    *for_both("sampling.steps=4"),
]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(7))


def video_case(recipe, conditioner, folder):
    expected = diffusers.WanImageToVideoPipeline.from_pretrained(folder)(
        image=Image.fromarray(FRAMES[0]),
        prompt=recipe.video.prompt,
        negative_prompt=recipe.video.negative_prompt,
        height=32,
        width=48,
        num_frames=9,
        num_inference_steps=4,
        guidance_scale=5,
        latents=noise(1, 16, 3, 4, 6),
        output_type="latent",
    ).frames
    window = Window(to_pixels(FRAMES), torch.zeros(1, 3, 9, 32, 48), torch.ones(1, 1, 9, 32, 48))
    return conditioner.video(window, FRAMES[0]), expected


def keyframe_case(recipe, conditioner, folder):
    hole = torch.zeros(1, 1, 32, 48)
    hole[..., 5:22, 9:35] = 1
    packed = diffusers.FluxFillPipeline.from_pretrained(folder)(
        image=Image.fromarray(FRAMES[0]),
        mask_image=hole,
        prompt=recipe.keyframe.prompt,
        height=32,
        width=48,
        num_inference_steps=4,
        guidance_scale=30,
        latents=rearrange(noise(1, 16, 4, 6), "b c (h y) (w x) -> b (h w) (c y x)", y=2, x=2),
        output_type="latent",
    ).images
    source = to_pixels(FRAMES[:1])
    window = Window(source, source * (1 - hole), hole[:, :, None])  # with nothing placed, fusion changes nothing
    given = conditioner.keyframe(window, Product(make_product(0)))
    return given, rearrange(packed, "b (h w) (c y x) -> b c 1 (h y) (w x)", h=2, y=2, x=2)


@pytest.fixture(scope="module", params=STAGES)
def case(request, hub):
    stage, recipe = request.param, recipe_of("wan14b", *on_tiny_hub("wan14b", hub), *SETTINGS)
    folders = {each: hub[recipe_of("wan14b").model_of(each).base.model] for each in STAGES}
    conditioner = Conditioner(recipe, folders, torch.device("cpu"))
    family = family_of(recipe, stage)
    transformer = load_strictly(family.transformer_class(), folders[stage] / "transformer")
    denoiser = Denoiser(family, transformer, family.embed_prompts(folders[stage]))
    return denoiser, *(video_case if stage == "video" else keyframe_case)(recipe, conditioner, folders[stage])


def test_klein_matches_its_pipeline_with_the_condition_and_the_photo_as_references(hub):
    settings = ["keyframe.sampling={steps: 4, guidance: 4}", "keyframe.panel=1"]
    recipe, folder = recipe_of("wan14b-klein", *on_tiny_hub("wan14b-klein", hub), *settings), hub["klein"]
    family, conditioner = family_of(recipe, "keyframe"), Conditioner(recipe, {"keyframe": folder}, torch.device("cpu"))
    transformer = load_strictly(family.transformer_class(), folder / "transformer")
    denoiser, product = Denoiser(family, transformer, family.embed_prompts(folder)), Product(make_product(0))
    scene = to_pixels(np.random.default_rng(1).integers(0, 256, (1, 64, 80, 3), np.uint8))
    given = conditioner.keyframe(Window(scene, scene, torch.ones(1, 1, 1, 64, 80)), product)
    pipeline = diffusers.Flux2KleinInpaintPipeline.from_pretrained(folder, is_distilled=False)
    expected = pipeline(
        prompt=recipe.keyframe.prompt,
        image=(scene[:, :, 0] + 1) / 2,
        mask_image=torch.ones(1, 1, 64, 80),
        image_reference=(_panel(product, 80, 64)[:, :, 0].clamp(-1, 1) + 1) / 2,
        **{"strength": 1.0, "num_inference_steps": 4, "guidance_scale": 4.0, "output_type": "latent"},
        latents=torch.nn.functional.pixel_unshuffle(noise(1, 32, 8, 10), 2),
    ).images
    with torch.no_grad():
        expected = pipeline.vae.decode(expected).sample.clamp(-1, 1)[:, :, None]

    def difference(cond):
        return (conditioner.autoencoders["keyframe"].decode(sample(denoiser, cond, [7])) - expected).abs().max()

    assert difference(given) < TOLERANCE
    assert difference(given | {"condition": given["photo"], "photo": given["condition"]}) > 10 * TOLERANCE


def test_final_latents_match_the_pipeline(case):
    denoiser, given, expected = case
    difference = float((sample(denoiser, given, [7]) - expected).abs().max())
    print(f"largest difference: {difference:.1e}")
    assert difference < TOLERANCE


def test_the_other_mask_polarity_would_not(case):
    denoiser, given, expected = case
    assert (sample(denoiser, given | {"hole": 1 - given["hole"]}, [7]) - expected).abs().max() > 100 * TOLERANCE


@pytest.mark.parametrize("scale", [1000, 0.001])
def test_another_timestep_scale_would_not(case, scale, monkeypatch):
    denoiser, given, expected = case
    predict = denoiser.family.predict
    monkeypatch.setattr(
        denoiser.family, "predict", lambda dit, noisy, sigma, rest: predict(dit, noisy, sigma * scale, rest)
    )
    assert (sample(denoiser, given, [7]) - expected).abs().max() > 10 * TOLERANCE
