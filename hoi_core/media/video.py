"""Reads users' videos with PyAV, a frame at a time, as a player would show them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Interpolation
from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.errors import InputError
from hoi_core.store import require_file

log = logging.getLogger(__name__)

# Playlists (HLS, concat) are left out: they would make FFmpeg open other files and URLs.
CONTAINERS = "mov,matroska,flv,mpegts,mpeg,avi,ogg,asf,mxf,gif,wav,mp3,aac,flac,aiff"
# swscale's fast default darkens every round trip through RGB by a level or two.
EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
SEEK_LEAD = 15  # seconds; MPEG-TS seeks land between key frames
REORDER_SPAN = 1  # seconds by which stamps can be out of order


@dataclass(frozen=True)
class ColourTags:
    """FFmpeg's numbers (ITU-T H.273); the defaults are BT.709 in limited range."""

    matrix: int = 1
    range: int = 1
    primaries: int = 1
    transfer: int = 1


@dataclass(frozen=True)
class Timeline:
    """When each frame is shown, in ticks of `time_base`."""

    time_base: Fraction
    stamps: tuple[int, ...]
    last_duration: int

    @classmethod
    def constant(cls, count: int, fps: int) -> "Timeline":
        return cls(Fraction(1, fps), tuple(range(count)), 1)

    @property
    def end(self) -> Fraction:
        return (self.stamps[-1] + self.last_duration) * self.time_base

    @property
    def fps(self) -> float:
        return len(self.stamps) / float(self.end - self.stamps[0] * self.time_base)


@contextmanager
def open_container(path: UPath, what: str) -> Iterator[InputContainer]:
    require_file(path, what)
    with path.open("rb") as reader:
        try:
            container = av.open(reader, "r", options={"format_whitelist": CONTAINERS}, metadata_errors="replace")
        except (av.FFmpegError, OSError) as error:
            raise InputError(f"{what} {path} is damaged or not in a supported format") from error
        with container:
            yield container


class Video:
    """The frames of a file from `start` up to `end` seconds: upright, with square pixels, in RGB.

    Opening decodes the range once, since headers misstate the number of frames.
    """

    def __init__(self, path: UPath, start: float = 0, end: float | None = None, what: str = "video") -> None:
        self.path, self.start, self.end, self._what = path, start, end, what
        with open_container(path, what) as container:
            stream = self._stream(container)
            time_base = Fraction(stream.time_base)
            file_start = round(Fraction(container.start_time or 0, av.time_base) / time_base)
            stamps, duration = self._scan(container, file_start)
        first = file_start + round(start / time_base)
        self._skip = sum(stamp < first for stamp in stamps) if start else 0
        stamps = [s for s in stamps[self._skip :] if end is None or s < file_start + round(end / time_base)]
        if not stamps:
            where = f" from {start:g} s to {'its end' if end is None else f'{end:g} s'}" if start or end else ""
            raise InputError(f"{what} {path} has no frames{where}")
        origin = stamps[0] if start else min(file_start, stamps[0])
        self.origin = origin * time_base  # the file's clock at our time zero
        self._lead = float((origin - file_start) * time_base)
        self.timeline = Timeline(time_base, tuple(stamp - origin for stamp in stamps), duration)

    def __len__(self) -> int:
        return len(self.timeline.stamps)

    def frames(self, longest_side: int | None = None) -> Iterator[Frame]:
        """(H, W, 3) uint8, in display order."""
        with open_container(self.path, self._what) as container:
            decoded = (frame for frame in self._decode(container) if frame is not None)
            for frame in islice(decoded, self._skip, self._skip + len(self)):
                width, height = self._stored_size
                if longest_side and (scale := longest_side / max(width, height)) < 1:
                    width, height = max(round(width * scale), 1), max(round(height * scale), 1)
                rgb = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation=EXACT, threads=1)
                yield np.ascontiguousarray(np.rot90(rgb, self._quarter_turns))

    def frame_at(self, seconds: float) -> int:
        """The index of the frame on screen `seconds` after the file begins."""
        times = np.array(self.timeline.stamps) * float(self.timeline.time_base) + self._lead
        last = float(self.timeline.end) + self._lead
        if not self.start <= seconds < last:
            raise InputError(f"time {seconds:g} s is outside {self.path}, read from {self.start:g} s to {last:.2f} s")
        return max(int(np.searchsorted(times, seconds + 1e-3)) - 1, 0)

    def _stream(self, container: InputContainer) -> Any:
        for stream in container.streams.video:
            if not stream.disposition & av.stream.Disposition.attached_pic:
                return stream
        raise InputError(f"{self._what} {self.path} has no video stream")

    def _decode(self, container: InputContainer) -> Iterator[av.VideoFrame | None]:
        """Frames from shortly before `start`, and None for each packet that does not decode."""
        stream = self._stream(container)
        if self.start > SEEK_LEAD:
            container.seek((container.start_time or 0) + round((self.start - SEEK_LEAD) * av.time_base))
        try:
            for packet in container.demux(stream):
                try:
                    yield from packet.decode()
                except av.InvalidDataError:
                    yield None
        except av.FFmpegError as error:
            raise InputError(f"{self._what} {self.path} cannot be decoded: {error.strerror}") from error

    def _scan(self, container: InputContainer, file_start: int) -> tuple[list[int], int]:
        """Every frame's stamp, strictly rising, and the last frame's duration."""
        stream = self._stream(container)
        step = max(round(1 / ((stream.guessed_rate or 25) * stream.time_base)), 1)
        stamps: list[int] = []
        damaged, duration = 0, step
        for frame in self._decode(container):
            if frame is None:
                damaged += 1
                continue
            if not stamps:
                self._describe(frame, stream.sample_aspect_ratio or 1)
            stamps.append(frame.pts if frame.pts is not None else (stamps[-1] + step if stamps else file_start))
            duration = frame.duration or step
            if self.end is not None and (stamps[-1] - file_start) * stream.time_base > self.end + REORDER_SPAN:
                break
        if damaged:
            log.warning("%s: skipped %d damaged packets", self.path, damaged)
        # Decoders emit display order, but some muxers stamp packets in decoding order, or twice.
        stamps.sort()
        for index in range(1, len(stamps)):
            stamps[index] = max(stamps[index], stamps[index - 1] + 1)
        return stamps, duration

    def _describe(self, frame: av.VideoFrame, pixel_aspect: Fraction | int) -> None:
        if frame.color_trc in HDR_TRANSFERS:
            raise InputError(f"{self._what} {self.path} is HDR ({HDR_TRANSFERS[frame.color_trc]}): convert it to SDR")
        self._stored_size = (round(frame.width * pixel_aspect), frame.height)
        self._quarter_turns = round(frame.rotation / 90) % 4
        self.width, self.height = self._stored_size[:: -1 if self._quarter_turns % 2 else 1]
        stored_as_rgb = frame.format.is_rgb or frame.format.has_palette
        tags = ColourTags(frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc)
        self.colour = ColourTags() if stored_as_rgb else tags
