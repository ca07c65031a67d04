"""Tracks the held object, and caches the result by the video's content and every setting that affects it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from upath import UPath

from hoi_core.arrays import Frame, Mask
from hoi_core.errors import InputError
from hoi_core.listing import cached_digest
from hoi_core.media.masks import Masks, masks_digest
from hoi_core.media.shots import find_cuts, shots_of
from hoi_core.media.video import Video
from hoi_core.recipe import Tracking
from hoi_core.store import exists, fingerprint
from hoi_core.tracking.corrections import apply_corrections
from hoi_core.tracking.faces import find_frontal_faces
from hoi_core.tracking.finder import Finder
from hoi_core.tracking.given import read_object_masks
from hoi_core.tracking.hands import track_hands
from hoi_core.tracking.people import find_people
from hoi_core.tracking.propagate import TrackPrompt, follow_both_ways
from hoi_core.tracking.reid import drop_id_switches
from hoi_core.tracking.sam import Sam
from hoi_core.tracking.target import Finding, Target
from hoi_core.tracking.track import Track, TrackMeta, track_path

log = logging.getLogger(__name__)
Review = Callable[[list[Finding]], None]


class Tracker:
    def __init__(self, settings: Tracking, cache: UPath, device: torch.device) -> None:
        self.settings, self.cache, self.sam = settings, cache, Sam(settings, device)
        self.finder = Finder(settings, self.sam, device)

    def key(self, video_digest: str, start: float, end: float | None, target: Target) -> str:
        """A track's cache key, found without decoding. The device is left out, so GPUs reuse what a draft showed."""
        settings = self.settings
        if target.corrections:
            uncorrected = self.key(video_digest, start, end, replace(target, corrections=()))
            return f"{uncorrected}-{fingerprint(target.corrections_digest, settings.model, settings.size)}"
        if target.mask:
            return fingerprint(video_digest, float(start), end, masks_digest(target.mask))
        how: list[object] = [target.box, target.point, target.at, settings.model, settings.size]
        if target.needs_detector:
            how += [settings.detector, settings.looks, target.text and (target.text, settings.text_detector)]
        return fingerprint(video_digest, float(start), end, how)

    def track(self, video: Video, target: Target, review: Review = lambda findings: None) -> Track:
        """Loads the cached track or makes it. `review` sees a detector's choice first, and may refuse it by raising."""
        key = self.key(cached_digest(video.path, "video", self.cache), video.start, video.end, target)
        if not exists(track_path(self.cache, key)):
            return self.follow(video, target, key, find_cuts(video), review)
        track = Track.load(self.cache, key)
        if target.needs_detector:
            review(track.notes.findings)
        return track

    def follow(
        self, video: Video, target: Target, key: str, cuts: Sequence[int], review: Review = lambda findings: None
    ) -> Track:
        """Tracks anew and stores the result, even if the detector found nothing, so that no rerun looks again."""
        target.check(video)
        masks, findings = self._uncorrected(video, target, key.partition("-")[0], cuts, review)
        masks = apply_corrections(self.sam, video, masks, cuts, target.corrections)
        notes = TrackMeta(fps=video.timeline.fps, cuts=tuple(cuts), findings=findings)
        if target.mask:
            notes.faces = find_frontal_faces(video, cuts)
        elif any(mask.any() for mask in masks):
            notes.faces, notes.hands = find_people(self.finder.text_detector, video, cuts, masks)
        track = Track(key, masks, notes)
        track.save(self.cache)
        return track

    def hands_key(self, track_key: str) -> str:
        return fingerprint(track_key, "hands", self.settings.model, self.settings.size, self.settings.text_detector)

    def follow_hands(self, video: Video, track: Track) -> None:
        """Tracks the hands on the object and stores them, with the people that the detector saw."""
        notes = track.notes.model_copy()
        if notes.hands is None:
            notes.faces, notes.hands = find_people(self.finder.text_detector, video, notes.cuts, track.masks)
        masks = track_hands(self.sam, video, track.masks, track.boxes, notes.hands)
        if not any(mask.any() for mask in masks):
            log.warning("in %s no hand was found on the object, so none is drawn in front of the product", video.path)
        Track(self.hands_key(track.key), masks, notes).save(self.cache)

    def _uncorrected(
        self, video: Video, target: Target, key: str, cuts: Sequence[int], review: Review
    ) -> tuple[Masks, list[Finding]]:
        """The masks before any correction, and the detector's findings. A stored track under `key` saves the work."""
        if target.mask:
            return read_object_masks(target.mask, video, cuts), []
        if exists(track_path(self.cache, key)):
            stored = Track.load(self.cache, key)
            if target.needs_detector:
                review(stored.notes.findings)
            return stored.masks, stored.notes.findings
        findings: list[Finding] = []
        if target.needs_detector:
            findings, prompts = self._detect(video, target, cuts)
            review(findings)
        else:
            anchor = 0 if target.at is None else video.frame_at(target.at)
            prompts = [TrackPrompt(range(len(video)), anchor, partial(self._outline, video, target))]
        masks = Masks.of(follow_both_ways(self.sam, video, prompts, "tracking the object", cuts))
        return drop_id_switches(video, masks, cuts, [prompt.anchor for prompt in prompts]), findings

    def _detect(self, video: Video, target: Target, cuts: Sequence[int]) -> tuple[list[Finding], list[TrackPrompt]]:
        """Detects the object of each shot; or, if `at` names a frame, that frame's object for the whole video."""
        spans = shots = shots_of(len(video), cuts)
        only = None if target.at is None else video.frame_at(target.at)
        if only is not None:
            shots, spans = [shot for shot in shots if only in shot], [range(len(video))]
        findings = self.finder.search(video, shots, target.text, only)
        return findings, [
            TrackPrompt(span, held.frame, partial(self.sam.segment, box=held.box))
            for span, finding in zip(spans, findings, strict=True)
            if (held := finding.held)
        ]

    def _outline(self, video: Video, target: Target, frame: Frame) -> Mask:
        mask = self.sam.segment(frame, target.box) if target.box else self.sam.segment_at(frame, *target.point or ())
        if not mask.any():
            raise InputError(f"SAM found no object at that {'box' if target.box else 'point'} in {video.path}")
        return mask
