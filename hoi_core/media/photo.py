"""Reads photos as a viewer would show them."""

import io

import numpy as np
from PIL import Image, ImageCms, ImageOps
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.store import require_file

# No EPS or PDF: Pillow would hand them to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")


def open_image(path: UPath, what: str) -> Image.Image:
    """The image upright, in the mode that it was saved in."""
    require_file(path, what)
    try:
        image = Image.open(io.BytesIO(path.read_bytes()), formats=FORMATS)
        image.load()
        return ImageOps.exif_transpose(image)
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{what} {path} is not one of {', '.join(FORMATS)}") from error
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{what} {path} cannot be read: {error}") from error


def read_photo(path: UPath) -> Image.Image:
    """An upright 8-bit sRGB image with alpha, opaque if the file has none."""
    image = open_image(path, "product photo")
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey rather than scale it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    photo = image.convert("RGBA")
    if profile:
        colours = image.convert({"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB"))
        try:
            srgb = ImageCms.profileToProfile(
                colours, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
        except ImageCms.PyCMSError as error:
            raise InputError(f"product photo {path} has a colour profile that cannot be applied: {error}") from error
        assert srgb is not None
        photo = Image.merge("RGBA", (*srgb.split(), photo.getchannel("A")))
    return photo
