"""Draws a hand's parts as lit, rounded shapes."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hoi_core.arrays import Array
from hoi_core.layout.geometry import rotate_points
from hoi_core.studio.hand import HandPart

WARM_SHADE = np.array([0.66, 0.55, 0.52], np.float32)


class HandPose(NamedTuple):
    """Maps a hand's own coordinates to the frame's."""

    origin: Array  # (2,) pixels
    unit: float  # pixels
    angle: float  # radians, clockwise
    side: int  # 1 with the arm on the viewer's right, -1 on the left


def paint(image: Array, part: HandPart, pose: HandPose, coverage: Array, shaded: Array) -> None:
    """Draws `part` on `image` (H, W, 3) and into `coverage` (H, W). It casts a contact shadow where `shaded` is 1."""
    bones = np.array([pair for chain in part.chains for pair in pairwise(chain)])  # (K, 2, 3)
    ends = (pose.origin + rotate_points(bones[..., :2] * (pose.side, 1), pose.angle) * pose.unit).astype(np.float32)
    radii = (bones[..., 2] * pose.unit).astype(np.float32)
    reach = radii.max() + 0.1 * pose.unit
    x0, y0 = (ends.min(axis=(0, 1)) - reach).astype(int).clip(0, coverage.shape[::-1])
    x1, y1 = (ends.max(axis=(0, 1)) + reach).astype(int).clip(0, coverage.shape[::-1])
    region = np.s_[y0:y1, x0:x1]

    def per_bone(values: Array) -> Array:
        return values[:, None, None]

    # Each pixel's offset from the nearest point of each bone: (K, h, w).
    dx = np.arange(x0, x1, dtype=np.float32) + 0.5 - per_bone(ends[:, 0, 0])
    dy = np.arange(y0, y1, dtype=np.float32)[:, None] + 0.5 - per_bone(ends[:, 0, 1])
    run_x, run_y = map(per_bone, (ends[:, 1] - ends[:, 0]).T)
    along = ((dx * run_x + dy * run_y) / (run_x**2 + run_y**2)).clip(0, 1)
    dx, dy = dx - along * run_x, dy - along * run_y
    radius = per_bone(radii[:, 0]) + along * per_bone(radii[:, 1] - radii[:, 0])
    distances = np.sqrt(dx * dx + dy * dy) - radius

    if len(bones) == 1:
        distance, normal_x, normal_y = distances[0], dx[0] / radius[0], dy[0] / radius[0]
    else:  # a smooth minimum joins the bones; the same weights blend their surface normals
        blend, nearest = np.float32(part.blend * pose.unit), distances.min(axis=0)
        weights = np.exp(np.maximum((nearest - distances) / blend, -30))
        distance = nearest - 0.5 * blend * np.log(weights.sum(axis=0))
        weights = np.sqrt(np.sqrt(weights))
        normal_x, normal_y = ((weights * offset / radius).sum(axis=0) / weights.sum(axis=0) for offset in (dx, dy))
    facing = np.sqrt(np.maximum(1 - normal_x**2 - normal_y**2, 0))
    light = (0.78 * facing - 0.3 * normal_x - 0.42 * normal_y).clip(0, 1)[..., None]

    alpha, colour = (0.5 - distance).clip(0, 1), part.colour.astype(np.float32)
    if part.is_flat:
        colour = colour * (0.85 + 0.15 * light)
    else:
        colour = colour * WARM_SHADE + colour * (1.06 - WARM_SHADE) * light
        shadow = 0.35 * np.exp(-np.maximum(distance, 0) / (0.025 * pose.unit)) * shaded[region]
        image[region] *= 1 - shadow[..., None]
    image[region] += alpha[..., None] * (colour - image[region])
    coverage[region] = np.maximum(coverage[region], alpha)
