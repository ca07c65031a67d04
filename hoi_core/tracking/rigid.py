"""Fuses an object's outline with the motion of its texture into a rigid pose: roll and distance.

Neither serves alone. The outline turns and shrinks when the object turns in depth or a hand hides it; the texture
drifts, and is lost in a blur. So the texture gives the steps from frame to frame, and the outline their level.
"""

import numpy as np
from scipy.linalg import solveh_banded
from scipy.ndimage import uniform_filter1d

from hoi_core.arrays import Array

LEVEL_SECONDS = 0.5  # the time constant with which a trusted outline corrects the texture's roll
DISTANCE_SECONDS = 1.5  # likewise for distance
STRAIN_SECONDS = 0.4  # over which the texture's deformation is averaged, against noise
USUAL_SHAPE = 0.2  # how far the log of its aspect ratio may be from the median, for the outline to show the roll
LEAN, EDGE_ON_TRUST = np.radians(25), 0.5
OUTLINE_STEP = 0.3  # the weight of the outline's own step, where the texture has none


def resolve_quarter_turns(angles: Array, sizes: Array) -> Array:
    """Corrects fast turns that were taken the short way round. `sizes` (N, 2) are the extents at `angles` (N,).

    A box looks the same after a quarter turn, but for its width and height, which trade places.
    """
    steps, logs = np.diff(angles), np.log(sizes)
    kept, swapped = (np.abs(logs[1:] - before).sum(axis=1) for before in (logs[:-1], logs[:-1, ::-1]))
    is_missed = (np.abs(steps) > np.radians(12)) & (kept > 2 * swapped + 0.4)
    return angles - np.cumsum(np.r_[0, is_missed * np.sign(steps) * np.pi / 2])


def agreed_angles(boxes: Array, axes: Array) -> Array:
    """(N,) the tightest boxes' angles, which leave their usual value only as far as the principal `axes` do too.

    Both tilt when a rounded object turns in depth, but seldom the same way.
    """
    apart = np.exp(4j * (axes - boxes))  # up to quarter turns
    by_axes = boxes + np.angle(apart / apart.mean()) / 4
    return np.median([boxes, by_axes, np.full_like(boxes, np.median(boxes))], axis=0)


def fuse_roll(angles: Array, levels: Array, sizes: Array, trust: Array, motion: Array, fps: float) -> Array:
    """(N,) the roll. It follows the texture's `motion` (N, 2, 2), else the outline's `angles` and `sizes`.

    It is drawn towards `levels` by `trust`, which is 1 for a clear outline.
    """
    strain, is_measured = _strain(motion, fps)
    turns = np.arctan2(motion[:, 1, 0] - motion[:, 0, 1], motion[:, 0, 0] + motion[:, 1, 1])
    # A turn in depth shears the texture: one axis turns while the other stays. Only what both share is roll.
    shear = np.abs(strain[:, 0, 1])
    turns = np.sign(turns) * np.maximum(np.abs(turns) - shear, 0)
    # Likewise a roll keeps the outline's proportions, and a turn in depth changes them.
    shapes, own_steps = np.log(sizes[:, 0] / sizes[:, 1]), np.diff(angles, prepend=angles[0])
    turning, reshaping = (
        uniform_filter1d(np.abs(changes), round(STRAIN_SECONDS * fps) | 1)
        for changes in (own_steps, np.diff(shapes, prepend=shapes[0]))
    )
    steps = np.where(is_measured, turns, own_steps * (1.5 - reshaping / np.maximum(turning, 1e-6)).clip(0, 1))
    is_usual = np.exp(-(((shapes - np.median(shapes)) / USUAL_SHAPE) ** 2))
    # Seen edge-on, an outline leans by perspective alone. Unless it leans far, the roll is that of before and after.
    usual = np.flatnonzero(is_usual >= min(0.5, is_usual.max()))
    lean = levels - np.interp(np.arange(len(levels)), usual, levels[usual])
    levels = levels - lean * (2 - np.abs(lean) / LEAN).clip(0, 1)
    trust = (trust + 0.03) * is_usual + EDGE_ON_TRUST * (1 - is_usual)
    return _fuse(steps, np.where(is_measured, 1, OUTLINE_STEP**2), levels, trust / (LEVEL_SECONDS * fps) ** 2)


def fuse_nearness(sizes: Array, confidence: Array, motion: Array, fps: float) -> Array:
    """(N,) how many times larger the object looks than usual, through distance alone. `sizes` (N, 2) are as seen.

    Distance scales both axes alike, while turning in depth and occlusion change one: so only their common part counts.
    """
    logs = np.log(sizes)
    level = _common(logs - np.median(logs, axis=0))
    strain, is_measured = _strain(motion, fps)
    zoom = _common(np.linalg.eigvalsh(strain))
    own_steps = np.diff(level, prepend=level[0])
    # The common part of a noisy strain is too small, so the outline may add as much again.
    steps = np.where(is_measured, np.median([zoom, 2 * zoom, own_steps], axis=0), own_steps)
    fused = _fuse(steps, np.ones(len(steps)), level, (confidence + 0.02) / (DISTANCE_SECONDS * fps) ** 2)
    return np.exp(fused - np.median(fused))


def _strain(motion: Array, fps: float) -> tuple[Array, Array]:
    """(N, 2, 2) the texture's mean stretch in a frame, without its rotation; and (N,) where it was measured."""
    is_measured = ~np.isnan(motion[:, 0, 0])
    maps = np.where(is_measured[:, None, None], motion, np.eye(2))
    stretch = (maps.transpose(0, 2, 1) @ maps - np.eye(2)) / 2
    return uniform_filter1d(stretch, round(STRAIN_SECONDS * fps) | 1, axis=0), is_measured


def _common(changes: Array) -> Array:
    """(N, 2) -> (N,) the smaller of two changes if they have one sign, else 0."""
    return np.median([*changes.T, np.zeros(len(changes))], axis=0)


def _fuse(steps: Array, step_weights: Array, levels: Array, level_weights: Array) -> Array:
    """The least-squares path (N,) near `levels` whose differences are near `steps`. The first step is ignored."""
    if len(levels) == 1:
        return levels
    weights, pulls = np.r_[0, step_weights[1:], 0], np.r_[0, (step_weights * steps)[1:], 0]
    bands = np.array([-weights[:-1], level_weights + weights[:-1] + weights[1:]])
    path: Array = solveh_banded(bands, level_weights * levels - np.diff(pulls))
    return path
