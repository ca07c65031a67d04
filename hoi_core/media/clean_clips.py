"""Clean clips: upright, constant-rate H.264 with frequent I-frames, for random access."""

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

GOP_SIZE = 16


def write_clean_clip(frames: Iterable[Frame], count: int, fps: float, path: UPath) -> None:
    """Encodes on one thread: x264's output depends on the thread count, and every node must write the same clip."""
    timeline = Timeline(1 / Fraction(fps).limit_denominator(1001), tuple(range(count)), 1)
    write_mp4(path, frames, timeline, crf=10, key_interval=GOP_SIZE, threads=1)


class CleanClip:
    """Reads a clean clip with decord, which seeks well but misreads many users' files; with PyAV if it is absent."""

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
        """Decodes one group of pictures at a time, since a window of 4K frames is 2 GB."""
        if self._decord is None:
            yield from self._video.frames(span=frames)
        else:
            for _, group in groupby(frames, lambda index: index // GOP_SIZE):
                block = self._decord.get_batch(list(group)).asnumpy()
                self._decord.seek(0)  # or its thread decodes the rest of the clip into memory meanwhile
                yield from block
