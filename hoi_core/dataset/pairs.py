"""Training pairs. A clip learns to rebuild itself, so each pair hides the ways in which that could be too easy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from hoi_core.arrays import Array, Boxes, Frame
from hoi_core.layout.geometry import BoxTrack, corners, resized, rotate_points
from hoi_core.layout.hole import Keep, plan_holes
from hoi_core.layout.placement import Layout, centred_boxes, with_aspect
from hoi_core.layout.product import Product
from hoi_core.layout.view import View, keyframe_view, plan_views
from hoi_core.models.conditioning import Conditioner, Window
from hoi_core.models.family import Tensors
from hoi_core.recipe import Pairs, Recipe, Stage

DECOY_SCALES = (0.8, 1.4)  # under a close hole, the least and the most that its side is of the answer's


@dataclass(frozen=True)
class TrainingClip:
    shape: tuple[int, ...]
    boxes: BoxTrack
    keep: Keep | None
    read: Callable[[range], Iterator[Frame]]
    reference_for: Callable[[range], Product]
    fps: float = 25


@dataclass(frozen=True)
class Draw:
    """A pair before it is encoded."""

    frames: range
    variant: int
    view: View
    layout: Layout
    seed: int


@dataclass(frozen=True)
class TrainingPair:
    first_frame: int
    variant: int
    bucket: tuple[int, int]
    tensors: dict[Stage, Tensors]


class _Reference(NamedTuple):
    """What plays the product in one pair."""

    product: Product
    boxes: Boxes  # (N, 5) where it is placed
    seed: int


def draw_pairs(clip: TrainingClip, recipe: Recipe, seed: int) -> Iterator[Draw]:
    """Lays out a clip's pairs. Each variant cuts it into windows at another offset, with its own decoy and jitter."""
    length, cover = recipe.window_span(clip.fps), clip.boxes.cover
    stride = recipe.clips.stride(clip.fps)
    for variant in range(recipe.pairs.variants):
        rng = np.random.default_rng([seed, variant])
        for run in clip.boxes.appearances:
            first = run.start + int(rng.integers(len(run) % length + 1))
            windows = [range(start, start + length, stride) for start in range(first, run.stop - length + 1, length)]
            # The decoy plays the old object of a swap, so that the hole does not give the answer's shape away.
            decoy_aspect = recipe.pairs.decoy_aspect ** rng.uniform(-1, 1)
            references = [_draw_reference(clip, window, decoy_aspect, recipe, rng) for window in windows]
            decoy, answer = with_aspect(cover, decoy_aspect), cover
            if recipe.hole.kind == "close":
                answer = _around_the_references(cover, windows, references)
                decoy = _decoy_in_the_same_grip(decoy, answer, rng)
            holes = plan_holes(decoy, answer, clip.shape, recipe.hole, clip.keep)
            views = plan_views(holes.bounds, windows, clip.shape, recipe.views)
            for window, view, reference in zip(windows, views, references, strict=True):
                yield Draw(
                    window, variant, view, Layout(reference.product, reference.boxes, holes, [run]), reference.seed
                )


def _draw_reference(
    clip: TrainingClip, window: range, decoy_aspect: float, recipe: Recipe, rng: np.random.Generator
) -> _Reference:
    product = _tinted(clip.reference_for(window), recipe.pairs, rng)
    return _Reference(product, _jittered_boxes(clip, product, decoy_aspect, recipe, rng), int(rng.integers(1 << 60)))


def _around_the_references(cover: Boxes, windows: list[range], references: list[_Reference]) -> Boxes:
    """(N, 5) each window's placed reference, grown by one factor until it holds the answer.

    In a swap the hole follows the placed photo. Were it to follow `cover`, it would undo the jitter.
    """
    boxes = cover.copy()
    for window, reference in zip(windows, references, strict=True):
        placed = reference.boxes[window]
        local = rotate_points(corners(cover[window]) - placed[:, None, :2], -placed[:, None, 4])
        boxes[window] = resized(placed, placed[:, 2:4] * max((2 * np.abs(local) / placed[:, None, 2:4]).max(), 1))
    return boxes


def _decoy_in_the_same_grip(decoy: Boxes, answer: Boxes, rng: np.random.Generator) -> Boxes:
    """(N, 5) the decoy at another size, and sharing a random point with the answer as two objects share a grip."""
    decoy = resized(decoy, decoy[:, 2:4] * np.exp(rng.uniform(*np.log(DECOY_SCALES))))
    held_at = rng.uniform(-0.4, 0.4, 2)
    decoy[:, :2] += rotate_points(held_at * (answer[:, 2:4] - decoy[:, 2:4]), decoy[:, 4])
    return decoy


def encode_pair(clip: TrainingClip, draw: Draw, conditioner: Conditioner) -> TrainingPair:
    """Encodes the conditioning and the target of each stage that `conditioner` has loaded."""
    crops = np.stack([draw.view.crop(frame) for frame in clip.read(draw.frames)])
    window = Window.from_crops(crops, list(draw.frames), draw.layout, draw.view, conditioner.recipe.hole)
    rng = np.random.default_rng(draw.seed)
    key_frame = _degraded(crops[0], window.hole[0, 0, 0].numpy(), conditioner.recipe.pairs, rng)
    # Without a key-frame DiT the first window starts from nothing, and later ones still from the one before.
    knows_first_frame = conditioner.recipe.use_keyframe or rng.random() < 0.5
    tensors: dict[Stage, Tensors] = {}
    if "keyframe" in conditioner.families:
        first = _keyframe_window(clip, draw, conditioner.recipe) if conditioner.recipe.keyframe.own_view else window
        tensors["keyframe"] = conditioner.keyframe(first, draw.layout.product, with_target=True)
    if "video" in conditioner.families:
        tensors["video"] = conditioner.video(window, key_frame if knows_first_frame else None, with_target=True)
    return TrainingPair(draw.frames.start, draw.variant, draw.view.size, tensors)


def _keyframe_window(clip: TrainingClip, draw: Draw, recipe: Recipe) -> Window:
    index = draw.frames.start
    view = keyframe_view(draw.layout.holes.bounds[index], clip.shape, recipe.keyframe.side)
    (frame,) = clip.read(range(index, index + 1))
    return Window.from_crops(view.crop(frame)[None], [index], draw.layout, view, recipe.hole)


def _tinted(product: Product, settings: Pairs, rng: np.random.Generator) -> Product:
    """Colour jitter, since a photo is never lit like the video."""
    gains = 1 + settings.colour_jitter * (rng.uniform(-1, 1) + 0.5 * rng.uniform(-1, 1, 3))
    return Product(Image.fromarray(np.rint(np.asarray(product.image) * (*gains, 1)).clip(0, 255).astype(np.uint8)))


def _jittered_boxes(
    clip: TrainingClip, product: Product, decoy_aspect: float, recipe: Recipe, rng: np.random.Generator
) -> Boxes:
    scale = 1 + recipe.pairs.scale_jitter * rng.uniform(-1, 1)
    decoy = with_aspect(clip.boxes.smoothed, decoy_aspect)
    boxes = centred_boxes(decoy, product.aspect, recipe, rotate=recipe.pairs.angle_jitter * rng.uniform(-1, 1))
    return resized(boxes, boxes[:, 2:4] * scale)


def _degraded(frame: Frame, hole: Array, settings: Pairs, rng: np.random.Generator) -> Frame:
    """Blurs and noises the key frame's hole: at inference that is generated, so it will not be perfect."""
    strength = settings.keyframe_blur * rng.random()
    blurred = np.asarray(Image.fromarray(frame).filter(ImageFilter.GaussianBlur(strength)), np.float32)
    damaged = blurred + strength * (rng.normal(0, 2, frame.shape) + rng.normal(0, 2, 3))
    return np.rint(frame + hole[..., None] * (damaged - frame)).clip(0, 255).astype(np.uint8)
