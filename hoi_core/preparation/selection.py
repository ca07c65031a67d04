"""From finished items to a manifest: what is in, in which split, and why the rest is not."""

from collections import Counter
from typing import Any

from scipy.cluster.hierarchy import DisjointSet

from hoi_core.dataset.manifest import Clip, Gap, Manifest, Rejection, Shard, Split
from hoi_core.effects import Affects
from hoi_core.errors import InputError
from hoi_core.preparation.duplicates import mark_duplicates
from hoi_core.preparation.items import Item, Part, Problem
from hoi_core.preparation.stages import Workspace
from hoi_core.store import seed_from
from hoi_core.tables.rows import VideoRow


def select(items: list[Item], workspace: Workspace) -> Manifest:
    """Makes every item a clip or a rejection. The result does not depend on their order."""
    items = [item.model_copy(update={"parts": [part.model_copy() for part in item.parts]}) for item in items]
    items.sort(key=lambda item: item.row.id)
    recipe = workspace.recipe
    if recipe.clips.drop_duplicates:
        mark_duplicates(items)
    splits = assign_splits(items, recipe.pairs.validation_share)  # a rejected row still speaks for its group
    return Manifest(
        recipe=recipe.dump(~Affects.ACTORS),
        encoding=workspace.encoding,
        clips=[_clip(item, split) for item, split in zip(items, splits, strict=True) if item.open_parts],
        rejected=[_rejection(item) for item in items if not item.open_parts],
    )


def _clip(item: Item, split: Split) -> Clip:
    assert item.scan
    fps = item.scan.fps

    def times(part: Part) -> dict[str, Any]:
        return {"start": round(item.row.start + part.first / fps, 2), "end": round(item.row.start + part.stop / fps, 2)}

    def shard(part: Part) -> Shard:
        keys = {"key": part.shard, "keyframe_key": part.keyframe_shard}
        return Shard.model_validate(keys | times(part) | {"buckets": part.buckets, "doubtful": part.doubtful})

    shards = [shard(part) for part in item.open_parts]
    gaps = [Gap(**part.problem.model_dump(), **times(part)) for part in item.parts if part.problem]
    return Clip(id=item.row.id, video=item.row.video, extra=item.row.extra, split=split, shards=shards, left_out=gaps)


def _rejection(item: Item) -> Rejection:
    problem = item.problem or _main_problem(item.parts)
    return Rejection(id=item.row.id, video=item.row.video, extra=item.row.extra, **problem.model_dump())


def _main_problem(parts: list[Part]) -> Problem:
    """The longest part's problem, with a count of all."""
    problems = [part.problem for part in sorted(parts, key=lambda part: -len(part.frames)) if part.problem]
    if len(problems) == 1:
        return problems[0]
    counts = ", ".join(f"{count} {kind}" for kind, count in Counter(problem.kind for problem in problems).most_common())
    return Problem(kind=problems[0].kind, reason=f"{problems[0].reason} (its {len(problems)} parts: {counts})")


def check_splits(rows: list[VideoRow]) -> None:
    stated: dict[str, Split] = {}
    for row in rows:
        if row.group and row.split and stated.setdefault(row.group, row.split) != row.split:
            raise InputError(f"group {row.group} is in both the {stated[row.group]} and the {row.split} split")


def assign_splits(items: list[Item], validation_share: float) -> list[Split]:
    """Splits by a hash, which lasts as data grows. Clips that share a group or a source video stay together."""
    groups = _linked_groups(items)
    stated = {group: item.row.split for group, item in zip(groups, items, strict=True) if item.row.split}

    def splits(share: float) -> list[Split]:
        return [
            item.row.split
            or stated.get(group)
            or ("validation" if seed_from(group) % 10_000 < share * 10_000 else "train")
            for group, item in zip(groups, items, strict=True)
        ]

    drawn = splits(validation_share)
    can_train = any(split == "train" and item.open_parts for split, item in zip(drawn, items, strict=True))
    return drawn if can_train else splits(0)  # a handful of clips may all draw validation


def _linked_groups(items: list[Item]) -> list[str]:
    """For each item, the first name among the groups and videos that link it to others."""
    ties = [
        [
            f"{kind} {name}"
            for kind, name in (("group", item.row.group), ("hash", item.source), ("url", item.row.video))
            if name
        ]
        for item in items
    ]
    linked = DisjointSet(name for names in ties for name in names)
    for first, *others in ties:
        for other in others:
            linked.merge(first, other)
    first_names = {linked[min(names)]: min(names) for names in linked.subsets()}
    return [first_names[linked[names[0]]] for names in ties]
