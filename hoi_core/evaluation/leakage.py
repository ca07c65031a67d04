"""Finds the clips of an evaluation that a model was trained on: the same file, or a re-encoded or resized copy."""

from base64 import b64decode

import numpy as np
from scipy.ndimage import maximum_filter1d

from hoi_core.arrays import Array
from hoi_core.dataset.footage import Footage
from hoi_core.dataset.signatures import GRID, OBJECT_GRID, TOLERANCE

# For each cell of a frame's signature. Resizing bleeds the background into a small object's close-up.
TOLERANCES = np.repeat([TOLERANCE, 3 * TOLERANCE], [4 * GRID**2, 3 * OBJECT_GRID**2])


class TrainingIndex:
    """Looks a clip up in one model's training footage."""

    def __init__(self, footage: Footage) -> None:
        self._parts, self.sources = footage.parts, {part.source: part.clip for part in footage.parts}
        rows = [np.frombuffer(b64decode(part.signature), np.uint8).reshape(3, -1) for part in footage.parts]
        self._signatures = np.array(rows, np.int16)  # (parts, 3, cells)

    def original_of(self, frames: Array, fps: float) -> str | None:
        """The training clip that footage with these frame signatures (F, cells) repeats, if there is one."""
        if not self._parts:
            return None
        frames = frames.astype(np.int16)
        low, high = frames.min(axis=0) - TOLERANCES, frames.max(axis=0) + TOLERANCES
        may_occur = ((low <= self._signatures) & (self._signatures <= high)).all(axis=2)
        for index in np.flatnonzero(may_occur.sum(axis=1) >= 2):
            hits = (np.abs(frames[None] - self._signatures[index][:, None]) <= TOLERANCES).all(axis=2)
            if _lines_up(hits, max(round(self._parts[index].seconds * fps) - 1, 0)):
                return self._parts[index].clip
        return None


def _lines_up(hits: Array, span: int) -> bool:
    """Whether some alignment puts two or three of a part's frames within the clip, each on a match in `hits` (3, F)."""
    near, count = maximum_filter1d(hits.astype(np.uint8), 3, axis=1) > 0, hits.shape[1]  # lengths are rounded
    positions = np.array([0, round(span / 2), span])[:, None] + np.arange(-span, count)
    inside = (positions >= 0) & (positions < count)
    matches = np.take_along_axis(near, positions.clip(0, count - 1), axis=1)
    return bool(((matches | ~inside).all(axis=0) & (inside.sum(axis=0) >= 2)).any())
