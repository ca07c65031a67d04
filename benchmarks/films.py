"""Generated clips with masks, of any length."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from hoi_core.arrays import Frame
from hoi_core.media.mp4 import write_mp4
from hoi_core.media.video import Timeline
from hoi_core.store import locate

FPS = 25


def film(seed: int, count: int, width: int, height: int, as_mask: bool) -> Iterator[Frame]:
    """A coloured square that swings before a still pattern."""
    rng = np.random.default_rng(seed)
    pattern = rng.integers(40, 216, (4, 4, 3), np.uint8).repeat(height // 4, 0).repeat(width // 4, 1)
    colour, side = rng.integers(0, 256, 3), height // 3
    for index in range(count):
        frame = np.zeros_like(pattern) if as_mask else pattern.copy()
        x = round((width - side) * (0.5 + 0.4 * np.sin(seed + index / 17)))
        frame[side : 2 * side, x : x + side] = 255 if as_mask else colour
        yield frame


def write_clip(folder: Path, shape: tuple[int, int, int], seed: int) -> None:
    no_hands = (0 * frame for frame in film(seed, *shape, True))  # given, so that no detector looks for any
    for name, frames in (
        ("mask", film(seed, *shape, True)),
        ("fingers", no_hands),
        ("video", film(seed, *shape, False)),
    ):
        if not (path := locate(folder / f"{seed:05}-{name}.mp4")).exists():
            write_mp4(path, frames, Timeline.constant(shape[0], FPS), threads=1)


def write_table(folder: Path, clips: int, shape: tuple[int, int, int]) -> Path:
    """`shape` is frames, width, height."""
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(write_clip, folder, shape), range(clips), chunksize=50))
    rows = (f"{seed:05},{seed:05}-video.mp4,{seed:05}-mask.mp4,{seed:05}-fingers.mp4" for seed in range(clips))
    table = folder / f"{clips}.csv"
    table.write_text("\n".join(["id,video,mask,fingers", *rows]))
    return table
