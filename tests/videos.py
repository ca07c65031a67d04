"""Writes and probes video files with PyAV alone, so that the product's reader and writer do not check each other."""

from fractions import Fraction

import av
import numpy as np

MILLISECOND = Fraction(1, 1000)


def numbered(count, width=64, height=48):
    """Frame n has grey level 8n, and a red top left corner."""
    frames = np.empty((count, height, width, 3), np.uint8)
    frames[:] = 8 * np.arange(count)[:, None, None, None]
    frames[:, :16, :16] = (200, 30, 30)
    return frames


def numbers_of(frames):
    return [round(frame[len(frame) // 2, frame.shape[1] // 2].mean() / 8) for frame in frames]


def noisy(count):
    """Numbered frames that compress to about the same size each, so that a share of the bytes is a share of them."""
    frames = numbered(count)
    frames[:, 32:] = np.random.default_rng(0).integers(256, size=frames[:, 32:].shape)
    return frames


def write_video(
    path,
    frames,
    stamps=None,
    codec="libx264",
    sound=None,
    rotation=0,
    pixel_format="yuv420p",
    mirror=None,
    layout="mono",
    muxer=None,
    **context,
):
    """`stamps` are in milliseconds. The sound is silent but for a beep from 0.4 to 0.5 s.

    `mirror` is "hflip" or "vflip", after the rotation. `muxer` holds the container's options.
    """
    stamps = stamps or range(0, 40 * len(frames), 40)
    with av.open(str(path), "w", container_options=muxer or {}) as output:
        options = {"crf": "8"} if codec.startswith("libx26") else {}
        if codec == "libx265" and len(frames) < 3:
            options["x265-params"] = "bframes=0"  # with B-frames on, so few frames get uninitialised decoding times
        stream = output.add_stream(codec, rate=25, options=options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.codec_context.time_base = pixel_format, MILLISECOND
        for name, value in context.items():
            setattr(stream.codec_context, name, value)
        if rotation or mirror:
            stream.set_display_rotation(rotation, **({mirror: True} if mirror else {}))
        audio = output.add_stream(sound, 48000, {"strict": "experimental"}, layout=layout) if sound else None
        for stamp, rgb in zip(stamps, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24").reformat(
                format=pixel_format,
                dst_colorspace={1: "ITU709", 9: "BT2020"}.get(context.get("colorspace"), "ITU601"),
                dst_color_range=context.get("color_range", 1),
            )
            frame.pts, frame.time_base = stamp, MILLISECOND
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
        if audio:
            seconds = np.arange(48 * (stamps[-1] + 40)) / 48000
            wave = 0.5 * np.sin(2 * np.pi * 880 * seconds) * (np.abs(seconds - 0.45) < 0.05)
            waves = np.tile(wave.astype(np.float32), (av.AudioLayout(layout).nb_channels, 1))
            samples = av.AudioFrame.from_ndarray(waves, format="fltp", layout=layout)
            samples.sample_rate, samples.pts, samples.time_base = 48000, 0, Fraction(1, 48000)
            output.mux(audio.encode(samples))
            output.mux(audio.encode(None))
    return path


def remux(source, path, shift=0, edit=bytes):
    """Copies the packets `shift` seconds later, those of the video through `edit`. MP4 hides what falls before 0."""
    with av.open(str(source)) as container, av.open(str(path), "w") as output:
        copies = [output.add_stream_from_template(stream) for stream in container.streams]
        for packet in container.demux():
            if packet.size:
                copy = av.Packet(edit(bytes(packet)) if packet.stream.type == "video" else bytes(packet))
                ticks = round(shift / packet.time_base)
                copy.pts, copy.dts, copy.duration = packet.pts + ticks, packet.dts + ticks, packet.duration
                copy.time_base, copy.is_keyframe = packet.time_base, packet.is_keyframe
                copy.stream = copies[packet.stream.index]
                output.mux(copy)
    return path


def times_of(path):
    with av.open(str(path)) as container:
        return [frame.pts * frame.time_base for frame in container.decode(video=0)]


def sound_packets(path):
    with av.open(str(path)) as container:
        return [
            bytes(packet) for stream in container.streams.audio for packet in container.demux(stream) if packet.size
        ]


def beep_time(path):
    """Seconds from the first picture to the beep."""
    with av.open(str(path)) as container:
        for frame in container.decode(audio=0):
            if len(loud := np.flatnonzero(np.abs(frame.to_ndarray()[0]) > 0.2)):
                return frame.time + loud[0] / frame.sample_rate - float(times_of(path)[0])
    raise AssertionError(f"{path} has no beep")
