"""A result's scores from the checks, and the limits beyond which it is flagged for review."""

import math
from itertools import pairwise
from typing import Any

from pydantic import BaseModel

from hoi_core.layout.geometry import BoxTrack

DROPOUT_SECONDS = 0.5
# Beyond these a result is flagged.
MIN_PRODUCT, MIN_FIDELITY, MIN_EDITED = 0.5, 0.3, 0.5
MAX_LEFTOVER, MAX_FLICKER, MAX_FROZEN = 0.05, 2.0, 0.2
MAX_HAND_GAP, MAX_MOUTH_COVERED, MAX_SIZE_CHANGE, MAX_HIDDEN = 0.08, 0.25, 1.12, 0.6
MAX_KEYFRAME_JUMP = 0.01
LAYOUT_CHECKS = ("hand_gap", "mouth_covered", "size_change", "hidden")
HIGHER_IS_WORSE = ("leftover", "flicker", "frozen", *LAYOUT_CHECKS, "cutout_doubt", "keyframe_jump")
FAULTS = {  # flags in a reviewer's words
    "not_held": "the product is not in a hand",
    "mouth": "the product covers the mouth",
    "size": "the product changes size",
    "hidden": "the product is mostly hidden",
    "cutout": "the product may be badly cut out",
    "keyframe": "the key frame differs from the video away from the product, so the picture jumps",
}


class Scores(BaseModel):
    product: float  # the share of the placed photo whose colours the result has, there
    fidelity: float | None = None  # DINOv2's cosine similarity of the object to its photo; None without the weights
    leftover: float  # the share of the old object that still shows beside the product
    flicker: float  # delta E by which a frame departs from its neighbours' mean, beyond the source's own
    frozen: float = 0  # of the frames on which the source moves, the share on which the result does not
    edited: float = 1  # the share of the video's frames on which the object was found
    dropouts: int = 0  # times that it was lost for a moment, and may show as it was
    # The rest are None where they could not be measured, and in the results of releases that lacked them.
    hand_gap: float | None = None  # from the product to the hand that held the old object, in the product's sides
    mouth_covered: float | None = None  # the share of the mouth, beyond what the old object covered
    size_change: float | None = None  # its largest size over its smallest, beyond what distance explains
    hidden: float | None = None  # the share of the product that is behind a hand or outside the frame
    cutout_doubt: float | None = None  # `Product.doubt`
    keyframe_jump: float | None = None  # the share of a given key frame that differs from the source outside the hole

    @classmethod
    def worst(cls, many: list["Scores"], edited: float, dropouts: int) -> "Scores":
        return cls(
            product=min(one.product for one in many),
            fidelity=min(_known(many, "fidelity"), default=None),
            **{name: max(values) for name in HIGHER_IS_WORSE if (values := _known(many, name))},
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
            "not_held": (self.hand_gap or 0) / MAX_HAND_GAP,
            "mouth": (self.mouth_covered or 0) / MAX_MOUTH_COVERED,
            "size": math.log(self.size_change or 1, MAX_SIZE_CHANGE),
            "hidden": (self.hidden or 0) / MAX_HIDDEN,
            "cutout": self.cutout_doubt or 0,
            "keyframe": (self.keyframe_jump or 0) / MAX_KEYFRAME_JUMP,
        }

    @property
    def risk(self) -> float:
        return max(self.risks.values())

    @property
    def flags(self) -> list[str]:
        return [name for name, risk in self.risks.items() if risk > 1]


def _known(many: list[Scores], name: str) -> list[Any]:
    return [value for one in many if (value := getattr(one, name)) is not None]


def scores_with(name: str, value: float) -> Scores:
    """The scores of a result that is perfect but for this one."""
    return Scores(product=1, leftover=0, flicker=0).model_copy(update={name: value})


def find_dropouts(boxes: BoxTrack, fps: float) -> list[range]:
    """The short gaps between two appearances in one shot."""
    gaps = (range(before.stop, after.start) for before, after in pairwise(boxes.appearances))
    return [
        gap
        for gap in gaps
        if 0 < len(gap) < DROPOUT_SECONDS * fps and not any(gap.start <= cut <= gap.stop for cut in boxes.cuts)
    ]
