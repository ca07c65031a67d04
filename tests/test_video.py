"""Videos in and out: frames, order, timestamps, colour and sound."""

import os
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from hoi_core.media.mp4 import write_clean_clip, write_mp4
from hoi_core.media.sound import Sound
from hoi_core.media.video import Timeline, Video
from hoi_core.store import locate
from videos import beep_time, noisy, numbered, numbers_of, remux, sound_packets, times_of, write_video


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
        ("клип.MKV", "libsvtav1"),
        ("clip.avi", "mpeg4"),
        ("clip.flv", "libx264"),
        ("clip.ts", "libx264"),
    ],
)
def test_every_frame_comes_once_and_in_order(folder, name, codec):
    video = Video(write_video(folder / name, numbered(20, 96, 64), codec=codec))
    assert (len(video), video.width, video.height, video.timeline.fps) == (20, 96, 64, 25)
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


@pytest.mark.parametrize(
    ("rotation", "mirror", "flip"), [(0, "hflip", np.fliplr), (0, "vflip", np.flipud), (90, "hflip", np.fliplr)]
)
def test_a_mirroring_flag_is_applied(folder, rotation, mirror, flip):
    video = Video(write_video(folder / "in.mp4", numbered(1), rotation=rotation, mirror=mirror))
    assert np.array_equal(
        next(video.frames())[..., 0] > 100, flip(np.rot90(numbered(1)[0], rotation // 90))[..., 0] > 100
    )


@pytest.mark.parametrize(("rotation", "shape"), [(0, (48, 128)), (90, (128, 48))])
def test_pixels_are_made_square(folder, rotation, shape):
    source = write_video(folder / "in.mp4", numbered(2), rotation=rotation, sample_aspect_ratio=Fraction(2))
    frame = next(Video(copy(Video(source), folder / "out.mp4")).frames())
    assert frame.shape[:2] == shape
    assert (frame[..., 0] > 100).sum() == pytest.approx(32 * 16, rel=0.05)


@pytest.mark.parametrize(("longest_side", "shape"), [(32, (32, 24)), (64, (64, 48)), (500, (64, 48))])
def test_frames_are_scaled_down_on_request_and_never_up(folder, longest_side, shape):
    frames = list(Video(write_video(folder / "in.mp4", numbered(5), rotation=90)).frames(longest_side))
    assert {frame.shape[:2] for frame in frames} == {shape}
    assert numbers_of(frames) == list(range(5))


def test_frames_of_another_size_are_fitted_to_the_first(folder):
    parts = [
        write_video(
            folder / "part.ts", numbered(15, *size)[at : at + 5], range(40 * at + 200, 40 * at + 400, 40)
        ).read_bytes()
        for at, size in ((0, (64, 48)), (5, (128, 96)), (10, (48, 96)))
    ]
    (folder / "in.ts").write_bytes(b"".join(parts))
    frames = np.stack(list(Video(copy(Video(folder / "in.ts"), folder / "out.mp4")).frames()))
    assert numbers_of(frames) == list(range(15))
    assert [(frames[at, 24, :, 1] > 20).sum() for at in (4, 9, 14)] == [64, 64, 24]


@pytest.mark.parametrize(
    ("name", "size", "options", "written"),
    [
        ("in.mp4", (72, 48), {"sample_aspect_ratio": Fraction(32, 27)}, (86, 48)),
        ("in.webm", (65, 47), {"codec": "libvpx-vp9"}, (66, 48)),
        ("in.mkv", (64, 47), {"pixel_format": "yuv444p"}, (64, 48)),
    ],
)
def test_an_odd_side_is_padded_so_that_the_result_is_4_2_0(folder, name, size, options, written):
    video = Video(write_video(folder / name, numbered(3, *size), **options))
    with av.open(str(copy(video, folder / "out.mp4"))) as result:
        stream = result.streams.video[0]
        assert (stream.format.name, stream.width, stream.height) == ("yuv420p", *written)
    padded = next(Video(folder / "out.mp4").frames())
    assert np.abs(padded[: video.height, : video.width] - next(video.frames()).astype(int)).mean() < 1


def test_a_clean_clip_keeps_an_odd_size_since_its_masks_have_it(folder):
    write_clean_clip(numbered(2, 65, 47), 2, 25, folder / "clean.mp4")
    assert next(Video(folder / "clean.mp4").frames()).shape == (47, 65, 3)


@pytest.mark.parametrize(
    ("size", "matrix", "tag"), [((1280, 32), "ITU709", 1), ((32, 1024), "ITU709", 1), ((720, 576), "ITU601", 6)]
)
def test_an_untagged_video_is_read_as_players_guess_and_its_result_is_tagged(folder, size, matrix, tag):
    red = np.full((size[1], size[0], 3), (220, 20, 20), np.uint8)
    yuv = av.VideoFrame.from_ndarray(red, format="rgb24").reformat(format="yuv420p", dst_colorspace=matrix)
    with av.open(str(folder / "in.mp4"), "w") as output:
        stream = output.add_stream("libx264", rate=25, width=size[0], height=size[1])
        output.mux([*stream.encode(av.VideoFrame.from_ndarray(yuv.to_ndarray(), "yuv420p")), *stream.encode(None)])
    video = Video(folder / "in.mp4")
    assert next(video.frames())[9, 9] == pytest.approx(red[9, 9], abs=3)
    write_mp4(folder / "out.mp4", [red], video.timeline, video.colour)
    with av.open(str(folder / "out.mp4")) as result:
        frame = next(result.decode(video=0))
        assert frame.colorspace == tag
        assert frame.to_ndarray(format="rgb24")[9, 9] == pytest.approx(red[9, 9], abs=3)


def test_interlaced_frames_lose_their_combing_alike_in_any_span(folder):
    frames = np.full((8, 48, 64, 3), (40, 190, 90), np.uint8)
    for index, frame in enumerate(frames):  # a bar that moves between the two fields
        frame[0::2, 6 * index : 6 * index + 12] = frame[1::2, 6 * index + 3 : 6 * index + 15] = 255
    options = {"options": {"crf": "8", "x264-params": "tff=1"}, "colorspace": 1, "color_range": 2}
    video = Video(write_video(folder / "in.mp4", frames, gop_size=3, **options))
    whole = np.stack(list(video.frames()))
    assert np.abs(np.diff(whole[1:-1, 4:-4].mean(axis=3), axis=1)).mean() < 3  # 14 with the combing
    assert whole[0, 24, 60] == pytest.approx((40, 190, 90), abs=3)
    for span in (range(3), range(3, 5), range(7, 8)):
        assert np.array_equal(list(video.frames(span=span)), whole[span])


def test_sdr_in_a_wide_gamut_becomes_bt709_which_the_product_is_in(folder):
    frames = np.full((1, 48, 64, 3), (200, 100, 80), np.uint8)
    video = Video(write_video(folder / "in.mp4", frames, colorspace=1, color_primaries=12, color_trc=1))
    assert video.colour.primaries == 1
    assert next(video.frames())[0, 0] == pytest.approx((215, 93, 73), abs=4)


@pytest.mark.parametrize(("kind", "options"), [("WEBP", {"lossless": True}), ("PNG", {}), ("AVIF", {"speed": 10})])
def test_an_animated_image_is_a_video(folder, kind, options):
    first, *rest = map(Image.fromarray, numbered(5))
    first.save(folder / "in.image", kind, save_all=True, append_images=rest, duration=[40, 40, 80, 40, 60], **options)
    video = Video(folder / "in.image")
    assert numbers_of(video.frames(span=range(2, 5))) == [2, 3, 4]
    assert video.timeline.end == Fraction(260, 1000)
    assert times_of(copy(video, folder / "out.mp4")) == [Fraction(at, 1000) for at in (0, 40, 80, 160, 200)]


@pytest.mark.parametrize(("name", "codec"), [("in.mp4", "aac"), ("in.mkv", "flac")])
def test_sound_tracks_keep_their_languages_titles_and_default(folder, name, codec):
    with av.open(str(folder / name), "w") as output:
        streams = [output.add_stream(codec, rate=48000, layout="mono") for _ in range(2)]
        for stream, language in zip(streams, ("deu", "eng"), strict=True):
            stream.metadata.update(language=language, title=language.upper())
        streams[1].disposition = av.stream.Disposition.default
        for stream in streams:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 9600), np.float32), format="fltp", layout="mono")
            silence.sample_rate, silence.pts = 48000, 0
            output.mux([*stream.encode(silence), *stream.encode(None)])
    timeline = Timeline.constant(5, 25)
    write_mp4(folder / "out.mp4", numbered(5), timeline, sound=Sound.from_file(folder / name, timeline.end))
    with av.open(str(folder / "out.mp4")) as result:
        tracks = [(each.language, each.metadata["name"], each.disposition.value) for each in result.streams.audio]
    assert tracks == [("deu", "DEU", 0), ("eng", "ENG", 1)]


@pytest.mark.parametrize(
    "tags",
    [
        {},
        {"colorspace": 1, "color_range": 1},
        {"colorspace": 6, "color_range": 2},
        {"colorspace": 1, "color_range": 1, "pixel_format": "yuv420p10le", "codec": "libx265"},
        {"colorspace": 1, "color_range": 2, "pixel_format": "yuv422p10le"},
    ],
)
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


@pytest.mark.parametrize(
    ("name", "sound", "layout", "channels"),
    [
        ("in.mov", "pcm_s16le", "mono", 1),
        ("in.mov", "pcm_s24le", "7.1", 6),
        ("in.mkv", "libopus", "stereo", 2),
        ("in.mkv", "vorbis", "stereo", 2),
        ("in.mkv", "flac", "5.1(side)", 6),
        ("in.mkv", "ac3", "5.1(side)", 6),
        ("in.flv", "aac", "5.1", 6),
        ("in.ts", "aac", "mono", 1),
        ("in.ts", "mp2", "stereo", 2),
    ],
)
def test_other_sound_stays_in_step(folder, name, sound, layout, channels):
    out = copy(Video(write_video(folder / name, numbered(25), sound=sound, layout=layout)), folder / "out.mp4")
    assert beep_time(out) == pytest.approx(0.4, abs=0.025)
    with av.open(str(out)) as container:
        [track] = container.streams.audio
        assert (track.name, track.channels) == ("ac3" if sound == "ac3" else "aac", channels)


def test_an_edit_list_can_hide_the_end_too(folder):
    content = bytearray(
        write_video(folder / "in.mp4", numbered(30), gop_size=5, muxer={"movie_timescale": "1000"}).read_bytes()
    )
    struct.pack_into(">I", content, content.index(b"elst") + 12, 400)  # milliseconds shown
    (folder / "in.mp4").write_bytes(content)
    assert numbers_of(Video(folder / "in.mp4").frames()) == list(range(10))


@pytest.mark.parametrize("sound", ["aac", "pcm_s16le"])
def test_an_mp4_trimmed_without_re_encoding_starts_at_its_cut(folder, sound):
    whole = write_video(folder / "whole.mov", numbered(25), sound=sound)
    out = copy(Video(remux(whole, folder / "in.mov", shift=Fraction(-7, 25))), folder / "out.mp4")
    assert numbers_of(Video(out).frames()) == list(range(7, 25))
    assert beep_time(out) == pytest.approx(0.12, abs=0.005)


@pytest.mark.parametrize(
    ("name", "shift"), [("in.ts", 50_000), ("in.ts", 95_443), ("in.mkv", 200_000), ("in.flv", 900)]
)
def test_times_count_from_the_start_of_a_file_whose_clock_starts_late(folder, name, shift):
    """MPEG-TS's 33-bit clock wraps at 95,443.7 s."""
    late = remux(write_video(folder / "early.mp4", numbered(25), sound="aac"), folder / name, shift)
    assert len(Video(late)) == 25
    out = copy(Video(late, start=0.2), folder / "out.mp4")
    assert numbers_of(Video(out).frames()) == list(range(5, 25))
    assert beep_time(out) == pytest.approx(0.2, abs=0.005)


@pytest.mark.parametrize("name", ["in.mp4", "in.mkv", "in.ts"])
def test_sound_late_in_a_file_is_found_by_seeking(folder, name):
    early = write_video(folder / "early.mp4", numbered(25), sound="aac")
    late = remux(early, folder / "late.mp4", shift=40)
    with av.open(str(folder / name), "w") as output, av.open(str(early)) as first, av.open(str(late)) as second:
        copies = [output.add_stream_from_template(stream) for stream in first.streams]
        for packet in (packet for part in (first, second) for packet in part.demux() if packet.size):
            packet.stream = copies[packet.stream.index]
            output.mux(packet)
    out = copy(Video(folder / name, start=40.2, end=40.8), folder / "out.mp4")
    assert beep_time(out) == pytest.approx(0.2, abs=0.025)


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


def test_a_failed_write_leaves_the_old_file_and_nothing_else(folder):
    def frames():
        yield from numbered(5)
        raise RuntimeError("the renderer broke")

    (folder / "out.mp4").write_text("old")
    with pytest.raises(RuntimeError, match="broke"):
        write_mp4(folder / "out.mp4", frames(), Timeline.constant(9, 25))
    assert [file.read_text() for file in folder.iterdir()] == ["old"]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot hide cores")
def test_one_thread_writes_the_same_bytes_on_any_number_of_cores(folder):
    frames, cores = np.tile(noisy(10), (1, 8, 4, 1)), os.sched_getaffinity(0)
    write_mp4(folder / "all.mp4", frames, Timeline.constant(10, 25), threads=1)
    os.sched_setaffinity(0, {min(cores)})
    try:
        write_mp4(folder / "one.mp4", frames, Timeline.constant(10, 25), threads=1)
    finally:
        os.sched_setaffinity(0, cores)
    assert (folder / "one.mp4").read_bytes() == (folder / "all.mp4").read_bytes()
