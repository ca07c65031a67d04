"""Studio clips as the files that a user would bring."""

from typing import Literal

import numpy as np
from upath import UPath

from hoi_core.layout.product import Product
from hoi_core.media.mp4 import write_mp4
from hoi_core.media.video import Timeline
from hoi_core.studio.products import make_object
from hoi_core.studio.scene import FPS, FilmedFrame, Scene
from hoi_core.tracking.given import clean_mask

TRAINING_CLIP = (12, 192, 144)  # frames, width, height: about the resolution that the small recipe sees
TRAINING_COLUMNS = "id,video,mask,fingers"


def write_clip(filmed: list[FilmedFrame], folder: UPath, *others: Literal["fingers", "hand"]) -> None:
    """Writes `video.mp4`, the product's `mask.mp4`, and the whole hands' masks under each name in `others`."""
    timeline = Timeline.constant(len(filmed), FPS)
    held = [clean_mask(each.product)[0] for each in filmed]  # as it will be read, which then warns of no speck
    tracks = {"mask": held} | {name: [each.hand for each in filmed] for name in others}
    for name, masks in tracks.items():
        write_mp4(folder / f"{name}.mp4", (np.dstack([np.uint8(255) * mask] * 3) for mask in masks), timeline, crf=4)
    write_mp4(folder / "video.mp4", (each.frame for each in filmed), timeline, crf=12)


def write_training_clip(seed: int, root: UPath) -> None:
    """Films scene `seed` with object `seed`, unless that clip exists."""
    folder = root / f"{seed:05}"
    if not all((folder / name).exists() for name in ("video.mp4", "fingers.mp4")):
        write_clip(list(Scene(seed, *TRAINING_CLIP).film(Product(make_object(seed, height=128)))), folder, "fingers")


def training_row(seed: int) -> str:
    """The clip's cells under `TRAINING_COLUMNS`, relative to the root."""
    return f"{seed:05},{seed:05}/video.mp4,{seed:05}/mask.mp4,{seed:05}/fingers.mp4"
