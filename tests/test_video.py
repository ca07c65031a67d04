"""Videos in and out: frames, order, timestamps, colour and sound."""

import numpy as np
import pytest

from footage import beep_time, numbered, numbers_of, sound_packets, times_of, write_video
from hoi_core.errors import InputError
from hoi_core.media.mp4 import Sound, write_mp4
from hoi_core.media.video import Timeline, Video
from hoi_core.store import locate


def copy(video, out):
    length = None if video.end is None else video.timeline.end
    write_mp4(out, video.frames(), video.timeline, video.colour, Sound(video.path, video.origin, length))
    return out


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("clip.mp4", "libx264"),
        ("Ein Clip: 手 100%.MOV", "libx265"),
        ("clip.webm", "libvpx-vp9"),
        ("clip.flv", "libx264"),
        ("clip.ts", "libx264"),
    ],
)
def test_every_frame_comes_once_and_in_order(folder, name, codec):
    video = Video(write_video(folder / name, numbered(20), codec=codec))
    assert (len(video), video.width, video.height, video.timeline.fps) == (20, 64, 48, 25)
    assert numbers_of(Video(copy(video, folder / "out.mp4")).frames()) == list(range(20))


def test_uneven_timestamps_are_kept(folder):
    source = write_video(folder / "in.mkv", numbered(8), stamps=[0, 33, 70, 100, 400, 417, 450, 900])
    assert times_of(copy(Video(source), folder / "out.mp4")) == times_of(source)


@pytest.mark.parametrize(("rotation", "corner"), [(90, (-1, 0)), (-90, (0, -1)), (180, (-1, -1))])
def test_a_rotation_flag_is_applied(folder, rotation, corner):
    video = Video(write_video(folder / "in.mp4", numbered(2), rotation=rotation))
    frame = next(Video(copy(video, folder / "out.mp4")).frames())
    assert frame.shape[:2] == (video.height, video.width) == ((48, 64) if rotation == 180 else (64, 48))
    assert frame[corner][0] > 180


def test_an_odd_size_is_kept(folder):
    video = Video(write_video(folder / "in.mkv", numbered(3, 65, 47), pixel_format="yuv444p"))
    assert next(Video(copy(video, folder / "out.mp4")).frames()).shape == (47, 65, 3)


@pytest.mark.parametrize("tags", [{}, {"colorspace": 1, "color_range": 1}, {"colorspace": 6, "color_range": 2}])
def test_colours_and_their_tags_are_kept(folder, tags):
    frames = np.broadcast_to(np.uint8([40, 190, 90]), (3, 48, 64, 3))
    source = Video(write_video(folder / "in.mp4", frames, **tags))
    result = Video(copy(source, folder / "out.mp4"))
    assert result.colour == source.colour
    assert np.abs(next(source.frames()) - frames[0].astype(int)).max() <= 3
    assert np.abs(next(result.frames()) - next(source.frames()).astype(int)).max() <= 1


def test_sound_that_mp4_holds_is_copied_untouched(folder):
    source = write_video(folder / "in.mp4", numbered(25), sound="aac")
    out = copy(Video(source), folder / "out.mp4")
    assert sound_packets(out) == sound_packets(source) != []
    assert beep_time(out) == pytest.approx(0.4, abs=0.005)


@pytest.mark.parametrize(("name", "sound"), [("in.mov", "pcm_s16le"), ("in.mkv", "libopus"), ("in.ts", "aac")])
def test_other_sound_stays_in_step(folder, name, sound):
    out = copy(Video(write_video(folder / name, numbered(25), sound=sound)), folder / "out.mp4")
    assert beep_time(out) == pytest.approx(0.4, abs=0.025)


def test_a_range_starts_at_zero_with_its_own_sound(folder):
    video = Video(write_video(folder / "in.mp4", numbered(25), sound="aac"), start=0.2, end=0.8)
    out = copy(video, folder / "out.mp4")
    assert numbers_of(Video(out).frames()) == list(range(5, 20))
    assert times_of(out)[0] == 0
    assert beep_time(out) == pytest.approx(0.2, abs=0.005)
    assert video.frame_at(0.41) == 5


@pytest.mark.parametrize("name", ["in.mp4", "in.ts"])
def test_a_range_late_in_a_file_is_found_by_seeking(folder, name):
    path = write_video(folder / name, numbered(30), stamps=range(0, 30_000, 1000), gop_size=4)
    assert numbers_of(Video(path, start=22, end=25).frames()) == [22, 23, 24]


def test_a_video_on_another_store_is_read_and_written(folder):
    remote = locate(f"memory://{folder.name}/in.mp4")
    remote.write_bytes(write_video(folder / "in.mp4", numbered(5), sound="aac").read_bytes())
    assert numbers_of(Video(copy(Video(remote), remote.with_name("out.mp4"))).frames()) == list(range(5))


def test_hdr_is_refused_rather_than_washed_out(folder):
    with pytest.raises(InputError, match=r"is HDR \(HLG\)"):
        Video(write_video(folder / "in.mp4", numbered(2), color_trc=18))


@pytest.mark.parametrize(
    "playlist", ["ffconcat version 1.0\nfile other.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n"]
)
def test_a_playlist_is_not_followed(folder, playlist):
    write_video(folder / "other.ts", numbered(5))
    (folder / "in.mp4").write_text(playlist)
    with pytest.raises(InputError, match="not in a supported format"):
        Video(folder / "in.mp4")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(folder):
    def frames():
        yield from numbered(5)
        raise RuntimeError("the renderer broke")

    (folder / "out.mp4").write_text("old")
    with pytest.raises(RuntimeError, match="broke"):
        write_mp4(folder / "out.mp4", frames(), Timeline.constant(9, 25))
    assert [file.read_text() for file in folder.iterdir()] == ["old"]
