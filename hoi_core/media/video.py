"""Reads users' videos with PyAV, a frame at a time, as a player would show them."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, islice
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from upath import UPath

from hoi_core.arrays import Array, Frame
from hoi_core.errors import InputError
from hoi_core.media.containers import alpha_decoder, demux, open_container, video_stream
from hoi_core.media.corruption import CorruptionCheck
from hoi_core.media.interlacing import deinterlace
from hoi_core.media.picture import FrameConverter, check_frame_size

# Well above real videos, and low enough that a bad file cannot exhaust a machine.
MAX_HOURS, MAX_FRAMES = 48, 12_000_000  # 48 hours at 60 frames a second
SEEK_LEAD = 15  # seconds; MPEG-TS seeks land between I-frames
REORDER_SPAN = 1  # seconds by which stamps can be out of order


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

    def duration_of(self, index: int) -> int:
        return self.stamps[index + 1] - self.stamps[index] if index + 1 < len(self.stamps) else self.last_duration


class FrameIndex(NamedTuple):
    """The timestamps and I-frames that one scan of a range finds, with the earlier frames that its seek decodes."""

    stamps: Array  # (N,) int64, strictly rising
    last_duration: int
    i_frames: Array  # (K, 2) int64: a position in `stamps`, and that frame's stamp as the file has it


class Video:
    """The frames of a file from `start` up to `end` seconds, at most `limit`: upright, square pixels, SDR RGB.

    Headers misstate the number of frames, so opening scans the range once, unless `index` holds an earlier scan.
    """

    def __init__(
        self,
        path: UPath,
        start: float = 0,
        end: float | None = None,
        what: str = "video",
        index: FrameIndex | None = None,
        limit: int | None = None,
    ) -> None:
        self.path, self.start, self.end, self._what = path, start, end, what
        self._name = f"{what} {path}"
        with open_container(path, what) as container:
            stream = video_stream(container, self._name)
            self._check_header(container, stream)
            time_base = Fraction(stream.time_base)
            file_start = round(Fraction(container.start_time or 0, av.time_base) / time_base)
            if index:
                if (first := next(self._decoded(self._packets(container, stream)), None)) is None:
                    raise InputError(f"{self._name} changed while it was read: it has no frames")
                self._converter = FrameConverter(first, stream, self._name)
            self.index = index or self._scan(container, stream, file_start)
            stamps, duration, _ = self.index
            self._skip = bisect_left(stamps, file_start + round(start / time_base)) if start else 0
            stop = len(stamps) if end is None else bisect_left(stamps, file_start + round(end / time_base))
            self.is_trimmed = end is not None or (limit is not None and self._skip + limit < stop)
            stop = stop if limit is None else min(stop, self._skip + limit)
            if stop <= self._skip:
                raise InputError(f"{self._name} has no frames{self._why_empty(container)}")
        origin = int(stamps[self._skip] if start else min(file_start, stamps[0]))
        self.origin = origin * time_base  # the file's clock at our time zero
        self._lead = float((origin - file_start) * time_base)
        self.timeline = Timeline(time_base, tuple(int(s) - origin for s in stamps[self._skip : stop]), duration)
        self.width, self.height, self.colour = self._converter.width, self._converter.height, self._converter.colour

    def __len__(self) -> int:
        return len(self.timeline.stamps)

    def frames(self, longest_side: int | None = None, span: range | None = None) -> Iterator[Frame]:
        """(H, W, 3) uint8, in display order: all, or those of `span`; scaled down, if larger, to `longest_side`."""
        span = range(len(self)) if span is None else span
        # Deinterlacing looks at a frame's neighbours, and must give the same frame in any span.
        margin = int(self._converter.is_interlaced)
        first, stop = max(span.start - margin, 0), min(span.stop + margin, len(self))
        for lead in (0, SEEK_LEAD, None):
            with open_container(self.path, self._what) as container:
                stream = video_stream(container, self._name)
                if (decoded := self._seek(self._skip + first, lead, container, stream)) is None:
                    continue
                if self._converter.is_interlaced:
                    decoded = islice(deinterlace(islice(decoded, stop - first)), span.start - first, None)
                count = span.start
                for rgb in self._converter.convert(islice(decoded, len(span)), stream, longest_side):
                    count += 1
                    yield rgb
                if count < span.stop:
                    raise InputError(f"{self._name} changed while it was read: {count} frames are left of {len(self)}")
                return

    def frames_with_alpha(self) -> Iterator[Array]:
        """(H, W, 3 or 4) uint8: the frames of a mask video, with their alpha if they have any."""
        with open_container(self.path, self._what) as container:
            stream = video_stream(container, self._name)
            decoder = alpha_decoder(stream)
            frames = (
                frame for packet in self._packets(container, stream) for frame in self._decode(packet, decoder) or ()
            )
            yield from self._converter.convert(islice(frames, self._skip, self._skip + len(self)), stream, None, True)

    def time_of(self, index: int) -> float:
        """When a frame appears, in seconds after the file begins."""
        return max(self._lead + float(self.timeline.stamps[index] * self.timeline.time_base), self.start)

    def frame_at(self, seconds: float) -> int:
        """The index of the frame on screen `seconds` after the file begins."""
        last = float(self.timeline.end) + self._lead
        if not self.start <= seconds < last:
            raise InputError(f"time {seconds:g} s is outside {self.path}, read from {self.start:g} s to {last:.2f} s")
        return max(bisect_left(self.timeline.stamps, (seconds + 1e-3 - self._lead) / self.timeline.time_base) - 1, 0)

    def _check_header(self, container: InputContainer, stream: Any) -> None:
        check_frame_size(stream.codec_context.width, stream.codec_context.height, self._name)
        stated = (container.duration or 0) / av.time_base
        if container.format.name.startswith("matroska"):  # it states when it ends, and its clock may start late
            stated -= (container.start_time or 0) / av.time_base
        self._check_length(min(stated, self.end or stated) - self.start, frames=0)

    def _check_length(self, seconds: float, frames: int) -> None:
        if seconds > 3600 * MAX_HOURS or frames > MAX_FRAMES:
            limit = f"{MAX_FRAMES:,} frames" if frames > MAX_FRAMES else f"{MAX_HOURS} hours"
            raise InputError(f"{self._name} is longer than the limit of {limit}: give a start and an end")

    def _why_empty(self, container: InputContainer) -> str:
        if self.start or self.end:
            return f" from {self.start:g} s to {'its end' if self.end is None else f'{self.end:g} s'}"
        if container.format.name.startswith("mov"):
            return ": it is damaged, or only refers to other files, which are not read"
        return ""

    def _packets(self, container: InputContainer, *streams: Any) -> Iterator[Any]:
        """Demuxes `streams`, or all, from shortly before `start`."""
        try:
            if self.start > SEEK_LEAD:
                container.seek((container.start_time or 0) + round((self.start - SEEK_LEAD) * av.time_base))
            yield from demux(container, *streams)
        except av.FFmpegError as error:
            raise InputError(f"{self._name} is damaged: {error.strerror}") from error

    def _seek(
        self, position: int, lead: int | None, container: InputContainer, stream: Any
    ) -> Iterator[av.VideoFrame] | None:
        """The frames from `position` on, by a seek to `lead` seconds before their I-frame; None if that misses."""
        earlier = self.index.i_frames[self.index.i_frames[:, 0] <= position]
        if lead is None or not len(earlier) or earlier[-1, 0] == 0:
            return islice(self._decoded(self._packets(container, stream)), position, None)
        i_position, stamp = earlier[-1].tolist()
        with suppress(av.FFmpegError):
            container.seek(stamp - round(lead / stream.time_base), stream=stream)
            for frame in (decoded := self._decoded(demux(container, stream))):
                if frame.key_frame and frame.pts == stamp:
                    return islice(chain([frame], decoded), position - i_position, None)
                if frame.pts is None or frame.pts > stamp + REORDER_SPAN / stream.time_base:
                    break
        return None

    def _decoded(self, packets: Iterator[Any]) -> Iterator[av.VideoFrame]:
        return (frame for packet in packets for frame in self._decode(packet) or ())

    def _decode(self, packet: Any, decoder: Any = None) -> list[av.VideoFrame] | None:
        """The packet's frames, or None if it does not decode."""
        try:
            frames: list[av.VideoFrame] = decoder.decode(packet) if decoder else packet.decode()
        except MemoryError:  # the machine's trouble, not the file's
            raise
        except av.FFmpegError:
            return None
        for frame in frames:
            check_frame_size(frame.width, frame.height, self._name)
        return frames

    def _scan(self, container: InputContainer, stream: Any, file_start: int) -> FrameIndex:
        stream.codec_context.options = {"skip_loop_filter": "all"}  # nobody sees these pixels
        tick = float(stream.time_base)
        step = max(round(1 / ((stream.guessed_rate or 25) * stream.time_base)), 1)
        corruption = CorruptionCheck(container, stream, self._name, step * tick, seeks=self.start > SEEK_LEAD)
        stamps, duration, seconds, interlaced = array("q"), step, 0.0, False
        i_frames = array("q")
        for packet in self._packets(container):
            corruption.observe(packet)
            if packet.stream.index != stream.index:
                continue
            restarts = corruption.clock_restarts(packet)
            frames = stream.decode(None) if restarts else self._decode(packet)
            for frame in frames or ():
                if not stamps:
                    self._converter = FrameConverter(frame, stream, self._name)
                if frame.key_frame and frame.pts is not None:
                    i_frames.append(len(stamps))
                stamps.append(frame.pts if frame.pts is not None else (stamps[-1] + step if stamps else file_start))
                duration, seconds = frame.duration or step, (stamps[-1] - file_start) * tick
                interlaced |= frame.interlaced_frame
            corruption.observe_decoded(packet, frames)
            if self.start <= seconds < (self.end or math.inf) and (stamps or not corruption.may_lack_i_frame):
                corruption.damaged += 1 if frames is None else sum(frame.is_corrupt for frame in frames)
            self._check_length(min(seconds, self.end or seconds) - self.start, len(stamps))
            if self.end is not None and seconds + duration * tick > self.end + (-tick if restarts else REORDER_SPAN):
                break
            if restarts:
                raise InputError(
                    f"{self._name} has a clock that restarts after {seconds + duration * tick:.2f} s, as joined "
                    "recordings do: mend it with `ffmpeg -i IN -c copy OUT.ts`"
                )
        else:
            corruption.check_end(self.start, self.end)
        if stream.codec_context.name == "gif" and len(stamps) == 1:
            raise InputError(f"{self._name} is a still image")
        first, stop = (file_start + time / tick for time in (self.start, math.inf if self.end is None else self.end))
        corruption.check_damage(np.asarray(stamps), first, stop, interlaced)
        return FrameIndex(_strictly_rising(np.asarray(stamps)), duration, _seek_points(np.asarray(stamps), i_frames))


def _seek_points(stamps: Array, positions: Sequence[int]) -> Array:
    """(K, 2) position and stamp of those I-frames, at `positions`, whose stamp no other frame has."""
    values, counts = np.unique(stamps, return_counts=True)
    pairs = np.column_stack([positions, stamps[positions]])
    return pairs[np.isin(pairs[:, 1], values[counts == 1])]


def _strictly_rising(stamps: Array) -> Array:
    """Sorts stamps and separates equal ones. Frames come in display order, but some muxers stamp in decoding order."""
    index = np.arange(len(stamps))
    return np.maximum.accumulate(np.sort(stamps) - index) + index
