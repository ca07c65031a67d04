"""An LRU cache of decoders, each where its last window ended, since a seek decodes up to a group of pictures."""

from collections.abc import Iterator
from itertools import chain, islice

from hoi_core.arrays import Frame
from hoi_core.media.video import Video

MAX_OPEN = 4


class Cursors:
    def __init__(self) -> None:
        self._open: dict[tuple[str, int], tuple[Frame, Iterator[Frame]]] = {}

    def frames(self, key: str, video: Video, span: range) -> Iterator[Frame]:
        """Yields `span`, resuming a decoder that stopped on its first frame. `key` names the content and range."""
        if (cursor := self._open.pop((key, span.start), None)) is None:
            rest = video.frames(span=range(span.start, len(video)))
            cursor = (next(rest), rest)
        frame, rest = cursor
        for frame in chain([cursor[0]], islice(rest, len(span) - 1)):
            yield frame
        self._open[key, span[-1]] = (frame, rest)
        if len(self._open) > MAX_OPEN:
            del self._open[next(iter(self._open))]
