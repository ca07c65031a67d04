"""Writes H.264 MP4 files with given timestamps, colour tags and sound."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from typing import Any

import av
from av.container import InputContainer, OutputContainer
from av.video.reformatter import ColorRange, Colorspace
from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.errors import InputError
from hoi_core.media.video import EXACT, ColourTags, Timeline, open_container
from hoi_core.store import staged

PLAYABLE_IN_MP4 = {"aac", "mp3", "ac3", "eac3", "alac"}
# H.273 matrix -> swscale's table. FFmpeg decodes an untagged file as BT.601, so we encode it that way too.
MATRICES = {1: Colorspace.ITU709, 4: Colorspace.FCC, 7: Colorspace.SMPTE240M, 9: Colorspace.BT2020}


@dataclass(frozen=True)
class Sound:
    """The audio streams of `path`, from `begin` (on that file's clock) for at most `length` seconds."""

    path: UPath
    begin: Fraction
    length: Fraction | None = None

    @classmethod
    def from_file(cls, path: UPath, length: Fraction) -> "Sound":
        with open_container(path, "audio file") as container:
            if not container.streams.audio:
                raise InputError(f"audio file {path} has no sound")
            return cls(path, Fraction(container.start_time or 0, av.time_base), length)


def write_mp4(
    destination: UPath,
    frames: Iterable[Frame],
    timeline: Timeline,
    colour: ColourTags = ColourTags(),  # noqa: B008
    sound: Sound | None = None,
    crf: int = 16,
    key_interval: int = 60,
    comment: str = "",
    threads: int = 0,
) -> None:
    """Streams one frame for each stamp of `timeline` into a file that appears only when it is whole."""
    frames = iter(frames)
    first = next(frames)
    with ExitStack() as stack:
        partial = stack.enter_context(staged(destination))
        # The default clock for edit lists is 1 ms, which would move a first frame that starts late.
        options = {"movflags": "+faststart", "movie_timescale": str(timeline.time_base.denominator)}
        output = stack.enter_context(av.open(str(partial), "w", format="mp4", options=options))
        if comment:
            output.metadata["comment"] = comment
        stream = _add_video_stream(output, first, timeline, colour, {"crf": str(crf), "g": str(key_interval)})
        stream.codec_context.thread_count = threads
        audio: Iterator[Any] = iter(())
        if sound:
            audio = _add_sound(output, stack.enter_context(open_container(sound.path, "audio file")), sound)
        ends = (*timeline.stamps[1:], timeline.stamps[-1] + timeline.last_duration)
        durations = {stamp: end - stamp for stamp, end in zip(timeline.stamps, ends, strict=True)}

        def encode(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = durations[round(packet.pts * packet.time_base / timeline.time_base)]
                output.mux(packet)

        sound_time = Fraction(-1)
        for stamp, rgb in zip(timeline.stamps, chain([first], frames), strict=True):
            frame = _to_yuv(rgb, stream.pix_fmt, colour)
            frame.pts, frame.time_base = stamp, timeline.time_base
            encode(frame)
            while sound_time < stamp * timeline.time_base and (packet := next(audio, None)) is not None:
                sound_time = packet.pts * packet.time_base
                output.mux(packet)
        encode(None)
        for packet in audio:
            output.mux(packet)


def _add_video_stream(
    output: OutputContainer, first: Frame, timeline: Timeline, colour: ColourTags, options: dict[str, str]
) -> Any:
    rate = Fraction(timeline.fps).limit_denominator(1001)
    # With B-frames, MP4 misstates the length of a variable-rate video and players drop its last frames.
    stream = output.add_stream("libx264", rate=rate, options={"preset": "veryfast", "bf": "0", **options})
    stream.height, stream.width = first.shape[:2]
    stream.pix_fmt = "yuv444p" if stream.height % 2 or stream.width % 2 else "yuv420p"  # 4:2:0 needs even sides
    context = stream.codec_context
    stream.time_base = context.time_base = timeline.time_base
    context.colorspace, context.color_range = colour.matrix, colour.range
    context.color_primaries, context.color_trc = colour.primaries, colour.transfer
    return stream


def _to_yuv(rgb: Frame, pixel_format: str, colour: ColourTags) -> av.VideoFrame:
    return av.VideoFrame.from_ndarray(rgb, format="rgb24").reformat(
        format=pixel_format,
        dst_colorspace=MATRICES.get(colour.matrix, Colorspace.ITU601),
        dst_color_range=ColorRange.JPEG if colour.range == ColorRange.JPEG else ColorRange.MPEG,
        interpolation=EXACT,
        threads=1,
    )


def _add_sound(output: OutputContainer, source: InputContainer, sound: Sound) -> Iterator[Any]:
    """Adds the streams now; their packets come lazily, so that they interleave with the frames."""
    copies, encoders = {}, {}
    for stream in source.streams.audio:
        if stream.codec_context is None:  # no decoder, as for phones' spatial twin of the stereo track
            continue
        if stream.codec_context.codec.canonical_name in PLAYABLE_IN_MP4:
            copies[stream.index] = output.add_stream_from_template(stream, opaque=True)
        else:
            encoders[stream.index] = output.add_stream("aac", rate=48000, layout=f"{stream.channels}c")

    def packets() -> Iterator[Any]:
        packet: Any
        for packet in source.demux([source.streams[index] for index in (*copies, *encoders)]):
            if packet.pts is None:
                continue
            shift = round(sound.begin / packet.time_base)
            time = (packet.pts - shift) * packet.time_base
            # A tenth of a second before zero primes the decoder; MP4's edit list hides it.
            if time < -0.1 or (sound.length is not None and time >= sound.length):
                continue
            index = packet.stream.index
            if index in copies:
                packet.pts = packet.dts = packet.pts - shift
                packet.stream = copies[index]
                yield packet
            else:
                for samples in packet.decode():
                    samples.pts -= shift
                    yield from encoders[index].encode(samples)
        for encoder in encoders.values():
            yield from encoder.encode(None)

    return packets() if copies or encoders else iter(())
