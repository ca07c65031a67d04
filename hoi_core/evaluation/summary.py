"""The metrics of an evaluation: their means over clips, their intervals, and the verdict against a baseline."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from scipy import stats

from hoi_core.arrays import Array
from hoi_core.evaluation.cases import TASKS, Case, EvalTask
from hoi_core.evaluation.scoring import VideoMetrics
from hoi_core.metrics.quality import frechet_distance

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Metric:
    name: str
    sign: int  # 1 where higher is better, -1 where lower is
    digits: int
    judge: str | None = None  # the network that it needs
    margin: float | None = None  # the least loss that fails a comparison with a baseline; None if none does
    of_the_set: bool = False  # one figure for all videos together, so it has no interval


METRICS = (
    Metric("psnr", 1, 2),
    Metric("fid", -1, 2, "inception", of_the_set=True),
    Metric("subject_consistency", 1, 4, "dino"),
    Metric("motion_smoothness", 1, 4, "amt"),
    Metric("frechet_dinov2", -1, 1, "dinov2", of_the_set=True),
    Metric("consistency_dinov2", 1, 4, "dinov2"),
    Metric("smoothness_dis", 1, 4),
    Metric("hole_psnr", 1, 2, margin=0.2),
    Metric("hole_ssim", 1, 3, margin=0.01),
    Metric("product_psnr", 1, 2),
    Metric("hand_psnr", 1, 2),
    Metric("background_psnr", 1, 2),
    Metric("fidelity", 1, 3, "dinov2", margin=0.05),
    Metric("fidelity_rank", -1, 1, "dinov2"),
    Metric("product_score", 1, 3, margin=0.15),
    Metric("leftover", -1, 3, margin=0.01),
    Metric("flicker", -1, 2, margin=0.3),
    Metric("frozen", -1, 2, margin=0.05),
    Metric("drift", -1, 2, margin=1),
)


@dataclass
class ScoredCase:
    """One case, under `model` and perhaps `baseline`."""

    case: Case
    cards: dict[str, VideoMetrics] = field(default_factory=dict)  # also for `truth`
    errors: dict[str, str] = field(default_factory=dict)
    videos: dict[str, str] = field(default_factory=dict)
    comparison: str = ""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class MeanWithCI:
    mean: float
    low: float | None  # None for a single clip, and for a metric of the whole set
    high: float | None
    clips: int

    @classmethod
    def over_clips(cls, values: list[tuple[str, float]]) -> "MeanWithCI | None":
        """Student's interval over the clips' means. A bootstrap would be too narrow on a handful of clips."""
        by_clip = defaultdict(list)
        for clip, value in values:
            by_clip[clip].append(value)
        means = [fmean(own) for own in by_clip.values()]
        if len(means) < 2:
            return cls(means[0], None, None, 1) if means else None
        mean, reach = fmean(means), float(stats.t.ppf((1 + CONFIDENCE) / 2, len(means) - 1) * stats.sem(means))
        return cls(mean, mean - reach, mean + reach, len(means))

    def text(self, digits: int, sign: str = "") -> str:
        reach = "" if self.high is None else f" ± {self.high - self.mean:.{digits}f}"
        return f"{self.mean:{sign}.{digits}f}{reach}"


@dataclass(frozen=True)
class MetricRow:
    task: EvalTask
    metric: Metric
    figures: dict[str, MeanWithCI]  # of `model`, `baseline` and their `difference`
    missing: str | None  # why it has none

    @property
    def is_clearly_worse(self) -> bool:
        """Whether the whole interval lies on the wrong side, and the mean loss exceeds the metric's margin."""
        change, (sign, margin) = self.figures.get("difference"), (self.metric.sign, self.metric.margin)
        if not change or change.low is None or change.high is None or margin is None:
            return False
        return max(sign * change.low, sign * change.high) < 0 and -sign * change.mean > margin

    def cell(self, role: str) -> str:
        figure = self.figures.get(role)
        if not figure:
            return "missing" if self.missing else ""
        return figure.text(self.metric.digits, "+" if role == "difference" else "")


def rank_products(scored: list[ScoredCase]) -> int:
    """Adds each video's `fidelity_rank` among all the photos of the evaluation, and returns their number."""
    cards = [(one.case, card) for one in scored for card in one.cards.values() if "look" in card.vectors]
    photos = {case.pair.product.id: card.vectors["photo"] for case, card in cards}
    rivals = np.array(list(photos.values()))
    if len(photos) < 2:
        return len(photos)
    for _, card in cards:
        look = card.vectors["look"]
        card.scores["fidelity_rank"] = 1 + int((rivals @ look > card.vectors["photo"] @ look + 1e-4).sum())
    return len(photos)


def summarise(scored: list[ScoredCase], roles: list[str], missing: dict[str, str]) -> Iterator[MetricRow]:
    """Yields a row for each task and metric, but for those that do not apply, as PSNR without a true video."""
    for task in TASKS:
        own = [one for one in scored if one.case.task == task]
        has_truth = any("truth" in one.cards for one in own)
        if not own:
            continue
        for metric in METRICS:
            figures = (_of_the_set if metric.of_the_set else _over_clips)(own, metric, roles)
            applies = has_truth or not metric.of_the_set
            reason = missing.get(metric.judge or "") if applies and not figures else None
            if figures or reason:
                yield MetricRow(task, metric, figures, reason)


def _over_clips(scored: list[ScoredCase], metric: Metric, roles: list[str]) -> dict[str, MeanWithCI]:
    values: dict[str, list[tuple[str, float]]] = defaultdict(list)
    for one in scored:
        found = {
            r: one.cards[r].scores[metric.name] for r in roles if r in one.cards and metric.name in one.cards[r].scores
        }
        if len(found) == 2:
            found["difference"] = found["model"] - found["baseline"]
        for role, value in found.items():
            values[role].append((one.case.clip, value))
    return {role: figure for role, own in values.items() if (figure := MeanWithCI.over_clips(own))}


def _of_the_set(scored: list[ScoredCase], metric: Metric, roles: list[str]) -> dict[str, MeanWithCI]:
    """The Frechet distance to the truth, on the cases that every method has, since it depends on the set."""
    judge = metric.judge or ""
    whole = [one for one in scored if all(r in one.cards and judge in one.cards[r].vectors for r in ("truth", *roles))]

    def features(role: str) -> Array:
        return np.concatenate([one.cards[role].vectors[judge] for one in whole])

    distances = {role: frechet_distance(features(role), features("truth")) for role in roles if whole}
    found = {role: distance for role, distance in distances.items() if distance is not None}
    if len(found) == 2:
        found["difference"] = found["model"] - found["baseline"]
    return {role: MeanWithCI(value, None, None, len({one.case.clip for one in whole})) for role, value in found.items()}


def objections(scored: list[ScoredCase], lines: list[MetricRow]) -> list[str]:
    """Why the model should not replace the baseline; none if it may."""
    found = [f"{line.task} {line.metric.name} {line.cell('difference')}" for line in lines if line.is_clearly_worse]
    if lost := sum("baseline" in one.cards and "model" not in one.cards for one in scored):
        found.append(f"it lacks {lost} of the baseline's videos")
    if len({one.case.clip for one in scored if {"model", "baseline"} <= one.cards.keys()}) < 2:
        found.append("fewer than 2 clips could be compared")
    return found
