"""Takes a catalog's pairs through Ray Data: track and cut out, then render -> encode and join.

A lost worker takes its message with it, so whatever is still open after a round goes into another.
"""

import logging
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from hoi_core.catalog.estimate import CatalogEstimate
from hoi_core.catalog.plan import CatalogPlan, Entry
from hoi_core.catalog.results import write_results
from hoi_core.catalog.stages import EncodeChunks, Prepare, Render, ToPrepare, ToRender
from hoi_core.catalog.summary import in_words
from hoi_core.errors import RunFailed
from hoi_core.listing import files_under
from hoi_core.progress import progress
from hoi_core.render.plan import chunks_of, segments_of
from hoi_pipelines.cluster.nodes import can_grow, live_nodes
from hoi_pipelines.cluster.pools import Pool, rendering_pools
from hoi_pipelines.messages import Kind, RayCommons, exchange
from hoi_pipelines.streaming import TRIES

log = logging.getLogger(__name__)
RESULTS_SECONDS = 300
MESSAGES_A_WAVE = 20_000  # each is a block that the driver holds
TROUBLES_A_WORKER = 6  # in a row, with nothing finished in between


class Rounds:
    def __init__(self, plan: CatalogPlan) -> None:
        self.plan, self.model, self._name = plan, plan.model, uuid.uuid4().hex
        self.finished: list[str] = []
        self.gpu_seconds = 0.0
        self._open: dict[str, Entry] = {}
        self._troubles: Counter[str] = Counter()
        self._saved = time.monotonic()

    def work_through(self, due: list[Entry], gpu_hours: float | None) -> None:
        self._open = {entry.pair.name: entry for entry in due}
        for _ in self._rounds():
            if self._prepare_inputs():
                break

        estimate, ready = CatalogEstimate(self.plan), list(self._open.values())
        chosen = estimate.within(ready, gpu_hours)
        self._open = {entry.pair.name: entry for entry in chosen}
        for entry in chosen:
            assert entry.origin
            entry.origin.flops, entry.reason = estimate.flops(entry.pair), None
        if self.model.denoises and chosen:
            hours = in_words(estimate.hours(chosen))
            log.info("rendering %d pairs: about %s, %s", len(chosen), hours, estimate.assumption)
        write_results(self.plan)
        endings = set(progress(self._render_all(gpu_hours), len(chosen), "rendering pairs"))
        if "capped" in endings or len(chosen) < len(ready):
            log.info("--max-gpu-hours %g is reached; run the command again to go on", gpu_hours)

    def _render_all(self, gpu_hours: float | None) -> Iterator[str | None]:
        """How each pair ended."""
        for round_ in self._rounds():
            commons = RayCommons(self._name, round_, gpu_hours)
            for wave in self._waves():
                yield from self._render(wave, commons)
            self._look_again()

    def _rounds(self) -> Iterator[int]:
        def standing() -> tuple[int, int]:
            return len(self._open), len(files_under(self.plan.folder.state / "work"))

        round_ = in_vain = 0
        while self._open:
            if in_vain > TRIES + self.model.recipe.cluster.restarts:
                raise RunFailed(f"workers keep dying, and {len(self._open)} pairs are not done (a rerun resumes them)")
            if round_:
                log.warning("a worker was lost or failed: another round for %d pairs", len(self._open))
            before = standing()
            yield round_
            round_, in_vain = round_ + 1, (in_vain + 1) * (standing() == before)

    def _prepare_inputs(self) -> bool:
        """Whether all that the open pairs need is in the cache now."""
        plan, needing, wanted = self.plan, defaultdict(list), {}
        for entry in self._open.values():
            video, product = entry.pair.video, entry.pair.product
            for message in (
                ToPrepare(name=f"video {video.id}", video=(video, plan.video_keys[video.id])),
                ToPrepare(name=f"product {product.id}", product=(product, plan.product_keys[product.id])),
            ):
                needing[message.name].append(entry)
                wanted[message.name] = message
        waiting = {name: message for name, message in wanted.items() if not plan.inputs.has(message.keys)}
        if not waiting:
            return True
        messages = sorted(waiting.values(), key=lambda message: not message.video)  # the slow ones first
        to_track = sum(bool(message.video) for message in messages)
        log.info("tracking %d videos and cutting out %d products", to_track, len(messages) - to_track)
        pool = self._pools()["inputs"].at_most(len(messages))
        stage = partial(Prepare, self.model, plan.folder, plan.inputs.cache, pool.share.device)
        for message in progress(self._exchange(messages, [(stage, pool)]), len(messages), "tracking and cutting out"):
            waiting.pop(message.name, None)
            for entry in needing[message.name] if message.ending == "failed" else ():
                if self._open.pop(entry.pair.name, None):
                    entry.reason = message.reason
        return not waiting

    def _waves(self) -> Iterator[list[ToRender]]:
        plan, wave = self.plan, list[ToRender]()
        segments = cache(lambda keys: segments_of(plan.inputs.prepared.summary(keys).boxes))
        for name, entry in list(self._open.items()):
            assert entry.origin
            if len(wave) >= MESSAGES_A_WAVE:
                yield wave
                wave = []
            order = plan.order(entry.pair)
            for segment in segments(order.video):
                message = ToRender(name=name, order=order, origin=entry.origin, segment=(segment.start, segment.stop))
                wave += [message] if self.model.denoises else message.in_parts(chunks_of(segment, self.model.recipe))
        yield wave

    def _render(self, wave: list[ToRender], commons: RayCommons) -> Iterator[str | None]:
        model, folder, pools = self.model, self.plan.folder, self._pools()
        encoders = pools["encode"] if model.denoises else pools["encode"].at_most(len(wave))
        stages: list[tuple[Any, Pool]] = [(partial(EncodeChunks, model, folder, commons), encoders)]
        if model.denoises:
            renderers = pools["render"].at_most(len(wave))
            stages.insert(0, (partial(Render, model, folder, commons, renderers.share.device), renderers))
        try:
            for message in self._exchange(wave, stages):
                if entry := self._open.pop(message.name, None):
                    if message.ending == "failed":
                        entry.reason = message.reason
                    elif message.record:
                        entry.state, entry.record = "current", message.record
                        self.finished.append(message.name)
                    yield message.ending
        finally:
            self.gpu_seconds = commons.spent()

    def _exchange(self, messages: list[Kind], stages: list[tuple[Any, Pool]]) -> Iterator[Kind]:
        """What met a failing machine or store is held back for the next round, and fails in its third."""
        in_a_row, troubled = 0, set()
        for message in exchange(messages, stages, self._name):
            if time.monotonic() - self._saved > RESULTS_SECONDS:
                write_results(self.plan)
                self._saved = time.monotonic()
            if message.ending != "again":
                in_a_row = 0
                yield message
                continue
            if (in_a_row := in_a_row + 1) > TROUBLES_A_WORKER * stages[0][1].count:
                raise RunFailed(f"the workers keep failing (a rerun resumes): {message.reason}")
            if message.name not in troubled:
                log.warning("%s: %s", message.name, message.reason)
                troubled.add(message.name)
                self._troubles[message.name] += 1
                if self._troubles[message.name] >= TRIES:
                    yield message.model_copy(update={"ending": "failed"})

    def _look_again(self) -> None:
        """A worker may have finished a pair and died before it could say so."""
        for name, entry in list(self._open.items()):
            if entry.origin and (record := self.plan.folder.current_record(name, entry.origin)):
                entry.state, entry.record = "current", record
                self.finished.append(name)
                del self._open[name]

    def _pools(self) -> dict[str, Pool]:
        return rendering_pools(self.model.recipe, self.model.denoises, live_nodes(), can_grow)
