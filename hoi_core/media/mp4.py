"""Writes H.264 MP4s: results, their chunks, and the clean clips that `prepare` reads at random."""

import importlib.util
import io
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from fractions import Fraction
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.errors import RunFailed
from hoi_core.media.colour import ColourTags
from hoi_core.media.containers import open_container
from hoi_core.media.picture import EXACT
from hoi_core.media.sound import Sound, add_sound
from hoi_core.media.video import Timeline, Video
from hoi_core.store import atomic_write

# H.273 matrix -> swscale's table; the others are BT.601's.
MATRICES = {1: Colorspace.ITU709, 4: Colorspace.FCC, 7: Colorspace.SMPTE240M, 9: Colorspace.BT2020}
GOP_SIZE = 16


def write_mp4(
    destination: UPath,
    frames: Iterable[Frame],
    timeline: Timeline,
    colour: ColourTags = ColourTags(),  # noqa: B008
    sound: Sound | None = None,
    crf: int = 16,
    gop_size: int = 60,
    threads: int = 0,
    span: range | None = None,
    keep_odd_size: bool = False,
    comment: str = "",
) -> None:
    """Encodes one frame for each stamp of `timeline`, or of its `span`, and writes the file atomically.

    With `threads` at 1, the bytes do not depend on the number of cores; at 0, FFmpeg uses them all.
    Players need 4:2:0 and that needs even sides, so an odd one gets its last pixels twice, unless `keep_odd_size`.
    """
    frames, span = iter(frames) if keep_odd_size else map(_with_even_sides, frames), span or range(len(timeline.stamps))
    first, scaler = next(frames), VideoReformatter()
    # One header for all chunks, and the same bytes on every processor and in every run.
    options = {"crf": str(crf), "g": str(gop_size), "x264-params": "stitchable=1:cpu-independent=1"}
    with atomic_write(destination) as partial, _open_output(partial, timeline, comment) as output:
        stream = _add_video_stream(output, first, timeline, colour, options)
        stream.codec_context.thread_count = threads

        def packets() -> Iterator[Any]:
            for index, rgb in zip(span, chain([first], frames), strict=True):
                frame = _to_yuv(scaler, rgb, stream.pix_fmt, colour)
                frame.pts, frame.time_base = timeline.stamps[index], timeline.time_base
                yield from stream.encode(frame)
            yield from stream.encode(None)

        _mux(output, packets(), timeline, span, sound)


def _with_even_sides(rgb: Frame) -> Frame:
    rows, columns = rgb.shape[0] % 2, rgb.shape[1] % 2
    return np.pad(rgb, ((0, rows), (0, columns), (0, 0)), mode="edge") if rows or columns else rgb


def join_mp4(path: Path, parts: list[UPath], timeline: Timeline, sound: Sound | None, comment: str) -> None:
    """Concatenates `parts` without re-encoding. `write_mp4` wrote them for the spans of `timeline`, in order."""
    with _open_output(path, timeline, comment) as output:
        with open_container(parts[0], "chunk") as first:
            stream = output.add_stream_from_template(first.streams.video[0], opaque=True)
            header = first.streams.video[0].codec_context.extradata
        stream.time_base = timeline.time_base
        _mux(output, _copy_packets(parts, header, stream), timeline, range(len(timeline.stamps)), sound)


def _copy_packets(parts: list[UPath], header: bytes | None, stream: Any) -> Iterator[Any]:
    for part in parts:
        with open_container(part, "chunk") as container:
            if container.streams.video[0].codec_context.extradata != header:
                raise RunFailed(f"{part} was encoded by another FFmpeg than {parts[0]}: delete the chunks of one")
            for packet in container.demux():
                if packet.size:
                    packet.stream = stream
                    yield packet


def _open_output(path: Path, timeline: Timeline, comment: str) -> OutputContainer:
    # The default clock for edit lists is 1 ms, which would move a first frame that starts late.
    options = {"movflags": "+faststart", "movie_timescale": str(timeline.time_base.denominator)}
    output = av.open(str(path), "w", format="mp4", options=options)
    if comment:
        output.metadata["comment"] = comment
    return output


def _mux(output: OutputContainer, packets: Iterator[Any], timeline: Timeline, span: range, sound: Sound | None) -> None:
    """Stamps the video packets and interleaves the sound. Without B-frames, packets come in display order."""
    with ExitStack() as stack:
        audio: Iterator[Any] = iter(())
        if sound:
            audio = add_sound(output, stack.enter_context(open_container(sound.path, "audio file")), sound)
        audio_time = Fraction(-1)
        for index, packet in zip(span, packets, strict=True):
            stamp = timeline.stamps[index]
            packet.time_base, packet.duration = timeline.time_base, timeline.duration_of(index)
            packet.pts = packet.dts = stamp
            output.mux(packet)
            while audio_time < stamp * timeline.time_base and (audio_packet := next(audio, None)) is not None:
                audio_time = audio_packet.pts * audio_packet.time_base
                output.mux(audio_packet)
        for audio_packet in audio:
            output.mux(audio_packet)


def _add_video_stream(
    output: OutputContainer, first: Frame, timeline: Timeline, colour: ColourTags, options: dict[str, str]
) -> Any:
    rate = Fraction(timeline.fps).limit_denominator(1001)
    # With B-frames, MP4 misstates the length of a variable-rate video and players drop its last frames.
    stream = output.add_stream("libx264", rate=rate, options={"preset": "veryfast", "bf": "0", **options})
    stream.height, stream.width = first.shape[:2]
    stream.pix_fmt = "yuv444p" if stream.height % 2 or stream.width % 2 else "yuv420p"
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


def write_clean_clip(frames: Iterable[Frame], count: int, fps: float, path: UPath) -> None:
    """Encodes on one thread: x264's output depends on the thread count, and every node must write the same clip."""
    timeline = Timeline(1 / Fraction(fps).limit_denominator(1001), tuple(range(count)), 1)
    write_mp4(path, frames, timeline, crf=10, gop_size=GOP_SIZE, threads=1, keep_odd_size=True)


class CleanClip:
    """Reads a clean clip with decord, which seeks well but misreads many users' files; with PyAV if it is absent."""

    def __init__(self, path: UPath) -> None:
        self._decord = None
        if importlib.util.find_spec("decord"):
            import decord

            source = str(path) if isinstance(path, Path) else io.BytesIO(path.read_bytes())
            self._decord = decord.VideoReader(source, num_threads=1)
        else:
            self._video = Video(path)

    def __getitem__(self, index: int) -> Frame:
        return next(self.read(range(index, index + 1)))

    def read(self, frames: range) -> Iterator[Frame]:
        """Decodes one group of pictures at a time, since a window of 4K frames is 2 GB."""
        if self._decord is None:
            yield from islice(self._video.frames(span=range(frames.start, frames.stop)), 0, None, frames.step)
        else:
            for _, group in groupby(frames, lambda index: index // GOP_SIZE):
                block = self._decord.get_batch(list(group)).asnumpy()
                self._decord.seek(0)  # or its thread decodes the rest of the clip into memory meanwhile
                yield from block
