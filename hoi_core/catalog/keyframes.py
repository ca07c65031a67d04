"""`hoi catalog --keyframes-only`: a picture of each pair's first key frame. Its stored window serves the full run."""

import io
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from PIL import Image, PngImagePlugin

from hoi_core.catalog.folder import Folder, KeyframeRecord, Provenance
from hoi_core.catalog.stages import GPU_SECONDS
from hoi_core.render.plan import RenderSpec, plan_cache
from hoi_core.render.renderer import Renderer
from hoi_core.render.worker import WindowWorker
from hoi_core.stages import Counters, WorkItem


@dataclass(frozen=True)
class KeyframeItem(WorkItem):
    pair: str
    spec: RenderSpec
    origin: Provenance
    record: KeyframeRecord | None = None  # once it is made; without one, the budget was spent

    @property
    def name(self) -> str:
        return self.pair


class KeyframeStage:
    def __init__(self, renderer: Renderer, folder: Folder, counters: Counters, budget: float, device: str) -> None:
        """`budget` is the GPU seconds of all workers together."""
        self._renderer, self._folder, self._counters, self._device = renderer, folder, counters, device
        self._plan_of, self._budget = plan_cache(renderer), budget

    def __call__(self, item: KeyframeItem) -> Iterator[KeyframeItem]:
        plan = self._plan_of(item.spec)
        for task in plan.windows_making(plan.first_frame):
            if self._counters.get(GPU_SECONDS) >= self._budget:
                yield item
                return
            worker, began = self._worker, time.monotonic()
            worker.run([(plan, task)])
            self._counters.add(GPU_SECONDS, time.monotonic() - began)
        ((_, _, frame),) = plan.compose(plan.first_frame)
        (info := PngImagePlugin.PngInfo()).add_text("Comment", self._renderer.notice(plan.seed))
        Image.fromarray(frame).save(png := io.BytesIO(), "PNG", compress_level=1, pnginfo=info)
        yield replace(item, record=self._folder.save_keyframe(item.pair, item.origin, png.getvalue()))

    @cached_property
    def _worker(self) -> WindowWorker:
        return WindowWorker(self._renderer, self._device, ["keyframe" if self._renderer.keyframes else "video"])
