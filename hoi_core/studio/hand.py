"""A jointed hand that closes on a product.

Lengths are in units of the product's side (the root of its box's area), from the middle of where the hand touches it,
with the arm on the right. The arm and palm are the same for every product; only the digits adapt to its outline.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hoi_core.arrays import Array

Joint = tuple[float, float, float]  # x, y, radius
Edges = Callable[[float], tuple[float, float]]  # x of the product's far and near edge at a height
SKIN_TONES = np.array([(250, 212, 188), (236, 184, 150), (205, 148, 108), (158, 106, 74), (104, 68, 48)]) / 255


@dataclass(frozen=True)
class HandPart:
    """Chains of joints, drawn as one rounded shape by a smooth minimum of width `blend`."""

    chains: list[list[Joint]]
    colour: Array  # (3,)
    blend: float = 0.01
    is_flat: bool = False  # lies on the part below, so it casts no shadow


class HandParts(NamedTuple):
    """Each list runs from back to front."""

    behind: list[HandPart]  # the product
    in_front: list[HandPart]
    sleeve: list[HandPart]


@dataclass(frozen=True)
class Hand:
    skin: Array
    sleeve: Array
    wraps: bool  # the palm is behind the product and the fingertips come round; else the fingers cross its front
    arm_angle: float
    girth: float

    @classmethod
    def random(cls, rng: np.random.Generator, wraps: bool) -> "Hand":
        tone = rng.uniform(0, len(SKIN_TONES) - 1)
        skin = np.array([np.interp(tone, range(len(SKIN_TONES)), channel) for channel in SKIN_TONES.T])
        arm_angle = rng.uniform(0.75, 1.2) if wraps else rng.uniform(0.45, 0.85)
        return cls(skin, rng.uniform(0.1, 0.5) + rng.uniform(0, 0.4, 3), wraps, arm_angle, rng.uniform(0.94, 1.06))

    def parts(self, edges: Edges, flex: Array, tilt: float) -> HandParts:
        """Closes the hand on an outline. `flex` (5,) bends each digit, and the wrist gives against `tilt`."""
        wrist = np.array((0.76, 0.5) if self.wraps else (0.8, 0.12))
        along = np.array([np.cos(self.arm_angle - 0.5 * tilt), np.sin(self.arm_angle - 0.5 * tilt)])

        def arm(distance: float, radius: float) -> Joint:
            x, y = wrist + distance * along
            return x, y, radius * self.girth

        forearm = [arm(0, 0.185), arm(0.6, 0.22)]
        behind, in_front = (self._wrap if self.wraps else self._cross)(edges, flex, forearm)
        cuff = HandPart([[arm(0.62, 0.25), arm(0.8, 0.26)]], self.sleeve * 0.8)
        return HandParts(behind, in_front, [cuff, HandPart([[arm(0.82, 0.28), arm(4, 0.42)]], self.sleeve)])

    def _wrap(self, edges: Edges, flex: Array, forearm: list[Joint]) -> tuple[list[HandPart], list[HandPart]]:
        behind, tips = [], []
        for y, curl, thickness, bend in zip(
            (0.24, 0.09, -0.07, -0.23), (0.08, 0.13, 0.15, 0.11), (0.066, 0.074, 0.078, 0.075), flex[:4], strict=True
        ):
            radius, far = thickness * self.girth, edges(y)[0]
            knuckle = (far - 0.045, y - 0.02, radius * 1.05)
            behind.append(HandPart([[(0.35, 0.16 + 0.6 * y, 0.1), knuckle]], self.skin * 0.8))
            digit = [knuckle, (far + curl + 0.03 * bend, y + 0.025, radius * 0.88)]
            tips += [HandPart([digit], self.skin), self._nail(digit)]
        behind.append(HandPart([[(0.28, 0.14, 0.22), (0.52, 0.3, 0.22), forearm[0]]], self.skin * 0.82, 0.03))

        near = edges(-0.1)[1]
        thumb = [(0.57, 0.2, 0.165), (0.27 + 0.5 * near, -0.05, 0.1), (near - 0.1, -0.2 + 0.04 * flex[4], 0.078)]
        heel = HandPart([forearm, [forearm[0], thumb[0]], thumb], self.skin, 0.025)
        return behind, [*tips, heel, self._nail(thumb)]

    def _cross(self, edges: Edges, flex: Array, forearm: list[Joint]) -> tuple[list[HandPart], list[HandPart]]:
        thumb = [(0.62, -0.05, 0.15), (0.4, -0.35, 0.095), (edges(-0.47)[1] - 0.04, -0.47 + 0.02 * flex[4], 0.078)]
        fingers, palm = [], []
        for y, reach, thickness, bend in zip(
            (0.22, 0.08, -0.07, -0.23), (0.03, 0.14, 0.19, 0.12), (0.056, 0.064, 0.067, 0.065), flex[:4], strict=True
        ):
            radius = thickness * self.girth
            knuckle = (0.38, 0.03 + 0.75 * y, radius * 1.3)
            middle = (0.15 - 0.5 * reach, y - 0.02, radius * 1.05)
            fingers.append([knuckle, middle, (-reach, y + 0.03 + 0.02 * bend, radius * 0.88)])
            palm.append([knuckle, (0.76, 0.12 + 0.3 * y, 0.12)])
        hand = HandPart([forearm, *palm, *fingers], self.skin, 0.012)
        return [HandPart([thumb], self.skin * 0.88, 0.02)], [hand, *map(self._nail, fingers)]

    def _nail(self, joints: list[Joint]) -> HandPart:
        before, tip = np.array(joints[-2][:2]), np.array(joints[-1][:2])
        direction, radius = (tip - before) / np.linalg.norm(tip - before), joints[-1][2]
        (x0, y0), (x1, y1) = tip - 0.25 * radius * direction, tip + 0.25 * radius * direction
        colour = 0.65 * self.skin + 0.35 * np.array([1, 0.86, 0.85])
        return HandPart([[(x0, y0, 0.52 * radius), (x1, y1, 0.56 * radius)]], colour, is_flat=True)
