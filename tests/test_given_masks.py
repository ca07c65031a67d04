"""Masks of the held object, as trackers, background removers and mask editors write them."""

import av
import numpy as np
import pytest
from PIL import Image

from hoi_core.errors import InputError
from hoi_core.media.masks import read_masks
from hoi_core.media.video import Video
from hoi_core.tracking.given import read_object_masks
from videos import write_video

COUNT, SIDE = 12, 128
SCENE = np.random.default_rng(0).integers(40, 216, (COUNT, SIDE, SIDE, 3)).astype(np.uint8)


def bar():
    """16x48 pixels, moving right by 2 a frame."""
    masks = np.zeros((COUNT, SIDE, SIDE), bool)
    for index, mask in enumerate(masks):
        mask[40:88, 56 + 2 * index : 72 + 2 * index] = True
    return masks


def painted(inside, outside):
    return np.where(bar()[..., None], inside, outside).astype(np.uint8)


def with_alpha(colours, alpha):
    return np.concatenate([colours, np.broadcast_to(alpha, colours.shape[:3])[..., None]], axis=3).astype(np.uint8)


@pytest.fixture
def video(folder):
    return Video(write_video(folder / "video.mp4", np.zeros_like(SCENE)))


def as_folder(folder, pictures, suffix=".png"):
    (folder / "masks").mkdir()
    for index, picture in enumerate(pictures):
        Image.fromarray(picture).save(folder / "masks" / f"{index}{suffix}")
    return folder / "masks"


def read(path, video, cuts=()):
    return np.stack(list(read_object_masks(path, video, cuts)))


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "pictures"),
    [
        ("a.webm", "libvpx-vp9", "yuva420p", with_alpha(SCENE, 255 * bar())),
        ("a.webm", "libvpx", "yuva420p", with_alpha(0 * SCENE, 255 * bar())),
        ("a.mov", "prores_ks", "yuva444p10le", with_alpha(SCENE, 255 * bar())),
        ("a.mov", "qtrle", "argb", with_alpha(painted(255, [0] * 3), 255)),
        ("a.mkv", "ffv1", "gray", with_alpha(painted(1, [0] * 3), 255)),
        ("a.mp4", "libx264", "yuv420p", with_alpha(painted(40, [0] * 3), 255)),
        ("a.mp4", "libx264", "yuv444p", with_alpha(painted((200, 40, 90), (0, 255, 0)), 255)),
    ],
    ids=["VP9 alpha", "VP8 alpha", "ProRes alpha", "opaque alpha", "labels", "lossy labels", "green screen"],
)
def test_a_mask_video_keeps_its_alpha_and_labels(folder, video, name, codec, pixel_format, pictures):
    with av.open(str(folder / name), "w") as output:
        stream = output.add_stream(codec, 25, {"auto-alt-ref": "0"}, width=SIDE, height=SIDE, pix_fmt=pixel_format)
        for picture in pictures:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgba")))
        output.mux(stream.encode(None))
    assert (read(folder / name, video) != bar()).sum() < 0.02 * bar().sum()


def test_a_video_of_sixteen_bit_labels_is_not_scaled_to_black(folder, video):
    with av.open(str(folder / "a.mkv"), "w") as output:
        stream = output.add_stream("ffv1", 25, width=SIDE, height=SIDE, pix_fmt="gray16le")
        for mask in bar():
            output.mux(stream.encode(av.VideoFrame.from_ndarray(mask.astype(np.uint16), format="gray16le")))
        output.mux(stream.encode(None))
    assert np.array_equal(read(folder / "a.mkv", video), bar())


RIM = np.pad(np.full((SIDE - 4, SIDE - 4), 255), 2)


@pytest.mark.parametrize(
    ("pictures", "suffix"),
    [
        (painted(0, [255] * 3), ".png"),
        (painted((253, 231, 36), (68, 1, 84)), ".png"),
        (with_alpha(SCENE, 255 * ~bar()), ".png"),
        (with_alpha(painted(255, [0] * 3), 254 + (RIM > 0)), ".png"),
        (with_alpha(painted(255, [0] * 3), RIM), ".png"),
        (with_alpha(SCENE, 50 * bar()), ".png"),
        (np.where(bar(), 60_000, 300).astype(np.uint16), ".png"),
        (np.where(bar(), 0.9, 0.02).astype(np.float32), ".tif"),
        (np.where(bar(), 4, -9).astype(np.float32), ".tif"),
    ],
    ids=["inverted", "viridis", "erased", "alpha 254", "clear rim", "faint", "soft 16-bit", "chances", "logits"],
)
def test_mask_images_are_read_as_their_tools_mean_them(folder, video, pictures, suffix):
    assert np.array_equal(read(as_folder(folder, pictures, suffix), video), bar())


@pytest.mark.parametrize(
    "place",
    [np.s_[:, 4:6, 4:6], np.s_[5:7, 4:6, 4:6], np.s_[:, 4:14, 4:14], np.s_[:, 92, 80], np.s_[:, 1::9, 1:50:9]],
    ids=["speck", "brief speck", "blob", "near pixel", "noise"],
)
def test_stray_pixels_are_dropped_with_a_warning(folder, video, place, caplog):
    masks = bar()
    masks[place] = True
    assert np.array_equal(read(as_folder(folder, masks), video), bar())
    assert "has stray pixels away from the object" in caplog.text


@pytest.mark.parametrize("glitch", ["flood", "spill", "jump"])
def test_a_short_glitch_gets_its_neighbours_mask(folder, video, glitch, caplog):
    masks = bar()
    if glitch == "jump":
        masks[5:7] = False
    masks[{"flood": np.s_[5:7], "spill": np.s_[5:7, 30:120, 40:100], "jump": np.s_[5:7, :30, :20]}[glitch]] = True
    assert np.array_equal(read(as_folder(folder, masks), video), bar())
    assert "leaps off the object on 2 of 12 frames, first at 0.20 s" in caplog.text


def test_a_speck_is_no_object_where_the_object_is_gone(folder, video):
    wanted = bar()
    wanted[8:] = False
    masks = wanted.copy()
    masks[8:, 4:6, 4:6] = True
    assert np.array_equal(read(as_folder(folder, masks), video), wanted)


def test_occlusion_absence_and_cuts_are_left_alone(folder, video, caplog):
    masks = bar()
    masks[:4, 52:72] = False  # a hand parts it
    masks[5, 46:] = False  # and nearly covers it
    masks[7] = False
    masks[10:] = False
    masks[10:, 5:120, 5:60] = True  # a close-up
    assert np.array_equal(read(as_folder(folder, masks), video, cuts=[10]), masks)
    assert not caplog.messages


def second_object(colour, first=255):
    pictures = painted(first, [0] * 3)
    pictures[:, 40:88, 2:14] = colour
    return pictures


@pytest.mark.parametrize(
    ("pictures", "cause"),
    [
        (SCENE, "is a picture, not a mask"),
        (second_object(2, first=1), "several objects by different labels"),
        (second_object((0, 128, 0), first=(128, 0, 0)), "several objects by different labels"),
        (second_object(255), "several objects that lie far apart"),
        (np.broadcast_to(np.pad([[True]], (60, SIDE - 61)), (COUNT, SIDE, SIDE)), "marks only specks"),
        (np.concatenate([bar()[:6], np.ones((6, SIDE, SIDE), bool)]), "leaps off the object from frame 6 to 11"),
        (np.ones((COUNT, SIDE, SIDE), bool), "covers nearly the whole frame"),
    ],
    ids=["overlay", "labels", "colours", "far apart", "specks", "flooded", "white"],
)
def test_what_cannot_be_one_held_object_is_refused(folder, video, pictures, cause):
    with pytest.raises(InputError, match=cause):
        read(as_folder(folder, pictures), video)


def test_regions_may_fill_the_frame_but_hands_do_not(folder, video):
    masks = as_folder(folder, ~bar())
    assert np.array_equal(list(read_masks(masks, video, "regions")), ~bar())
    assert np.array_equal(list(read_masks(masks, video, "hands")), bar())
