"""Videos that are damaged, too large or not videos."""

import struct
from fractions import Fraction

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from hoi_core.errors import InputError
from hoi_core.media.mp4 import write_mp4
from hoi_core.media.sound import Sound
from hoi_core.media.video import Timeline, Video
from videos import noisy, numbered, numbers_of, remux, write_video

INDEX_FIRST = {"movflags": "+faststart"}


def refusal(path, **range_):
    with pytest.raises(InputError) as caught:
        Video(path, **range_)
    message = str(caught.value)
    assert message.startswith(f"video {path} ")
    assert "\n" not in message
    return message


def cut(path, share):
    content = path.read_bytes()
    path.write_bytes(content[: round(share * len(content))])
    return path


@pytest.mark.parametrize("sound", [None, "mp3"])
@pytest.mark.parametrize("name", ["in.mp4", "in.mkv", "in.flv", "in.avi"])
def test_a_file_that_is_cut_short_serves_only_a_range_that_it_holds(folder, name, sound):
    codec = "mpeg4" if name == "in.avi" else "libx264"
    muxer = INDEX_FIRST if name == "in.mp4" else None
    path = write_video(folder / name, noisy(30), range(0, 1200, 40), codec, sound, muxer=muxer)
    assert len(Video(path)) == 30
    assert "is cut short: it holds " in refusal(cut(path, 0.55))
    assert numbers_of(Video(path, end=0.2).frames()) == list(range(5))


def test_an_mp4_whose_index_lists_too_few_frames_is_refused(folder):
    content = bytearray(write_video(folder / "in.mp4", numbered(30)).read_bytes())
    struct.pack_into(">I", content, content.index(b"stsc") + 16, 10)  # the frames in its one chunk
    (folder / "in.mp4").write_bytes(content)
    assert "is cut short" in refusal(folder / "in.mp4")


def test_an_mp4_that_lost_its_index_says_so(folder):
    assert "its index is missing" in refusal(cut(write_video(folder / "in.mp4", noisy(30)), 0.7))


@pytest.mark.parametrize("name", ["in.mp4", "in.mkv", "in.flv"])
@pytest.mark.parametrize("hole", [(0.3, 0.6), (0.6, 1)], ids=["middle", "end"])
def test_a_download_with_a_hole_is_refused(folder, name, hole):
    frames = np.tile(noisy(30), (2, 1, 1, 1))
    path = write_video(folder / name, frames, muxer=INDEX_FIRST if name == "in.mp4" else None, gop_size=5)
    content = bytearray(path.read_bytes())
    first, last = (round(share * len(content)) for share in hole)
    content[first:last] = bytes(last - first)
    path.write_bytes(content)
    assert "is damaged" in refusal(path) or "is cut short" in refusal(path)


def test_one_damaged_packet_costs_one_frame_and_a_warning(folder, caplog):
    packets = iter(range(20))
    whole = write_video(folder / "whole.mp4", numbered(20), gop_size=1)
    path = remux(whole, folder / "in.mp4", edit=lambda packet: b"\xff" * 40 if next(packets) == 3 else packet)
    assert numbers_of(Video(path).frames()) == [n for n in range(20) if n != 3]
    assert "1 damaged frames" in caplog.text


def with_a_damaged_frame(folder, number, codec="libx264", name="in.mp4", **options):
    """30 frames, of which one has lost the last third of its bytes."""
    whole = write_video(folder / f"whole-{name}", noisy(30), codec=codec, max_b_frames=0, **options)
    with av.open(str(whole)) as container:
        packet = bytes([packet for packet in container.demux() if packet.size][number])
    tail = packet[-len(packet) // 3 :]
    (folder / name).write_bytes(whole.read_bytes().replace(tail, bytes(len(tail))))
    return folder / name


NO_SCENE_CUTS = {"sc_threshold": "0"}


@pytest.mark.parametrize(
    ("number", "options", "spoiled"),
    [
        (0, {"options": NO_SCENE_CUTS}, "30 of 30 frames, first at 0.00 s"),
        (5, {"options": NO_SCENE_CUTS}, "25 of 30 frames, first at 0.20 s"),
        (0, {"codec": "mpeg4", "name": "in.avi", "options": {"sc_threshold": "1000000000"}}, "30 of 30 frames"),
    ],
)
def test_damage_that_spreads_over_most_frames_is_refused(folder, number, options, spoiled):
    assert f"spoils {spoiled}" in refusal(with_a_damaged_frame(folder, number, gop_size=100, **options))


def test_damage_counts_up_to_the_next_key_frame_and_only_within_the_range(folder, caplog):
    path = with_a_damaged_frame(folder, 10, gop_size=10, options=NO_SCENE_CUTS)
    assert len(Video(path, start=0.8)) == len(Video(path, end=0.4)) == 10
    assert not caplog.messages
    assert len(Video(path)) == 30
    assert caplog.messages == [f"video {path} is damaged, which spoils 10 of 30 frames, first at 0.40 s"]
    assert "spoils 5 of 5 frames" in refusal(path, start=0.6, end=0.8)


def test_an_animation_that_is_damaged_or_over_the_limit_is_refused(folder, monkeypatch):
    first, *rest = map(Image.fromarray, noisy(5))
    first.save(folder / "in.webp", save_all=True, append_images=rest)
    monkeypatch.setattr("hoi_core.media.animations.MAX_ANIMATION_PIXELS", 10_000)
    assert "animated image of more than the limit" in refusal(folder / "in.webp")
    assert "is a damaged animation" in refusal(cut(folder / "in.webp", 0.6))


def test_a_recording_that_joins_a_stream_midway_starts_at_a_key_frame(folder):
    content = write_video(folder / "whole.ts", noisy(30), gop_size=10, options={"sc_threshold": "0"}).read_bytes()
    (folder / "in.ts").write_bytes(content[len(content) // 8 // 188 * 188 :])
    assert numbers_of(Video(folder / "in.ts").frames()) == list(range(10, 30))


def test_frames_that_a_decoder_drops_in_silence_count_as_lost(folder):
    packets = iter(range(20))
    filler = b"\0\0\0\3\x0c\xff\x80"
    whole = write_video(folder / "whole.mp4", numbered(20), gop_size=10, options={"sc_threshold": "0"})
    path = remux(whole, folder / "in.mp4", edit=lambda packet: filler if next(packets) == 0 else packet)
    assert "is damaged: about 10 frames" in refusal(path)


def test_a_track_that_begins_midway_does_no_harm(folder):
    silent = write_video(folder / "silent.ts", numbered(20), range(1000, 21_000, 1000))
    with_sound = remux(write_video(folder / "sound.mp4", numbered(30)[20:], sound="aac"), folder / "sound.ts", 22)
    (folder / "in.ts").write_bytes(silent.read_bytes() + with_sound.read_bytes())
    assert numbers_of(Video(folder / "in.ts").frames()) == list(range(30))


@pytest.mark.parametrize("name", ["in.mp4", "in.mkv", "in.flv", "in.ts"])
def test_a_start_after_the_end_is_not_taken_for_damage(folder, name):
    assert "has no frames from 100 s" in refusal(write_video(folder / name, numbered(20)), start=100)


def test_joined_recordings_are_read_only_up_to_where_the_clock_restarts(folder):
    (folder / "in.ts").write_bytes(2 * write_video(folder / "part.ts", numbered(20)).read_bytes())
    assert "clock that restarts after 0.80 s" in refusal(folder / "in.ts")
    assert numbers_of(Video(folder / "in.ts", end=0.8).frames()) == list(range(20))


def test_a_file_that_shrinks_after_it_was_opened_is_not_a_shorter_video(folder):
    video = Video(write_video(folder / "in.ts", noisy(30)))
    cut(video.path, 0.5)
    with pytest.raises(InputError, match="changed while it was read"):
        list(video.frames())


@pytest.mark.parametrize(("content", "cause"), [(b"", "is empty"), (b"<html>404</html>", "not in a supported format")])
def test_what_is_no_video_is_named(folder, content, cause):
    (folder / "in.mp4").write_bytes(content)
    assert cause in refusal(folder / "in.mp4")


@pytest.mark.parametrize(("container", "codec"), [("mp4", "aac"), ("mp3", "mp3"), ("wav", "pcm_s16le")])
def test_sound_alone_is_no_video_but_can_be_the_sound_of_one(folder, container, codec):
    with av.open(str(folder / "in.mp4"), "w", format=container) as output:
        stream = output.add_stream(codec, rate=44100, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 88200), np.float32), format="fltp", layout="mono")
        silence.sample_rate, silence.pts = 44100, 0
        output.mux([*stream.encode(silence), *stream.encode(None)])
    assert "no video stream, only sound" in refusal(folder / "in.mp4")
    timeline = Timeline.constant(25, 25)
    write_mp4(folder / "out.mp4", numbered(25), timeline, sound=Sound.from_file(folder / "in.mp4", timeline.end))
    with av.open(str(folder / "out.mp4")) as result:
        assert sum(frame.samples / frame.rate for frame in result.decode(audio=0)) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "HEIF", "AVIF"])
def test_a_still_image_is_no_video(folder, kind):
    pillow_heif.register_heif_opener()
    Image.fromarray(numbered(1)[0]).save(folder / "in.mp4", kind)
    assert "is a still image" in refusal(folder / "in.mp4")


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile {}\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_not_followed(folder, playlist, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "in.mp4").write_text(playlist.format(write_video(folder / "other.ts", numbered(5)).name))
    assert "is a playlist" in refusal(folder / "in.mp4")
    monkeypatch.setattr("hoi_core.media.containers.PLAYLIST_STARTS", ())
    assert "not in a supported format" in refusal(folder / "in.mp4")


def test_a_mov_that_refers_to_another_file_is_not_followed(folder):
    content = bytearray(write_video(folder / "other.mov", numbered(5)).read_bytes())
    target = b"Disk:" + folder.name.encode() + b"/other.mov"
    target += bytes(len(target) % 2)
    # A Macintosh alias record: one folder up and down, then the target's full path.
    alias = bytes(10) + b"\4Disk".ljust(40, b"\0") + bytes(80) + struct.pack(">hh", 1, 1) + bytes(16)
    alias += struct.pack(">hh", 2, len(target)) + target + struct.pack(">hh", -1, 0)
    entry = content.index(b"url ", content.index(b"dref")) - 4
    content[entry : entry + 12] = struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        at = content.rindex(parent, 0, entry) - 4
        struct.pack_into(">I", content, at, struct.unpack_from(">I", content, at)[0] + len(alias))
    first, last = content.index(b"mdat") + 4, content.index(b"moov") - 4
    content[first:last] = bytes(last - first)
    (folder / "in.mov").write_bytes(content)
    with av.open(str(folder / "in.mov"), options={"enable_drefs": "1"}) as following:
        assert len(list(following.decode(video=0))) == 5
    assert "refers to other files" in refusal(folder / "in.mov")


def test_8k_and_a_day_long_stream_are_within_the_limits(folder):
    frame = np.zeros((4320, 8192, 3), np.uint8)
    assert Video(write_video(folder / "8k.mp4", [frame], options={"preset": "ultrafast"})).width == 8192
    assert len(Video(write_video(folder / "day.mkv", numbered(3), stamps=[0, 40, 24 * 3_600_000]))) == 3


def test_a_header_cannot_stretch_a_frame_past_the_limit(folder):
    path = write_video(folder / "in.mp4", numbered(1, 640, 48), sample_aspect_ratio=Fraction(30))
    assert "is 19200x48, and the limit is 16384 pixels a side and 80 megapixels" in refusal(path)


def test_a_frame_over_the_limit_is_refused_from_the_header_or_when_it_comes(folder, monkeypatch):
    monkeypatch.setattr("hoi_core.media.picture.MAX_FRAME_SIDE", 4000)
    wide = write_video(folder / "wide.ts", numbered(20, 4096, 64), range(9000, 9800, 40))
    small = write_video(folder / "small.ts", numbered(30), range(0, 9000, 300))
    (folder / "grows.ts").write_bytes(small.read_bytes() + wide.read_bytes())
    assert "is 4096x64, and the limit is 4000 pixels a side" in refusal(folder / "grows.ts")
    monkeypatch.delattr(Video, "_scan")
    assert "is 4096x64" in refusal(wide)


@pytest.mark.parametrize("header", ["true", "silent"])
def test_a_video_over_the_length_limit_is_read_only_in_ranges(folder, header, monkeypatch):
    stamps = [0, 40, 80, 49 * 3_600_000]
    path = write_video(folder / "in.mkv", numbered(4), stamps, muxer={"live": str(int(header == "silent"))})
    assert len(Video(path, end=1)) == 3
    if header == "true":
        monkeypatch.delattr(Video, "_scan")
    assert "longer than the limit of 48 hours" in refusal(path)


def test_the_number_of_frames_is_limited_too(folder, monkeypatch):
    monkeypatch.setattr("hoi_core.media.video.MAX_FRAMES", 10)
    assert "limit of 10 frames" in refusal(write_video(folder / "in.mp4", numbered(20)))
