"""A result's scores from the checks, and the limits beyond which it is flagged for review."""

import math
from itertools import pairwise

from pydantic import BaseModel

from hoi_core.layout.geometry import BoxTrack

DROPOUT_SECONDS = 0.5
# Beyond these a result is flagged.
MIN_PRODUCT, MIN_FIDELITY, MIN_EDITED = 0.5, 0.3, 0.5
MAX_LEFTOVER, MAX_FLICKER, MAX_FROZEN = 0.05, 2.0, 0.2


class Scores(BaseModel):
    product: float  # the share of the placed photo whose colours the result has, there
    fidelity: float | None = None  # DINOv2's cosine similarity of the object to its photo; None without the weights
    leftover: float  # the share of the old object that still shows beside the product
    flicker: float  # delta E by which a frame departs from its neighbours' mean, beyond the source's own
    frozen: float = 0  # of the frames on which the source moves, the share on which the result does not
    edited: float = 1  # the share of the video's frames on which the object was found
    dropouts: int = 0  # times that it was lost for a moment, and may show as it was

    @classmethod
    def worst(cls, many: list["Scores"], edited: float, dropouts: int) -> "Scores":
        return cls(
            product=min(one.product for one in many),
            fidelity=min((one.fidelity for one in many if one.fidelity is not None), default=None),
            **{name: max(getattr(one, name) for one in many) for name in ("leftover", "flicker", "frozen")},
            edited=edited,
            dropouts=dropouts,
        )

    @property
    def risks(self) -> dict[str, float]:
        """Each score rescaled so that 0 is perfect and 1 is its limit."""
        return {
            "product": (1 - self.product) / (1 - MIN_PRODUCT),
            "fidelity": 0 if self.fidelity is None else (1 - self.fidelity) / (1 - MIN_FIDELITY),
            "leftover": self.leftover / MAX_LEFTOVER,
            "flicker": self.flicker / MAX_FLICKER,
            "frozen": self.frozen / MAX_FROZEN,
            "unedited": (1 - self.edited) / (1 - MIN_EDITED),
            "dropout": math.sqrt(2 * self.dropouts),
        }

    @property
    def risk(self) -> float:
        return max(self.risks.values())

    @property
    def flags(self) -> list[str]:
        return [name for name, risk in self.risks.items() if risk > 1]


def find_dropouts(boxes: BoxTrack, fps: float) -> list[range]:
    """The short gaps between two appearances in one shot."""
    gaps = (range(before.stop, after.start) for before, after in pairwise(boxes.appearances))
    return [
        gap
        for gap in gaps
        if 0 < len(gap) < DROPOUT_SECONDS * fps and not any(gap.start <= cut <= gap.stop for cut in boxes.cuts)
    ]
