"""The last stage: lay out a part's training pairs and store their latents."""

from functools import cached_property, lru_cache

import numpy as np
import torch

from hoi_core.dataset.pairs import TrainingClip, draw_pairs, encode_pair
from hoi_core.dataset.shards import describe_shard, shard_path, thumbnail_path, write_shard
from hoi_core.layout.hole import Keep
from hoi_core.layout.product import Product
from hoi_core.media.clean_clips import CleanClip
from hoi_core.models.conditioning import Conditioner
from hoi_core.models.loading import fetch
from hoi_core.models.prompts import ENCODER_PARTS
from hoi_core.preparation.duplicates import signature_of
from hoi_core.preparation.filters import usable_runs
from hoi_core.preparation.items import Item
from hoi_core.preparation.stage import ClipStage
from hoi_core.recipe import STAGES
from hoi_core.reports.thumbnail import write_thumbnail
from hoi_core.store import fingerprint, seed_from
from hoi_core.tracking.boxes import fit_boxes
from hoi_core.tracking.reference import clearest_frame, cut_reference
from hoi_core.tracking.track import Track


class LatentStage(ClipStage):
    def work(self, item: Item) -> None:
        (part,) = item.parts
        track = Track.load(self.workspace.cache, part.track, part.frames if item.is_prompted else None)
        runs = usable_runs(track.masks, self.recipe, is_given=bool(item.row.mask))
        content = (part.track, part.clean, [(run.start, run.stop) for run in runs], self.recipe.seed)
        shard = fingerprint(content, self.workspace.encoding)
        if not shard_path(self.workspace.root, shard).exists():
            self._write(shard, CleanClip(self.workspace.stored_clean(part.clean)), track, runs, seed_from(content))
            item.was_encoded = True
        part.shard = shard
        part.buckets, part.signature = describe_shard(shard_path(self.workspace.root, shard))

    def _write(self, shard: str, clean: CleanClip, track: Track, runs: list[range], seed: int) -> None:
        masks, usable = track.masks, np.zeros(len(track.masks), bool)
        usable[np.concatenate(runs)] = True
        boxes = fit_boxes(
            (mask & use for mask, use in zip(masks, usable, strict=True)), track.notes.fps, [run.start for run in runs]
        )

        @lru_cache(maxsize=4)
        def reference(index: int) -> Product:
            return cut_reference(clean[index], masks[index], boxes.smoothed[index])

        keep = Keep(track.faces) if self.recipe.hole.keep_faces else None
        clip = TrainingClip(
            masks[0].shape, boxes, keep, clean.read, lambda window: reference(clearest_frame(boxes, window))
        )
        shown = next(draw_pairs(clip, self.recipe, seed))
        index = shown.frames[len(shown.frames) // 2]
        picture = thumbnail_path(self.workspace.root, shard)
        write_thumbnail(picture, clean[index], masks[index], boxes.smoothed[index], shown.layout, shown.view, index)
        pairs = (encode_pair(clip, draw, self._conditioner) for draw in draw_pairs(clip, self.recipe, seed))
        write_shard(shard_path(self.workspace.root, shard), pairs, signature_of(clean, masks))

    @cached_property
    def _conditioner(self) -> Conditioner:
        bases = {stage: self.recipe.model_of(stage).base for stage in STAGES}
        folders = {stage: fetch(base, *ENCODER_PARTS[stage]) if base else None for stage, base in bases.items()}
        return Conditioner(self.recipe, folders, torch.device(self.device))
