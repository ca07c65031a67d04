"""The stages of `hoi prepare`: cut a recording into parts, and encode training pairs. `tracks.py` lies between."""

import math
from abc import ABC, abstractmethod
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch

from hoi_core.dataset.encoding import Encoding, stage_encoding
from hoi_core.dataset.pairs import TrainingClip, draw_pairs, encode_pair
from hoi_core.dataset.shards import describe_shard, shard_path, thumbnail_path, write_shard
from hoi_core.errors import reading_input
from hoi_core.input_warnings import recording_warnings, stored_warnings
from hoi_core.layout.hole import Keep
from hoi_core.layout.product import Product
from hoi_core.listing import cached_digest
from hoi_core.media.mp4 import CleanClip, write_clean_clip
from hoi_core.media.shots import find_cuts, shots_of, split_frames
from hoi_core.media.video import Video
from hoi_core.models.conditioning import Conditioner
from hoi_core.models.families import family_of
from hoi_core.preparation.filters import usable_runs
from hoi_core.preparation.items import Item, Part, Problem, Scan, Workspace
from hoi_core.preparation.selection import signature_of
from hoi_core.recipe import STAGES, Stage
from hoi_core.reports.pictures import write_thumbnail
from hoi_core.store import exists, fingerprint, locate, read_json, seed_from, write_json
from hoi_core.tracking.boxes import fit_boxes
from hoi_core.tracking.cutout import cut_reference, least_occluded_frame
from hoi_core.tracking.motion import texture_motion
from hoi_core.tracking.target import Target
from hoi_core.tracking.track import Track

SCAN_VERSION = 1


class ClipStage(ABC):
    """Fills in its own fields of an item, skipping what is stored already."""

    def __init__(self, workspace: Workspace, device: str = "cpu") -> None:
        self.workspace, self.recipe, self.device = workspace, workspace.recipe, device

    @abstractmethod
    def work(self, item: Item) -> None: ...

    def hand_on(self, item: Item) -> list[Item]:
        return item.apart()

    def __call__(self, item: Item) -> list[Item]:
        if item.open_parts or not item.parts:
            self.work(item)
        return self.hand_on(item)


class CutStage(ClipStage):
    """Finds a clip's shots and stores them in parts, as clean clips. It needs only a CPU."""

    def work(self, item: Item) -> None:
        row, path, video = item.row, locate(item.row.video), None
        Target.of(item.row)  # refuses a row that says two things
        with reading_input():
            item.source = cached_digest(path, "video", self.workspace.cache)
        key = fingerprint(item.source, row.start, row.end)
        scan_path = self.workspace.cache / "scans" / f"{key}.json"
        if exists(scan_path):
            scan = Scan(**read_json(scan_path, "scan", SCAN_VERSION))
        else:
            with recording_warnings(self.workspace.cache, key):
                video = Video(path, row.start, row.end)
            size = {"width": video.width, "height": video.height}
            scan = Scan(frames=len(video), fps=video.timeline.fps, cuts=find_cuts(video), **size)
            write_json(scan_path, {"version": SCAN_VERSION, **scan.model_dump()})

        parts = [part for shot in shots_of(scan.frames, scan.cuts) for part in self._parts(shot, scan.fps, key)]
        paths = {part.frames: self.workspace.clean_path(part.clean) for part in parts if not part.problem}
        if missing := [frames for frames, clean in paths.items() if not exists(clean)]:
            for span, frames in split_frames((video or Video(path, row.start, row.end)).frames(), missing):
                write_clean_clip(frames, len(span), scan.fps, paths[span])
        item.scan, item.parts, item.warnings = scan, parts, stored_warnings(self.workspace.cache, key)

    def hand_on(self, item: Item) -> list[Item]:
        return [item] if item.is_prompted else item.apart()

    def _parts(self, shot: range, fps: float, key: str) -> list[Part]:
        window = self.recipe.window_span(fps)
        if len(shot) < window:
            problem = Problem(
                kind="too short", reason=f"a shot of {len(shot)} frames is less than a window of {window}"
            )
            return [Part(first=shot.start, stop=shot.stop, problem=problem)]
        count = min(math.ceil(len(shot) / (self.recipe.clips.longest * fps)), len(shot) // window)
        edges = np.linspace(shot.start, shot.stop, count + 1).round().astype(int).tolist()
        return [Part(first=first, stop=stop, clean=fingerprint(key, first, stop)) for first, stop in pairwise(edges)]


class LatentStage(ClipStage):
    """Lays out a part's training pairs, and encodes those DiTs' latents that are not stored yet."""

    def __init__(self, workspace: Workspace, device: str = "cpu") -> None:
        super().__init__(workspace, device)
        self._conditioners: dict[tuple[Stage, ...], Conditioner] = {}

    def work(self, item: Item) -> None:
        (part,) = item.parts
        track = Track.load(self.workspace.cache, part.track, part.frames if item.is_prompted else None)
        hands = None
        if part.hands:
            hands = Track.load(
                self.workspace.cache, part.hands, part.frames if item.is_prompted or item.row.fingers else None
            )
        runs = usable_runs(track.masks, self.recipe, track.notes.fps, is_given=bool(item.row.mask))
        content = (
            part.track,
            part.clean,
            [(run.start, run.stop) for run in runs],
            self.recipe.seed,
            *filter(None, [part.hands]),
        )
        shards = {stage: self._stored_shard(stage, content) for stage in self.recipe.stages}
        if missing := tuple(stage for stage in shards if not shards[stage]):
            encoding, clean = self.workspace.encoding, CleanClip(self.workspace.stored_clean(part.clean))
            key = fingerprint(content, encoding if missing == STAGES else self._encoding_of(missing[0]))
            self._write(key, missing, clean, track, hands, runs, seed_from(content))
            shards, item.was_encoded = shards | dict.fromkeys(missing, key), True
        part.shard = shards["video"]
        part.keyframe_shard = shards.get("keyframe") if shards.get("keyframe") != part.shard else None
        part.buckets, part.signature = describe_shard(shard_path(self.workspace.root, part.shard))

    def _stored_shard(self, stage: Stage, content: object) -> str:
        """The key of a shard that has these latents of `stage`, alone or beside the other stage's; else empty."""
        encodings = (self.workspace.encoding, self._encoding_of(stage), *self.workspace.reusable.get(stage, ()))
        keys = (fingerprint(content, encoding) for encoding in encodings)
        return next((key for key in keys if exists(shard_path(self.workspace.root, key))), "")

    def _encoding_of(self, stage: Stage) -> Encoding:
        return stage_encoding(stage, self.recipe, self.workspace.encoding)

    def _write(
        self,
        shard: str,
        stages: tuple[Stage, ...],
        clean: CleanClip,
        track: Track,
        hands: Track | None,
        runs: list[range],
        seed: int,
    ) -> None:
        masks, usable = track.masks, np.zeros(len(track.masks), bool)
        usable[np.concatenate(runs)] = True
        motion = texture_motion(clean.read(range(len(masks))), masks) if self.recipe.placement.rigid else None
        used = (mask & use for mask, use in zip(masks, usable, strict=True))
        boxes = fit_boxes(used, track.notes.fps, [run.start for run in runs], motion)

        @lru_cache(maxsize=4)
        def reference(index: int) -> Product:
            return cut_reference(clean[index], masks[index], boxes.smoothed[index])

        faces = track.faces_with(hands)
        keep = Keep(faces if self.recipe.hole.keep_faces else faces[:, :0], None, hands.masks if hands else None, masks)
        clip = TrainingClip(
            masks[0].shape,
            boxes,
            keep,
            clean.read,
            lambda window: reference(least_occluded_frame(boxes, window)),
            track.notes.fps,
        )
        shown = next(draw_pairs(clip, self.recipe, seed))
        index = shown.frames[len(shown.frames) // 2]
        picture = thumbnail_path(self.workspace.root, shard)
        write_thumbnail(picture, clean[index], masks[index], boxes.smoothed[index], shown.layout, shown.view, index)
        pairs = (encode_pair(clip, draw, self._conditioner(stages)) for draw in draw_pairs(clip, self.recipe, seed))
        write_shard(shard_path(self.workspace.root, shard), pairs, stages, signature_of(clean, masks))

    def _conditioner(self, stages: tuple[Stage, ...]) -> Conditioner:
        if stages not in self._conditioners:
            folders = {stage: family_of(self.recipe, stage).fetch_encoders() for stage in stages}
            self._conditioners[stages] = Conditioner(self.recipe, folders, torch.device(self.device))
        return self._conditioners[stages]
