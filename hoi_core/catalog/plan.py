"""Compares the pairs that are asked for with what the folder holds."""

from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

from upath import UPath

from hoi_core.catalog.folder import Failure, Folder, Origin, Record
from hoi_core.catalog.pairs import Pair
from hoi_core.errors import InputError, reading_input
from hoi_core.media.tables import ProductRow, VideoRow
from hoi_core.render.inputs import Inputs
from hoi_core.render.model import Model
from hoi_core.render.order import Order
from hoi_core.render.prepared import ProductKeys, VideoKeys
from hoi_core.store import fingerprint

State: TypeAlias = Literal["new", "changed", "stale", "current", "unusable"]
Keys = TypeVar("Keys", VideoKeys, ProductKeys)
Row = TypeVar("Row", VideoRow, ProductRow)
READERS = 8  # threads that hash files


@dataclass(frozen=True)
class Request:
    pairs: list[Pair]
    model: Model
    out: UPath
    cache: UPath
    limit: int | None = None
    max_gpu_hours: float | None = None
    refresh: bool = False
    prune: bool = False


@dataclass
class Entry:
    pair: Pair
    state: State
    origin: Origin | None = None  # of the result that is asked for; None if an input cannot be read
    record: Record | None = None  # of the result that is there
    reason: str | None = None  # why it failed, in this run or the last that tried


class Plan:
    def __init__(self, pairs: list[Pair], model: Model, folder: Folder, inputs: Inputs) -> None:
        self.model, self.folder = model, folder
        self.videos, self.products = {p.video.id: p.video for p in pairs}, {p.product.id: p.product for p in pairs}
        self.name_inputs(inputs)
        self._records, self._sizes, self._failures = folder.records(), folder.sizes(), folder.failures()
        self.entries = {pair.name: self._entry(pair) for pair in pairs}
        self.removed = {name: record for name, record in self._records.items() if name not in self.entries}

    def name_inputs(self, inputs: Inputs) -> None:
        """The cache's names depend on the device that tracks, and the pairs' states do not."""
        self.inputs, for_draft = inputs, self.model.renderer == "draft"
        self.video_keys, self._unread_videos = _named(self.videos, lambda row: inputs.name_video(row, for_draft))
        self.product_keys, self._unread_products = _named(self.products, inputs.name_product)

    def counts(self) -> Counter[str]:
        return Counter[str](entry.state for entry in self.entries.values()) + Counter(removed=len(self.removed))

    def due(self, refresh: bool) -> list[Entry]:
        """What failed before comes last, or it would use up every limited run."""
        states = ("new", "changed", "stale") if refresh else ("new", "changed")
        return sorted((entry for entry in self.entries.values() if entry.state in states), key=lambda e: bool(e.reason))

    def has_same_inputs(self, entry: Entry) -> bool:
        """Whether its files are still those that the plan began with."""
        return self._origin(entry.pair) == (entry.origin and entry.origin.model_copy(update={"flops": 0}))

    def order(self, pair: Pair) -> Order:
        return Order(
            video=self.video_keys[pair.video.id],
            product=self.product_keys[pair.product.id],
            scale=pair.scale,
            rotate=pair.rotate,
            seed=pair.seed,
            renderer=self.model.renderer,
            model=self.model.digest,
            cache=str(self.inputs.cache),
            work=str(self.folder.work(pair.name)),
        )

    def look_again(self, entries: Iterable[Entry]) -> None:
        """A worker may have finished a pair and died before it could say so."""
        self._records, self._sizes = self.folder.records(), self.folder.sizes()
        for entry in entries:
            if entry.origin and self._state(entry.pair.name, entry.origin) == "current":
                entry.state, entry.record, entry.reason = "current", self._records[entry.pair.name], None

    def failures(self) -> dict[str, Failure]:
        return {
            name: Failure(inputs_hash=entry.origin.inputs_hash, model_digest=self.model.digest, reason=entry.reason)
            for name, entry in self.entries.items()
            if entry.reason and entry.origin
        }

    def _origin(self, pair: Pair) -> Origin | None:
        video, product = self.video_keys.get(pair.video.id), self.product_keys.get(pair.product.id)
        if not video or not product:
            return None
        return Origin(
            video_id=pair.video.id,
            product_id=pair.product.id,
            inputs_hash=fingerprint(video.identity, product.identity, pair.scale, pair.rotate, pair.seed),
            video_sha256=video.content,
            image_sha256=product.content,
            seed=pair.seed,
            model=self.model.name,
            model_digest=self.model.digest,
        )

    def _entry(self, pair: Pair) -> Entry:
        name, origin = pair.name, self._origin(pair)
        record = self._records.get(name) if name in self._sizes else None
        if not origin:
            reason = self._unread_videos.get(pair.video.id) or self._unread_products[pair.product.id]
            return Entry(pair, "unusable", None, record, reason)
        if name in self._sizes and not record:
            reason = f"{self.folder.result(name)} exists, and this catalog has no record of making it: move it away"
            return Entry(pair, "unusable", None, None, reason)
        state, failure = self._state(name, origin), self._failures.get(name)
        is_same_try = failure and (failure.inputs_hash, failure.model_digest) == (origin.inputs_hash, self.model.digest)
        return Entry(
            pair, state, origin, record, failure.reason if failure and is_same_try and state != "current" else None
        )

    def _state(self, name: str, wanted: Origin) -> State:
        if not (record := self._records.get(name)) or name not in self._sizes:
            return "new"
        if record.origin.inputs_hash != wanted.inputs_hash or record.outcome.size != self._sizes[name]:
            return "changed"
        return "current" if record.origin.model_digest == wanted.model_digest else "stale"


def _named(rows: dict[str, Row], name: Callable[[Row], Keys]) -> tuple[dict[str, Keys], dict[str, str]]:
    """The keys of the rows whose files can be read, and for the others the reason."""

    def attempt(row: Row) -> Keys | str:
        try:
            with reading_input():
                return name(row)
        except InputError as error:
            return str(error)

    with ThreadPoolExecutor(READERS) as pool:
        found = dict(zip(rows, pool.map(attempt, rows.values()), strict=True))
    return (
        {name: keys for name, keys in found.items() if not isinstance(keys, str)},
        {name: reason for name, reason in found.items() if isinstance(reason, str)},
    )
