"""The first stage of a catalog or an evaluation: tracks each video and cuts out each product, into the cache."""

from collections.abc import Iterator
from dataclasses import dataclass

from upath import UPath

from hoi_core.errors import reading_input
from hoi_core.inputs.cache import ProductKeys, VideoKeys
from hoi_core.inputs.preparer import InputPreparer
from hoi_core.recipe import Recipe
from hoi_core.stages import WorkItem
from hoi_core.store import atomic_write, locate
from hoi_core.tables.pairs import file_name
from hoi_core.tables.rows import ProductRow, VideoRow
from hoi_core.tracking.cutout import cut_reference


@dataclass(frozen=True)
class InputItem(WorkItem):
    row: VideoRow | ProductRow
    keys: VideoKeys | ProductKeys | None = None  # if the driver has hashed its files
    own_photo: ProductRow | None = None  # to cut from the video, for self-reenactment

    @property
    def name(self) -> str:
        return self.row.label


class InputStage:
    def __init__(self, recipe: Recipe, cache: UPath, candidates: UPath, device: str) -> None:
        """`candidates` is the folder for a video's picture, if the detector is in doubt."""
        self._inputs, self._candidates = InputPreparer(recipe.tracking, cache, device), candidates
        self._placement, self._with_hands = recipe.placement, recipe.uses_hands

    def __call__(self, item: InputItem) -> Iterator[InputItem]:
        inputs, product = self._inputs, item.row if isinstance(item.row, ProductRow) else item.own_photo
        if isinstance(item.row, VideoRow):
            with reading_input():
                keys = (
                    item.keys if isinstance(item.keys, VideoKeys) else inputs.keys_of_video(item.row, self._with_hands)
                )
            inputs.prepare_video(item.row, keys, self._candidates / f"{file_name(item.row.id)}.png")
            if item.own_photo:
                self._cut_photo(keys, locate(item.own_photo.image))
        if product:
            with reading_input():
                product_keys = item.keys if isinstance(item.keys, ProductKeys) else inputs.keys_of_product(product)
            inputs.prepare_product(product, product_keys)
        yield item

    def _cut_photo(self, keys: VideoKeys, path: UPath) -> None:
        cache = self._inputs.cache
        boxes = cache.summary(keys).boxes(self._placement)
        best = max(boxes.appearances[0], key=boxes.visibility.__getitem__)  # a later shot may hold another object
        (frame,) = cache.video(keys).frames(span=range(best, best + 1))
        photo = cut_reference(frame, cache.masks(keys.track)[best], boxes.smoothed[best]).image
        with atomic_write(path) as file:  # a clear border marks it as cut out, even if the object fills its box
            photo.crop((-2, -2, photo.width + 2, photo.height + 2)).save(file, "PNG")
