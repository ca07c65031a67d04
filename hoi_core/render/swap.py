"""Takes a whole video through a renderer, in constant memory."""

from collections.abc import Iterator
from itertools import islice
from typing import Protocol

from hoi_core.arrays import Frame
from hoi_core.layout.placement import Layout


class FrameRenderer(Protocol):
    def render(self, frames: Iterator[Frame], span: range, layout: Layout) -> Iterator[Frame]:
        """One finished frame for each of `frames`, which are those of `span`: one appearance of the object."""
        ...


def swap_frames(frames: Iterator[Frame], layout: Layout, renderer: FrameRenderer) -> Iterator[Frame]:
    """Frames without the object pass through."""
    done = 0
    for span in layout.appearances:
        yield from islice(frames, span.start - done)
        yield from renderer.render(islice(frames, len(span)), span, layout)
        done = span.stop
    yield from frames
