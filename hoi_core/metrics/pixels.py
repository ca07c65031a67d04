"""PSNR and SSIM over part of a video."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame, Mask

MAX_PSNR = 100.0  # for equal videos, so that means stay finite
C1, C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2  # SSIM's stabilising constants


@dataclass
class Pooled:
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
