"""The codec, Inp-TPU, and the order in which samples reach the DiTs."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hoi_core.dataset.shards import Sample
from hoi_core.layout.product import Product
from hoi_core.models.autoencoder import CosineAutoencoder
from hoi_core.models.conditioning import Conditioner, Window, to_frames
from hoi_core.studio.products import make_product
from hoi_core.studio.swaps import StudioSwap
from hoi_core.training.sampler import BucketSampler, share_of
from support import recipe_of


def pixels(seed):
    return 2 * torch.rand(1, 3, 9, 16, 32, generator=torch.Generator().manual_seed(seed)) - 1


def conditioner(*overrides):
    return Conditioner(recipe_of("small", *overrides), {"keyframe": None, "video": None}, torch.device("cpu"))


HOLE = torch.zeros(1, 1, 9, 16, 32)
HOLE[..., 16:] = 1
KEY_FRAME = to_frames(pixels(3))[0]


def test_the_cosine_codec_is_causal_like_the_vae_and_keeps_what_it_encodes():
    codec, video = CosineAutoencoder(28, moving=True), pixels(0) / 2
    latents = codec.encode(video)
    assert latents.shape == (1, 28, 3, 4, 8)
    assert torch.allclose(codec.encode(video[:, :, :5]), latents[:, :, :2], atol=1e-6)
    assert torch.allclose(codec.encode(codec.decode(latents)), latents, atol=1e-5)
    with pytest.raises(ValueError, match="not 8"):
        codec.encode(video[:, :, :8])


def test_fusion_is_equation_one():
    hole, fusing = HOLE * 0.75, conditioner()
    encode, source, product = fusing.autoencoders["video"].encode, pixels(0), pixels(1)
    m = hole[:, :, :2, ::4, ::4]
    masked = encode(source * (1 - hole))[:, :, 1:]
    window = Window(source, product, hole)
    fused = (1 - m) * masked + m * encode(product)[:, :, 1:]
    assert torch.allclose(fusing.video(window, KEY_FRAME)["condition"][:, :, 1:], fused, atol=1e-5)
    assert torch.allclose(conditioner("fusion=false").video(window, KEY_FRAME)["condition"][:, :, 1:], masked)


def test_frame_zero_is_the_key_frame_and_is_known():
    given = conditioner().video(Window(pixels(0), pixels(1), HOLE), KEY_FRAME)
    assert not given["hole"][:, :, 0].any()
    assert torch.allclose(
        given["condition"][:, :, :1], CosineAutoencoder(64, True).encode(pixels(3)[:, :, :1]), atol=0.01
    )


def test_without_a_key_frame_frame_zero_has_a_hole_like_the_rest():
    one, other = (Window(torch.lerp(pixels(0), pixels(seed), HOLE), pixels(1), HOLE) for seed in (4, 5))
    given = conditioner().video(one, None)
    assert torch.equal(given["hole"][:, :, 0], given["hole"][:, :, 1])
    assert torch.equal(given["condition"], conditioner().video(other, None)["condition"])


def test_the_smooth_fill_comes_from_around_the_hole_alone():
    swap, recipe = StudioSwap(0, 1, 160, 120), recipe_of("small")
    layout, wall = swap.inputs(recipe).layout, np.full((1, 120, 160, 3), (200, 90, 40), np.uint8)
    with_object = np.where(swap.source[0].product[..., None], np.uint8(255), wall)
    window = Window.from_crops(with_object, [0], layout, swap.scene.view, recipe.hole)
    assert np.array_equal(to_frames(window.masked), wall)


def test_neither_dit_is_told_what_was_in_the_hole():
    product = Product(make_product(0))
    one, other = (Window(torch.lerp(pixels(0), pixels(seed), HOLE), pixels(1), HOLE) for seed in (4, 5))
    for told in (lambda w: conditioner().keyframe(w, product, True), lambda w: conditioner().video(w, KEY_FRAME, True)):
        assert torch.equal(told(one)["condition"], told(other)["condition"])
        assert not torch.equal(told(one)["latents"], told(other)["latents"])


SAMPLES = [Sample("shard", row, (32, 32) if row % 3 else (32, 64)) for row in range(20)]


def test_an_epoch_has_every_sample_and_a_step_has_one_bucket():
    steps = [[sample for sample, _ in BucketSampler(SAMPLES, 4, seed=0).at(step)] for step in range(12)]
    assert all(len(step) == 4 and len({sample.bucket for sample in step}) == 1 for step in steps)
    assert set(np.concatenate(steps[:6])) == set(np.concatenate(steps[6:])) == set(SAMPLES)
    assert steps[:6] != steps[6:]


@given(st.integers(1, 40), st.sampled_from([1, 3, 8, 24, 32]), st.integers(1, 4))
def test_any_number_of_workers_shares_the_same_batch_in_equally_many_passes(batch, workers, micro_batch):
    whole = BucketSampler(SAMPLES, batch, seed=0).at(7)
    shares = [share_of(whole, worker, workers, micro_batch) for worker in range(workers)]
    assert len({len(passes) for passes in shares}) == 1
    counted = [micro for passes in shares for micro in passes if micro.counts]
    assert Counter(pair for micro in counted for pair in zip(micro.samples, micro.seeds, strict=True)) == Counter(whole)
