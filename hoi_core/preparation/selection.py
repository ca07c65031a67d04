"""From finished items to a manifest: what is in, in which split, and why the rest is not, duplicates among it."""

from base64 import b64decode, b64encode
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from hoi_core.dataset.manifest import Clip, Gap, Manifest, Rejection, Shard, Split
from hoi_core.dataset.signatures import TOLERANCE, frame_signature
from hoi_core.effects import Affects
from hoi_core.errors import InputError
from hoi_core.media.masks import Masks
from hoi_core.media.mp4 import CleanClip
from hoi_core.preparation.items import Item, Part, Problem, Workspace
from hoi_core.store import seed_from
from hoi_core.tables.rows import VideoRow

INDEXED = 16  # cells; a tree over all of them would prune nothing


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
    """Refuses rows that share a group or a file and state different splits, before any is read."""
    items = [Item(row=row) for row in rows]
    _stated_splits(list(zip(_linked_groups(items), items, strict=True)))


def _stated_splits(grouped: list[tuple[str, Item]]) -> dict[str, Split]:
    first: dict[str, VideoRow] = {}
    for group, item in grouped:
        if (row := item.row).split and (other := first.setdefault(group, row)).split != row.split:
            what = f"group {row.group}" if row.group and row.group == other.group else "one source video or group"
            both = f"the {other.split} and the {row.split} split"
            raise InputError(f"{what} is in both {both}, as {other.id} and {row.id}: give them the same split")
    return {group: row.split for group, row in first.items() if row.split}


def assign_splits(items: list[Item], validation_share: float) -> list[Split]:
    """Splits by a hash, which lasts as data grows. Clips that share a group or a source video stay together."""
    groups = _linked_groups(items)
    grouped = list(zip(groups, items, strict=True))
    stated = {group: item.row.split for group, item in grouped if item.row.split}
    stated |= _stated_splits([(group, item) for group, item in grouped if item.open_parts])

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


def signature_of(clip: CleanClip, masks: Masks) -> str:
    """A thumbnail signature of the first, the middle and the last frame."""
    indices = np.linspace(0, len(masks) - 1, 3).round().astype(int).tolist()
    return b64encode(b"".join(frame_signature(clip[index], masks[index]) for index in indices)).decode()


def mark_duplicates(items: list[Item]) -> None:
    """Rejects all but one of equal parts: the one with the most pixels stays, and then that with the first id."""
    by_length: dict[int, list[tuple[Item, Part]]] = defaultdict(list)
    for item in sorted(items, key=lambda item: (-item.scan.width * item.scan.height if item.scan else 0, item.row.id)):
        for part in item.open_parts:
            by_length[len(part.frames)].append((item, part))
    for group in by_length.values():
        signatures = np.array([np.frombuffer(b64decode(part.signature), np.uint8) for _, part in group])
        telling = signatures[:, np.argsort(signatures.std(axis=0), kind="stable")[-INDEXED:]]
        tree = KDTree(telling)
        for position, (item, part) in enumerate(group):
            if part.problem:
                continue
            near = np.array(tree.query_ball_point(telling[position], TOLERANCE, p=np.inf))
            for other in near[
                np.abs(signatures[near].astype(np.int16) - signatures[position]).max(axis=1) <= TOLERANCE
            ]:
                if other > position and not (twin := group[other][1]).problem:
                    twin.problem = Problem(kind="duplicate", reason=f"the same footage as {item.row.id}")
