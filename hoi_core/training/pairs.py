"""Training pairs. A clip learns to rebuild itself, so each pair hides the ways in which that could be too easy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter

from hoi_core.arrays import Array, Boxes, Frame
from hoi_core.layout.geometry import resized, runs
from hoi_core.layout.hole import plan_holes
from hoi_core.layout.plan import Layout, place, with_aspect
from hoi_core.layout.product import Product
from hoi_core.layout.view import View, plan_views
from hoi_core.models.conditioning import Conditioner, Tensors, Window
from hoi_core.recipe import Pairs, Recipe, Stage


@dataclass(frozen=True)
class TrainingClip:
    shape: tuple[int, ...]
    steady: Boxes  # (N, 5)
    cover: Boxes  # (N, 5)
    read: Callable[[range], Frame]  # (F, H, W, 3)
    reference_for: Callable[[range], Product]


@dataclass(frozen=True)
class Pair:
    first_frame: int
    variant: int
    bucket: tuple[int, int]
    tensors: dict[Stage, Tensors]


def make_pairs(clip: TrainingClip, conditioner: Conditioner, seed: int) -> Iterator[Pair]:
    """Each variant cuts the clip into windows at another offset, with its own decoy and jitter."""
    recipe = conditioner.recipe
    for variant in range(recipe.pairs.variants):
        rng = np.random.default_rng([seed, variant])
        for run in runs(~np.isnan(clip.steady[:, 0])):
            length = recipe.views.window
            if len(run) < length:
                continue
            first = run.start + int(rng.integers(len(run) % length + 1))
            windows = [range(start, start + length) for start in range(first, run.stop - length + 1, length)]
            # The decoy plays the old object of a swap, so that the hole does not give the answer's shape away.
            decoy_aspect = recipe.pairs.decoy_aspect ** rng.uniform(-1, 1)
            holes = plan_holes(with_aspect(clip.cover, decoy_aspect), clip.cover, clip.shape, recipe.hole)
            for window, view in zip(
                windows, plan_views(holes.bounds(), windows, clip.shape, recipe.views), strict=True
            ):
                product = _tinted(clip.reference_for(window), recipe.pairs, rng)
                layout = Layout(product, _jittered_boxes(clip, product, decoy_aspect, recipe, rng), holes)
                yield Pair(window.start, variant, view.size, _encode(clip, window, view, layout, conditioner, rng))


def _encode(
    clip: TrainingClip, frames: range, view: View, layout: Layout, conditioner: Conditioner, rng: np.random.Generator
) -> dict[Stage, Tensors]:
    crops = np.stack([view.crop(frame) for frame in clip.read(frames)])
    window = Window.seen(crops, list(frames), layout, view)
    key_frame = _degraded(crops[0], window.hole[0, 0, 0].numpy(), conditioner.recipe.pairs, rng)
    return {
        "keyframe": conditioner.keyframe(window, layout.product, with_answer=True),
        "video": conditioner.video(window, key_frame, with_answer=True),
    }


def _tinted(product: Product, settings: Pairs, rng: np.random.Generator) -> Product:
    """A photo is never lit like the video."""
    gains = 1 + settings.colour_jitter * (rng.uniform(-1, 1) + 0.5 * rng.uniform(-1, 1, 3))
    return Product(Image.fromarray(np.rint(np.asarray(product.image) * (*gains, 1)).clip(0, 255).astype(np.uint8)))


def _jittered_boxes(
    clip: TrainingClip, product: Product, decoy_aspect: float, recipe: Recipe, rng: np.random.Generator
) -> Boxes:
    scale = 1 + recipe.pairs.scale_jitter * rng.uniform(-1, 1)
    decoy = with_aspect(clip.steady, decoy_aspect)
    boxes = place(decoy, product.aspect, recipe, rotate=recipe.pairs.angle_jitter * rng.uniform(-1, 1))
    return resized(boxes, boxes[:, 2:4] * scale)


def _degraded(frame: Frame, hole: Array, settings: Pairs, rng: np.random.Generator) -> Frame:
    """At inference the key frame's hole is generated, so the video DiT must not count on a perfect one."""
    strength = settings.keyframe_blur * rng.random()
    blurred = np.asarray(Image.fromarray(frame).filter(ImageFilter.GaussianBlur(strength)), np.float32)
    damaged = blurred + strength * (rng.normal(0, 2, frame.shape) + rng.normal(0, 2, 3))
    return np.rint(frame + hole[..., None] * (damaged - frame)).clip(0, 255).astype(np.uint8)
