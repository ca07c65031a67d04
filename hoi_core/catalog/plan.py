"""Compares the pairs that are asked for with what the folder holds."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, TypeAlias, TypeVar

from upath import UPath

from hoi_core.catalog.folder import Failure, Folder, Provenance, Record
from hoi_core.errors import InputError, is_systemic, reading_input, reason_of
from hoi_core.inputs.cache import ProductKeys, VideoKeys
from hoi_core.inputs.keyframe import GivenKeyframe
from hoi_core.inputs.preparer import InputPreparer
from hoi_core.layout.adjustment import Adjustment
from hoi_core.render.plan import RenderSpec
from hoi_core.render.renderer import Renderer
from hoi_core.store import fingerprint
from hoi_core.tables.pairs import Pair
from hoi_core.tables.rows import ProductRow, VideoRow

PairState: TypeAlias = Literal["new", "changed", "stale", "current", "unusable"]
Keys = TypeVar("Keys", VideoKeys, ProductKeys, GivenKeyframe)
Row = TypeVar("Row", VideoRow, ProductRow, str)
READERS = 8  # threads that hash files


@dataclass(frozen=True)
class Request:
    pairs: list[Pair]
    renderer: Renderer
    folder: Folder
    cache: UPath
    limit: int | None = None
    max_gpu_hours: float | None = None
    refresh: bool = False
    prune: bool = False
    frames: int | None = None  # of each video, if not all
    confirm_prune: int | None = None  # so many results may be pruned, whatever speaks against it
    keyframes_only: bool = False


@dataclass
class Entry:
    pair: Pair
    state: PairState
    origin: Provenance | None = None  # of the result that is asked for; None if an input cannot be read
    record: Record | None = None  # of the result that is there
    reason: str | None = None  # why it failed, in this run or the last that tried
    warnings: list[str] = field(default_factory=list)  # about its video and its product
    has_keyframe: bool = False  # whether the picture of the key frame that is asked for is there


class CatalogPlan:
    """The state of every pair, from before a run to its end."""

    def __init__(self, request: Request) -> None:
        pairs, renderer, folder = request.pairs, request.renderer, request.folder
        self.renderer, self.folder, self._refresh = renderer, folder, request.refresh
        self.preparer = InputPreparer(renderer.recipe.tracking, request.cache)
        self._description_used = cache(renderer.description_used)
        self.rendered: list[str] = []  # by this run
        self.videos, self.products = {p.video.id: p.video for p in pairs}, {p.product.id: p.product for p in pairs}
        self.video_keys, self._unread_videos = _keys_of(
            self.videos, lambda row: self.preparer.keys_of_video(row, renderer.needs_hands, request.frames)
        )
        self.product_keys, self._unread_products = _keys_of(self.products, self.preparer.keys_of_product)
        self.keyframes_only, self._pictures = request.keyframes_only, folder.keyframes()
        retouched = {name for name, (_, is_retouched) in self._pictures.items() if is_retouched}
        self._retouched = {pair.name for pair in pairs if pair.name in retouched and not pair.keyframe}
        pairs = [replace(p, keyframe=str(folder.keyframe(p.name))) if p.name in self._retouched else p for p in pairs]
        given = {pair.keyframe: pair.keyframe for pair in pairs if pair.keyframe}
        self._keyframes, self._unread_keyframes = _keys_of(given, GivenKeyframe.of)
        self._records, self._sizes, self._failures = folder.records(), folder.sizes(), folder.failures()
        self.entries = {pair.name: self._entry(pair) for pair in pairs}
        self.removed = {name: record for name, record in self._records.items() if name not in self.entries}
        self.unread = [*self._unread_videos.values(), *self._unread_products.values()]  # the reasons
        self.recorded = len(self._records)  # results, before this run

    def counts(self) -> Counter[str]:
        return Counter[str](entry.state for entry in self.entries.values()) + Counter(removed=len(self.removed))

    def due(self) -> list[Entry]:
        """The entries to render. What failed before comes last, or it would use up every limited run."""
        due = (entry for entry in self.entries.values() if self._is_due(entry.state))
        due = (entry for entry in due if not (self.keyframes_only and (entry.has_keyframe or entry.pair.keyframe)))
        return sorted(due, key=lambda entry: bool(entry.reason))

    def spec(self, pair: Pair) -> RenderSpec:
        keys, work = (self.video_keys[pair.video.id], self.product_keys[pair.product.id]), self.folder.work(pair.name)
        adjustment, root = Adjustment.of(pair.video, pair.product), self.preparer.cache.root
        keyframe = self._keyframes[pair.keyframe] if pair.keyframe else None
        return RenderSpec.of(self.renderer, keys, adjustment, pair.seed, root, work, pair.product.description, keyframe)

    def settle(self, name: str, record: Record | None, reason: str | None) -> None:
        """Notes how a pair ended: with a result, with a reason for its failure, or still pending."""
        entry = self.entries[name]
        entry.reason = reason
        if record:
            entry.state, entry.record = "current", record
            self.rendered.append(name)

    def settle_keyframe(self, name: str, is_made: bool, reason: str | None) -> None:
        self.entries[name].has_keyframe, self.entries[name].reason = is_made, reason
        if is_made:
            self.rendered.append(name)

    def load_warnings(self) -> None:
        """Reads what was noticed about each video and product, in this run or an earlier one."""
        with ThreadPoolExecutor(READERS) as pool:
            videos, products = (
                dict(zip(keys, pool.map(self.preparer.cache.warnings, keys.values()), strict=True))
                for keys in (self.video_keys, self.product_keys)
            )
        for entry in self.entries.values():
            entry.warnings = [*videos.get(entry.pair.video.id, ()), *products.get(entry.pair.product.id, ())]

    def failures(self) -> dict[str, Failure]:
        return {
            name: Failure(inputs_hash=entry.origin.inputs_hash, model_digest=self.renderer.digest, reason=entry.reason)
            for name, entry in self.entries.items()
            if entry.reason and entry.origin
        }

    def _origin(self, pair: Pair) -> Provenance | None:
        video, product = self.video_keys.get(pair.video.id), self.product_keys.get(pair.product.id)
        if not video or not product or pair.keyframe in self._unread_keyframes:
            return None
        keyframe = [self._keyframes[pair.keyframe].content] if pair.keyframe else []
        description = self._description_used(pair.product.description)
        adjustment = Adjustment.of(pair.video, pair.product)
        return Provenance(
            video_id=pair.video.id,
            product_id=pair.product.id,
            inputs_hash=fingerprint(video.identity, product.identity, *adjustment.hashed, pair.seed, *keyframe),
            video_sha256=video.content,
            image_sha256=product.content,
            seed=pair.seed,
            model=self.renderer.name,
            model_digest=self.renderer.digest,
            fingers_hash=video.fingers if pair.video.fingers else None,
            description_hash=description and fingerprint(description),
        )

    def _entry(self, pair: Pair) -> Entry:
        name, origin = pair.name, self._origin(pair)
        record = self._records.get(name) if name in self._sizes else None
        if not origin:
            reason = self._unread_videos.get(pair.video.id) or self._unread_products.get(pair.product.id)
            reason = reason or self._unread_keyframes[pair.keyframe or ""]
            return Entry(pair, "unusable", None, record, reason)
        if name in self._sizes and not (record and record.owns(self._sizes[name])):
            return Entry(pair, "unusable", None, None, self.folder.why_foreign(name, record))
        if name in self._retouched and not self._fits_its_picture(pair):
            remedy = "move it away, or name it as this pair's keyframe"
            return Entry(pair, "unusable", None, record, f"{pair.keyframe} was retouched for other inputs: {remedy}")
        entry = Entry(pair, record.state(origin, self._sizes[name]) if record else "new", origin, record)
        if made := self._pictures.get(name):
            entry.has_keyframe = name in self._retouched or made[0].origin.state(origin) == "current"
        if self._is_due(entry.state) and (failure := self._failures.get(name)):
            is_same_try = (failure.inputs_hash, failure.model_digest) == (origin.inputs_hash, origin.model_digest)
            entry.reason = failure.reason if is_same_try else None
        return entry

    def _fits_its_picture(self, pair: Pair) -> bool:
        """Whether a pair's inputs are still those from which its key frame's picture was made."""
        origin = self._origin(replace(pair, keyframe=None))
        return origin is not None and origin.inputs_hash == self._pictures[pair.name][0].origin.inputs_hash

    def _is_due(self, state: PairState) -> bool:
        return state in ("new", "changed") or (state == "stale" and self._refresh)


def _keys_of(rows: dict[str, Row], name: Callable[[Row], Keys]) -> tuple[dict[str, Keys], dict[str, str]]:
    """Computes the keys of the rows whose files can be read, and for the others the reason."""

    def attempt(row: Row) -> Keys | str:
        try:
            with reading_input():
                return name(row)
        except InputError as error:
            return str(error)
        except Exception as error:
            if not is_systemic(error):
                raise
            return f"{row if isinstance(row, str) else row.label} cannot be had: {reason_of(error)}"

    with ThreadPoolExecutor(READERS) as pool:
        found = dict(zip(rows, pool.map(attempt, rows.values()), strict=True))
    return (
        {name: keys for name, keys in found.items() if not isinstance(keys, str)},
        {name: reason for name, reason in found.items() if isinstance(reason, str)},
    )
