"""Reads photos as a viewer would show them."""

import io
import warnings
from contextlib import suppress

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageFilter, ImageOps
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.media.colour import BT2020, DISPLAY_P3, HDR_NAMES, PRIMARIES, colour_grid, hdr_to_sdr, wide_gamut_to_srgb
from hoi_core.store import open_file, read_file

# No EPS or PDF: Pillow would hand them to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP", "GIF")
MAX_IMAGE_PIXELS = 400_000_000  # well above real photos, and low enough that a bad file cannot exhaust a machine
LUT_STEPS = 65  # Pillow's largest 3D look-up table

pillow_heif.register_heif_opener()
# Pillow refuses twice this, from the header and wherever else a file states a size. Its default refuses phones' 200 MP.
Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def open_image(path: UPath, what: str) -> Image.Image:
    """Decodes an image upright, in the mode that it was saved in. Of several in one file, it takes the main one."""
    content = read_file(path, what)
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        ImageOps.exif_transpose(image, in_place=True)
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{what} {path} is damaged, or is not one of {', '.join(FORMATS)}") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{what} {path} is larger than the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels") from error
    except MemoryError:
        raise
    except Exception as error:  # each format has errors of its own; the store's would have come from `read_file`
        raise InputError(f"{what} {path} is damaged: {' '.join(str(error).split())}") from error
    return image


def read_photo(path: UPath) -> Image.Image:
    """An upright 8-bit sRGB image with alpha, opaque if the file has none."""
    image = open_image(path, "product photo")
    profile, tags = image.info.get("icc_profile"), image.info.get("nclx_profile")
    if image.mode in ("I", "F"):
        raise InputError(f"product photo {path} has signed or 32-bit samples: save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey rather than scale it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if profile:
        try:
            return _apply_profile(image, ImageCms.ImageCmsProfile(io.BytesIO(profile)))
        except (OSError, ImageCms.PyCMSError) as error:
            raise InputError(f"product photo {path} has a colour profile that cannot be applied: {error}") from error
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
