"""The first stage, on CPUs: find a clip's shots and store them in parts, as clean clips."""

import math
from itertools import pairwise

import numpy as np

from hoi_core.errors import reading_input
from hoi_core.listing import remembered_digest
from hoi_core.media.clean_clips import write_clean_clip
from hoi_core.media.shots import find_cuts, shots_of, split_frames
from hoi_core.media.video import Video
from hoi_core.preparation.items import Item, Part, Problem, Scan
from hoi_core.preparation.stage import ClipStage
from hoi_core.store import fingerprint, locate, read_json, write_json
from hoi_core.tracking.target import Target

SCAN_VERSION = 1


class CutStage(ClipStage):
    def work(self, item: Item) -> None:
        row, path, video = item.row, locate(item.row.video), None
        Target.of(item.row)  # refuses a row that says two things
        with reading_input():
            item.source = remembered_digest(path, "video", self.workspace.cache)
        key = fingerprint(item.source, row.start, row.end)
        scan_path = self.workspace.cache / "scans" / f"{key}.json"
        if scan_path.exists():
            scan = Scan(**read_json(scan_path, "scan", SCAN_VERSION))
        else:
            video = Video(path, row.start, row.end)
            size = {"width": video.width, "height": video.height}
            scan = Scan(frames=len(video), fps=video.timeline.fps, cuts=find_cuts(video), **size)
            write_json(scan_path, {"version": SCAN_VERSION, **scan.model_dump()})

        parts = [part for shot in shots_of(scan.frames, scan.cuts) for part in self._parts(shot, scan.fps, key)]
        paths = {part.frames: self.workspace.clean_path(part.clean) for part in parts if not part.problem}
        if missing := [frames for frames, clean in paths.items() if not clean.exists()]:
            for span, frames in split_frames((video or Video(path, row.start, row.end)).frames(), missing):
                write_clean_clip(frames, len(span), scan.fps, paths[span])
        item.scan, item.parts = scan, parts

    def hand_on(self, item: Item) -> list[Item]:
        return [item] if item.is_prompted else item.apart()

    def _parts(self, shot: range, fps: float, key: str) -> list[Part]:
        window = self.recipe.views.window
        if len(shot) < window:
            problem = Problem(
                kind="too short", reason=f"a shot of {len(shot)} frames is less than a window of {window}"
            )
            return [Part(first=shot.start, stop=shot.stop, problem=problem)]
        count = min(math.ceil(len(shot) / (self.recipe.clips.longest * fps)), len(shot) // window)
        edges = np.linspace(shot.start, shot.stop, count + 1).round().astype(int).tolist()
        return [Part(first=first, stop=stop, clean=fingerprint(key, first, stop)) for first, stop in pairwise(edges)]
