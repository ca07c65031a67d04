"""Pastes a rendered crop back into the source frame."""

import numpy as np

from hoi_core.arrays import Array, Frame
from hoi_core.layout.hole import Holes
from hoi_core.layout.view import View


def paste_back(source: Frame, patch: Frame, view: View, holes: Holes, frame: int) -> Frame:
    """`source` with `patch` (the view's pixels) blended in by the hole. Where its weight is 0, nothing changes."""
    inner = view.within(source.shape)
    weights = holes.weights(frame, inner)[..., None]
    result = source.copy()
    around = source[inner.slices].astype(np.float32)
    result[inner.slices] = np.rint(around + weights * (view.uncrop(patch, source.shape) - around))
    return result


def anchor_colour(patches: Frame, sources: Frame, weights: Array) -> Frame:
    """Removes the colour cast that `patches` (F, h, w, 3) show around the hole, where the answer is known."""
    known = weights < 0.5  # (F, h, w)
    if known.mean() < 0.02:
        return patches
    cast = (patches[known].astype(np.float32) - sources[known]).mean(axis=0)
    return np.rint(patches - cast).clip(0, 255).astype(np.uint8)
