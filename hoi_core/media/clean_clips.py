"""Clean clips: upright, evenly timed H.264 with frequent key frames, which can be read at random."""

import importlib.util
import io
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import groupby
from pathlib import Path

from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.media.mp4 import write_mp4
from hoi_core.media.video import Timeline, Video

KEY_INTERVAL = 16


def write_clean_clip(frames: Iterable[Frame], count: int, fps: float, path: UPath) -> None:
    """On one thread, since x264's output depends on their number and every node must write the same clip."""
    timeline = Timeline(1 / Fraction(fps).limit_denominator(1001), tuple(range(count)), 1)
    write_mp4(path, frames, timeline, crf=10, key_interval=KEY_INTERVAL, threads=1)


class CleanClip:
    """decord misreads many users' files, but seeks well in these. Where it has no build, PyAV does."""

    def __init__(self, path: UPath) -> None:
        self._decord = None
        if importlib.util.find_spec("decord"):
            import decord

            source = str(path) if isinstance(path, Path) else io.BytesIO(path.read_bytes())
            self._decord = decord.VideoReader(source, num_threads=1)
        else:
            self._video = Video(path)

    def __getitem__(self, index: int) -> Frame:
        return next(self.read(range(index, index + 1)))

    def read(self, frames: range) -> Iterator[Frame]:
        """A few at a time: a window of 4K frames is 2 GB."""
        if self._decord is None:
            yield from self._video.frames(span=frames)
        else:
            for _, group in groupby(frames, lambda index: index // KEY_INTERVAL):
                block = self._decord.get_batch(list(group)).asnumpy()
                self._decord.seek(0)  # or its thread decodes the rest of the clip into memory meanwhile
                yield from block
