"""The steps that turn a row of a video table into a shard. Each is skipped if its result is already stored."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.layout.product import Product
from hoi_core.media.clean_clips import CleanClip, write_clean_clip
from hoi_core.media.masks import Masks
from hoi_core.media.tables import VideoRow
from hoi_core.media.video import Video
from hoi_core.models.conditioning import Conditioner
from hoi_core.models.pretrained import ENCODER_PARTS, fetch
from hoi_core.recipe import STAGES, Recipe
from hoi_core.store import content_digest, fingerprint, locate, seed_from
from hoi_core.tracking.boxes import fit_boxes
from hoi_core.tracking.reference import clearest_frame, cut_reference
from hoi_core.tracking.tracker import Tracker
from hoi_core.training.dataset import Split, shard_buckets, shard_path, write_shard
from hoi_core.training.pairs import TrainingClip, make_pairs


@dataclass
class Item:
    """A row on its way through the steps."""

    row: VideoRow
    source: str = ""  # the video's digest
    track: str = ""
    shard: str = ""
    fps: float = 0
    buckets: list[tuple[int, int]] | None = None
    was_encoded: bool = False  # in this run
    error: str | None = None  # why the clip is left out


@dataclass
class Preparation:
    """Its models load on first use, once in each process."""

    recipe: Recipe
    encoding: dict[str, Any]
    root: UPath
    cache: UPath

    def track(self, item: Item) -> None:
        """Decodes the clip, finds its masks, and stores both."""
        row, path = item.row, locate(item.row.video)
        item.source = content_digest(path, "video")
        item.track = self._tracker.key(item.source, row.start, row.end, row.target())
        item.shard = fingerprint(item.track, self.encoding, self.recipe.seed)
        if shard_path(self.root, item.shard).exists():
            return
        video = Video(path, row.start, row.end)
        self._tracker.masks(video, row.target(), item.track)
        item.fps = video.timeline.fps
        if not self._clean_path(item).exists():
            write_clean_clip(video, self._clean_path(item))

    def encode(self, item: Item) -> None:
        """Fits boxes, lays out the training pairs and stores their latents."""
        path = shard_path(self.root, item.shard)
        if not path.exists():
            pairs = make_pairs(self._training_clip(item), self._conditioner, seed_from(self.recipe.seed, item.track))
            write_shard(path, pairs)
            item.was_encoded = True
        item.buckets = shard_buckets(path)
        if not item.buckets:
            raise InputError(f"the object is never in view for a whole window of {self.recipe.views.window} frames")

    def _training_clip(self, item: Item) -> TrainingClip:
        clip, masks = CleanClip(self._clean_path(item)), Masks.load(self._tracker.path(item.track))
        boxes = fit_boxes(masks, item.fps)

        @lru_cache(maxsize=4)
        def reference(index: int) -> Product:
            return cut_reference(clip.read(range(index, index + 1))[0], masks[index], boxes.steady[index])

        return TrainingClip(
            masks[0].shape,
            boxes.steady,
            boxes.cover,
            clip.read,
            lambda window: reference(clearest_frame(boxes.clearness, window)),
        )

    def _clean_path(self, item: Item) -> UPath:
        return self.cache / "clips" / f"{fingerprint(item.source, item.row.start, item.row.end)}.mp4"

    @property
    def _device(self) -> torch.device:
        """Ray shows the GPUs even to actors that were given none."""
        return torch.device("cuda" if self.recipe.cluster.gpu else "cpu")

    @cached_property
    def _tracker(self) -> Tracker:
        return Tracker(self.recipe.tracking, self.cache, self._device)

    @cached_property
    def _conditioner(self) -> Conditioner:
        bases = {stage: self.recipe.model_of(stage).base for stage in STAGES}
        folders = {stage: fetch(base, *ENCODER_PARTS[stage]) if base else None for stage, base in bases.items()}
        return Conditioner(self.recipe, folders, self._device)


def assign_splits(items: list[Item], validation_share: float) -> list[Split]:
    """Clips of one group, or else of one source video, stay together. A hash decides, so it lasts as data grows."""
    families = [f"group {item.row.group}" if item.row.group else item.source for item in items]
    stated: dict[str, Split] = {}
    for family, item in zip(families, items, strict=True):
        if item.row.split:
            if item.row.group and stated.get(family, item.row.split) != item.row.split:
                raise InputError(f"{family} is in both the {stated[family]} and the {item.row.split} split")
            stated[family] = item.row.split
    drawn: dict[str, Split] = defaultdict(lambda: "train")
    drawn.update(
        {family: "validation" for family in families if seed_from(family) % 10_000 < validation_share * 10_000}
    )
    splits = [
        item.row.split or stated.get(family) or drawn[family] for family, item in zip(families, items, strict=True)
    ]
    if "train" in splits:
        return splits
    # A handful of clips may all draw validation.
    return [item.row.split or stated.get(family) or "train" for family, item in zip(families, items, strict=True)]
