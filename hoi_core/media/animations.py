"""Converts animated WebP, PNG and AVIF to lossless videos, since FFmpeg reads them wrongly or not at all."""

import io
import tempfile
from fractions import Fraction
from functools import lru_cache
from typing import IO

import av
import numpy as np
from PIL import Image

from hoi_core.errors import InputError
from hoi_core.media.picture import check_frame_size

MAX_ANIMATION_PIXELS = 2 * 10**9  # in all frames together: 40 seconds of 1080p at 24 frames a second
MILLISECOND = Fraction(1, 1000)
DEFAULT_DURATION = 100  # milliseconds, which browsers give a frame that states none


def is_animation(head: bytes) -> bool:
    """Whether a file's first bytes declare an animated image."""
    if head[8:16] == b"WEBPVP8X":
        return len(head) > 20 and bool(head[20] & 2)
    return head[4:12] == b"ftypavis" or (head.startswith(b"\x89PNG") and b"acTL" in head.partition(b"IDAT")[0])


@lru_cache(maxsize=4)  # a job opens its video and its masks many times
def as_video(content: bytes, name: str) -> IO[bytes]:
    """A temporary file with the animation's frames, alpha and timing. It lasts while it is referred to."""
    file = tempfile.NamedTemporaryFile()  # noqa: SIM115
    try:
        with av.open(file.name, "w", format="matroska") as output:
            _encode(Image.open(io.BytesIO(content), formats=("WEBP", "PNG", "AVIF")), output, name)
    except (InputError, MemoryError, av.FFmpegError):  # FFmpeg only writes here, so its errors are the disk's
        raise
    except Exception as error:  # each format has errors of its own
        raise InputError(f"{name} is a damaged animation: {' '.join(str(error).split())}") from error
    return file


def _encode(image: Image.Image, output: av.container.OutputContainer, name: str) -> None:
    indices = range(int(image.info.get("default_image", False)), getattr(image, "n_frames", 1))  # without a poster
    if len(indices) < 2:
        raise InputError(f"{name} is a still image")
    check_frame_size(*image.size, name)
    if len(indices) * image.width * image.height > MAX_ANIMATION_PIXELS:
        limit = f"{MAX_ANIMATION_PIXELS // 10**9} gigapixels in all frames"
        raise InputError(f"{name} is an animated image of more than the limit of {limit}: save it as a video")
    stream = output.add_stream("ffv1", width=image.width, height=image.height, pix_fmt="bgra", options={"g": "1"})
    stream.codec_context.time_base = MILLISECOND
    time = 0.0
    for index in indices:
        image.seek(index)
        frame = av.VideoFrame.from_ndarray(np.asarray(image.convert("RGBA")), format="rgba")
        frame.pts, frame.time_base = round(time), MILLISECOND
        time += image.info.get("duration") or DEFAULT_DURATION
        for packet in stream.encode(frame):
            packet.duration = round(time) - frame.pts
            output.mux(packet)
    output.mux(stream.encode(None))
