"""HDR from phones becomes SDR that looks like the scene."""

import logging

import numpy as np
import pytest

from hoi_core.errors import InputError
from hoi_core.media.colour import ColourTags
from hoi_core.media.mp4 import write_mp4
from hoi_core.media.video import Video
from videos import numbered, remux, write_video

PQ, HLG = 16, 18
TEN_BIT_HEVC = {"codec": "libx265", "pixel_format": "yuv420p10le"}
# From ITU-R BT.2087.
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def hdr_video(path, signals, transfer, **more):
    """One flat frame for each RGB signal in 0..1."""
    frames = [np.full((48, 64, 3), np.round(255 * np.asarray(signal)), np.uint8) for signal in signals]
    return write_video(path, frames, **TEN_BIT_HEVC, colorspace=9, color_primaries=9, color_trc=transfer, **more)


def signal_of(nits, transfer):
    """BT.2100's encodings of BT.2020 light on a 1000-nit display."""
    if transfer == PQ:
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = nits / 1000 * (nits @ [0.2627, 0.6780, 0.0593] / 1000) ** (-1 / 6)
    return [np.sqrt(3 * e) if e <= 1 / 12 else 0.17883277 * np.log(12 * e - 0.28466892) + 0.55991073 for e in scene]


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_mid_tones_come_back_as_the_sdr_colours_that_they_were_made_from(folder, transfer, caplog):
    colours = np.array([[108, 108, 108], [170, 120, 95], [60, 140, 80], [70, 90, 165], [30, 30, 30]])
    signals = [signal_of(BT709_TO_BT2020 @ (203 * (colour / 255) ** 2.4), transfer) for colour in colours]
    with caplog.at_level(logging.INFO, "hoi_core"):
        video = Video(hdr_video(folder / "in.mov", signals, transfer, rotation=90))
        write_mp4(folder / "out.mp4", video.frames(), video.timeline, video.colour)
    result = Video(folder / "out.mp4")
    assert (result.colour, result.width, result.height) == (ColourTags(1, 1, 1, 1), 48, 64)
    for frames in (result.frames(), video.frames(longest_side=16)):
        assert np.abs([frame[8, 6] for frame in frames] - colours).max() <= 6
    assert [record.getMessage() for record in caplog.records] == [
        f"video {video.path} is HDR ({'PQ' if transfer == PQ else 'HLG'}): converting it to SDR BT.709"
    ]


@pytest.mark.parametrize(("transfer", "levels"), [(HLG, (0.38, 0.75, 0.85, 1)), (PQ, (0.38, 0.58, 0.65, 0.76))])
def test_highlights_are_eased_in_not_clipped(folder, transfer, levels):
    """The levels are BT.2408's grey card and white, a highlight, and 1000 nits."""
    video = Video(hdr_video(folder / "in.mp4", [0, *levels], transfer))
    black, grey, white, highlight, peak = (frame.mean() for frame in video.frames())
    assert (black, grey, white, peak) == pytest.approx((0, 108, 230, 255), abs=3)
    assert white + 8 < highlight < peak - 3


@pytest.mark.parametrize("transfer", [HLG, 2])
def test_dolby_vision_is_read_by_its_base_layer_or_refused_if_it_has_none(folder, transfer):
    """iPhones write profile 8.4, over HLG. Profile 5 leaves its colours untagged."""
    reference_processing_unit = b"\0\0\0\x08\x7c\x01\x19\x04\x09\x08\x40\x80"
    plain = hdr_video(folder / "plain.mp4", [0.38] * 3, transfer)
    path = remux(plain, folder / "in.mp4", edit=lambda packet: packet + reference_processing_unit)
    if transfer == HLG:
        assert next(Video(path).frames()).mean() == pytest.approx(108, abs=3)
    else:
        with pytest.raises(InputError, match="Dolby Vision profile 5"):
            Video(path)


def test_dolby_vision_profile_5_is_known_by_its_codec_tag_too(folder):
    path = write_video(folder / "in.mp4", numbered(2), **TEN_BIT_HEVC)
    path.write_bytes(path.read_bytes().replace(b"hev1", b"dvhe"))
    with pytest.raises(InputError, match="Dolby Vision profile 5"):
        Video(path)


@pytest.mark.parametrize(
    ("tags", "cause"), [({"colorspace": 14}, "as ICtCp"), ({"color_primaries": 10}, "in a gamut other than")]
)
def test_other_hdr_is_refused_rather_than_miscoloured(folder, tags, cause):
    with pytest.raises(InputError, match=cause):
        Video(write_video(folder / "in.mp4", numbered(2), color_trc=PQ, **tags))
