"""Clean clips: upright, evenly timed H.264 with frequent key frames, which can be read at random."""

import importlib.util
import io
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import islice
from pathlib import Path

from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.media.mp4 import write_mp4
from hoi_core.media.video import Timeline, Video


def write_clean_clip(frames: Iterable[Frame], count: int, fps: float, path: UPath) -> None:
    """On one thread, since x264's output depends on their number and every node must write the same clip."""
    timeline = Timeline(1 / Fraction(fps).limit_denominator(1001), tuple(range(count)), 1)
    write_mp4(path, frames, timeline, crf=10, key_interval=16, threads=1)


class CleanClip:
    """decord misreads many users' files, but seeks well in these. Where it has no build, PyAV reads from the start."""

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
        """One at a time: a window of 4K frames is 2 GB."""
        if self._decord is None:
            yield from islice(self._video.frames(), frames.start, frames.stop)
        else:
            self._decord.seek_accurate(frames.start)
            for _ in frames:
                yield self._decord.next().asnumpy()
