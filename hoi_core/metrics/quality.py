"""The standard video metrics: PSNR and SSIM, subject consistency and Frechet distance, and motion smoothness."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import cv2
import numpy as np
import torch

from hoi_core.arrays import Array, Frame, Mask

MAX_PSNR = 100.0  # for equal videos, so that means stay finite
C1, C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2  # SSIM's stabilising constants
MIN_SIDE = 64  # DIS fails on less


@dataclass
class RunningMean:
    """A running mean over chosen pixels of many frames."""

    total: float = 0
    count: int = 0

    def add(self, values: Array) -> None:
        self.total, self.count = self.total + float(values.sum(dtype=np.float64)), self.count + values.size

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None


def squared_error(frames: Frame, truth: Frame) -> Array:
    """(..., H, W) the squared error, averaged over the three channels."""
    return np.square(frames.astype(np.float32) - truth) @ np.full(3, 1 / 3, np.float32)


def decibels(mean_squared_error: float) -> float:
    return min(10 * math.log10(255**2 / mean_squared_error), MAX_PSNR) if mean_squared_error else MAX_PSNR


def psnr(frames: Frame, truth: Frame, where: Mask) -> float:
    """PSNR in dB, pooled over the pixels of `where` (F, H, W)."""
    return decibels(float(squared_error(frames, truth)[where].mean(dtype=np.float64)))


def ssim_map(frame: Frame, truth: Frame) -> Array:
    """(H, W): Wang et al.'s SSIM, in a Gaussian window of 11 pixels and sigma 1.5, over the three channels."""

    def local_mean(values: Array) -> Array:
        return cv2.GaussianBlur(values, (11, 11), 1.5, borderType=cv2.BORDER_REFLECT)

    x, y = frame.astype(np.float64), truth.astype(np.float64)
    mean_x, mean_y = local_mean(x), local_mean(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    luminance = (2 * product + C1) / (squares + C1)
    structure = (2 * (local_mean(x * y) - product) + C2) / (local_mean(x * x + y * y) - squares + C2)
    return (luminance * structure).mean(axis=-1)


def subject_consistency(features: Array) -> float | None:
    """VBench's subject consistency of (F, D) features: each frame's cosine to the first and to the one before."""
    if len(features) < 2:
        return None
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    to_first, to_previous = unit[1:] @ unit[0], (unit[1:] * unit[:-1]).sum(axis=1)
    return float((to_first.clip(0) + to_previous.clip(0)).mean() / 2)


def frechet_distance(generated: Array, real: Array) -> float | None:
    """The Fréchet distance, as in FID, between Gaussians fitted to two sets of features (N, D)."""
    from torchmetrics.image.fid import FrechetInceptionDistance

    if min(len(generated), len(real)) < 2:
        return None
    identity = torch.nn.Identity()
    identity.num_features = generated.shape[1]
    metric = FrechetInceptionDistance(identity)
    metric.update(torch.from_numpy(generated).double(), real=False)
    metric.update(torch.from_numpy(real).double(), real=True)
    return max(float(metric.compute()), 0)


Interpolator = Callable[[Frame, Frame], Frame]


class Smoothness:
    """Accumulates the interpolation error over consecutive frames."""

    def __init__(self, interpolate: Interpolator) -> None:
        self._interpolate, self._frames, self._errors = interpolate, list[Frame](), list[float]()

    def update(self, frame: Frame) -> None:
        self._frames.append(frame)
        if len(self._frames) == 3:
            before, middle, after = self._frames
            self._errors.append(float(cv2.absdiff(self._interpolate(before, after), middle).mean()))
            self._frames = [after]

    @property
    def score(self) -> float | None:
        return 1 - fmean(self._errors) / 255 if self._errors else None


def interpolate_by_flow(before: Frame, after: Frame) -> Frame:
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
