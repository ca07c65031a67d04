"""The two kinds of task in a render plan, how frames are divided into them, and a window task's stored crops."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.layout.geometry import BoxTrack
from hoi_core.layout.hole import Holes
from hoi_core.layout.view import View, chain_windows, plan_views
from hoi_core.recipe import Stage, Views
from hoi_core.store import atomic_write, fingerprint


@dataclass(frozen=True)
class WindowTask:
    """GPU work: denoise one window, or one key frame, and store its crops."""

    suffixes = ("parquet",)  # of its files
    stage: Stage
    frames: range  # what the DiT sees
    view: View
    knows_first_frame: bool  # that frame is finished already, and the window continues from it
    needs: tuple[str, ...] = ()  # the names of the tasks that must be stored first

    @property
    def outputs(self) -> range:
        return self.frames[1:] if self.knows_first_frame else self.frames

    @property
    def name(self) -> str:
        view = fingerprint(self.view.x, self.view.y, self.view.width, self.view.height, self.view.size)[:8]
        return f"window-{self.outputs.start:08}-{self.outputs.stop:08}-{view}"


@dataclass(frozen=True)
class ChunkTask:
    """CPU work: compose the finished frames of a stretch, check them and encode them."""

    suffixes = ("clip", "json")
    frames: range
    needs: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"chunk-{self.frames.start:08}-{self.frames.stop:08}"


Task: TypeAlias = WindowTask | ChunkTask


def segments_of(boxes: BoxTrack) -> list[range]:
    """Each appearance of the object, and each gap between two. No task of one needs a task of another."""
    edges = {0, len(boxes.smoothed), *(edge for frames in boxes.appearances for edge in (frames.start, frames.stop))}
    return [range(start, stop) for start, stop in pairwise(sorted(edges))]


def chunks_of(segment: range, longest: int) -> list[range]:
    count = math.ceil(len(segment) / longest)
    edges = [segment.start + len(segment) * number // count for number in range(count + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def windows_of(appearance: range, holes: Holes, settings: Views, with_keyframe: bool = True) -> list[WindowTask]:
    """A key frame, and then windows that each begin with the last frame of the one before."""
    windows = chain_windows(appearance, settings.window)
    views = plan_views(holes.bounds, windows, holes.shape, settings)
    tasks = [WindowTask("keyframe", appearance[:1], views[0], knows_first_frame=False)] if with_keyframe else []
    for window, view in zip(windows, views, strict=True):
        tasks.append(WindowTask("video", window, view, knows_first_frame=bool(tasks)))
    return [task for task in tasks if task.outputs]


def write_crops(path: UPath, crops: Frame, seconds: float) -> None:
    pngs = pa.array([cv2.imencode(".png", crop)[1].tobytes() for crop in crops], pa.large_binary())
    table = pa.table({"png": pngs}, metadata={"seconds": str(seconds)})
    with atomic_write(path) as partial:
        pq.write_table(table, partial, compression="none", use_dictionary=False, write_statistics=False)


def seconds_spent_on(path: UPath) -> float:
    with path.open("rb") as reader:
        return float(pq.read_schema(reader).metadata[b"seconds"])


class RenderedCrops:
    """A stored window's crops, decoded one at a time."""

    def __init__(self, path: UPath) -> None:
        with path.open("rb") as reader:
            table = pq.ParquetFile(reader).read(use_threads=False)
        self._pngs = table["png"].to_pylist()

    def __getitem__(self, index: int) -> Frame:
        crop: Frame = cv2.imdecode(np.frombuffer(self._pngs[index], np.uint8), cv2.IMREAD_COLOR)
        return crop
