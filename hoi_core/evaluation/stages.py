"""The first and the last stage of `hoi evaluate`. Those between are a catalog's."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib.metadata import version
from itertools import islice

import numpy as np
from PIL import Image
from upath import UPath

from hoi_core.dataset.signatures import frame_signature
from hoi_core.errors import InputError, reading_input
from hoi_core.evaluation.cases import STATE, Case
from hoi_core.evaluation.scoring import VERSION, EvalSample, VideoMetrics, features_of, score_video
from hoi_core.inputs.preparer import InputPreparer
from hoi_core.inputs.stage import InputItem, InputStage
from hoi_core.media.masks import masks_digest
from hoi_core.metrics.extractors import FeatureExtractors
from hoi_core.recipe import Placement, Recipe
from hoi_core.reports.pictures import write_comparison
from hoi_core.stages import WorkItem
from hoi_core.store import atomic_write, content_digest, fingerprint, is_file, locate
from hoi_core.tables.rows import VideoRow


@dataclass(frozen=True)
class EvalInputItem(InputItem):
    """A clip or a product. For a clip, `EvalInputStage` adds what it takes to look it up in the training footage."""

    source: str = ""  # the video's SHA-256
    signatures: UPath | None = None  # of its frames


class EvalInputStage:
    """Cuts out a product, or tracks a clip and takes its signatures, unless it is one of the `trained_on` videos."""

    def __init__(self, recipe: Recipe, cache: UPath, out: UPath, trained_on: frozenset[str], device: str) -> None:
        self._stage = InputStage(recipe, cache, out / STATE / "candidates", device)
        self._inputs, self._trained_on = InputPreparer(recipe.tracking, cache), trained_on
        self._with_hands = recipe.uses_hands

    def __call__(self, item: EvalInputItem) -> Iterator[EvalInputItem]:
        if not (self._trained_on and isinstance(item.row, VideoRow)):
            list(self._stage(item))
            yield item
            return
        with reading_input():
            keys, cache = self._inputs.keys_of_video(item.row, self._with_hands), self._inputs.cache
        if keys.content in self._trained_on:
            yield replace(item, source=keys.content)
            return
        list(self._stage(replace(item, keys=keys)))
        if not is_file(path := cache.root / "signatures" / f"{keys.track}.npz"):
            video, masks = cache.video(keys), cache.masks(keys.track)
            rows = [np.frombuffer(frame_signature(one, masks[at]), np.uint8) for at, one in enumerate(video.frames())]
            with atomic_write(path) as written, written.open("wb") as file:
                np.savez(file, allow_pickle=False, frames=np.stack(rows), fps=video.timeline.fps)
        yield replace(item, source=keys.content, signatures=path)


@dataclass(frozen=True)
class ScoreItem(WorkItem):
    """One case, with the videos of `model` and `baseline`. `ScoreStage` fills in the rest."""

    case: Case
    videos: dict[str, str]
    placements: dict[str, Placement]  # where each method was asked to put the product
    with_hands: bool  # whether a method's recipe had the hands tracked
    cards: dict[str, UPath] = field(default_factory=dict)  # the stored metrics of those, and of `truth`
    errors: dict[str, str] = field(default_factory=dict)  # why a video has none
    missing: dict[str, str] = field(default_factory=dict)  # why a feature extractor did not load
    comparison: str = ""
    warnings: tuple[str, ...] = ()  # about its clip and its product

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
            video = inputs.keys_of_video(case.pair.video, item.with_hands, self._frames)
            product = inputs.keys_of_product(case.pair.product)
            truths = [masks_digest(locate(url)) for url in (case.truth.files if case.truth else ())]
        sample = EvalSample(case, video, product, self._recipe, inputs.cache.root)
        judges = self._recipe.judges.model_dump(exclude=set(extractors.missing))
        placing = (video.track, video.identity, product.cutout, *sample.adjustment.hashed)
        setting = fingerprint(VERSION, version("idit-hoi"), case.task, placing, truths, judges)

        cards, errors, opened = {}, {}, {}
        if sample.truth:
            cards["truth"] = inputs.cache.root / "cards" / f"{setting}.npz"  # evaluations of other methods need it too
            if not is_file(cards["truth"]):
                features = features_of(sample.frames(sample.truth), extractors, ("dinov2", "inception"))
                VideoMetrics({}, features).save(cards["truth"])
        for role, url in item.videos.items():
            try:
                with reading_input():
                    name = fingerprint(
                        setting, content_digest(locate(url)), item.placements[role].dump(), video.fingers
                    )
                    path = self._out / STATE / "cards" / f"{name}.npz"
                    opened[role] = sample.open(url, "result")
            except InputError as error:
                errors[role] = str(error)
                continue
            if not is_file(path):
                score_video(sample, partial(sample.frames, opened[role]), extractors, item.placements[role]).save(path)
            cards[role] = path

        comparison = f"{STATE}/comparisons/{fingerprint({role: path.name for role, path in cards.items()})}"
        if opened and not is_file(self._out / f"{comparison}.png"):
            truth = {"truth": sample.truth} if sample.truth and case.task == "cross" else {}
            write_comparison(sample.source, sample.layout, opened | truth, self._out / f"{comparison}.mp4")
        shown = comparison if opened else ""
        warnings = tuple(f"{case.pair.video.label}: {line}" for line in inputs.cache.warnings(video))
        warnings += tuple(f"{case.pair.product.label}: {line}" for line in inputs.cache.warnings(product))
        yield replace(item, cards=cards, errors=errors, missing=extractors.missing, comparison=shown, warnings=warnings)


def write_true_keyframe(case: Case, inputs: InputPreparer, recipe: Recipe, frames: int | None, out: UPath) -> UPath:
    """Stores the truth's picture of the first frame that shows the object. The case's inputs must be in the cache."""
    video = inputs.keys_of_video(case.pair.video, recipe.uses_hands, frames)
    sample = EvalSample(case, video, inputs.keys_of_product(case.pair.product), recipe, inputs.cache.root)
    assert sample.truth
    frame = next(islice(sample.frames(sample.truth), sample.boxes.appearances[0].start, None))
    with atomic_write(path := out / STATE / "keyframes" / f"{case.name}.png") as file:
        Image.fromarray(frame).save(file, "PNG", compress_level=1)
    return path
