"""The held object's oriented box on every frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hoi_core.arrays import Array, Boxes
from hoi_core.layout.geometry import runs


@dataclass(frozen=True)
class BoxTrack:
    steady: Boxes  # (N, 5) the object as it probably is, hidden parts included
    cover: Boxes  # (N, 5) the same, grown smoothly until it holds every pixel of the mask
    clearness: Array  # (N,) higher where less of the object is hidden; 0 without it
    cuts: Sequence[int]

    @cached_property
    def present(self) -> Array:
        return ~np.isnan(self.steady[:, 0])

    @property
    def appearances(self) -> list[range]:
        """The stretches of frames that show the object without a break or a cut."""
        return runs(self.present, self.cuts)
