"""Carries a file's sound into an MP4: copied where players accept it, else as AAC."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
from av.container import InputContainer, OutputContainer
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.media.containers import demux, open_container
from hoi_core.media.video import Video

log = logging.getLogger(__name__)

PLAYABLE_IN_MP4 = {"aac", "mp3", "ac3", "eac3", "alac"}
AAC_LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "4.0", 5: "5.0", 6: "5.1"}  # more channels are mixed down to 5.1
AAC_RATE = 48_000
PRIMING = 0.1  # seconds before zero that prime the decoder; MP4's edit list hides them
MARGIN = 15  # seconds read on either side, since seeks are rough and tracks are interleaved loosely


@dataclass(frozen=True)
class Sound:
    """The audio streams of `path`, from `begin` (on that file's clock) for at most `length` seconds."""

    path: UPath
    begin: Fraction
    length: Fraction | None = None

    @classmethod
    def of(cls, video: Video) -> "Sound":
        return cls(video.path, video.origin, video.timeline.end if video.is_trimmed else None)

    @classmethod
    def from_file(cls, path: UPath, length: Fraction) -> "Sound":
        with open_container(path, "audio file") as container:
            if not _decodable(container):
                cause = "sound in a codec that FFmpeg cannot decode" if container.streams.audio else "no sound"
                raise InputError(f"audio file {path} has {cause}")
            return cls(path, Fraction(container.start_time or 0, av.time_base), length)


def add_sound(output: OutputContainer, source: InputContainer, sound: Sound) -> Iterator[Any]:
    """Adds the streams now; their packets come lazily, so that they interleave with the frames."""
    tracks: dict[int, _StreamCopy | _AacEncoder] = {}
    for stream in _decodable(source):
        is_playable = stream.codec_context.codec.canonical_name in PLAYABLE_IN_MP4
        tracks[stream.index] = _StreamCopy(output, stream) if is_playable else _AacEncoder(output, stream)
        _copy_labels(stream, output.streams[len(output.streams) - 1])
    if source.streams.audio and not tracks:
        log.warning("%s has an empty sound track, or one that FFmpeg cannot decode: the result is silent", sound.path)

    def packets() -> Iterator[Any]:
        try:
            for packet in _packets_in_range(source, list(tracks), sound):
                yield from tracks[packet.stream.index].convert(packet)
            for track in tracks.values():
                yield from track.flush()
        except av.FFmpegError as error:
            raise InputError(f"the sound of {sound.path} cannot be read: {error.strerror}") from error

    return packets() if tracks else iter(())


def _copy_labels(source: Any, copy: Any) -> None:
    """Keeps what players show of a track, and which one they play."""
    tags = {name.lower(): text for name, text in source.metadata.items()}
    tags.setdefault("title", tags.get("name", ""))  # FFmpeg writes an MP4 track's title, and reads it back as its name
    copy.metadata.update({name: tags[name] for name in ("language", "title", "handler_name") if tags.get(name)})
    copy.disposition = source.disposition


def _decodable(container: InputContainer) -> list[Any]:
    """The audio streams that decode: not a phone's spatial track, nor one that a broadcast lists and never sends."""
    return [stream for stream in container.streams.audio if stream.codec_context and stream.channels and stream.rate]


def _packets_in_range(source: InputContainer, indices: list[int], sound: Sound) -> Iterator[Any]:
    """The packets within `sound`'s range, stamped from its beginning."""
    if sound.begin - MARGIN > (source.start_time or 0) / av.time_base:
        source.seek(round((sound.begin - MARGIN) * av.time_base))
    latest: dict[int, int] = {}
    for packet in demux(source, *indices):
        if packet.pts is None:
            continue
        stamp = packet.pts - round(sound.begin / packet.time_base)
        time = stamp * packet.time_base
        if sound.length is not None and time >= sound.length:
            if time > sound.length + MARGIN:
                return
        elif (stamp + (packet.duration or 0)) * packet.time_base >= -PRIMING:
            before = latest.get(packet.stream.index)
            if before is not None and stamp <= before:  # MP4 takes only rising stamps, and recordings stutter
                if (before - stamp) * packet.time_base > PRIMING:
                    continue
                stamp = before + 1
            packet.pts = packet.dts = latest[packet.stream.index] = stamp
            yield packet


class _StreamCopy:
    def __init__(self, output: OutputContainer, source: Any) -> None:
        self._stream = output.add_stream_from_template(source, opaque=True)

    def convert(self, packet: Any) -> Iterator[Any]:
        packet.stream = self._stream
        yield packet

    def flush(self) -> Iterator[Any]:
        yield from ()


class _AacEncoder:
    def __init__(self, output: OutputContainer, source: Any) -> None:
        self._stream: Any = output.add_stream("aac", rate=AAC_RATE, layout=AAC_LAYOUTS.get(source.channels, "5.1"))
        self._resampler: Any = None
        self._input: tuple[Any, ...] = ()
        self._last: int | None = None

    def convert(self, packet: Any) -> Iterator[Any]:
        try:
            decoded = packet.decode()
        except av.InvalidDataError:  # a glitch; the stamps keep what follows in step
            return
        for samples in decoded:
            if (kind := (samples.format.name, samples.layout.name, samples.rate)) != self._input:
                self._input, self._resampler = kind, av.AudioResampler("fltp", self._stream.layout, AAC_RATE)
            yield from self._encode(self._resampler.resample(samples))

    def flush(self) -> Iterator[Any]:
        if self._resampler:
            yield from self._encode([*self._resampler.resample(None), None])

    def _encode(self, blocks: list[Any]) -> Iterator[Any]:
        for samples in blocks:
            for packet in self._stream.encode(samples):
                if self._last is None or packet.pts > self._last:
                    self._last = packet.pts
                    yield packet
