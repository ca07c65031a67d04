"""`hoi catalog`: plan -> track and cut out -> render -> encode and join -> results."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from hoi_core.catalog.estimate import Estimate
from hoi_core.catalog.folder import Folder
from hoi_core.catalog.pairs import REVIEW
from hoi_core.catalog.plan import Entry, Plan, Request
from hoi_core.catalog.results import write_results
from hoi_core.catalog.stages import Encode, Prepare, Preparing, Render, Rendering
from hoi_core.catalog.summary import counted, in_words, reasons
from hoi_core.errors import RunFailed
from hoi_core.lease import lease
from hoi_core.render.inputs import Inputs
from hoi_core.render.order import chunks_of, pieces_of
from hoi_pipelines.pools import Pool, rendering_pools
from hoi_pipelines.runtime import ray_session

log = logging.getLogger(__name__)
RESULTS_SECONDS, PROGRESS_SECONDS = 300, 30


def catalog(request: Request) -> list[dict[str, Any]]:
    """Returns the rows of `results.parquet`."""
    from hoi_pipelines.experiments import CatalogRun

    model, folder = request.model, Folder(request.out)
    with lease(folder.state / "lease", f"another catalog job is writing to {request.out}"):
        plan = Plan(request.pairs, model, folder, Inputs(model.recipe.tracking, request.cache, "cpu"))
        log.info("%s", counted(plan))
        folder.remove_partial_files()
        if request.prune:
            for name in list(plan.removed):
                folder.remove(name)
                del plan.removed[name]
            folder.remove_work_but(set(plan.entries))
        tracked, run, status = CatalogRun(model, request.out), _Run(plan, request), "FAILED"
        try:
            if due := plan.due(request.refresh)[: request.limit]:
                with ray_session():
                    run.work_through(due)
            status = "FINISHED"
        finally:
            rows = write_results(plan)
            tracked.finish(status, rows, run.finished)

    for line in reasons([entry for entry in plan.entries.values() if entry.reason]):
        log.warning("%s", line)
    counts = ", ".join(f"{count:,} {status}" for status, count in Counter(row["status"] for row in rows).most_common())
    log.info("this run rendered %d pairs; now %s. Review them at %s", len(run.finished), counts, request.out / REVIEW)
    return rows


class _Run:
    def __init__(self, plan: Plan, request: Request) -> None:
        self.plan, self.request, self.name = plan, request, uuid.uuid4().hex
        self.finished: list[str] = []
        self._open: dict[str, Entry] = {}
        self._saved = self._reported = time.monotonic()
        self._last_trouble = "a worker was lost"

    def work_through(self, due: list[Entry]) -> None:
        from hoi_pipelines.messages import RayCommons

        plan, hours = self.plan, self.request.max_gpu_hours
        device = self._pools()["inputs"].share.device
        if device != "cpu":
            plan.name_inputs(Inputs(plan.model.recipe.tracking, self.request.cache, device))
        self._open = {entry.pair.name: entry for entry in due}
        self._fail([entry for entry in due if not plan.has_same_inputs(entry)], "a file changed while it was read")
        for _ in self._rounds():
            if self._prepare_inputs():
                break

        estimate, ready = Estimate(plan, [plan.inputs]), list(self._open.values())
        chosen = estimate.within(ready, hours) if hours else ready
        self._open = {entry.pair.name: entry for entry in chosen}
        for entry in chosen:
            assert entry.origin
            entry.origin.flops, entry.reason = estimate.flops(entry.pair), None
        if plan.model.bundle:
            log.info(
                "rendering %d pairs: about %s, %s", len(chosen), in_words(estimate.hours(chosen)), estimate.assumption
            )
        write_results(plan)
        is_capped = len(chosen) < len(ready)
        for round_ in self._rounds():
            is_capped |= self._render(RayCommons(self.name, round_, hours))
        if is_capped:
            log.info("--max-gpu-hours %g is reached; run the command again to go on", hours)

    def _rounds(self) -> Iterator[int]:
        """A lost worker takes its message with it, so what is still open goes round again."""
        from hoi_pipelines.streaming import TRIES

        round_ = in_vain = 0
        while before := len(self._open):
            if in_vain > TRIES + self.plan.model.recipe.cluster.restarts:
                raise RunFailed(
                    f"{before} pairs are not done after {round_} rounds, and a rerun resumes them: {self._last_trouble}"
                )
            if round_:
                log.warning("%s: another round for %d pairs", self._last_trouble, before)
            yield round_
            round_, in_vain = round_ + 1, (in_vain + 1) * (len(self._open) == before)

    def _prepare_inputs(self) -> bool:
        """Whether all that the open pairs need is in the cache now."""
        from hoi_pipelines.messages import exchange

        plan, needing = self.plan, dict[str, list[Entry]]()
        for entry in self._open.values():
            needing.setdefault(f"video {entry.pair.video.id}", []).append(entry)
            needing.setdefault(f"product {entry.pair.product.id}", []).append(entry)
        videos = [
            Preparing(name=f"video {key}", video=(plan.videos[key], keys)) for key, keys in plan.video_keys.items()
        ]
        products = [
            Preparing(name=f"product {key}", product=(plan.products[key], keys))
            for key, keys in plan.product_keys.items()
        ]
        messages = [one for one in videos + products if one.name in needing and not plan.inputs.has(one.keys)]
        if not (waiting := {message.name for message in messages}):
            return True
        to_track = sum(bool(message.video) for message in messages)
        log.info("tracking %d videos and cutting out %d products", to_track, len(messages) - to_track)
        pool = self._pools()["inputs"].at_most(len(messages))
        stage = partial(Prepare, plan.model, plan.folder, self.request.cache, pool.share.device)
        for message in exchange(messages, [(stage, pool)], self.name):
            if message.ending == "again":
                self._last_trouble = message.reason
                continue
            waiting.discard(message.name)
            if message.ending == "failed":
                self._fail(needing[message.name], message.reason)
            self._report(f"{len(waiting)} videos and products to go")
        return not waiting

    def _render(self, commons: Any) -> bool:
        """Whether the cap stopped it."""
        from hoi_pipelines.messages import exchange

        plan, model, is_capped = self.plan, self.plan.model, False
        messages = list(self._messages())
        pools = self._pools()
        encoders = pools["encode"] if model.bundle else pools["encode"].at_most(len(messages))
        stages: list[tuple[Any, Pool]] = [(partial(Encode, model, plan.folder, commons), encoders)]
        if model.bundle:
            renderers = pools["render"].at_most(len(messages))
            stages.insert(0, (partial(Render, model, plan.folder, commons, renderers.share.device), renderers))
        for message in exchange(messages, stages, self.name):
            if message.ending == "again":
                self._last_trouble = message.reason
            elif entry := self._open.pop(message.name, None):
                is_capped |= message.ending == "capped"
                if message.ending == "failed":
                    entry.reason = message.reason
                elif message.record:
                    entry.state, entry.record = "current", message.record
                    self.finished.append(message.name)
            self._report(f"{len(self.finished)} pairs done, {len(self._open)} to go")
        if self._open:
            plan.look_again(self._open.values())
            self.finished += (silently := [name for name, entry in self._open.items() if entry.state == "current"])
            self._open = {name: entry for name, entry in self._open.items() if name not in silently}
        return is_capped

    def _messages(self) -> Iterator[Rendering]:
        plan = self.plan
        pieces = cache(lambda keys: pieces_of(plan.inputs.prepared.survey(keys).boxes))
        for name, entry in self._open.items():
            assert entry.origin
            order = plan.order(entry.pair)
            for piece in pieces(order.video):
                message = Rendering(name=name, order=order, origin=entry.origin, piece=(piece.start, piece.stop))
                yield from [message] if plan.model.bundle else message.in_parts(chunks_of(piece, plan.model.recipe))

    def _pools(self) -> dict[str, Pool]:
        from hoi_pipelines.resources import can_grow, live_nodes

        return rendering_pools(self.plan.model.recipe, bool(self.plan.model.bundle), live_nodes(), can_grow)

    def _fail(self, entries: list[Entry], reason: str) -> None:
        for entry in entries:
            if self._open.pop(entry.pair.name, None):
                entry.reason = reason

    def _report(self, progress: str) -> None:
        if (now := time.monotonic()) - self._reported > PROGRESS_SECONDS:
            log.info("%s", progress)
            self._reported = now
        if now - self._saved > RESULTS_SECONDS:
            write_results(self.plan)
            self._saved = now
