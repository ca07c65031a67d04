"""Scores one video of one case, against its source, its track and the right answer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, repeat
from typing import Any

import cv2
import numpy as np
from upath import UPath

from hoi_core.arrays import Array, Frame, Mask, MaskSequence
from hoi_core.errors import InputError
from hoi_core.evaluation.cases import PROTOCOL_FRAMES, Case
from hoi_core.inputs.cache import InputCache, ProductKeys, VideoKeys
from hoi_core.layout.adjustment import Adjustment
from hoi_core.layout.hole import Keep
from hoi_core.layout.placement import Layout, plan_swap
from hoi_core.layout.view import View
from hoi_core.media.masks import read_masks
from hoi_core.media.video import Video
from hoi_core.metrics.checks import Checker
from hoi_core.metrics.extractors import FeatureExtractors
from hoi_core.metrics.quality import (
    RunningMean,
    Smoothness,
    decibels,
    interpolate_by_flow,
    squared_error,
    ssim_map,
    subject_consistency,
)
from hoi_core.recipe import Hole, Placement, Recipe
from hoi_core.store import atomic_write, locate

MOST_STRETCH = 1.1  # 1280x720 comes back from Wan as 832x480
VERSION = 1  # part of each card's name, so that a changed metric is measured anew
CLOSE_LOOKS = 5
# Every method is measured in this one wide hole, whatever its own, so that all are measured on the same pixels.
SCORED_HOLE = Hole(kind="union", keep_faces=False)
SCORED_PLACEMENT = Placement(rigid=False, grip=False, avoid_mouth=False)


class EvalSample:
    """One case's source, track and truth."""

    def __init__(self, case: Case, video: VideoKeys, product: ProductKeys, recipe: Recipe, cache: UPath) -> None:
        prepared, self.case, self._recipe = InputCache(cache), case, recipe
        self._track, self._product = prepared.summary(video), prepared.product(product)
        self.boxes, self.adjustment = self._track.outline, Adjustment.of(case.pair.video, case.pair.product)
        if not self.boxes.appearances:
            raise InputError(f"the object is on none of the first {len(self.boxes.smoothed)} frames of {video.url}")
        self.source, self.old_masks = prepared.video(video), prepared.masks(video.track)
        self.layout = self.layout_with(SCORED_PLACEMENT)

    def layout_with(self, placement: Placement) -> Layout:
        track, recipe = self._track, self._recipe.model_copy(update={"hole": SCORED_HOLE, "placement": placement})
        return plan_swap(track.boxes(placement), self._product, track.shape, recipe, self.adjustment, Keep(track.faces))

    def __len__(self) -> int:
        return len(self.source)

    @cached_property
    def truth(self) -> Video | None:
        if self.case.task == "self":
            return self.source
        given = self.case.truth
        return self.open(given.truth, "truth") if given and given.truth else None

    @cached_property
    def true_masks(self) -> dict[str, MaskSequence]:
        """The true masks of the `product` and of the `hand`, where they are known."""
        if self.case.task == "self":
            return {"product": self.old_masks}
        given = self.case.truth
        urls = {"product": given.truth_mask, "hand": given.truth_hand} if given else {}
        if not self.truth or not any(urls.values()):
            return {}
        if (self.truth.width, self.truth.height) != (self.source.width, self.source.height):
            raise InputError(f"truth {self.truth.path} has masks, so it must have the source's size")
        whole = Video(self.truth.path, what="truth")
        return {name: read_masks(locate(url), whole) for name, url in urls.items() if url}

    def open(self, url: str, what: str) -> Video:
        """Opens a video of this case. It begins with the source's first frame, and may be longer or scaled."""
        video = Video(locate(url), what=what, limit=len(self))
        if len(video) < len(self):
            raise InputError(f"{what} {url} has {len(video)} frames, and {len(self)} are scored: see --frames")
        stretch = video.width / video.height * self.source.height / self.source.width
        if not 1 / MOST_STRETCH < stretch < MOST_STRETCH:
            sizes = (f"{each.width}x{each.height}" for each in (video, self.source))
            raise InputError("{} {} is {}, which is not the shape of its source, {}".format(what, url, *sizes))
        return video

    def frames(self, video: Video) -> Iterator[Frame]:
        size = (self.source.width, self.source.height)
        if (video.width, video.height) == (size[0] + size[0] % 2, size[1] + size[1] % 2):  # at most padded for 4:2:0
            return (np.ascontiguousarray(frame[: size[1], : size[0]]) for frame in video.frames())
        method = cv2.INTER_AREA if video.width > size[0] else cv2.INTER_CUBIC
        return (cv2.resize(frame, size, interpolation=method) for frame in video.frames())

    def hole(self, index: int) -> tuple[View, Mask]:
        """The rectangle around the hole, with room for SSIM's window, and the hole within it."""
        view = self.layout.holes.around(index, room=5)
        return view, self.layout.holes.weights(index, view) > 0.5


@dataclass(frozen=True)
class VideoMetrics:
    """One video's scores and features. They are stored, as a card, so that no video is scored twice."""

    scores: dict[str, float]
    vectors: dict[str, Array]  # DINOv2's `look` and `photo` (D,); each frame's features (F, D), by judge

    def save(self, path: UPath) -> None:
        values: dict[str, Any] = self.scores | self.vectors
        with atomic_write(path) as partial, partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **values)

    @classmethod
    def load(cls, path: UPath) -> "VideoMetrics":
        with path.open("rb") as file:
            stored = dict(np.load(file, allow_pickle=False))
        scores = {name: float(value) for name, value in stored.items() if not value.ndim}
        return cls(scores, {name: value for name, value in stored.items() if value.ndim})


def features_of(frames: Iterable[Frame], extractors: FeatureExtractors, names: tuple[str, ...]) -> dict[str, Array]:
    """Each extractor's features (F, D) of the whole frames of the paper's protocol."""
    judges = {name: judge for name in names if (judge := getattr(extractors, name))}
    rows = [[judge(frame) for judge in judges.values()] for frame in islice(frames, PROTOCOL_FRAMES if judges else 0)]
    return {name: np.stack(column) for name, column in zip(judges, zip(*rows, strict=True), strict=True)}


def score_video(
    sample: EvalSample, frames: Callable[[], Iterable[Frame]], extractors: FeatureExtractors, placement: Placement
) -> VideoMetrics:
    """Computes every metric: the paper's on the first 81 frames, and ours on all. `placement` is the method's."""
    checker, ssim = (
        Checker(sample.layout_with(placement), sample.boxes.cover, sample.old_masks, extractors.dinov2),
        RunningMean(),
    )
    errors: dict[str, RunningMean] = defaultdict(RunningMean)
    smoothness = {"smoothness_dis": Smoothness(interpolate_by_flow)}
    smoothness |= {"motion_smoothness": Smoothness(extractors.amt)} if extractors.amt else {}
    shown = np.flatnonzero(sample.boxes.present)
    looks = set(shown[np.linspace(0, len(shown) - 1, CLOSE_LOOKS).astype(int)].tolist())
    truths: Iterable[Frame | None] = sample.frames(sample.truth) if sample.truth else repeat(None, len(sample))

    for index, (source, result, truth) in enumerate(zip(sample.source.frames(), frames(), truths, strict=True)):
        if index < PROTOCOL_FRAMES:
            for meter in smoothness.values():
                meter.update(result)
            if truth is not None:
                errors["psnr"].add(squared_error(result, truth))
        if index in looks:
            checker.embed(index, result)
        if sample.boxes.present[index]:
            checker.update(index, source, result)
            if truth is not None:
                _compare_in_the_hole(sample, index, result, truth, errors, ssim)

    vectors, checks = features_of(frames(), extractors, ("dinov2", "dino", "inception")), checker.scores
    scores = {name: None if pool.mean is None else decibels(pool.mean) for name, pool in errors.items()}
    scores |= {name: meter.score for name, meter in smoothness.items()}
    for name, judge in (("subject_consistency", "dino"), ("consistency_dinov2", "dinov2")):
        scores[name] = subject_consistency(vectors[judge]) if judge in vectors else None
    scores |= {"hole_ssim": ssim.mean, "product_score": checks.product, "drift": checker.drift}
    scores |= checks.model_dump(include={"fidelity", "leftover", "flicker", "frozen"})
    if checker.look is not None:
        vectors |= {"look": checker.look, "photo": checker.photo}
    return VideoMetrics({name: value for name, value in scores.items() if value is not None}, vectors)


def _compare_in_the_hole(
    sample: EvalSample, index: int, result: Frame, truth: Frame, errors: dict[str, RunningMean], ssim: RunningMean
) -> None:
    view, hole = sample.hole(index)
    result, truth = result[view.slices], truth[view.slices]
    parts = {name: hole & masks[index][view.slices] for name, masks in sample.true_masks.items()}
    if len(parts) == 2:
        parts["background"] = hole & ~parts["product"] & ~parts["hand"]
    error = squared_error(result, truth)
    for name, where in (parts | {"hole": hole}).items():
        errors[f"{name}_psnr"].add(error[where])
    ssim.add(ssim_map(result, truth)[hole])
