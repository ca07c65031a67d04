"""The stages of `hoi catalog` after its inputs are prepared: denoise the windows, and encode and join the chunks."""

import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property

from hoi_core.catalog.folder import Folder, Provenance, Record
from hoi_core.listing import files_under, remove_folder
from hoi_core.media.sound import Sound
from hoi_core.render.chunks import encode_chunk, is_encoded, join_chunks
from hoi_core.render.plan import RenderSpec, plan_cache
from hoi_core.render.renderer import Renderer
from hoi_core.render.tasks import ChunkTask
from hoi_core.render.worker import WindowWorker
from hoi_core.stages import Counters, WorkItem
from hoi_core.store import copy_file

GPU_SECONDS = "gpu seconds"  # the counter of the DiTs' time


@dataclass(frozen=True)
class RenderItem(WorkItem):
    """A segment of one pair. `RenderStage` turns it into an item for each `chunk`; the last ends the pair."""

    pair: str
    spec: RenderSpec
    origin: Provenance
    segment: range
    chunk: range | None = None
    record: Record | None = None  # once the pair is finished
    is_over_budget: bool = False

    @property
    def name(self) -> str:
        return self.pair

    def attempt_key(self) -> Hashable:
        """For a segment it counts the stored files too, since a long shot may outlive many spot nodes."""
        return self.chunk or (self.segment, len(files_under(self.spec.folder)))


class RenderStage:
    """Walks a segment's tasks on a GPU, and hands each chunk on as soon as its windows are stored."""

    def __init__(self, renderer: Renderer, folder: Folder, counters: Counters, budget: float, device: str) -> None:
        """`budget` is the GPU seconds of all workers together."""
        self._renderer, self._folder, self._counters, self._device = renderer, folder, counters, device
        self._plan_of, self._budget, self._window_seconds = plan_cache(renderer), budget, 0.0

    def __call__(self, item: RenderItem) -> Iterator[RenderItem]:
        if record := self._folder.current_record(item.pair, item.origin):  # its worker died before it could say so
            yield replace(item, record=record)
            return
        plan = self._plan_of(item.spec)
        if item.spec.keyframe and item.segment.start == plan.first_frame.start:
            plan.check_keyframe()  # which refuses an unfit one, before the weights are loaded
        last_chunk = plan.tasks(item.segment)[-1]  # handed on even if it is stored, so that the pair is joined
        for task in dict.fromkeys([*plan.pending([item.segment]), last_chunk]):
            if isinstance(task, ChunkTask):
                yield replace(item, chunk=task.frames)
            elif self._counters.get(GPU_SECONDS) + self._window_seconds >= self._budget:
                yield replace(item, is_over_budget=True)
                return
            else:
                worker, began = self._worker, time.monotonic()
                worker.run([(plan, task)])
                self._window_seconds = time.monotonic() - began
                self._counters.add(GPU_SECONDS, self._window_seconds)

    @cached_property
    def _worker(self) -> WindowWorker:
        return WindowWorker(self._renderer, self._device)


class EncodeStage:
    """Composes, checks and encodes a chunk on a CPU. Whoever stores a pair's last chunk also joins them."""

    def __init__(self, renderer: Renderer, folder: Folder, counters: Counters, wave: str) -> None:
        """A claim to join a pair lasts for one `wave`, so that a dead worker's does not block the next."""
        self._folder, self._counters, self._wave, self._plan_of = folder, counters, wave, plan_cache(renderer)

    def __call__(self, item: RenderItem) -> Iterator[RenderItem]:
        folder, pair = self._folder, item.pair
        if (record := item.record or folder.current_record(pair, item.origin)) or not item.chunk:
            yield replace(item, record=record)
            return
        plan = self._plan_of(item.spec)
        encode_chunk(plan, plan.chunk(item.chunk))
        if not is_encoded(plan) or self._counters.add(("join", self._wave, pair), 1) > 1:
            return
        with join_chunks(plan, folder.result(pair), Sound.of(plan.video)) as (outcome, preview):
            record = Record(origin=item.origin, outcome=outcome, finished_at=datetime.now(UTC))
            replaces = folder.size_to_replace(pair)
            copy_file(preview, folder.preview(pair))
            folder.save_record(pair, record.model_copy(update={"replaces": replaces}))
        if replaces is not None:
            folder.save_record(pair, record)
        remove_folder(folder.work(pair))
        yield replace(item, record=record)
