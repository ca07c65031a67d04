"""What an evaluation's workers do, before and after the rendering."""

from functools import cached_property, partial
from importlib.metadata import version

from pydantic import Field
from upath import UPath

from hoi_core.catalog.pairs import file_name
from hoi_core.catalog.stages import Message
from hoi_core.errors import InputError, reading_input
from hoi_core.evaluation.cases import Case
from hoi_core.evaluation.sample import EvalSample
from hoi_core.evaluation.scoring import VERSION, VideoMetrics, features_of, score_video
from hoi_core.inputs.preparer import InputPreparer
from hoi_core.media.masks import masks_digest
from hoi_core.metrics.extractors import FeatureExtractors
from hoi_core.recipe import Recipe
from hoi_core.reports.comparison import write_comparison
from hoi_core.store import atomic_write, content_digest, fingerprint, locate
from hoi_core.tables.rows import ProductRow, VideoRow
from hoi_core.tracking.reference import cut_reference
from hoi_core.tracking.track import StoredMasks

STATE = "_evaluation"


class ToGather(Message):
    video: VideoRow | None = None
    product: ProductRow | None = None  # with a video, the photo to cut from it


class ToScore(Message):
    case: Case
    videos: dict[str, str]  # for `model` and `baseline`, if each has one
    cards: dict[str, str] = Field(default_factory=dict)  # for those, and for `truth`
    troubles: dict[str, str] = Field(default_factory=dict)  # for those without a card
    missing: dict[str, str] = Field(default_factory=dict)  # by judge
    comparison: str = ""


class Gather:
    """Tracks a clip or cuts out a product, once for all methods."""

    def __init__(self, recipe: Recipe, cache: UPath, out: UPath, device: str) -> None:
        self._inputs, self._out = InputPreparer(recipe.tracking, cache, device), out

    def __call__(self, message: ToGather) -> list[ToGather]:
        inputs, video, product = self._inputs, message.video, message.product
        if video:
            with reading_input():
                keys = inputs.keys_of_video(video, for_draft=False)
            inputs.prepare_video(video, keys, self._out / "candidates" / f"{file_name(video.id)}.png")
            if product:
                boxes = inputs.prepared.summary(keys).boxes
                best = max(boxes.appearances[0], key=boxes.visibility.__getitem__)  # a later shot may hold another
                (frame,) = inputs.open_video(video, keys).frames(span=range(best, best + 1))
                photo = cut_reference(frame, StoredMasks(inputs.cache, keys.track)[best], boxes.smoothed[best]).image
                with atomic_write(locate(product.image)) as file:
                    # A clear border marks it as cut out, even if the object fills its box.
                    photo.crop((-2, -2, photo.width + 2, photo.height + 2)).save(file, "PNG")
        if product:
            with reading_input():
                product_keys = inputs.keys_of_product(product)
            inputs.prepare_product(product, product_keys)
        return [message.model_copy(update={"ending": "done"})]


class Score:
    def __init__(self, recipe: Recipe, cache: UPath, out: UPath, frames: int | None, device: str) -> None:
        self._recipe, self._out, self._frames, self._device = recipe, out, frames, device
        self._inputs = InputPreparer(recipe.tracking, cache)

    @cached_property
    def _extractors(self) -> FeatureExtractors:
        return FeatureExtractors(self._recipe.judges, self._device)

    def __call__(self, message: ToScore) -> list[ToScore]:
        case, inputs, extractors = message.case, self._inputs, self._extractors
        with reading_input():
            video, product = (
                inputs.keys_of_video(case.pair.video, False, self._frames),
                inputs.keys_of_product(case.pair.product),
            )
            truths = [masks_digest(locate(url)) for url in (case.truth.files if case.truth else ())]
        sample = EvalSample(case, video, product, self._recipe, inputs.cache)
        judges = self._recipe.judges.model_dump(exclude=set(extractors.missing))
        placing = (video.track, video.identity, product.cutout, case.pair.scale, case.pair.rotate)
        setting = fingerprint(VERSION, version("idit-hoi"), case.task, placing, truths, judges)

        cards, troubles, opened = {}, {}, {}
        if sample.truth:
            cards["truth"] = inputs.cache / "cards" / f"{setting}.npz"  # evaluations of other methods need it too
            if not cards["truth"].exists():
                VideoMetrics({}, features_of(sample.frames(sample.truth), extractors, ("dinov2", "inception"))).save(
                    cards["truth"]
                )
        for role, url in message.videos.items():
            try:
                with reading_input():
                    path = self._out / STATE / "cards" / f"{fingerprint(setting, content_digest(locate(url)))}.npz"
                    opened[role] = sample.open(url, "result")
            except InputError as error:
                troubles[role] = str(error)
                continue
            if not path.exists():
                score_video(sample, partial(sample.frames, opened[role]), extractors).save(path)
            cards[role] = path

        comparison = f"{STATE}/comparisons/{fingerprint({role: path.name for role, path in cards.items()})}"
        if opened and not (self._out / f"{comparison}.png").exists():
            truth = {"truth": sample.truth} if sample.truth and case.task == "cross" else {}
            write_comparison(sample.source, sample.layout, opened | truth, self._out / f"{comparison}.mp4")
        found = {"cards": {role: str(path) for role, path in cards.items()}, "troubles": troubles}
        found_too = {"ending": "done", "missing": extractors.missing, "comparison": comparison * bool(opened)}
        return [message.model_copy(update=found | found_too)]
