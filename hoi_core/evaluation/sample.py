"""One case's source, track and right answer, and any method's video of it, frame by frame."""

from collections.abc import Iterator
from functools import cached_property

import cv2
from upath import UPath

from hoi_core.arrays import Frame, Mask, MaskSequence
from hoi_core.errors import InputError
from hoi_core.evaluation.cases import Case
from hoi_core.inputs.cache import InputCache, ProductKeys, VideoKeys
from hoi_core.layout.placement import plan_swap
from hoi_core.layout.view import View
from hoi_core.media.masks import read_masks
from hoi_core.media.video import Video
from hoi_core.recipe import Hole, Placement, Recipe
from hoi_core.store import locate
from hoi_core.tracking.track import StoredMasks

MOST_STRETCH = 1.1  # 1280x720 comes back from Wan as 832x480


class EvalSample:
    def __init__(self, case: Case, video: VideoKeys, product: ProductKeys, recipe: Recipe, cache: UPath) -> None:
        prepared, pair = InputCache(cache), case.pair
        self.case, self.boxes = case, prepared.summary(video).boxes
        if not self.boxes.appearances:
            raise InputError(f"the object is on none of the first {len(self.boxes.smoothed)} frames of {video.url}")
        self.source = Video(locate(video.url), video.start, video.end, index=prepared.index(video), limit=video.limit)
        self.old_masks = StoredMasks(cache, video.track)
        # The default layout, whatever the model's, so that every method is measured on the same pixels.
        standard = recipe.model_copy(update={"hole": Hole(), "placement": Placement()})
        shape = (self.source.height, self.source.width)
        self.layout = plan_swap(self.boxes, prepared.product(product), shape, standard, pair.scale, pair.rotate)

    def __len__(self) -> int:
        return len(self.source)

    @cached_property
    def truth(self) -> Video | None:
        if self.case.task == "self":
            return self.source
        given = self.case.truth
        return self.open(given.truth, "truth") if given and given.truth else None

    @cached_property
    def true_masks(self) -> dict[str, MaskSequence]:
        """Of the `product` and of the `hand`, where they are known."""
        if self.case.task == "self":
            return {"product": self.old_masks}
        given = self.case.truth
        urls = {"product": given.truth_mask, "hand": given.truth_hand} if given else {}
        if not self.truth or not any(urls.values()):
            return {}
        if (self.truth.width, self.truth.height) != (self.source.width, self.source.height):
            raise InputError(f"truth {self.truth.path} has masks, so it must have the source's size")
        whole = Video(self.truth.path, what="truth")
        return {name: read_masks(locate(url), whole) for name, url in urls.items() if url}

    def open(self, url: str, what: str) -> Video:
        """It must begin with the source's first frame; it may be longer, or of another resolution."""
        video = Video(locate(url), what=what, limit=len(self))
        if len(video) < len(self):
            raise InputError(f"{what} {url} has {len(video)} frames, and {len(self)} are scored: see --frames")
        stretch = video.width / video.height * self.source.height / self.source.width
        if not 1 / MOST_STRETCH < stretch < MOST_STRETCH:
            sizes = (f"{each.width}x{each.height}" for each in (video, self.source))
            raise InputError("{} {} is {}, which is not the shape of its source, {}".format(what, url, *sizes))
        return video

    def frames(self, video: Video) -> Iterator[Frame]:
        size = (self.source.width, self.source.height)
        method = cv2.INTER_AREA if video.width > size[0] else cv2.INTER_CUBIC
        return (cv2.resize(frame, size, interpolation=method) for frame in video.frames())

    def hole(self, index: int) -> tuple[View, Mask]:
        """The rectangle around the hole, with room for SSIM's window, and the hole within it."""
        view = self.layout.holes.around(index, room=5)
        return view, self.layout.holes.weights(index, view) > 0.5
