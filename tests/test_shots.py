import numpy as np
import pytest

from hoi_core.media.shots import find_cuts
from hoi_core.media.video import Video
from scenes import square_shot
from videos import write_video

SCENE = square_shot(0, 1)[0][0]


def panning(*offsets):
    return np.stack([np.roll(SCENE, offset, axis=1) for offset in offsets])


@pytest.mark.parametrize(
    ("frames", "cuts"),
    [
        (np.concatenate([square_shot(seed, count)[0] for seed, count in enumerate((1, 9, 4, 8, 1))]), (1, 10, 14, 22)),
        (panning(*[0] * 9, *[2] * 9), (9,)),
        (panning(*range(0, 90, 6)), ()),
        (panning(*np.arange(0, 30, 3).repeat(3)), ()),
        (np.uint8([(200, 60, 62)] * 5 + [(200, 63, 60)] * 5)[:, None, None] * np.ones((48, 64, 1), np.uint8), ()),
        (panning(0), ()),
    ],
    ids=["also at the ends", "jump cut", "fast pan", "each frame three times", "a hue that wraps", "one frame"],
)
def test_cuts(folder, frames, cuts):
    assert find_cuts(Video(write_video(folder / "in.mp4", frames))) == cuts
