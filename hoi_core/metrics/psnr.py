"""Peak signal-to-noise ratio over part of a video."""

import numpy as np

from hoi_core.arrays import Frame, Mask


def psnr(frames: Frame, truth: Frame, where: Mask) -> float:
    """In dB, pooled over the pixels of `where` (F, H, W)."""
    error = np.square(frames[where].astype(np.float64) - truth[where]).mean()
    return float(10 * np.log10(255**2 / error)) if error else float("inf")
