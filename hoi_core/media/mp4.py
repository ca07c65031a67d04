"""Writes H.264 MP4 files with given timestamps, colour tags and sound."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from fractions import Fraction
from itertools import chain, pairwise
from typing import Any

import av
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.media.containers import open_container
from hoi_core.media.picture import EXACT
from hoi_core.media.sound import Sound, add_sound
from hoi_core.media.video import ColourTags, Timeline
from hoi_core.store import staged

__all__ = ["Sound", "write_mp4"]

# H.273 matrix -> swscale's table. FFmpeg decodes an untagged file as BT.601, so we encode it that way too.
MATRICES = {1: Colorspace.ITU709, 4: Colorspace.FCC, 7: Colorspace.SMPTE240M, 9: Colorspace.BT2020}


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
    """Streams one frame for each stamp of `timeline` into a file that appears only when it is whole.

    With `threads` at 1, the bytes do not depend on the number of cores; at 0, FFmpeg uses them all.
    """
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
            audio = add_sound(output, stack.enter_context(open_container(sound.path, "audio file")), sound)
        edges = chain(timeline.stamps, [timeline.stamps[-1] + timeline.last_duration])
        durations = (end - stamp for stamp, end in pairwise(edges))  # without B-frames, packets keep this order

        def encode(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = round(next(durations) * timeline.time_base / packet.time_base)
                output.mux(packet)

        sound_time, scaler = Fraction(-1), VideoReformatter()
        for stamp, rgb in zip(timeline.stamps, chain([first], frames), strict=True):
            frame = _to_yuv(scaler, rgb, stream.pix_fmt, colour)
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


def _to_yuv(scaler: VideoReformatter, rgb: Frame, pixel_format: str, colour: ColourTags) -> av.VideoFrame:
    return scaler.reformat(
        av.VideoFrame.from_ndarray(rgb, format="rgb24"),
        format=pixel_format,
        dst_colorspace=MATRICES.get(colour.matrix, Colorspace.ITU601),
        dst_color_range=ColorRange.JPEG if colour.range == ColorRange.JPEG else ColorRange.MPEG,
        interpolation=EXACT,
        threads=1,
    )
