"""The paper's metrics agree with other implementations, and each of ours catches the damage that it is for."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
import torch
import transformers
from safetensors.torch import save_file
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from factories import RECIPE
from hoi_core.evaluation.summary import MeanWithCI
from hoi_core.metrics.checks import Checker
from hoi_core.metrics.extractors import FeatureExtractors, optional_dino
from hoi_core.metrics.quality import (
    Smoothness,
    frechet_distance,
    interpolate_by_flow,
    psnr,
    ssim_map,
    subject_consistency,
)
from hoi_core.recipe import Judges
from hoi_core.studio.scene import FPS
from hoi_core.studio.swaps import StudioSwap
from hoi_core.tracking.boxes import fit_boxes

NONE = dict.fromkeys(Judges.model_fields)


@pytest.fixture(scope="module", params=[0, 11, 4])
def swap(request):
    return StudioSwap(request.param, 16)


def true_frames(swap):
    return [shot.frame for shot in swap.truth]


def checked(swap, frames, dino=None):
    masks = [shot.product for shot in swap.source]
    layout = replace(swap.inputs(RECIPE).layout, boxes=swap.scene.boxes(swap.product))
    checker = Checker(layout, fit_boxes(masks, FPS).cover, masks, dino)
    for index, (shot, frame) in enumerate(zip(swap.source, frames, strict=True)):
        checker.update(index, shot.frame, frame)
    checker.embed(8, frames[8])
    return checker


def tinted(swap, gains):
    return [
        np.where(shot.product[..., None], shot.frame * gain, shot.frame).astype(np.uint8)
        for shot, gain in zip(swap.truth, gains, strict=True)
    ]


def test_psnr_and_ssim_agree_with_scikit_image(swap):
    one, other = swap.source[0].frame, swap.truth[0].frame
    assert psnr(one, other, np.ones(one.shape[:2], bool)) == pytest.approx(
        peak_signal_noise_ratio(other, one), abs=1e-4
    )
    _, expected = structural_similarity(
        one, other, channel_axis=2, gaussian_weights=True, use_sample_covariance=False, full=True
    )
    assert np.abs(ssim_map(one, other) - expected.mean(axis=2)).max() < 1e-6


@pytest.mark.parametrize("count", [400, 10])
def test_the_frechet_distance_agrees_with_scipy_even_on_few_frames(count):
    rng = np.random.default_rng(0)
    one, other = (rng.normal(shift, 1, (count, 24)) @ rng.normal(size=(24, 24)) for shift in (0, 0.3))
    # The trace of the root of the covariances' product is the nuclear norm of the centred sets' product.
    a, b = ((each - each.mean(axis=0)) / np.sqrt(count - 1) for each in (one, other))
    spread = np.square(a).sum() + np.square(b).sum() - 2 * scipy.linalg.svdvals(a @ b.T).sum()
    expected = np.square(one.mean(axis=0) - other.mean(axis=0)).sum() + spread
    assert frechet_distance(one, other) == pytest.approx(expected, rel=1e-6)
    assert frechet_distance(one, one) < 1e-3


def test_subject_consistency_is_the_mean_of_two_clipped_likenesses():
    features = np.array([(2.0, 0), (3, 3), (-1, 1)])
    assert subject_consistency(features) == pytest.approx((0.5**0.5 + 0) / 2)


def test_smoothness_compares_each_odd_frame_with_what_its_neighbours_give():
    meter = Smoothness(lambda before, after: before // 2 + after // 2)
    for level in (0, 61, 20, 30, 40, 255):
        meter.update(np.full((4, 4, 3), level, np.uint8))
    assert meter.score == pytest.approx(1 - (51 + 0) / 2 / 255)


def test_stutter_lowers_the_smoothness_by_flow(swap):
    even, stuttering = Smoothness(interpolate_by_flow), Smoothness(interpolate_by_flow)
    for index, frame in enumerate(frames := true_frames(swap)):
        even.update(frame)
        stuttering.update(frames[index - index % 2])
    assert 1 - stuttering.score > 1.5 * (1 - even.score)


@pytest.mark.slow
def test_the_true_video_passes(swap):
    checker = checked(swap, true_frames(swap), optional_dino(Judges().dinov2))
    assert checker.scores.flags == []
    assert checker.drift < 3


@pytest.mark.slow
def test_another_product_is_flagged_and_less_like_the_photo(swap):
    dino = optional_dino(Judges().dinov2)
    wrong = checked(swap, [shot.frame for shot in swap.scene.film(swap.other)], dino).scores
    assert "product" in wrong.flags
    assert wrong.fidelity < checked(swap, true_frames(swap), dino).scores.fidelity


def test_an_old_object_that_shows_beside_the_product_is_flagged(swap):
    frames = [
        np.where((old.product & ~new.product)[..., None], old.frame, new.frame)
        for old, new in zip(swap.source, swap.truth, strict=True)
    ]
    assert checked(swap, frames).scores.flags == ["leftover"]


def test_flicker_is_flagged(swap):
    assert "flicker" in checked(swap, tinted(swap, [1, 0.75] * 8)).scores.flags


@pytest.mark.parametrize("held", [16, 2])
def test_frozen_frames_are_flagged(swap, held):
    assert "frozen" in checked(swap, [swap.truth[index - index % held].frame for index in range(16)]).scores.flags


def test_a_slow_change_of_colour_is_drift_and_no_flicker(swap):
    checker = checked(swap, tinted(swap, np.linspace((1, 1, 1), (0.6, 1, 0.6), 16)))
    assert checker.drift > checked(swap, true_frames(swap)).drift + 3
    assert "flicker" not in checker.scores.flags


def test_an_interval_is_over_clips_not_over_their_videos():
    figure = MeanWithCI.over_clips([("a", 1), ("b", 2), *[("c", 3)] * 50])
    assert (figure.mean, figure.clips) == (2, 3)
    assert figure.high - 2 == pytest.approx(4.303 / 3**0.5, abs=1e-3)  # Student's t for 2 degrees of freedom


def test_the_papers_networks_load_from_files_and_others_are_missing(folder, monkeypatch):
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    config = transformers.ViTConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    transformers.ViTModel(config, add_pooling_layer=False).save_pretrained(str(folder / "dino"))
    with monkeypatch.context() as unloaded:
        unloaded.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda self, weights: None)
        torch.save({}, str(folder / "pickle.pth"))
        reference = FeatureExtractorInceptionV3("random", ["2048"], str(folder / "pickle.pth"))
    save_file(reference.state_dict(), str(folder / "inception.safetensors"))

    given = {"dino": str(folder / "dino"), "inception": str(folder / "inception.safetensors")}
    extractors, frame = FeatureExtractors(Judges(**NONE | given), "cpu"), StudioSwap(0, 1).truth[0].frame
    assert extractors.dino(frame).shape == (16,)
    assert np.array_equal(extractors.inception(frame), reference(torch.tensor(frame).permute(2, 0, 1)[None])[0][0])
    assert sorted(extractors.missing) == ["amt", "dinov2"]
    assert (
        "did not load"
        in FeatureExtractors(Judges(**NONE | {"inception": str(folder / "pickle.pth")}), "cpu").missing["inception"]
    )
