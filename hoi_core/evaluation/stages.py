"""The last stage of `hoi evaluate`. Those before it are a catalog's."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib.metadata import version

from upath import UPath

from hoi_core.errors import InputError, reading_input
from hoi_core.evaluation.cases import Case
from hoi_core.evaluation.scoring import VERSION, EvalSample, VideoMetrics, features_of, score_video
from hoi_core.inputs.preparer import InputPreparer
from hoi_core.media.masks import masks_digest
from hoi_core.metrics.extractors import FeatureExtractors
from hoi_core.recipe import Recipe
from hoi_core.reports.pictures import write_comparison
from hoi_core.stages import WorkItem
from hoi_core.store import content_digest, fingerprint, locate

STATE = "_evaluation"


@dataclass(frozen=True)
class ScoreItem(WorkItem):
    """One case, with the videos of `model` and `baseline`. `ScoreStage` fills in the rest."""

    case: Case
    videos: dict[str, str]
    cards: dict[str, UPath] = field(default_factory=dict)  # the stored metrics of those, and of `truth`
    errors: dict[str, str] = field(default_factory=dict)  # why a video has none
    missing: dict[str, str] = field(default_factory=dict)  # why a feature extractor did not load
    comparison: str = ""

    @property
    def name(self) -> str:
        return self.case.name


class ScoreStage:
    """Scores a case's videos, unless their metrics are stored, and writes them side by side."""

    def __init__(self, recipe: Recipe, cache: UPath, out: UPath, frames: int | None, device: str) -> None:
        self._recipe, self._out, self._frames, self._device = recipe, out, frames, device
        self._inputs = InputPreparer(recipe.tracking, cache)

    @cached_property
    def _extractors(self) -> FeatureExtractors:
        return FeatureExtractors(self._recipe.judges, self._device)

    def __call__(self, item: ScoreItem) -> Iterator[ScoreItem]:
        case, inputs, extractors = item.case, self._inputs, self._extractors
        with reading_input():
            video = inputs.keys_of_video(case.pair.video, False, self._frames)
            product = inputs.keys_of_product(case.pair.product)
            truths = [masks_digest(locate(url)) for url in (case.truth.files if case.truth else ())]
        sample = EvalSample(case, video, product, self._recipe, inputs.cache.root)
        judges = self._recipe.judges.model_dump(exclude=set(extractors.missing))
        placing = (video.track, video.identity, product.cutout, case.pair.product.scale, case.pair.product.rotate)
        setting = fingerprint(VERSION, version("idit-hoi"), case.task, placing, truths, judges)

        cards, errors, opened = {}, {}, {}
        if sample.truth:
            cards["truth"] = inputs.cache.root / "cards" / f"{setting}.npz"  # evaluations of other methods need it too
            if not cards["truth"].exists():
                features = features_of(sample.frames(sample.truth), extractors, ("dinov2", "inception"))
                VideoMetrics({}, features).save(cards["truth"])
        for role, url in item.videos.items():
            try:
                with reading_input():
                    path = self._out / STATE / "cards" / f"{fingerprint(setting, content_digest(locate(url)))}.npz"
                    opened[role] = sample.open(url, "result")
            except InputError as error:
                errors[role] = str(error)
                continue
            if not path.exists():
                score_video(sample, partial(sample.frames, opened[role]), extractors).save(path)
            cards[role] = path

        comparison = f"{STATE}/comparisons/{fingerprint({role: path.name for role, path in cards.items()})}"
        if opened and not (self._out / f"{comparison}.png").exists():
            truth = {"truth": sample.truth} if sample.truth and case.task == "cross" else {}
            write_comparison(sample.source, sample.layout, opened | truth, self._out / f"{comparison}.mp4")
        shown = comparison if opened else ""
        yield replace(item, cards=cards, errors=errors, missing=extractors.missing, comparison=shown)
