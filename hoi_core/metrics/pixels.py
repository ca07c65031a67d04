"""PSNR and SSIM over part of a video."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame, Mask

MOST_PSNR = 100.0  # for equal videos, so that means stay finite


@dataclass
class Pooled:
    """A mean over chosen pixels of many frames."""

    total: float = 0
    count: int = 0

    def add(self, values: Array) -> None:
        self.total, self.count = self.total + float(values.sum(dtype=np.float64)), self.count + values.size

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None


def squared_error(frames: Frame, truth: Frame) -> Array:
    """(..., H, W), over the three channels."""
    error: Array = np.square(frames.astype(np.float32) - truth) @ np.full(3, 1 / 3, np.float32)
    return error


def decibels(mean_squared_error: float) -> float:
    return min(10 * math.log10(255**2 / mean_squared_error), MOST_PSNR) if mean_squared_error else MOST_PSNR


def psnr(frames: Frame, truth: Frame, where: Mask) -> float:
    """In dB, pooled over the pixels of `where` (F, H, W)."""
    return decibels(float(squared_error(frames, truth)[where].mean(dtype=np.float64)))


def ssim_map(frame: Frame, truth: Frame) -> Array:
    """(H, W): Wang et al.'s SSIM, in a Gaussian window of 11 pixels and sigma 1.5, over the three channels."""

    def local(values: Array) -> Array:
        mean: Array = cv2.GaussianBlur(values, (11, 11), 1.5, borderType=cv2.BORDER_REFLECT)
        return mean

    x, y = frame.astype(np.float64), truth.astype(np.float64)
    mean_x, mean_y = local(x), local(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    light = (2 * product + (0.01 * 255) ** 2) / (squares + (0.01 * 255) ** 2)
    structure = (2 * (local(x * y) - product) + (0.03 * 255) ** 2) / (
        local(x * x + y * y) - squares + (0.03 * 255) ** 2
    )
    ssim: Array = (light * structure).mean(axis=-1)
    return ssim
