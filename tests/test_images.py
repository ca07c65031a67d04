"""Photos and masks, as cameras and labelling tools save them."""

import numpy as np
import pytest
from PIL import Image

from footage import numbered, write_video
from hoi_core.errors import InputError
from hoi_core.media.masks import Masks, read_masks
from hoi_core.media.photo import read_photo
from hoi_core.media.video import Video
from hoi_core.tracking.cutout import cut_out

PHOTO = numbered(17)[16]
MASKS = [np.arange(64) // 4 == frame * np.ones((48, 1)) for frame in range(12)]


def test_a_photo_is_turned_as_its_exif_says(folder):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PHOTO)).save(folder / "photo.jpg", exif=exif, quality=98, subsampling=0)
    assert np.abs(np.asarray(read_photo(folder / "photo.jpg"))[..., :3] - PHOTO.astype(int)).max() < 5


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.tiff"), ("P", "a.png"), ("RGB", "a.WEBP"), ("RGB", "a.bmp")])
def test_every_mode_gives_the_same_colours(folder, mode, name):
    Image.fromarray(PHOTO).convert(mode, palette=Image.Palette.ADAPTIVE).save(folder / name, lossless=True)
    assert np.array_equal(np.asarray(read_photo(folder / name))[..., :3], PHOTO)


def test_sixteen_bits_are_scaled_not_clipped(folder):
    Image.fromarray(np.full((8, 8), 128 * 257, np.uint16)).save(folder / "photo.png")
    assert read_photo(folder / "photo.png").getpixel((0, 0)) == (128, 128, 128, 255)


def test_a_photos_own_alpha_is_its_outline():
    photo = Image.new("RGBA", (100, 100), (0, 0, 0, 10))  # a background remover's dust
    photo.paste("red", (10, 20, 40, 80))
    assert cut_out(photo, sam=None).image.size == (30, 60)


@pytest.mark.parametrize(
    "saved",
    [
        lambda mask: Image.fromarray(mask),
        lambda mask: Image.fromarray(mask.astype(np.uint8)),
        lambda mask: Image.fromarray(mask.astype(np.uint16) * 300),
        lambda mask: Image.fromarray(mask[..., None] * np.uint8([128, 0, 0])),
        lambda mask: Image.fromarray(mask[..., None] * np.uint8([0, 0, 0, 255])),
    ],
    ids=["1-bit", "labels", "16-bit", "coloured", "alpha"],
)
def test_a_folder_of_masks_is_read_in_numeric_order(folder, saved):
    video = Video(write_video(folder / "video.mp4", numbered(12)))
    for frame, mask in enumerate(MASKS):
        saved(mask).save(folder / f"mask {frame}.png")
    (folder / "._mask 0.png").write_bytes(b"macOS leaves these")
    assert np.array_equal(list(read_masks(folder, video)), MASKS)


def test_masks_for_the_whole_file_serve_a_range_of_it(folder):
    write_video(folder / "mask.mp4", [np.dstack([255 * mask.astype(np.uint8)] * 3) for mask in MASKS])
    video = Video(write_video(folder / "video.mp4", numbered(12)), start=0.12, end=0.3)
    assert np.array_equal(list(read_masks(folder / "mask.mp4", video)), MASKS[3:8])


def test_a_stored_track_comes_back_whole_unless_a_later_release_wrote_it(folder, monkeypatch):
    Masks.of(MASKS).save(folder / "track.parquet")
    assert np.array_equal(list(Masks.load(folder / "track.parquet")), MASKS)
    with monkeypatch.context() as later:
        later.setattr("hoi_core.media.masks.VERSION", 99)
        Masks.of(MASKS).save(folder / "track.parquet")
    with pytest.raises(InputError, match="format version 99"):
        Masks.load(folder / "track.parquet")
