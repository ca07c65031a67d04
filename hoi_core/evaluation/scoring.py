"""Scores one video of one case."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any

import numpy as np
from upath import UPath

from hoi_core.arrays import Array, Frame
from hoi_core.evaluation.cases import PROTOCOL_FRAMES
from hoi_core.evaluation.sample import EvalSample
from hoi_core.metrics.checks import Checker
from hoi_core.metrics.extractors import FeatureExtractors
from hoi_core.metrics.features import subject_consistency
from hoi_core.metrics.pixels import Pooled, decibels, squared_error, ssim_map
from hoi_core.metrics.smoothness import Smoothness, between_by_flow
from hoi_core.store import atomic_write

VERSION = 1  # part of each card's name, so that a changed metric is measured anew
CLOSE_LOOKS = 5


@dataclass(frozen=True)
class VideoMetrics:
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
    """Of the whole frames of the paper's protocol."""
    judges: dict[str, Callable[[Frame], Array]] = {
        name: judge for name in names if (judge := getattr(extractors, name))
    }
    rows = [[judge(frame) for judge in judges.values()] for frame in islice(frames, PROTOCOL_FRAMES * bool(judges))]
    return {name: np.stack(column) for name, column in zip(judges, zip(*rows, strict=True), strict=True)}


def score_video(
    sample: EvalSample, frames: Callable[[], Iterable[Frame]], extractors: FeatureExtractors
) -> VideoMetrics:
    """The paper's metrics take the first 81 frames, and ours all."""
    checker, ssim = Checker(sample.layout, sample.boxes.cover, sample.old_masks, extractors.dinov2), Pooled()
    errors: dict[str, Pooled] = defaultdict(Pooled)
    smoothness = {"smoothness_dis": Smoothness(between_by_flow)}
    smoothness |= {"motion_smoothness": Smoothness(extractors.amt)} if extractors.amt else {}
    shown = np.flatnonzero(sample.boxes.present)
    looks = set(shown[np.linspace(0, len(shown) - 1, CLOSE_LOOKS).astype(int)].tolist())
    truths: Iterable[Frame | None] = sample.frames(sample.truth) if sample.truth else repeat(None, len(sample))

    for index, (source, result, truth) in enumerate(zip(sample.source.frames(), frames(), truths, strict=True)):
        if index < PROTOCOL_FRAMES:
            for meter in smoothness.values():
                meter.see(result)
            if truth is not None:
                errors["psnr"].add(squared_error(result, truth))
        if index in looks:
            checker.look_closely(index, result)
        if sample.boxes.present[index]:
            checker.see(index, source, result)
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
    sample: EvalSample, index: int, result: Frame, truth: Frame, errors: dict[str, Pooled], ssim: Pooled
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
