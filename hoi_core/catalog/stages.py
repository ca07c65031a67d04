"""What a catalog's workers do. A stage lives as long as its actor, takes one message and hands on any number."""

import time
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal, Protocol

from pydantic import BaseModel
from upath import UPath

from hoi_core.catalog.folder import Folder, Provenance, Record
from hoi_core.inputs.cache import ProductKeys, VideoKeys
from hoi_core.inputs.preparer import InputPreparer
from hoi_core.listing import files_under, remove_folder
from hoi_core.media.sound import Sound
from hoi_core.render.chunks import encode_chunk, joined
from hoi_core.render.plan import PlanCache, RenderSpec, chunks_of
from hoi_core.render.renderer import Renderer
from hoi_core.render.windows import WindowWorker
from hoi_core.store import copy_file
from hoi_core.tables.rows import ProductRow, VideoRow

CHUNKS_A_MESSAGE = 4


class Message(BaseModel):
    name: str
    # `again`: the store or the machine failed. `fatal`: a model cannot be loaded. `capped`: the GPU hours are spent.
    ending: Literal["done", "failed", "again", "fatal", "capped"] | None = None
    reason: str = ""

    def files_stored(self) -> int:
        return 0


class ToPrepare(Message):
    video: tuple[VideoRow, VideoKeys] | None = None
    product: tuple[ProductRow, ProductKeys] | None = None

    @property
    def keys(self) -> VideoKeys | ProductKeys:
        return next(given[1] for given in (self.video, self.product) if given)


class ToRender(Message):
    """A piece of one pair, or some of its chunks."""

    order: RenderSpec
    origin: Provenance
    segment: tuple[int, int]
    chunks: list[tuple[int, int]] = []
    record: Record | None = None

    def files_stored(self) -> int:
        return len(files_under(self.order.folder))

    def in_parts(self, chunks: list[range]) -> list["ToRender"]:
        edges = [(chunk.start, chunk.stop) for chunk in chunks]
        firsts = range(0, len(edges), CHUNKS_A_MESSAGE)
        return [self.model_copy(update={"chunks": edges[first : first + CHUNKS_A_MESSAGE]}) for first in firsts]


class Commons(Protocol):
    """What the workers of one run share."""

    def claim(self, name: str) -> bool:
        """True for the first that asks."""
        ...

    def spend(self, seconds: float) -> None: ...
    def seconds_left(self) -> float: ...


class Prepare:
    def __init__(self, model: Renderer, folder: Folder, cache: UPath, device: str) -> None:
        self._folder, self._inputs = folder, InputPreparer(model.recipe.tracking, cache, device)

    def __call__(self, message: ToPrepare) -> list[ToPrepare]:
        if message.video:
            self._inputs.prepare_video(*message.video, self._folder.candidates(message.video[0].id))
        if message.product:
            self._inputs.prepare_product(*message.product)
        return [message.model_copy(update={"ending": "done"})]


class Render:
    def __init__(self, model: Renderer, folder: Folder, commons: Commons, device: str) -> None:
        self._model, self._folder, self._commons, self._device = model, folder, commons, device
        self._desk, self._step_seconds = PlanCache(model.recipe), 0.0

    def __call__(self, message: ToRender) -> list[ToRender]:
        if self._folder.current_record(message.name, message.origin):
            return []
        tasks, segment = self._desk.tasks(message.order), range(*message.segment)
        for step in tasks.open_steps(segment, tasks.stored()):
            if self._commons.seconds_left() <= self._step_seconds:
                return [message.model_copy(update={"ending": "capped"})]
            worker, began = self._worker, time.monotonic()
            worker.render([(tasks, step)])
            self._step_seconds = time.monotonic() - began
            self._commons.spend(self._step_seconds)
        return message.in_parts(chunks_of(segment, tasks.recipe))

    @cached_property
    def _worker(self) -> WindowWorker:
        return WindowWorker(self._model, self._device)


class EncodeChunks:
    """Whoever stores a pair's last chunk also joins them."""

    def __init__(self, model: Renderer, folder: Folder, commons: Commons) -> None:
        self._folder, self._commons, self._desk = folder, commons, PlanCache(model.recipe)

    def __call__(self, message: ToRender) -> list[ToRender]:
        folder, name, tasks = self._folder, message.name, self._desk.tasks(message.order)
        for chunk in message.chunks:
            if folder.current_record(name, message.origin):  # a rerun can finish before all its messages have come
                return []
            encode_chunk(tasks, range(*chunk))
        if tasks.open_chunks(tasks.all_chunks, tasks.stored()) or not self._commons.claim(name):
            return []
        with joined(tasks, folder.result(name), Sound.of(tasks.video)) as (outcome, preview):
            record = Record(origin=message.origin, outcome=outcome, finished_at=datetime.now(UTC))
            copy_file(preview, folder.preview(name))
            folder.save_record(name, record)
        remove_folder(folder.work(name))
        return [message.model_copy(update={"ending": "done", "record": record})]
