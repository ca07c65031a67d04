"""Studio clips as the files that a user would bring."""

from typing import Literal

import numpy as np
from upath import UPath

from hoi_core.layout.product import Product
from hoi_core.media.mp4 import write_mp4
from hoi_core.media.video import Timeline
from hoi_core.studio.products import make_product
from hoi_core.studio.scene import FPS, FilmedFrame, Scene

TRAINING_CLIP = (12, 192, 144)  # frames, width, height: about the resolution that the small recipe sees


def write_clip(filmed: list[FilmedFrame], folder: UPath, *others: Literal["fingers", "hand"]) -> None:
    """Writes `video.mp4`, the product's `mask.mp4`, and the `others` of the masks under their names."""
    timeline = Timeline.constant(len(filmed), FPS)
    for name in ("product", *others):
        path = folder / ("mask.mp4" if name == "product" else f"{name}.mp4")
        masks = (255 * getattr(each, name).astype(np.uint8) for each in filmed)
        write_mp4(path, (np.dstack([mask] * 3) for mask in masks), timeline, crf=4)
    write_mp4(folder / "video.mp4", (each.frame for each in filmed), timeline, crf=12)


def write_training_clip(seed: int, root: UPath) -> None:
    """Films scene `seed` with product `seed`, unless that clip exists."""
    folder = root / f"{seed:05}"
    if not (folder / "video.mp4").exists():
        write_clip(list(Scene(seed, *TRAINING_CLIP).film(Product(make_product(seed, height=128)))), folder)
