"""Detects damaged and truncated videos, which FFmpeg reads without complaint."""

import logging
import math
from array import array
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.frame import PictureType

from hoi_core.arrays import Array
from hoi_core.errors import InputError

log = logging.getLogger(__name__)

# What may be missing with only a warning: a recording's glitches, and headers that round.
FEW_FRAMES = 2
DAMAGED_SHARE = 0.02
SPOILED_SHARE = 0.5  # with the frames that are predicted from damaged ones
MISSING_END_SHARE, MISSING_END_SECONDS = 0.05, 1.0
LARGEST_BLOCK_HEADER = 1024  # bytes


class CorruptionCheck:
    """Counts lost frames from the packets of every stream. Times are seconds on the file's clock."""

    def __init__(self, container: InputContainer, stream: Any, name: str, frame_seconds: float, seeks: bool) -> None:
        self._container, self._stream, self._name, self._frame_seconds = container, stream, name, frame_seconds
        self._format = container.format.name.split(",")[0]
        self._file_start = (container.start_time or 0) / av.time_base
        self._reached = self._video_reached = self._file_start
        self._next_byte: int | None = None
        self._last_dts: int | None = None
        self._expected = array("q")  # the stamps of the packets that should give a frame
        self.damaged = 0  # frames
        self._latest_pts = -math.inf
        self._broken = array("d")  # the stamps of damaged frames that later ones are predicted from
        self._clean_starts = array("d")  # the stamps of undamaged I-frames, where their damage ends
        # A recording of a stream, or a seek, may open with packets that need an earlier I-frame.
        self.may_lack_i_frame = seeks or self._format in ("mpegts", "mpeg", "flv")

    def observe(self, packet: Any) -> None:
        if packet.pts is None:
            return
        tick = float(packet.time_base)
        if self._format in ("matroska", "flv") and packet.pos is not None:
            # Their demuxers jump over damage, which then looks like a pause in a variable-rate video.
            if self._next_byte is not None and packet.pos - self._next_byte > LARGEST_BLOCK_HEADER:
                self.damaged += max(int((packet.pts * tick - self._reached) / self._frame_seconds), 0)
                if packet.pts * tick - self._reached >= self._frame_seconds:
                    self._broken.append(self._video_reached / self._stream.time_base)
            self._next_byte = packet.pos + packet.size
        end = (packet.pts + (packet.duration or 0)) * tick
        self._reached = max(self._reached, end)
        if packet.stream.index == self._stream.index and not packet.is_discard:
            self._video_reached = max(self._video_reached, end)
            can_start = packet.is_keyframe or not self.may_lack_i_frame
            if (packet.pts > self._expected[0]) if self._expected else can_start:
                self._expected.append(packet.pts)

    def observe_decoded(self, packet: Any, frames: list[av.VideoFrame] | None) -> None:
        """Notes where damage begins and ends. `frames` is None if the video packet did not decode."""
        if packet.pts is not None:
            if frames is None and packet.pts > self._latest_pts:  # one that is shown earlier is a B-frame
                self._broken.append(packet.pts)
            self._latest_pts = max(self._latest_pts, packet.pts)
        for frame in frames or ():
            if frame.pts is None or frame.pict_type == PictureType.B:
                continue
            if frame.is_corrupt:
                self._broken.append(frame.pts)
            elif frame.key_frame or frame.pict_type == PictureType.I:
                self._clean_starts.append(frame.pts)

    def clock_restarts(self, packet: Any) -> bool:
        """True at a video packet where a second MPEG recording was appended to the first."""
        if self._format not in ("mpegts", "mpeg") or packet.dts is None:
            return False
        before, self._last_dts = self._last_dts, packet.dts
        return before is not None and (before - packet.dts) * packet.time_base > FEW_FRAMES * self._frame_seconds

    def check_damage(self, stamps: Array, first: float, stop: float, interlaced: bool) -> None:
        """Raises if too many frames from `first` to `stop` are lost or spoiled. `stamps` (N,) were decoded."""
        due = np.asarray(self._expected)
        expected, decoded = (int(((first <= ticks) & (ticks < stop)).sum()) for ticks in (due, stamps))
        # These decoders drop frames that lost their I-frame with no error. Elsewhere a packet need not be a frame.
        if self._stream.codec_context.name in ("h264", "hevc") and not interlaced:
            self.damaged = max(self.damaged, expected - decoded)
            if len(due) > len(stamps):
                is_lost = ~np.isin(due, stamps) & (due == np.maximum.accumulate(due))
                self._broken.extend(due[is_lost].tolist())
        if self.damaged > max(FEW_FRAMES, DAMAGED_SHARE * decoded):
            raise InputError(f"{self._name} is damaged: about {self.damaged} frames do not decode")
        spoiled = self._spoiled(stamps[(first <= stamps) & (stamps < stop)])
        if len(spoiled) > self.damaged:
            since = max(float(spoiled.min() * self._stream.time_base) - self._file_start, 0)
            damage = f"{self._name} is damaged, which spoils {len(spoiled)} of {decoded} frames, first at {since:.2f} s"
            if len(spoiled) > max(FEW_FRAMES, SPOILED_SHARE * decoded):
                raise InputError(f"{damage}: copy it again, or give a start and an end that leave them out")
            log.warning("%s", damage)
        elif self.damaged:
            log.warning("%s has %d damaged frames", self._name, self.damaged)

    def _spoiled(self, stamps: Array) -> Array:
        """Those of `stamps` whose latest damaged reference frame is later than their latest clean I-frame."""
        broken, clean = (np.sort(np.append(each, -math.inf)) for each in (self._broken, self._clean_starts))
        last_broken, last_clean = (each[np.searchsorted(each, stamps, side="right") - 1] for each in (broken, clean))
        return stamps[last_broken > last_clean]

    def check_end(self, start: float, end: float | None) -> None:
        """Raises if the packets ran out before the stated end. `start` and `end` count from the file's start."""
        found = self._reached - self._file_start
        if self._format == "mov":
            found, stated = self._indexed_seconds()
        elif self._format == "avi":
            stated = float(self._stream.frames * self._stream.time_base)
        elif self._format in ("matroska", "flv"):
            stated = (self._container.duration or 0) / av.time_base - self._file_start
        else:  # MPEG-TS states no length, so a part of one is a whole one
            return
        needed = stated if end is None else min(stated, end)
        tolerated = max((FEW_FRAMES + 0.5) * self._frame_seconds, min(MISSING_END_SHARE * needed, MISSING_END_SECONDS))
        if needed - max(found, start) > tolerated:
            raise InputError(
                f"{self._name} is cut short: it holds {found:.2f} s of {stated:.2f} s. "
                "Copy it again, or give an end within what it holds"
            )

    def _indexed_seconds(self) -> tuple[float, float]:
        """The seconds of an MP4's frames that are in the file, and of all that its index lists."""
        entries, size = self._stream.index_entries, self._container.size
        present = len(entries)
        while present and entries[present - 1].pos + entries[present - 1].size > size:
            present -= 1
        if present == len(entries):
            if present >= self._stream.frames:
                return 0, 0
            # The index lists too few: it is damaged, or an edit list hides frames and shortens the duration to match.
            return self._video_reached - self._file_start, float((self._stream.duration or 0) * self._stream.time_base)
        first_lost, last = (float(entries[at].timestamp * self._stream.time_base) for at in (present, len(entries) - 1))
        return max(first_lost - self._file_start, 0), last - self._file_start + self._frame_seconds
