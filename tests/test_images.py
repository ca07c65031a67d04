"""Photos and masks, as cameras and labelling tools save them."""

import itertools
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from hoi_core.errors import InputError
from hoi_core.media.masks import Masks, read_masks
from hoi_core.media.photo import open_image, read_photo
from hoi_core.media.video import Video
from hoi_core.tables.rows import ProductRow
from hoi_core.tracking.cutout import given_outline
from hoi_core.tracking.faces import Sighting
from hoi_core.tracking.track import Track, TrackMeta
from videos import noisy, numbered, write_video

PHOTO = numbered(17)[16]
MASKS = [np.arange(64) // 4 == frame * np.ones((48, 1)) for frame in range(12)]


def rgb_of(path):
    return np.asarray(read_photo(path))[..., :3].astype(int)


def icc_profile(kind, space, connection, tags):
    def fixed(*numbers):
        return b"".join(struct.pack(">i", round(65536 * number)) for number in numbers)

    table, data = struct.pack(">I", len(tags)), b""
    for name, (tag_type, content) in tags.items():
        body = tag_type + bytes(4) + (content if isinstance(content, bytes) else fixed(*content))
        table += struct.pack(">4sII", name, 132 + 12 * len(tags) + len(data), len(body))
        data += body + bytes(-len(body) % 4)
    header = struct.pack(">I4xI4s4s4s12x4s28x", 128 + len(table + data), 0x02100000, kind, space, connection, b"acsp")
    return (header + fixed(0.9642, 1, 0.8249)).ljust(128, b"\0") + table + data


def display_p3():
    corners = {b"r": (0.5151, 0.2412, -0.0011), b"g": (0.2920, 0.6922, 0.0419), b"b": (0.1571, 0.0666, 0.7841)}
    tags = {name + b"XYZ": (b"XYZ ", xyz) for name, xyz in corners.items()}
    curves = {name + b"TRC": (b"curv", struct.pack(">IH", 1, round(2.2 * 256))) for name in corners}
    return icc_profile(b"mntr", b"RGB ", b"XYZ ", tags | curves)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff", "a.HEIC", "a.avif"])
@pytest.mark.parametrize(("orientation", "stored"), [(6, np.rot90), (2, np.fliplr)])
def test_a_photo_is_turned_once_as_its_exif_says(folder, name, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    quality = {} if name == "a.tiff" else {"quality": 98}
    Image.fromarray(stored(PHOTO)).save(folder / name, exif=exif.tobytes(), **quality)
    if name == "a.HEIC":  # as on an iPhone, both the container and the EXIF state the turn
        assert (b"irot" if orientation == 6 else b"imir") in (folder / name).read_bytes()
        assert pillow_heif.open_heif(folder / name).info["exif"] == exif.tobytes()
    assert np.abs(rgb_of(folder / name) - PHOTO).mean() < 2


def test_of_a_phones_two_pictures_in_one_jpeg_the_first_is_read(folder):
    gain_map = Image.new("RGB", (16, 12))
    Image.fromarray(PHOTO).save(folder / "a.jpg", "MPO", save_all=True, append_images=[gain_map], quality=98)
    assert open_image(folder / "a.jpg", "photo").format == "MPO"
    assert np.abs(rgb_of(folder / "a.jpg") - PHOTO).mean() < 2


@pytest.mark.parametrize(
    ("name", "colours"),
    [
        ("a.jpg", {"icc_profile": display_p3()}),
        ("a.heic", {"icc_profile": display_p3()}),
        ("a.heic", {"save_nclx_profile": True, "color_primaries": 12, "transfer_characteristics": 13}),
    ],
)
def test_display_p3_becomes_srgb(folder, name, colours):
    Image.new("RGB", (64, 64), (200, 100, 80)).save(folder / name, quality=98, **colours)
    assert rgb_of(folder / name)[0, 0] == pytest.approx((215, 93, 73), abs=3)


def test_an_hdr_photo_is_not_washed_out(folder):
    tags = {"save_nclx_profile": True, "color_primaries": 9, "transfer_characteristics": 16}
    white = np.full((64, 64, 3), round(0.58 * 65535), np.uint16)  # 203 nits in PQ
    pillow_heif.from_bytes("RGB;16", (64, 64), white.tobytes()).save(folder / "a.heic", quality=98, **tags)
    assert read_photo(folder / "a.heic").getpixel((0, 0)) == pytest.approx((230, 230, 230, 255), abs=3)


def test_a_profile_keeps_the_alpha(folder):
    Image.new("RGBA", (8, 8), (200, 100, 80, 77)).save(folder / "a.png", icc_profile=display_p3())
    assert read_photo(folder / "a.png").getpixel((0, 0)) == pytest.approx((215, 93, 73, 77), abs=3)
    linear_grey = icc_profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": (b"curv", bytes(4))})
    Image.new("LA", (8, 8), (128, 77)).save(folder / "b.png", icc_profile=linear_grey)
    assert read_photo(folder / "b.png").getpixel((0, 0)) == pytest.approx((188, 188, 188, 77), abs=1)


def test_a_cmyk_jpeg_goes_by_its_profile_if_it_has_one(folder):
    """On this press, any ink prints the grey of lightness 50, and black ink black."""
    corners = itertools.product((0, 1), repeat=4)
    lab = b"".join(bytes([0 if inks[3] else 128 if any(inks) else 255, 128, 128]) for inks in corners)
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel()))
    table = bytes([4, 3, 2, 0]) + identity + 4 * bytes(range(256)) + lab + 3 * bytes(range(256))
    press = icc_profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": (b"mft1", table)})
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    cyan.save(folder / "plain.jpg")
    cyan.save(folder / "press.jpg", icc_profile=press)
    assert rgb_of(folder / "plain.jpg")[0, 0] == pytest.approx((0, 255, 255), abs=2)
    assert rgb_of(folder / "press.jpg")[0, 0] == pytest.approx((119, 119, 119), abs=3)


def test_a_palettes_transparent_colour_becomes_alpha(folder):
    palette = Image.fromarray(PHOTO).quantize(2)
    palette.save(folder / "a.png", transparency=palette.getpixel((40, 40)))
    photo = read_photo(folder / "a.png")
    assert (photo.getpixel((0, 0)), photo.getchannel("A").getbbox()) == ((200, 30, 30, 255), (0, 0, 16, 16))


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_sixteen_bit_colour_is_scaled(folder, name):
    cv2.imwrite(str(folder / name), PHOTO[..., ::-1].astype(np.uint16) * 257)
    assert np.array_equal(rgb_of(folder / name), PHOTO)


def test_200_megapixels_pass_and_a_header_past_the_limit_is_refused(folder):
    Image.new("1", (16_320, 12_240)).save(folder / "a.png", compress_level=1)
    assert open_image(folder / "a.png", "photo").size == (16_320, 12_240)
    content = bytearray((folder / "a.png").read_bytes()[:100])
    struct.pack_into(">II", content, 16, 20_001, 20_000)
    struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    (folder / "a.png").write_bytes(content)
    with pytest.raises(InputError, match="larger than the limit of 400 megapixels"):
        read_photo(folder / "a.png")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.heic", "a.avif", "a.tiff"])
@pytest.mark.parametrize(("share", "cause"), [(0, "is empty"), (0.7, "is damaged")])
def test_a_photo_that_is_cut_short_is_refused(folder, name, share, cause):
    Image.fromarray(noisy(1)[0]).save(folder / name)
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: round(share * len(content))])
    with pytest.raises(InputError, match=rf"\Aproduct photo .*{name} {cause}.*\Z"):
        read_photo(folder / name)


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.tiff"), ("P", "a.png"), ("RGB", "a.WEBP"), ("RGB", "a.bmp")])
def test_every_mode_gives_the_same_colours(folder, mode, name):
    Image.fromarray(PHOTO).convert(mode, palette=Image.Palette.ADAPTIVE).save(folder / name, lossless=True)
    assert np.array_equal(np.asarray(read_photo(folder / name))[..., :3], PHOTO)


def test_sixteen_bits_are_scaled_not_clipped(folder):
    Image.fromarray(np.full((8, 8), 128 * 257, np.uint16)).save(folder / "photo.png")
    assert read_photo(folder / "photo.png").getpixel((0, 0)) == (128, 128, 128, 255)


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key"),
    [
        (16, 0, struct.pack(">2H", 0xFFFF, 0xFF00), [0xFFFF]),
        (16, 2, struct.pack(">6H", *[0x8012] * 3, *[0x1212] * 3), [0x8012] * 3),
        (4, 0, b"\xf3", [15]),
        (8, 0, b"\x03\x33", [3]),
    ],
    ids=["16-bit grey", "16-bit colour", "4-bit grey", "8-bit grey"],
)
def test_a_pngs_colour_key_is_transparent_at_any_depth(folder, depth, colour_type, row, key):
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0),
        b"tRNS": struct.pack(f">{len(key)}H", *key),
        b"IDAT": zlib.compress(b"\0" + row),
        b"IEND": b"",
    }
    content = b"\x89PNG\r\n\x1a\n"
    for kind, body in chunks.items():
        content += struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    (folder / "a.png").write_bytes(content)
    assert np.asarray(read_photo(folder / "a.png"))[0, :, 3].tolist() == [0, 255]


def test_a_huge_photo_is_reduced_in_strips_and_its_box_and_mask_still_fit(folder, monkeypatch):
    monkeypatch.setattr("hoi_core.media.photo.MAX_WORKING_PIXELS", 10_000)
    monkeypatch.setattr("hoi_core.media.photo.STRIP_PIXELS", 3_000)
    photo, exif = Image.new("RGBA", (200, 160)), Image.Exif()
    photo.paste("red", (20, 20, 60, 100))
    photo.paste("blue", (120, 20, 180, 140))
    exif[0x0112] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(folder / "a.png", exif=exif)
    photo.getchannel("A").save(folder / "mask.png")
    reduced = read_photo(folder / "a.png")
    assert reduced.size == (100, 80)
    for mask in (None, str(folder / "mask.png")):
        product = given_outline(reduced, ProductRow(id="", image="", box=(110, 0, 200, 160), mask=mask))
        assert product.image.getcolors() == [(30 * 60, (0, 0, 255, 255))]


def test_a_photos_own_alpha_is_its_outline():
    photo = Image.new("RGBA", (100, 100), (0, 0, 0, 10))  # a background remover's dust
    photo.paste("red", (10, 20, 40, 80))
    assert given_outline(photo, ProductRow(id="", image="")).image.size == (30, 60)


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


def test_a_stored_track_comes_back_whole_or_in_part_unless_a_later_release_wrote_it(folder, monkeypatch):
    monkeypatch.setattr("hoi_core.tracking.track.ROW_GROUP", 5)
    notes = TrackMeta(fps=25, cuts=(2, 7), faces=[Sighting(1, 9, 9, 4), Sighting(8, 9, 9, 4)])
    Track("key", Masks.of(MASKS), notes).save(folder)
    whole, part = Track.load(folder, "key"), Track.load(folder, "key", range(4, 11))
    assert np.array_equal(list(whole.masks), MASKS)
    assert np.array_equal(list(part.masks), MASKS[4:11])
    assert (whole.notes, part.notes) == (notes, TrackMeta(fps=25, cuts=(3,), faces=[Sighting(4, 9, 9, 4)]))
    with monkeypatch.context() as later:
        later.setattr("hoi_core.tracking.track.VERSION", 99)
        whole.save(folder)
    with pytest.raises(InputError, match="format version 99"):
        Track.load(folder, "key")


def test_masks_for_the_whole_file_serve_a_range_of_it(folder):
    write_video(folder / "mask.mp4", [np.dstack([255 * mask.astype(np.uint8)] * 3) for mask in MASKS])
    video = Video(write_video(folder / "video.mp4", numbered(12)), start=0.12, end=0.3)
    assert np.array_equal(list(read_masks(folder / "mask.mp4", video)), MASKS[3:8])
