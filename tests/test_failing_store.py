"""A store that fails is not a damaged file, nor a shorter one."""

import io

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from PIL import Image

from hoi_core.media.mp4 import write_mp4
from hoi_core.media.photo import read_photo
from hoi_core.media.sound import Sound
from hoi_core.media.video import Video
from hoi_core.store import locate
from videos import noisy, write_video


class FailingStore(MemoryFileSystem):
    """Serves small blocks, and raises `error` once, at call number `calls_left`."""

    calls_left, error = -1, None

    @classmethod
    def call(cls):
        cls.calls_left -= 1
        if cls.calls_left == -1:
            raise cls.error

    def isfile(self, path):
        return fsspec.AbstractFileSystem.isfile(self, path)  # which hides every error

    def info(self, path, **kwargs):
        self.call()
        return super().info(path, **kwargs)

    def _open(self, path, *args, **kwargs):
        class File(io.BytesIO):
            def read(self, count=-1):
                FailingStore.call()
                return super().read(min(count, 4096))

        self.call()
        return File(self.store[self._strip_protocol(path)].getvalue())


def copy_video(path, folder):
    video = Video(path)
    write_mp4(folder / "out.mp4", video.frames(), video.timeline, sound=Sound(path, video.origin))


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("in.mp4", ConnectionResetError("reset by peer")),
        ("in.ts", TimeoutError("timed out")),
        ("in.mkv", RuntimeError("503 Slow Down")),
        ("in.flv", EOFError("connection closed")),
        ("in.png", OSError("500 Internal Error")),
    ],
)
def test_a_failure_of_the_store_comes_out_as_it_is_whenever_it_strikes(folder, name, error, monkeypatch, capfd):
    if name == "in.png":
        Image.new("RGB", (8, 8)).save(folder / name)
    else:
        write_video(folder / name, noisy(12), sound="aac")
    read = read_photo if name == "in.png" else lambda path: copy_video(path, folder)
    path = locate(f"memory://{folder.name}/{name}")
    path.write_bytes((folder / name).read_bytes())
    monkeypatch.setattr(type(path), "fs", FailingStore())
    FailingStore.calls_left, FailingStore.error = 10_000, error
    read(path)
    calls = 10_000 - FailingStore.calls_left
    assert calls >= 2
    for call in range(calls):
        FailingStore.calls_left = call
        with pytest.raises(type(error)) as caught:
            read(path)
        assert caught.value is error
    assert "Traceback" not in capfd.readouterr().err
