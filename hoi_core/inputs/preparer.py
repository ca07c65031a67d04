"""Tracks a video and cuts out a product, unless the cache has them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from PIL import Image
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.input_warnings import recording_warnings
from hoi_core.inputs.cache import InputCache, ProductKeys, TrackSummary, VideoKeys
from hoi_core.inputs.candidates import review
from hoi_core.layout.product import TALLEST, Product
from hoi_core.listing import cached_digest
from hoi_core.media.masks import MaskKind, masks_digest, read_masks
from hoi_core.media.photo import read_photo
from hoi_core.media.sound import Sound
from hoi_core.media.video import Video
from hoi_core.recipe import Tracking
from hoi_core.store import content_digest, exists, fingerprint, locate, remove_file, require_file
from hoi_core.tables.rows import ProductRow, VideoRow
from hoi_core.tracking.cutout import cut_out, given_outline
from hoi_core.tracking.target import Target
from hoi_core.tracking.track import Track, TrackMeta, track_path
from hoi_core.tracking.tracker import Tracker

log = logging.getLogger(__name__)


class InputPreparer:
    """Fills the cache. Models load on first use, so computing keys and looking them up loads none."""

    def __init__(self, settings: Tracking, cache: UPath, device: str = "cpu") -> None:
        self.cache = InputCache(cache)
        self._tracker = Tracker(settings, cache, torch.device(device))

    def keys_of_video(self, row: VideoRow, with_hands: bool, limit: int | None = None) -> VideoKeys:
        target, path = Target.of(row), locate(row.video)
        require_file(path, "video")
        content = cached_digest(path, "video", self.cache.root)
        index = fingerprint(content, row.start, row.end)
        mask, fingers, keep = (
            url and fingerprint(index, masks_digest(locate(url)))
            for url in (row.mask, row.fingers if with_hands else None, row.keep_mask)
        )
        identity = fingerprint(index, row.box, row.point, row.text, row.at, mask, keep, *([limit] if limit else []))
        if row.corrections:
            identity = fingerprint(identity, target.corrections_digest)
        track = self._tracker.key(content, row.start, row.end, target)
        fingers = (fingers or self._tracker.hands_key(track)) if with_hands else None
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
            return exists(self.cache.cutout_path(keys))
        tracks = [track_path(self.cache.root, key) for key in (keys.track, keys.fingers, keys.keep) if key]
        return all(exists(path) for path in (self.cache.index_path(keys), self.cache.summary_path(keys), *tracks))

    def repeat_warnings(self, *inputs: VideoKeys | ProductKeys) -> None:
        """Logs what an earlier run noticed about these inputs, since they will not be read again."""
        for keys in inputs:
            for line in self.cache.warnings(keys):
                log.warning("%s", line)

    def open_video(self, row: VideoRow, keys: VideoKeys) -> Video:
        """Opens and indexes the video, stores the row's own masks, and refuses what can be refused without tracking."""
        is_known = exists(self.cache.index_path(keys))
        with recording_warnings(self.cache.root, keys.index):
            video = Video(locate(row.video), row.start, row.end, index=self.cache.index(keys) if is_known else None)
            if not is_known:
                Sound.of(video)  # for its warning
                self._check_unchanged(row, keys)
                self.cache.save_index(keys, video.index)
        Target.of(row).check(video)
        self._store_masks(row, keys, video, row.fingers, keys.fingers, "hands")
        self._store_masks(row, keys, video, row.keep_mask, keys.keep, "regions")
        return video

    def prepare_video(self, row: VideoRow, keys: VideoKeys, candidates: UPath) -> None:
        """Tracks the video. If the detector is in doubt, it draws the `candidates` there and raises."""
        if self.has(keys) and not Target.of(row).needs_detector:  # a detector's choice is announced each time
            return
        video = self.open_video(row, keys)
        target, reviewed = Target.of(row), partial(review, video, row.text, candidates)
        if row.corrections and not row.mask:  # stored too, so that the next correction starts from it
            uncorrected = replace(target, corrections=())
            with self._tracking(row, keys, self._tracker.key(keys.content, row.start, row.end, uncorrected)) as is_new:
                if is_new:
                    self._tracker.track(video, uncorrected, reviewed)
        with self._tracking(row, keys, keys.track) as is_new:
            if is_new:  # a deleted track may have been of another object
                remove_file(self.cache.summary_path(keys))
            track = self._tracker.track(video, target, reviewed)
        if track.key != keys.track:
            raise InputError(f"{' or '.join(row.files)} changed while it was read")
        if not exists(self.cache.summary_path(keys)) and not track.boxes.appearances:
            raise InputError(f"SAM could not outline the object that the detector found in {row.video}: give --box")
        if keys.fingers and not row.fingers:
            with self._tracking(row, keys, keys.fingers) as is_new:
                if is_new:
                    remove_file(self.cache.summary_path(keys))
                    self._tracker.follow_hands(video, track)
        if not exists(self.cache.summary_path(keys)):
            hands = Track.load(self.cache.root, keys.fingers) if keys.fingers else None
            summary = TrackSummary.with_hands(track, hands, video) if hands else TrackSummary.of(track)
            self._check_unchanged(row, keys)
            self.cache.save_summary(keys, summary)

    def prepare_product(self, row: ProductRow, keys: ProductKeys) -> None:
        if self.has(keys):
            return
        with recording_warnings(self.cache.root, keys.cutout):
            photo = read_photo(locate(row.image))
            product = given_outline(photo, row) or cut_out(photo, self._tracker.sam, row.box)
        product.image.thumbnail((TALLEST, TALLEST), Image.Resampling.LANCZOS)
        self._check_unchanged(row, keys)
        self.cache.save_product(keys, Product(product.image, product.doubt))

    def _store_masks(
        self, row: VideoRow, keys: VideoKeys, video: Video, url: str | None, key: str | None, kind: MaskKind
    ) -> None:
        if url and key:
            with self._tracking(row, keys, key) as is_new:
                if is_new:
                    masks = read_masks(locate(url), video, kind)
                    Track(key, masks, TrackMeta(fps=video.timeline.fps)).save(self.cache.root)

    @contextmanager
    def _tracking(self, row: VideoRow, keys: VideoKeys, key: str) -> Iterator[bool]:
        """Yields whether the block has yet to store the track `key`. If a file changes meanwhile, it is taken back."""
        is_new = not exists(path := track_path(self.cache.root, key))
        with recording_warnings(self.cache.root, key):
            yield is_new
        if is_new:
            try:
                self._check_unchanged(row, keys)
            except InputError:
                remove_file(path)
                raise

    def _check_unchanged(self, row: VideoRow | ProductRow, keys: VideoKeys | ProductKeys) -> None:
        """Refuses a file that changed since its keys were computed: under those, it would be wrong for ever."""
        if isinstance(row, VideoRow) and isinstance(keys, VideoKeys):
            is_same = self.keys_of_video(row, bool(keys.fingers), keys.limit) == keys
        else:
            is_same = isinstance(row, ProductRow) and self.keys_of_product(row) == keys
        if not is_same:
            raise InputError(f"{' or '.join(row.files)} changed while it was read")
