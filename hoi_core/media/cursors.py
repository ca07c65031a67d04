"""Keeps a few videos open where their last window ended, since a seek decodes up to a whole group of pictures."""

from collections.abc import Iterator
from itertools import chain, islice

from hoi_core.arrays import Frame
from hoi_core.media.video import Video

MOST_OPEN = 4


class Cursors:
    def __init__(self) -> None:
        self._open: dict[tuple[str, int], tuple[Frame, Iterator[Frame]]] = {}

    def frames(self, key: str, video: Video, span: range) -> Iterator[Frame]:
        """`key` names the video's content and range. The next span is expected to begin with this one's last frame."""
        if (cursor := self._open.pop((key, span.start), None)) is None:
            rest = video.frames(span=range(span.start, len(video)))
            cursor = (next(rest), rest)
        frame, rest = cursor
        for frame in chain([cursor[0]], islice(rest, len(span) - 1)):
            yield frame
        self._open[key, span[-1]] = (frame, rest)
        if len(self._open) > MOST_OPEN:
            del self._open[next(iter(self._open))]
