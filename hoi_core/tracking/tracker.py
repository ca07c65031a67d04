"""Tracks, cached by the video's content and everything else that they depend on."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import torch
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.media.masks import Masks, read_masks
from hoi_core.media.video import Video
from hoi_core.recipe import Tracking
from hoi_core.store import content_digest, fingerprint
from hoi_core.tracking.both_ways import follow_both_ways
from hoi_core.tracking.boxes import BoxTrack, fit_boxes
from hoi_core.tracking.fingers import track_fingers
from hoi_core.tracking.sam import Sam
from hoi_core.tracking.target import Target


@dataclass(frozen=True)
class Track:
    key: str
    masks: Masks
    boxes: BoxTrack


class Tracker:
    def __init__(self, settings: Tracking, cache: UPath, device: torch.device) -> None:
        self.sam, self.cache = Sam(settings, device), cache

    def key(self, video_digest: str, start: float, end: float | None, target: Target) -> str:
        """Names a track without decoding anything."""
        if target.mask:
            how = [content_digest(target.mask, "mask")]
        else:
            how = [fingerprint(target.box, target.point, target.at, self.sam.name, self.sam.size)]
        return fingerprint(video_digest, float(start), end, *how)

    def path(self, key: str) -> UPath:
        return self.cache / "tracks" / f"{key}.parquet"

    def track(self, video: Video, target: Target) -> Track:
        key = self.key(content_digest(video.path), video.start, video.end, target)
        masks = self.masks(video, target, key)
        return Track(key, masks, fit_boxes(masks, video.timeline.fps))

    def masks(self, video: Video, target: Target, key: str) -> Masks:
        target.check(video)
        return self._cached(key, lambda: self._find(video, target))

    def fingers(self, video: Video, track: Track) -> Masks:
        key = fingerprint(track.key, "fingers", self.sam.name, self.sam.size)
        return self._cached(key, lambda: track_fingers(self.sam, video, track.masks, track.boxes))

    def _find(self, video: Video, target: Target) -> Masks:
        if target.mask:
            masks = read_masks(target.mask, video)
            if not any(mask.any() for mask in masks):
                raise InputError(f"mask {target.mask} is empty on every frame")
            return masks
        anchor = 0 if target.at is None else video.frame_at(target.at)
        frame = next(islice(video.frames(), anchor, None))
        start = self.sam.segment(frame, target.box) if target.box else self.sam.segment_at(frame, *target.point or ())
        if not start.any():
            raise InputError(f"SAM found no object at that {'box' if target.box else 'point'} in {video.path}")
        return follow_both_ways(self.sam, video, anchor, start, "tracking the object")

    def _cached(self, key: str, find: Callable[[], Masks]) -> Masks:
        if self.path(key).exists():
            return Masks.load(self.path(key))
        masks = find()
        masks.save(self.path(key))
        return masks
