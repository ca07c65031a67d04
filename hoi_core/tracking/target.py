"""Which object is held: as the user's prompt says it, or as the detector found it."""

from dataclasses import dataclass

from pydantic import BaseModel
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.media.video import Video
from hoi_core.store import exists, fingerprint, locate
from hoi_core.tables.rows import VideoRow
from hoi_core.tables.values import Correction

Box = tuple[float, float, float, float]  # x0, y0, x1, y1
MIN_SCORE = 0.1  # below it nothing counts as held
SURE_SCORE = 0.25  # below it the pick is doubtful
RIVAL_SHARE = 0.8  # of the best score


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
    corrections: tuple[Correction, ...] = ()  # applied to the track that the rest gives

    def __post_init__(self) -> None:
        given = [name for name in ("box", "point", "mask", "text") if getattr(self, name) is not None]
        if len(given) > 1:
            listed = " and ".join(given)
            raise InputError(f"say which object is held with one of box, point, mask and text, not {listed}")

    @classmethod
    def of(cls, row: VideoRow) -> "Target":
        return cls(row.box, row.point, locate(row.mask) if row.mask else None, row.at, row.text, row.corrections)

    @property
    def needs_detector(self) -> bool:
        return not (self.box or self.point or self.mask)

    @property
    def corrections_digest(self) -> str:
        return fingerprint([one.model_dump() for one in sorted(self.corrections, key=lambda one: one.at)])

    def check(self, video: Video) -> None:
        size = (video.width, video.height)
        if self.mask and not exists(self.mask):
            raise InputError(f"mask {self.mask} does not exist")
        if self.at is not None:
            video.frame_at(self.at)
        if self.box:
            check_box(self.box, size, "box", "frame")
        if self.point:
            _check_point(self.point, size, "point")
        corrected = set()
        for one in self.corrections:
            if (frame := video.frame_at(one.at)) in corrected:
                raise InputError(f"two corrections are for the frame at {one.at:g} s: make them one")
            corrected.add(frame)
            if one.box:
                check_box(one.box, size, f"the correction at {one.at:g} s: box", "frame")
            for point in (*one.points, *one.negatives):
                _check_point(point, size, f"the correction at {one.at:g} s: point")


def _check_point(point: tuple[float, float], size: tuple[int, int], name: str) -> None:
    if not (0 <= point[0] < size[0] and 0 <= point[1] < size[1]):
        raise InputError(f"{name} {_comma_separated(point)} is outside the {size[0]}x{size[1]} frame")


def check_box(box: Box, size: tuple[int, int], name: str, picture: str) -> None:
    x0, y0, x1, y1 = box
    if not (x0 < x1 and y0 < y1):
        raise InputError(f"{name} {_comma_separated(box)} is empty: it is X0,Y0,X1,Y1 with X0 < X1 and Y0 < Y1")
    if x0 < 0 or y0 < 0 or x1 > size[0] or y1 > size[1]:
        raise InputError(f"{name} {_comma_separated(box)} reaches outside the {size[0]}x{size[1]} {picture}")


def _comma_separated(numbers: tuple[float, ...]) -> str:
    return ",".join(f"{number:g}" for number in numbers)


class Candidate(BaseModel):
    frame: int
    box: Box
    label: str  # the detector's, and often wrong
    score: float


class Finding(BaseModel):
    candidates: list[Candidate]  # best first

    @property
    def held(self) -> Candidate | None:
        return self.candidates[0] if self.candidates and self.candidates[0].score >= MIN_SCORE else None

    @property
    def is_doubtful(self) -> bool:
        """Whether something is held, but the evidence is weak, or about as strong for something else."""
        if not self.held:
            return False
        has_rival = any(other.score >= RIVAL_SHARE * self.held.score for other in self.candidates[1:])
        return has_rival or self.held.score < SURE_SCORE

    def why_none(self, text: str | None) -> str:
        if text:
            return f"the detector saw no {text!r}"
        seen = ", ".join(dict.fromkeys(candidate.label for candidate in self.candidates))
        return "the detector saw nothing in a person's hand" + (f" (not held: {seen})" if seen else "")
