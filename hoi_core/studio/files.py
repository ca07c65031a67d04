"""Studio clips as the files that a user would bring."""

from typing import Literal

import numpy as np
from upath import UPath

from hoi_core.arrays import Mask
from hoi_core.layout.product import Product
from hoi_core.media.mp4 import write_mp4
from hoi_core.media.video import Timeline
from hoi_core.studio.products import make_product
from hoi_core.studio.scene import FPS, FilmedFrame, Scene

TRAINING_CLIP = (12, 192, 144)  # frames, width, height: about the resolution that the small recipe sees


def write_clip(shots: list[FilmedFrame], folder: UPath, *others: Literal["fingers", "hand"]) -> None:
    """`video.mp4`, the product's `mask.mp4`, and the `others` of the masks under their names."""
    timeline = Timeline.constant(len(shots), FPS)

    def write_masks(name: str, masks: list[Mask]) -> None:
        write_mp4(folder / name, (np.dstack([255 * mask.astype(np.uint8)] * 3) for mask in masks), timeline, crf=4)

    write_masks("mask.mp4", [shot.product for shot in shots])
    for name in others:
        write_masks(f"{name}.mp4", [getattr(shot, name) for shot in shots])
    write_mp4(folder / "video.mp4", (shot.frame for shot in shots), timeline, crf=12)


def write_training_clip(seed: int, root: UPath) -> None:
    """Scene `seed` with product `seed`, unless it is there already."""
    folder = root / f"{seed:05}"
    if not (folder / "video.mp4").exists():
        write_clip(list(Scene(seed, *TRAINING_CLIP).film(Product(make_product(seed, height=128)))), folder)
