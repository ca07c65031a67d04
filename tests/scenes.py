"""Small filmed scenes with known masks."""

import cv2
import numpy as np
from skimage import data

from hoi_core.tables.rows import VideoRow
from videos import write_video

FACE = np.s_[75:170, 180:270]  # of the astronaut


def square_shot(seed, count=10, side=16, colour=None):
    """Frames and masks, 64x48: a square that drifts before a pattern of its own."""
    rng = np.random.default_rng(seed)
    pattern = cv2.resize(rng.integers(30, 226, (3, 4, 3), np.uint8), (64, 48))
    frames, masks = np.repeat(pattern[None], count, axis=0), np.zeros((count, 48, 64), bool)
    for index in range(count):
        left = 12 + abs(index % 20 - 10)
        masks[index, 16 : 16 + side, left : left + side] = True
    frames[masks] = rng.integers(0, 256, 3) if colour is None else colour
    return frames, masks


def joined(*shots):
    return tuple(np.concatenate(parts) for parts in zip(*shots, strict=True))


def write_masks(path, masks):
    return write_video(path, 255 * np.stack([masks] * 3, axis=-1).astype(np.uint8))


def write_row(folder, name, frames, masks, **cells):
    video, mask = write_video(folder / f"{name}.mp4", frames), write_masks(folder / f"{name}.mask.mkv", masks)
    no_hands = write_masks(folder / f"{name}.fingers.mkv", np.zeros(np.shape(frames)[:3], bool))
    return VideoRow(id=name, video=str(video), mask=str(mask), fingers=str(no_hands), **cells)


def write_table(path, rows):
    lines = (f"{row.id},{row.video},{row.mask or ''},{row.fingers or ''}" for row in rows)
    path.write_text("\n".join(["id,video,mask,fingers", *lines]))
    return path


def presenter(*paths, count=10):
    """Frames of scikit-image's astronaut, and for each path the masks of a cup that moves along it.

    A path is (x, y, pixels a frame), for the top left corner.
    """
    cup = cv2.resize(data.coffee()[15:310, 165:415], (100, 118), interpolation=cv2.INTER_AREA)
    outline = np.zeros(cup.shape[:2], np.uint8)
    cv2.ellipse(outline, (50, 40), (47, 38), 0, 0, 360, 1, -1)
    cv2.ellipse(outline, (50, 62), (42, 44), 0, 0, 360, 1, -1)
    cv2.ellipse(outline, (24, 100), (13, 16), 0, 0, 360, 1, -1)
    frames, masks = np.repeat(data.astronaut()[None], count, axis=0), np.zeros((len(paths), count, 512, 512), bool)
    for own, (x, y, speed) in zip(masks, paths, strict=True):
        for index in range(count):
            own[index, y : y + 118, x + speed * index : x + speed * index + 100] = outline
            frames[index][own[index]] = cup[outline > 0]
    return frames, masks
