"""Tracks a video and cuts out a product, unless the cache has them."""

from functools import partial

import torch
from PIL import Image
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.inputs.cache import InputCache, ProductKeys, TrackSummary, VideoKeys
from hoi_core.inputs.candidates import review
from hoi_core.layout.product import TALLEST, Product
from hoi_core.listing import remembered_digest
from hoi_core.media.masks import masks_digest, read_masks
from hoi_core.media.photo import read_photo
from hoi_core.media.video import Video
from hoi_core.recipe import Tracking
from hoi_core.store import content_digest, fingerprint, locate, require_file
from hoi_core.tables.rows import ProductRow, VideoRow
from hoi_core.tracking.cutout import cut_out, given_outline
from hoi_core.tracking.target import Target
from hoi_core.tracking.track import Notes, Track, track_path
from hoi_core.tracking.tracker import Tracker


class InputPreparer:
    """Models load on first use, so naming inputs and looking them up loads none."""

    def __init__(self, settings: Tracking, cache: UPath, device: str = "cpu") -> None:
        self.cache, self.prepared = cache, InputCache(cache)
        self._tracker = Tracker(settings, cache, torch.device(device))

    def keys_of_video(self, row: VideoRow, for_draft: bool, limit: int | None = None) -> VideoKeys:
        target, path = Target.of(row), locate(row.video)
        require_file(path, "video")
        content = remembered_digest(path, "video", self.cache)
        index = fingerprint(content, row.start, row.end)
        mask, fingers, keep = (
            url and fingerprint(index, masks_digest(locate(url)))
            for url in (row.mask, row.fingers if for_draft else None, row.keep_mask)
        )
        identity = fingerprint(index, row.box, row.point, row.text, row.at, mask, keep, *[limit] * bool(limit))
        track = self._tracker.key(content, row.start, row.end, target)
        fingers = (fingers or self._tracker.fingers_key(track)) if for_draft else None
        return VideoKeys(
            url=row.video,
            start=row.start,
            end=row.end,
            content=content,
            identity=identity,
            index=index,
            track=track,
            fingers=fingers,
            keep=keep,
            limit=limit,
        )

    def keys_of_product(self, row: ProductRow) -> ProductKeys:
        require_file(locate(row.image), "product photo")
        content = content_digest(locate(row.image), "product photo")
        identity = fingerprint(content, row.box, row.mask and content_digest(locate(row.mask), "product mask"))
        sam = self._tracker.settings
        return ProductKeys(content=content, identity=identity, cutout=fingerprint(identity, sam.model, sam.size))

    def has(self, keys: VideoKeys | ProductKeys) -> bool:
        if isinstance(keys, ProductKeys):
            return self.prepared.cutout_path(keys).exists()
        tracks = [track_path(self.cache, key) for key in (keys.track, keys.fingers, keys.keep) if key]
        return all(
            path.exists() for path in (self.prepared.index_path(keys), self.prepared.summary_path(keys), *tracks)
        )

    def open_video(self, row: VideoRow, keys: VideoKeys) -> Video:
        """Refuses what can be refused without tracking."""
        is_known = self.prepared.index_path(keys).exists()
        video = Video(locate(row.video), row.start, row.end, index=self.prepared.index(keys) if is_known else None)
        if not is_known:
            self._check_unchanged(row, keys)
            self.prepared.save_index(keys, video.index)
        Target.of(row).check(video)
        for url, key in ((row.fingers, keys.fingers), (row.keep_mask, keys.keep)):
            if url and key and not track_path(self.cache, key).exists():
                Track(key, read_masks(locate(url), video), Notes(fps=video.timeline.fps)).save(self.cache)
        return video

    def prepare_video(self, row: VideoRow, keys: VideoKeys, candidates: UPath) -> None:
        """`candidates` is where the picture goes if the detector is in doubt."""
        if self.has(keys) and not Target.of(row).needs_detector:  # a detector's choice is announced each time
            return
        video = self.open_video(row, keys)
        track = self._tracker.track(video, Target.of(row), partial(review, video, row.text, candidates))
        if not self.prepared.summary_path(keys).exists():
            if not track.boxes.appearances:
                raise InputError(f"SAM could not outline the object that the detector found in {row.video}: give --box")
            self._check_unchanged(row, keys)
            self.prepared.save_summary(keys, TrackSummary.of(track))
        if keys.fingers and not row.fingers:
            self._tracker.fingers(video, track)

    def prepare_product(self, row: ProductRow, keys: ProductKeys) -> None:
        if self.has(keys):
            return
        photo = read_photo(locate(row.image))
        product = given_outline(photo, row) or cut_out(photo, self._tracker.sam, row.box)
        product.image.thumbnail((TALLEST, TALLEST), Image.Resampling.LANCZOS)
        self._check_unchanged(row, keys)
        self.prepared.save_product(keys, Product(product.image))

    def _check_unchanged(self, row: VideoRow | ProductRow, keys: VideoKeys | ProductKeys) -> None:
        """Hours may pass after naming, and what is stored under a wrong name would be wrong for ever."""
        limit = keys.limit if isinstance(keys, VideoKeys) else None
        now = self.keys_of_video(row, False, limit) if isinstance(row, VideoRow) else self.keys_of_product(row)
        if now.identity != keys.identity:
            raise InputError(f"{row.video if isinstance(row, VideoRow) else row.image} changed while it was read")
