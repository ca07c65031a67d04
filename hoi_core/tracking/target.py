"""How a user says which object in a video is the held one."""

from dataclasses import dataclass

from upath import UPath

from hoi_core.errors import InputError
from hoi_core.media.video import Video
from hoi_core.store import locate
from hoi_core.tables.rows import VideoRow

Box = tuple[float, float, float, float]  # x0, y0, x1, y1


@dataclass(frozen=True)
class Target:
    """A box or a point on the frame shown at `at` seconds, or a mask for every frame.

    With none of them a detector finds the object, by `text` if there is any.
    """

    box: Box | None = None
    point: tuple[float, float] | None = None
    mask: UPath | None = None
    at: float | None = None
    text: str | None = None

    def __post_init__(self) -> None:
        given = [name for name in ("box", "point", "mask", "text") if getattr(self, name) is not None]
        if len(given) > 1:
            listed = " and ".join(given)
            raise InputError(f"say which object is held with one of box, point, mask and text, not {listed}")

    @classmethod
    def of(cls, row: VideoRow) -> "Target":
        return cls(row.box, row.point, locate(row.mask) if row.mask else None, row.at, row.text)

    @property
    def needs_detector(self) -> bool:
        return not (self.box or self.point or self.mask)

    def check(self, video: Video) -> None:
        size = (video.width, video.height)
        if self.mask and not self.mask.exists():
            raise InputError(f"mask {self.mask} does not exist")
        if self.at is not None:
            video.frame_at(self.at)
        if self.box:
            check_box(self.box, size, "box", "frame")
        if self.point and not (0 <= self.point[0] < size[0] and 0 <= self.point[1] < size[1]):
            raise InputError(f"point {_comma_separated(self.point)} is outside the {size[0]}x{size[1]} frame")


def check_box(box: Box, size: tuple[int, int], name: str, picture: str) -> None:
    x0, y0, x1, y1 = box
    if not (x0 < x1 and y0 < y1):
        raise InputError(f"{name} {_comma_separated(box)} is empty: it is X0,Y0,X1,Y1 with X0 < X1 and Y0 < Y1")
    if x0 < 0 or y0 < 0 or x1 > size[0] or y1 > size[1]:
        raise InputError(f"{name} {_comma_separated(box)} reaches outside the {size[0]}x{size[1]} {picture}")


def _comma_separated(numbers: tuple[float, ...]) -> str:
    return ",".join(f"{number:g}" for number in numbers)
