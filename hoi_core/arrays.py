"""Names for the arrays that pass between modules.

Coordinates are pixels of the frame as displayed, x to the right and y down; the first pixel's centre is (0.5, 0.5).
Angles are radians, clockwise on the screen.
"""

from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

Frame: TypeAlias = NDArray[Any]  # (H, W, 3) uint8 RGB, or (F, H, W, 3) for several
Mask: TypeAlias = NDArray[Any]  # (H, W) bool
Boxes: TypeAlias = NDArray[Any]  # (..., 5) float: centre x, centre y, width, height, angle; NaN without the object
Array: TypeAlias = NDArray[Any]


class MaskSequence(Protocol):
    def __getitem__(self, frame: int) -> Mask: ...
