"""Reads photos as a viewer would show them."""

import io
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageFilter, ImageOps
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.media.colour import BT2020, DISPLAY_P3, HDR_NAMES, PRIMARIES, colour_grid, hdr_to_sdr, wide_gamut_to_srgb
from hoi_core.store import open_file, read_file

# No EPS or PDF: Pillow would hand them to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP", "GIF")
MAX_IMAGE_PIXELS = 400_000_000  # well above real photos, and low enough that a bad file cannot exhaust a machine
MAX_WORKING_PIXELS = 80_000_000  # as many as a frame may have; each copy of 400 megapixels would take 1.6 GB
STRIP_PIXELS = 8_000_000
LUT_STEPS = 65  # Pillow's largest 3D look-up table

pillow_heif.register_heif_opener()
# Pillow refuses twice this, from the header and wherever else a file states a size. Its default refuses phones' 200 MP.
Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def open_image(path: UPath, what: str) -> Image.Image:
    """Decodes an image as it is stored, in its own mode. Of several in one file, it takes the main one."""
    content = read_file(path, what)
    image = None
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        image.load()
        image.getexif()
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{what} {path} is damaged, or is not one of {', '.join(FORMATS)}") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{what} {path} is larger than the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels") from error
    except MemoryError as error:
        if image is None or image.width * image.height <= MAX_WORKING_PIXELS:  # the machine's trouble, not the file's
            raise
        raise InputError(f"{what} {path} is {image.width}x{image.height}, too large for the memory left") from error
    except Exception as error:  # each format has errors of its own; the store's would have come from `read_file`
        raise InputError(f"{what} {path} is damaged: {' '.join(str(error).split())}") from error
    if image.format == "PNG" and "transparency" in image.info:
        image.info["transparency"] = _colour_key(image, depth=content[24])
    return image


def _colour_key(image: Image.Image, depth: int) -> Any:
    """A PNG's transparent colour on the scale of its decoded pixels. Pillow scales only the pixels."""
    key = image.info["transparency"]
    if image.mode == "L" and depth < 8 and key < 2**depth:
        return key * 255 // (2**depth - 1)
    return tuple(level >> 8 for level in key) if image.mode == "RGB" and depth == 16 else key


def read_reduced(path: UPath, what: str, to_rgba: Callable[[Image.Image], Image.Image]) -> Image.Image:
    """An image, upright and through `to_rgba`. A huge one is scaled down, strip by strip; see `full_size`."""
    image = open_image(path, what)
    size, orientation = image.size, image.getexif().get(ExifTags.Base.Orientation, 1)
    factor = math.ceil(math.sqrt(image.width * image.height / MAX_WORKING_PIXELS))
    if factor == 1:
        rgba = to_rgba(image)
    else:
        rgba = Image.new("RGBA", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
        rows = factor * math.ceil(STRIP_PIXELS / image.width / factor)
        for top in range(0, image.height, rows):
            strip = image.crop((0, top, image.width, min(top + rows, image.height)))
            rgba.paste(to_rgba(strip).reduce(factor), (0, top // factor))
    image.close()
    rgba.info = {"full_size": size[::-1] if orientation in (5, 6, 7, 8) else size}
    rgba.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(rgba, in_place=True)
    return rgba


def full_size(image: Image.Image) -> tuple[int, int]:
    """The upright size that the image has in its file, to which users' boxes and masks refer."""
    return image.info.get("full_size", image.size)


def read_photo(path: UPath, what: str = "product photo") -> Image.Image:
    """An upright 8-bit sRGB image with alpha, opaque if the file has none."""
    return read_reduced(path, what, partial(_to_srgb, f"{what} {path}"))


def _to_srgb(name: str, image: Image.Image) -> Image.Image:
    profile, tags = image.info.get("icc_profile"), image.info.get("nclx_profile")
    if image.mode in ("I", "F"):
        raise InputError(f"{name} has signed or 32-bit samples: save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey rather than scale it
        levels, key = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray((levels >> 8).astype(np.uint8))
        if key is not None:
            image.putalpha(Image.fromarray(levels != key))
    if profile:
        try:
            return _apply_profile(image, ImageCms.ImageCmsProfile(io.BytesIO(profile)))
        except (OSError, ImageCms.PyCMSError) as error:
            raise InputError(f"{name} has a colour profile that cannot be applied: {error}") from error
    photo = image.convert("RGBA")
    return _apply_tags(photo, tags["transfer_characteristics"], tags["color_primaries"]) if tags else photo


def may_be_transparent(path: UPath) -> bool:
    """Whether the header declares transparency. No pixel is decoded."""
    with open_file(path, "product photo") as file, suppress(OSError, Image.DecompressionBombError):
        return Image.open(file, formats=FORMATS).has_transparency_data
    return False


def _apply_profile(image: Image.Image, profile: ImageCms.ImageCmsProfile) -> Image.Image:
    srgb = ImageCms.createProfile("sRGB")
    space = profile.profile.xcolor_space.strip()
    if (space, image.mode) in (("CMYK", "CMYK"), ("GRAY", "L"), ("GRAY", "LA")):
        channels = image.getchannel("L") if image.mode == "LA" else image
        photo = ImageCms.buildTransform(profile, srgb, channels.mode, "RGB").apply(channels)
        photo.putalpha(image.convert("LA").getchannel("A") if image.has_transparency_data else 255)
        return photo
    photo = image.convert("RGBA")
    if space == "RGB" and image.mode != "CMYK":  # viewers ignore a profile that an editor left behind in another mode
        ImageCms.buildTransform(profile, srgb, "RGBA", "RGBA").apply_in_place(photo)
    return photo


def _apply_tags(photo: Image.Image, transfer: int, primaries: int) -> Image.Image:
    """Converts to sRGB by H.273 colour tags, which HEIF can have instead of an ICC profile."""
    if transfer in HDR_NAMES:
        table = hdr_to_sdr(colour_grid(LUT_STEPS), transfer, primaries if primaries in PRIMARIES else BT2020)
    elif primaries in (DISPLAY_P3, BT2020):
        table = wide_gamut_to_srgb(colour_grid(LUT_STEPS), primaries)
    else:
        return photo
    return photo.filter(ImageFilter.Color3DLUT(LUT_STEPS, table.astype(np.float32)))
