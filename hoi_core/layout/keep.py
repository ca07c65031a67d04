"""What stays as it is although the hole's ellipses reach it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import distance_transform_edt

from hoi_core.arrays import Array, Mask


@dataclass(frozen=True)
class Keep:
    faces: Array  # (N, F, 4) x0, y0, x1, y1; NaN where a frame has fewer than F
    mask_on: Callable[[int], Mask] | None = None

    def distance(self, frame: int, x: Array, y: Array, pixel: Array) -> Array | None:
        """(h, w) pixels from the grid of `x` (w,) and `y` (h,) to what is kept; None if this frame keeps nothing."""
        distances = [
            np.hypot(np.maximum(np.maximum(x0 - x, x - x1), 0), np.maximum(np.maximum(y0 - y, y - y1), 0)[:, None])
            for x0, y0, x1, y1 in self.faces[frame]
            if not np.isnan(x0)
        ]
        if self.mask_on and (kept := self.mask_on(frame)[np.ix_(y.astype(int), x.astype(int))]).any():
            distances.append(distance_transform_edt(~kept, sampling=pixel[::-1]))
        return np.minimum.reduce(distances) if distances else None
