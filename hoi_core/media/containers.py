"""Opens video and audio files with FFmpeg, without letting it open any other file or URL."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import av
from av.container import InputContainer
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.media.animations import as_video, is_animation
from hoi_core.store import open_file

OPTIONS = {
    # Playlists (HLS, concat) and a MOV's references would make FFmpeg open other files and URLs.
    "format_whitelist": "mov,matroska,flv,mpegts,mpeg,avi,ogg,asf,mxf,gif,wav,mp3,aac,flac,aiff",
    "protocol_whitelist": "none",
    "enable_drefs": "0",
}
PLAYLIST_STARTS = (b"#EXTM3U", b"ffconcat")
IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*", b"BM")
IMAGE_BRANDS = (b"WEBP", b"heic", b"heix", b"mif1", b"avif")  # at byte 8
LIVE_BYTE_RATE = 250_000  # a guess, for recordings that state no length


class _StoreFile:
    """A file object for FFmpeg that records store errors, which FFmpeg would take for damage or the file's end."""

    def __init__(self, file: IO[bytes], path: UPath) -> None:
        self._file, self._path, self._position = file, path, 0
        self.size = file.seek(0, os.SEEK_END)
        self.failure: Exception | None = None

    def read(self, count: int) -> bytes:
        if self.failure or self._position >= self.size:
            return b""
        try:
            self._file.seek(self._position)
            if not (block := self._file.read(count)):
                raise OSError(f"the store sent only {self._position} of the {self.size} bytes of {self._path}")
        except Exception as error:
            self.failure = error
            raise
        self._position += len(block)
        return block

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Only records the position, so that a damaged file's wild offsets never reach the store."""
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            return -errno.EINVAL
        self._position = position
        return position

    def tell(self) -> int:
        return self._position


@contextmanager
def open_container(path: UPath, what: str) -> Iterator[InputContainer]:
    """Opens a file for demuxing. A bad file raises InputError; a store error is re-raised in place of its effects."""
    with open_file(path, what) as file:
        reader = _StoreFile(file, path)
        try:
            with _open(reader, f"{what} {path}") as container:
                yield container
        finally:
            if reader.failure:
                raise reader.failure


def _open(reader: Any, name: str) -> InputContainer:
    head = reader.read(io.DEFAULT_BUFFER_SIZE)
    reader.seek(0)
    if not head:
        raise InputError(f"{name} is empty")
    if is_animation(head):
        converted = as_video(b"".join(iter(lambda: reader.read(1 << 24), b"")), name)
        return av.open(converted.name, "r", format="matroska")
    if head.startswith(IMAGE_STARTS) or head[8:12] in IMAGE_BRANDS:
        raise InputError(f"{name} is a still image")
    if head.startswith(PLAYLIST_STARTS):
        raise InputError(f"{name} is a playlist, and the files that it lists are not read: join them into one")
    try:
        return av.open(reader, "r", options=OPTIONS, metadata_errors="replace")
    except av.FFmpegError as error:
        if head[4:8] == b"ftyp":
            raise InputError(f"{name} is cut short or damaged: its index is missing or unreadable") from error
        raise InputError(f"{name} is damaged or not in a supported format") from error


def demux(container: InputContainer, *streams: Any) -> Iterator[Any]:
    """The packets of `streams`, or of all."""
    # After the last packet, PyAV trips over any track that an MPEG-TS file began midway.
    with suppress(IndexError):
        yield from container.demux(*streams)


def video_stream(container: InputContainer, name: str) -> Any:
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic:
            if stream.codec_context is None:
                raise InputError(f"{name} is in a codec that FFmpeg cannot decode: convert it to H.264")
            return stream
    raise InputError(f"{name} has no video stream{', only sound' if container.streams.audio else ''}")


def alpha_decoder(stream: Any) -> Any:
    """libvpx's decoder for a WebM stream with alpha, which FFmpeg's own decoders drop; None for any other."""
    name = {"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(stream.codec_context.name)
    has_alpha = any(tag.lower() == "alpha_mode" and value == "1" for tag, value in stream.metadata.items())
    return av.CodecContext.create(name, "r") if name and has_alpha else None


def stated_length(path: UPath, start: float, end: float | None) -> tuple[float, float]:
    """A range's length in seconds, and the frame rate, from the header alone: quick, and roughly right."""
    with open_container(path, "video") as container:
        stream = video_stream(container, f"video {path}")
        seconds = container.duration / av.time_base if container.duration else path.stat().st_size / LIVE_BYTE_RATE
        return max(min(seconds, end or seconds) - start, 0), float(stream.average_rate or stream.guessed_rate or 30)
