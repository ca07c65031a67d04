"""Deinterlaces frames as players do, since results are progressive."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, groupby
from typing import Any

import av
import av.filter


def deinterlace(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Yields one frame for each, through FFmpeg's bwdif. Those that are not flagged as interlaced pass unchanged."""
    for (width, height, pixel_format), group in groupby(
        frames, lambda each: (each.width, each.height, each.format.name)
    ):
        graph: Any = av.filter.Graph()
        graph.threads = 1
        source = graph.add_buffer(width=width, height=height, format=pixel_format, time_base=Fraction(1))
        graph.link_nodes(source, graph.add("bwdif", "mode=send_frame:deint=interlaced"), graph.add("buffersink"))
        graph.configure()
        for index, frame in enumerate(chain(group, [None])):
            if frame is not None:
                frame.pts = index
            graph.push(frame)
            with suppress(av.BlockingIOError, av.EOFError):
                while True:
                    yield graph.pull()
