"""Thumbnail signatures of frames, which recognise footage that was re-encoded or resized."""

import cv2
import numpy as np

from hoi_core.arrays import Frame, Mask

GRID, OBJECT_GRID = 8, 3  # cells a side
# Levels of 255, in any one cell. Two takes in one studio must differ, and a perceptual hash would match them.
TOLERANCE = 10
MASK_LEVEL = 50  # of a full cell: two tracks of one object may differ by a fifth of a cell


def frame_signature(frame: Frame, mask: Mask) -> bytes:
    """The frame on a coarse grid, with the object's place and colours."""
    levels = MASK_LEVEL * mask.astype(np.uint8)
    x, y, width, height = cv2.boundingRect(levels)
    close_up = frame[y : y + height, x : x + width] if width else frame
    pictures = ((np.dstack([frame, levels]), GRID), (close_up, OBJECT_GRID))
    return b"".join(cv2.resize(one, (grid, grid), interpolation=cv2.INTER_AREA).tobytes() for one, grid in pictures)
