"""What is evaluated: each clip with its own object, or with a product, and where a method keeps its video of that."""

import logging
from typing import Literal, TypeAlias

from pydantic import BaseModel
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.listing import files_under
from hoi_core.tables.pairs import Pair, file_name, list_pairs
from hoi_core.tables.rows import PairRow, ProductRow, VideoRow
from hoi_core.tables.sources import VIDEO_SUFFIXES

log = logging.getLogger(__name__)
EvalTask: TypeAlias = Literal["self", "cross"]
TASKS: tuple[EvalTask, ...] = ("self", "cross")
PROTOCOL_FRAMES = 81  # the paper's
STATE = "_evaluation"


class TruePair(PairRow):
    """A pair whose right answer may be known."""

    paths = ("keyframe", "truth", "truth_mask", "truth_hand")

    truth: str | None = None  # the video
    truth_mask: str | None = None  # the product in it
    truth_hand: str | None = None


class Case(BaseModel):
    task: EvalTask
    pair: Pair
    truth: TruePair | None = None

    @property
    def name(self) -> str:
        return self.pair.name

    @property
    def clip(self) -> str:
        """The unit of the statistics: cases of one clip, or of one group of clips, are not independent."""
        return self.pair.video.group or self.pair.video.id


def held_out(videos: list[VideoRow]) -> list[VideoRow]:
    """The rows to evaluate: a table's test split, else its validation split, else all."""
    for split in ("test", "validation"):
        if chosen := [row for row in videos if row.split == split]:
            log.info("evaluating the %d of %d clips whose split is %s", len(chosen), len(videos), split)
            return chosen
    return videos


def list_cases(
    videos: list[VideoRow], products: list[ProductRow], table: list[TruePair] | None, tasks: list[EvalTask], out: UPath
) -> list[Case]:
    """Lists the cases. A clip's own object is a product named `own <clip>`, cut from it later."""
    photos = out / STATE / "photos"
    own = [ProductRow(id=f"own {row.id}", image=str(photos / f"{file_name(row.id)}.png")) for row in videos]
    cases = []
    if "self" in tasks:
        if taken := {row.id for row in own} & {row.id for row in products}:
            raise InputError(f"the product id {min(taken)!r} is kept for that clip's own object: rename it")
        rows = [PairRow(video=video.id, product=product.id) for video, product in zip(videos, own, strict=True)]
        cases += [Case(task="self", pair=pair) for pair in list_pairs(videos, own, rows)]
    if "cross" in tasks:
        truths = {(row.video, row.product): row for row in table or () if row.truth}
        if lacking := [row for row in table or () if not row.truth and (row.truth_mask or row.truth_hand)]:
            raise InputError(f"{lacking[0].product} in {lacking[0].video} has masks of the truth, but no truth")
        for pair in list_pairs(videos, products, table):
            cases.append(Case(task="cross", pair=pair, truth=truths.get((pair.video.id, pair.product.id))))
    return cases


def of_tasks_in(folder: UPath, cases: list[Case]) -> list[Case]:
    """The cases of the tasks of which the folder has any video."""
    found = find_results(folder, cases)
    tasks = {case.task for case in cases if case.name in found}
    for task in {case.task for case in cases} - tasks:
        log.warning("%s has no video of %s-reenactment, so that is left out", folder, task)
    return [case for case in cases if case.task in tasks]


def find_results(folder: UPath, cases: list[Case]) -> dict[str, str]:
    """Finds each case's video: `<clip>/<product>.mp4`, or `<clip>.mp4` for a clip's own object."""
    found = {}
    for name in sorted(files_under(folder), key=lambda name: name.lower().endswith(".mp4")):
        stem, dot, suffix = name.rpartition(".")
        if f"{dot}{suffix}".lower() in VIDEO_SUFFIXES:
            found[stem] = f"{str(folder).rstrip('/')}/{name}"
    results = {}
    for case in cases:
        video, product = case.pair.video.id, case.pair.product.id
        stems = [case.name, f"{video}/{product}"] + ([file_name(video), video] if case.task == "self" else [])
        if url := next((found[stem] for stem in stems if stem in found), None):
            results[case.name] = url
    if not results:
        wanted = "<clip id>.mp4 for a clip's own object, or <clip id>/<product id>.mp4"
        raise InputError(f"{folder} has no video for any clip, such as {cases[0].pair.video.id}: it needs {wanted}")
    return results
