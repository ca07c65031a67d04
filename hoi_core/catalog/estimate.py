"""Estimates a catalog's GPU hours from each pair's own windows and views, and puts a dry run into words."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from hoi_core.catalog.plan import CatalogPlan, Entry, Request
from hoi_core.catalog.prune import too_many, unreadable_input
from hoi_core.errors import MOST_REASONS_PRINTED, InputError, UnreadableFile
from hoi_core.inputs.cache import TrackSummary
from hoi_core.layout.adjustment import Adjustment
from hoi_core.layout.hole import plan_holes
from hoi_core.layout.placement import place
from hoi_core.layout.view import chain_windows, plan_buckets
from hoi_core.media.containers import stated_length
from hoi_core.media.photo import may_be_transparent, read_photo
from hoi_core.models.autoencoder import GROUP
from hoi_core.models.flops import PEAK_TFLOPS
from hoi_core.render.renderer import Renderer
from hoi_core.store import exists, locate
from hoi_core.tables.pairs import RESULTS, Pair
from hoi_core.tracking.cutout import given_outline
from hoi_core.tracking.track import Track, track_path

TRACED = ((64, 64), (256, 256), (512, 512))  # a DiT's cost is quadratic in its tokens, so three sizes give all others
STATES = ("new", "changed", "stale", "current", "removed", "unusable")


class SwapCost:
    def __init__(self, renderer: Renderer, keyframes_only: bool = False) -> None:
        self._recipe, self._has_keyframes = renderer.recipe, bool(renderer.keyframes)
        self._keyframes_only, self._tokens, self._curves = keyframes_only, {}, {}
        for stage, generator in renderer.diffusion.items():
            if not (keyframes_only and self._has_keyframes and stage == "video"):
                self._tokens[stage] = {bucket: generator.tokens(bucket) for bucket in self._recipe.views.buckets}
                traced = {generator.tokens(bucket): bucket for bucket in TRACED}  # one, if its size is its own
                self._curves[stage] = np.polyfit([*traced], [*map(generator.flops, traced.values())], len(traced) - 1)

    def of_swap(self, summary: TrackSummary, aspect: float, adjustment: Adjustment) -> float:
        boxes, views, total = summary.boxes(self._recipe.placement), self._recipe.views, 0.0
        placed = place(boxes, summary.faces, aspect, self._recipe, adjustment)
        bounds = plan_holes(boxes.cover, placed, summary.shape, self._recipe.hole).bounds
        for frames in boxes.appearances[: 1 if self._keyframes_only else None]:
            windows = chain_windows(frames, views.window)
            total += self._of_windows(windows, plan_buckets(bounds, windows, summary.shape, views).tolist())
        return total

    def at_most(self, frames: int) -> float:
        """The upper bound for an untracked video: one appearance throughout, in the largest bucket."""
        windows = chain_windows(range(frames), self._recipe.views.window)
        largest = max(self._recipe.views.buckets, key=math.prod)
        return self._of_windows(windows, [list(largest)] * len(windows))

    def _of_windows(self, windows: list[range], buckets: list[list[int]]) -> float:
        total = 0.0
        if self._keyframes_only:
            windows, buckets = windows[:1], buckets[:1]
        if "keyframe" in self._curves:
            total += float(np.polyval(self._curves["keyframe"], self._tokens["keyframe"][buckets[0][0], buckets[0][1]]))
        if "video" in self._curves and (len(windows[0]) > 1 or not self._has_keyframes):
            tokens = np.array([self._tokens["video"][width, height] for width, height in buckets], float)
            tokens[-1] *= (1 + math.ceil((len(windows[-1]) - 1) / GROUP)) / (1 + self._recipe.views.window // GROUP)
            total += float(np.polyval(self._curves["video"], tokens).sum())
        return total


class CatalogEstimate:
    """Estimates from the cache and the files' headers. It writes nothing and loads no model."""

    def __init__(self, plan: CatalogPlan) -> None:
        self._plan = plan
        self._summary, self._aspect = cache(self._find_summary), cache(self._find_aspect)
        self._of_shape = cache(self._flops_of_shape)
        self.untracked: set[str] = set()
        self.uncut: set[str] = set()
        self.bad_videos: list[str] = []  # why each will fail, at no cost
        records = [entry.record for entry in plan.entries.values() if entry.record]
        like = [r for r in records if r.origin.model_digest == plan.renderer.digest and r.origin.flops]
        if like:
            self._rate = sum(r.origin.flops for r in like) / sum(r.outcome.gpu_seconds for r in like)
            self.assumption = f"at the speed measured on this model's {len(like):,} results"
        else:
            recipe = plan.renderer.recipe
            peak = recipe.cluster.peak_tflops or PEAK_TFLOPS["H100"]
            self._rate = recipe.rendering.mfu * peak * 1e12
            self.assumption = f"assuming that the DiTs reach {recipe.rendering.mfu:.0%} of {peak:g} TFLOP/s"

    def flops(self, pair: Pair) -> float:
        if not self._plan.renderer.denoises:
            return 0
        return self._of_shape(pair.video.id, self._aspect(pair.product.id), Adjustment.of(pair.video, pair.product))

    def hours(self, entries: list[Entry]) -> float:
        return sum(self.flops(entry.pair) for entry in entries) / self._rate / 3600

    def within(self, entries: list[Entry], hours: float | None) -> list[Entry]:
        """The first entries that fit in `hours`, and at least one: its finished windows are kept for the next run."""
        if hours is None:
            return entries
        for count, entry in enumerate(entries):
            if (hours := hours - self.hours([entry])) < 0:
                return entries[: max(count, 1)]
        return entries

    @cached_property
    def _flops(self) -> SwapCost:
        return SwapCost(self._plan.renderer, self._plan.keyframes_only)

    def _flops_of_shape(self, video_id: str, aspect: float, adjustment: Adjustment) -> float:
        found = self._summary(video_id)
        if not isinstance(found, TrackSummary):
            return found
        try:
            return self._flops.of_swap(found, aspect, adjustment)
        except InputError:  # a height with nothing to go by, unless hands are yet to be tracked
            return self._flops.at_most(len(found.faces))

    def _find_summary(self, video_id: str) -> TrackSummary | float:
        """The video's track; without one, the most FLOPs that it could take."""
        row, keys, inputs = self._plan.videos[video_id], self._plan.video_keys[video_id], self._plan.preparer
        for known in (keys, keys.model_copy(update={"fingers": None})):
            if exists(inputs.cache.summary_path(known)):
                return inputs.cache.summary(known)
        if exists(track_path(inputs.cache.root, keys.track)):
            return TrackSummary.of(Track.load(inputs.cache.root, keys.track))
        try:
            seconds, fps = stated_length(locate(row.video), row.start, row.end)
        except UnreadableFile:  # it may be there for the real run
            raise
        except InputError as error:
            self.bad_videos.append(str(error))
            return 0.0
        self.untracked.add(video_id)
        return self._flops.at_most(max(round(seconds * fps), 1))

    def _find_aspect(self, product_id: str) -> float:
        row, keys = self._plan.products[product_id], self._plan.product_keys[product_id]
        if self._plan.preparer.has(keys):
            return self._plan.preparer.cache.aspect(keys)
        with suppress(InputError):
            photo = locate(row.image)
            if (row.mask or may_be_transparent(photo)) and (outlined := given_outline(read_photo(photo), row)):
                return outlined.aspect
        self.uncut.add(product_id)
        return max(row.box[2] - row.box[0], 1) / max(row.box[3] - row.box[1], 1) if row.box else 1.0


class Tally(NamedTuple):
    counts: dict[str, int]  # of all pairs
    pairs: int  # that one run renders
    gpu_hours: float


def dry_run(request: Request) -> tuple[Tally, list[str]]:
    plan = CatalogPlan(request)
    plan.load_warnings()
    estimate = CatalogEstimate(plan)
    chosen = estimate.within(plan.due()[: request.limit], request.max_gpu_hours)
    counts = plan.counts()
    tally = Tally({state: counts[state] for state in STATES}, len(chosen), estimate.hours(chosen))
    return tally, list(_described(request, plan, estimate, chosen))


def _described(request: Request, plan: CatalogPlan, estimate: CatalogEstimate, chosen: list[Entry]) -> Iterator[str]:
    yield counted(plan)
    yield from reasons([entry for entry in plan.entries.values() if entry.state == "unusable"])
    if not request.renderer.denoises:
        yield f"this run would draft {len(chosen):,} pairs, which takes 0 GPU hours besides tracking"
    else:
        hours = in_words(estimate.hours(chosen))
        what = "key frames" if request.keyframes_only else "pairs"
        yield f"this run would render {len(chosen):,} {what} in {hours}, {estimate.assumption}"
    if len(chosen) < len(everything := plan.due()):
        yield f"all {len(everything):,} that are due would take {in_words(estimate.hours(everything))}"
    if not request.refresh and (stale := [entry for entry in plan.entries.values() if entry.state == "stale"]):
        yield f"--refresh all would add {len(stale):,} pairs and {in_words(estimate.hours(stale))}"
    yield from (f"not counted, since it will fail: {why}" for why in estimate.bad_videos[:MOST_REASONS_PRINTED])
    yield from warnings(plan)
    if estimate.untracked:
        yield f"{len(estimate.untracked):,} videos are not tracked yet, and count as all in the largest bucket"
    if estimate.uncut:
        yield f"{len(estimate.uncut):,} photos are not cut out yet, and count as square, or as their box"
    refusal = too_many(plan, request.confirm_prune) or unreadable_input(plan, request.confirm_prune)
    if request.prune and refusal:
        yield refusal
    elif plan.removed:
        yield f"--prune {'would delete' if request.prune else 'deletes'} the {len(plan.removed):,} removed results"


def counted(plan: CatalogPlan) -> str:
    counts = plan.counts()
    states = STATES if counts["unusable"] else STATES[:-1]
    return f"{len(plan.entries):,} pairs: " + ", ".join(f"{counts[state]:,} {state}" for state in states)


def reasons(failed: list[Entry]) -> Iterator[str]:
    """Yields a line for each distinct reason, since one bad photo fails many pairs."""
    by_reason: dict[str | None, list[Pair]] = {}
    for entry in failed:
        by_reason.setdefault(entry.reason, []).append(entry.pair)
    for reason, (pair, *others) in list(by_reason.items())[:MOST_REASONS_PRINTED]:
        more = f" and {len(others):,} more" if others else ""
        yield f"{pair.product.id} in {pair.video.id}{more}: {reason}"


def warnings(plan: CatalogPlan) -> Iterator[str]:
    """Yields each distinct warning about an input."""
    lines = list(dict.fromkeys(line for entry in plan.entries.values() for line in entry.warnings))
    yield from lines[:MOST_REASONS_PRINTED]
    if len(lines) > MOST_REASONS_PRINTED:
        yield f"{len(lines) - MOST_REASONS_PRINTED:,} more warnings are in {RESULTS}"


def in_words(hours: float) -> str:
    return f"{hours:,.0f} GPU hours" if hours >= 100 else f"{hours:.3g} GPU hours"
