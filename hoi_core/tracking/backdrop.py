"""Models the plain backdrop of a pack shot, and tells from it what each pixel may be."""

from dataclasses import dataclass

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame, Mask
from hoi_core.media.morphology import dilate
from hoi_core.tracking.pieces import touching

PLAIN_SHARE, PLAIN_LEVELS = 0.8, 6  # so much of a plain backdrop's border lies so near a smooth surface
PLAIN_SHARE_CROPPED = 0.55  # which is enough if all four corners do
SAME_LEVELS = 3  # a pixel within this, and the noise, has the backdrop's colour
DARKEST_SHADOW = 0.45  # of the backdrop's brightness
SHADOW_TINT = 22  # levels by which a shadow may differ from a dimmed backdrop
GRID = 64  # cells a side, on which the lighting is followed
FAINTEST_EDGE = 2.5  # levels
RINGING, MOST_RINGING = 0.12, 16  # JPEG's ripples beside an edge: as a share of its height, and in levels
SHADOW_STEP = 0.12  # of a soft shadow's depth: its curvature passes for a step up to this high


@dataclass(frozen=True, eq=False)
class Backdrop:
    """A photo's backdrop. `colour` is (H, W, 3), and the other arrays are (H, W)."""

    colour: Array  # as it would be without the product
    contrast: Array  # the photo's distance from it, in levels
    tolerance: float  # the contrast that noise explains
    bare: Mask  # of the backdrop's own colour
    solid: Mask  # too dark, too bright or too tinted for a shadow
    edges: Mask

    @property
    def floor(self) -> Mask:
        """What could be the backdrop or a shadow on it."""
        return ~self.edges & ~self.solid


def fit_backdrop(image: Frame) -> Backdrop | None:
    """Fits a smooth surface to the photo's border. None if that is not plain, as in a scene."""
    height, width = image.shape[:2]
    if min(height, width) < 32:
        return None
    smooth = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 0.7)
    border = np.ones((height, width), bool)
    border[3:-3, 3:-3] = False
    colour, residuals = _fit_surface(smooth, border)
    is_cropped = (_length(smooth - colour)[[1, 1, -2, -2], [1, -2, 1, -2]] <= SAME_LEVELS).all()  # to the product
    if np.mean(residuals <= PLAIN_LEVELS) < (PLAIN_SHARE_CROPPED if is_cropped else PLAIN_SHARE):
        return None
    tolerance = SAME_LEVELS + 2 * float(np.median(residuals))
    steps = _steps(image)
    if tolerance > SAME_LEVELS + 0.2:  # photographed, and not painted flat
        colour = _follow_lighting(smooth, colour, touching(dilate(steps == 0, -3), border), tolerance)
    light = smooth.sum(axis=2) / np.maximum(colour.sum(axis=2), 1)
    dimmed = colour * light.clip(DARKEST_SHADOW, 1)[..., None]
    bare = _length(cv2.medianBlur(image, 3) - colour) <= tolerance
    contrast, solid = _length(image - colour), _length(smooth - dimmed) > SHADOW_TINT
    return Backdrop(colour, contrast, tolerance, bare, solid, steps > SHADOW_STEP * contrast)


def _follow_lighting(image: Array, colour: Array, reached: Mask, tolerance: float) -> Array:
    """Bends `colour` to a vignette or a sweep, which the border does not show, over what is `reached` with no edge."""
    known = cv2.resize(reached.astype(np.float32), (GRID, GRID), interpolation=cv2.INTER_AREA) > 0.99
    wanted = cv2.resize(image - colour, (GRID, GRID), interpolation=cv2.INTER_AREA)
    bend = np.zeros_like(wanted)
    for _ in range(12):
        weight = (known & (_length(wanted - bend) <= 1.5 * tolerance)).astype(np.float32)[..., None]
        near, far = (cv2.GaussianBlur(np.dstack([wanted * weight, weight]), (0, 0), sigma) for sigma in (2, 8))
        sums = near + 0.02 * far
        bend = sums[..., :3] / (sums[..., 3:] + 1e-6)
    return (colour + cv2.resize(bend, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)).clip(0, 255)


def _steps(image: Frame) -> Array:
    """(H, W) the height of each step in colour, however faint; 0 for noise, JPEG's ringing and even slopes."""
    scale = max(max(image.shape) / 800, 1)
    fine, coarse = (_slope(image, sigma * scale) for sigma in (0.8, 3))
    steps = 4 * scale * (fine - coarse)
    ringing = np.minimum(RINGING * cv2.dilate(steps, np.ones((15, 15), np.uint8)), MOST_RINGING)
    return steps * (steps > np.maximum(ringing, max(FAINTEST_EDGE, 5 * float(np.median(np.abs(steps))))))


def _slope(image: Frame, sigma: float) -> Array:
    """(H, W) levels a pixel, after a Gaussian blur."""
    blurred = cv2.GaussianBlur(image.astype(np.float32), (0, 0), sigma)
    across, down = (cv2.Sobel(blurred, cv2.CV_32F, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    return np.sqrt((across**2 + down**2).mean(axis=2))


def _fit_surface(image: Array, known: Mask) -> tuple[Array, Array]:
    """A robust quadratic through the `known` pixels: (H, W, 3), and their distances from it (N,)."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, side, dtype=np.float32) for side in known.shape), indexing="ij")
    terms = np.dstack([np.ones_like(x), x, y, x * y, x * x, y * y])
    basis, values = terms[known].astype(float), image[known]
    residuals = _length(values - np.median(values, axis=0))
    for _ in range(8):
        weighted = basis / (1 + (residuals / max(float(np.median(residuals)), 0.5)) ** 2)[:, None]
        ridge = 1e-4 * weighted[:, 0].sum() * np.diag([0, 0, 0, 1, 1, 1])  # a border hardly fixes the curvature
        weights = np.linalg.lstsq(weighted.T @ basis + ridge, weighted.T @ values)[0]
        residuals = _length(values - basis @ weights)
    return (terms @ weights.astype(np.float32)).clip(0, 255), residuals


def _length(difference: Array) -> Array:
    """The root mean square over the last axis, which is colour."""
    return np.sqrt(np.square(difference).mean(axis=-1))
