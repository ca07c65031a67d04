"""A key frame that a user gives: the finished picture of the first frame that shows the object."""

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict

from hoi_core.arrays import Frame
from hoi_core.errors import InputError
from hoi_core.media.photo import read_photo
from hoi_core.store import content_digest, locate, require_file

WHAT = "key frame"
MOST_STRETCH = 1.04  # editors round the sides to multiples of up to 64


class GivenKeyframe(BaseModel):
    model_config = ConfigDict(frozen=True)

    url: str
    content: str  # SHA-256 of the file

    @classmethod
    def of(cls, url: str) -> "GivenKeyframe":
        require_file(locate(url), WHAT)
        return cls(url=url, content=content_digest(locate(url), WHAT))

    def read(self, width: int, height: int) -> Frame:
        """(H, W, 3) at the video's size."""
        image = read_photo(locate(self.url), WHAT)
        if self != self.of(self.url):
            raise InputError(f"{WHAT} {self.url} changed while it was read")
        if not 1 / MOST_STRETCH < image.width / image.height * height / width < MOST_STRETCH:
            sizes = f"is {image.width}x{image.height}, but the video is {width}x{height}"
            raise InputError(f"{WHAT} {self.url} {sizes}: it must be the whole frame, at any scale")
        if np.asarray(image.getchannel("A")).mean() < 0.99 * 255:
            raise InputError(f"{WHAT} {self.url} is partly transparent: it must be the whole frame, flattened")
        return np.asarray(image.convert("RGB").resize((width, height), Image.Resampling.LANCZOS))
