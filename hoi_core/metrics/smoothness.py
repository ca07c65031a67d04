"""VBench's motion smoothness: how well each odd frame is interpolated from its two neighbours."""

from collections.abc import Callable
from statistics import fmean

import cv2
import numpy as np

from hoi_core.arrays import Frame

Interpolator = Callable[[Frame, Frame], Frame]
MIN_SIDE = 64  # DIS fails on less


class Smoothness:
    """Accumulates the interpolation error over consecutive frames."""

    def __init__(self, interpolate: Interpolator) -> None:
        self._interpolate, self._frames, self._errors = interpolate, list[Frame](), list[float]()

    def see(self, frame: Frame) -> None:
        self._frames.append(frame)
        if len(self._frames) == 3:
            before, middle, after = self._frames
            self._errors.append(float(cv2.absdiff(self._interpolate(before, after), middle).mean()))
            self._frames = [after]

    @property
    def score(self) -> float | None:
        return 1 - fmean(self._errors) / 255 if self._errors else None


def between_by_flow(before: Frame, after: Frame) -> Frame:
    """Interpolates the middle frame by warping both half way along OpenCV's DIS flow, which needs no weights."""
    height, width = before.shape[:2]
    padding = ((0, max(MIN_SIDE - height, 0)), (0, max(MIN_SIDE - width, 0)))
    greys = [np.pad(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), padding, mode="edge") for frame in (before, after)]
    flow = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_FAST).calc(*greys, None)[:height, :width]
    grid = np.dstack(np.meshgrid(np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)))
    early, late = (
        cv2.remap(frame, grid + share * flow, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        for frame, share in ((before, -0.5), (after, 0.5))
    )
    return cv2.addWeighted(early, 0.5, late, 0.5, 0)
