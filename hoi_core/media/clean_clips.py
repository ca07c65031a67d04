"""Clean clips: upright, evenly timed H.264 with frequent key frames, which can be read at random."""

import importlib.util
import io
from itertools import islice
from pathlib import Path

import numpy as np
from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.media.mp4 import write_mp4
from hoi_core.media.video import Timeline, Video


def write_clean_clip(video: Video, path: UPath) -> None:
    write_mp4(path, video.frames(), Timeline.constant(len(video), 30), crf=10, key_interval=16)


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

    def read(self, frames: range) -> Frame:
        """(F, H, W, 3)"""
        if self._decord is None:
            return np.stack(list(islice(self._video.frames(), frames.start, frames.stop)))
        batch: Frame = self._decord.get_batch(list(frames)).asnumpy()
        return batch
