"""GPU hours for each pair, before any is spent."""

from contextlib import suppress
from functools import cache, cached_property

from hoi_core.catalog.pairs import Pair
from hoi_core.catalog.plan import CatalogPlan, Entry
from hoi_core.errors import InputError
from hoi_core.inputs.cache import TrackSummary
from hoi_core.media.containers import stated_length
from hoi_core.media.photo import may_be_transparent, read_photo
from hoi_core.render.cost import Flops
from hoi_core.store import locate
from hoi_core.tracking.cutout import given_outline
from hoi_core.tracking.track import Track, track_path
from hoi_core.training.cost import PEAK_TFLOPS


class CatalogEstimate:
    """It writes nothing and loads no model."""

    def __init__(self, plan: CatalogPlan) -> None:
        self._plan = plan
        self._summary, self._aspect = cache(self._find_summary), cache(self._find_aspect)
        self._of_shape = cache(self._flops_of_shape)
        self.untracked: set[str] = set()
        self.uncut: set[str] = set()
        records = [entry.record for entry in plan.entries.values() if entry.record]
        like = [r for r in records if r.origin.model_digest == plan.model.digest and r.origin.flops]
        if like:
            self._rate = sum(r.origin.flops for r in like) / sum(r.outcome.gpu_seconds for r in like)
            self.assumption = f"at the speed measured on this model's {len(like):,} results"
        else:
            recipe = plan.model.recipe
            peak = recipe.cluster.peak_tflops or PEAK_TFLOPS["H100"]
            self._rate = recipe.rendering.mfu * peak * 1e12
            self.assumption = f"assuming that the DiTs reach {recipe.rendering.mfu:.0%} of {peak:g} TFLOP/s"

    def flops(self, pair: Pair) -> float:
        if not self._plan.model.denoises:
            return 0
        return self._of_shape(pair.video.id, self._aspect(pair.product.id), pair.scale, pair.rotate)

    def hours(self, entries: list[Entry]) -> float:
        return sum(self.flops(entry.pair) for entry in entries) / self._rate / 3600

    def within(self, entries: list[Entry], hours: float | None) -> list[Entry]:
        """The first that fit. If none does, the very first: its finished windows are kept for the next run."""
        if hours is None:
            return entries
        for count, entry in enumerate(entries):
            if (hours := hours - self.hours([entry])) < 0:
                return entries[: max(count, 1)]
        return entries

    @cached_property
    def _flops(self) -> Flops:
        return Flops(self._plan.model)

    def _flops_of_shape(self, video_id: str, aspect: float, scale: float, rotate: float) -> float:
        found = self._summary(video_id)
        return self._flops.of_swap(found, aspect, scale, rotate) if isinstance(found, TrackSummary) else found

    def _find_summary(self, video_id: str) -> TrackSummary | float:
        """Without a track, the most FLOPs that the video could take."""
        row, keys, inputs = self._plan.videos[video_id], self._plan.video_keys[video_id], self._plan.inputs
        if inputs.prepared.summary_path(keys).exists():
            return inputs.prepared.summary(keys)
        if track_path(inputs.cache, keys.track).exists():
            return TrackSummary.of(Track.load(inputs.cache, keys.track))
        self.untracked.add(video_id)
        with suppress(InputError):  # its pairs will fail, at no cost
            seconds, fps = stated_length(locate(row.video), row.start, row.end)
            return self._flops.at_most(max(round(seconds * fps), 1))
        return 0.0

    def _find_aspect(self, product_id: str) -> float:
        row, keys = self._plan.products[product_id], self._plan.product_keys[product_id]
        if self._plan.inputs.has(keys):
            return self._plan.inputs.prepared.aspect(keys)
        with suppress(InputError):
            photo = locate(row.image)
            if (row.mask or may_be_transparent(photo)) and (outlined := given_outline(read_photo(photo), row)):
                return outlined.aspect
        self.uncut.add(product_id)
        return max(row.box[2] - row.box[0], 1) / max(row.box[3] - row.box[1], 1) if row.box else 1.0
