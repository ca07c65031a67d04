"""Connected pieces of a mask."""

from collections.abc import Iterator

import cv2
import numpy as np

from hoi_core.arrays import Mask

Window = tuple[slice, slice]


def pieces(mask: Mask, min_area: float = 1, margin: int = 8) -> Iterator[tuple[Window, Mask]]:
    """Yields each 4-connected piece as a window around it and its mask in that window, so that work stays local."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8), connectivity=4)
    for label, (x, y, width, height, area) in enumerate(stats.tolist()):
        if label and area >= min_area:
            window = slice(max(y - margin, 0), y + height + margin), slice(max(x - margin, 0), x + width + margin)
            yield window, labels[window] == label


def touching(mask: Mask, seeds: Mask) -> Mask:
    """The 4-connected pieces of `mask` that hold a seed."""
    count, labels = cv2.connectedComponents(mask.astype(np.uint8), connectivity=4)
    return (np.bincount(labels[mask & seeds], minlength=count) > 0)[labels]
