"""`hoi catalog`: plan; track and cut out; render -> encode and join; prune; report."""

import logging
import math
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from hoi_core.catalog.estimate import CatalogEstimate, Tally, counted, in_words, reasons, warnings
from hoi_core.catalog.keyframes import KeyframeItem, KeyframeStage
from hoi_core.catalog.plan import CatalogPlan, Entry, Request
from hoi_core.catalog.prune import prune, too_many, unreadable_input
from hoi_core.catalog.results import STATUSES, write_results
from hoi_core.catalog.stages import GPU_SECONDS, EncodeStage, RenderItem, RenderStage
from hoi_core.errors import InputError, RunFailed
from hoi_core.inputs.prompts import PromptEmbedder, PromptItem, prompt_path
from hoi_core.inputs.stage import InputItem, InputStage
from hoi_core.lease import lease
from hoi_core.listing import files_under
from hoi_core.progress import progress
from hoi_core.recipe import Recipe
from hoi_core.render.tasks import chunks_of, segments_of
from hoi_core.stages import StageWorker
from hoi_core.tables.pairs import REVIEW
from hoi_core.tables.rows import VideoRow
from hoi_pipelines.cluster.pools import rendering_pools
from hoi_pipelines.executor import Executor, JobStage, open_executor
from hoi_pipelines.mlflow_runs import CatalogRun

log = logging.getLogger(__name__)
PROMPTS_A_WORKER = 500  # loading its text encoders takes about as long
RESULTS_SECONDS = 300  # between two writes of results.parquet


def catalog(request: Request) -> tuple[Tally, list[dict[str, Any]]]:
    """Renders the pairs that are due. Returns the counts, and the rows of `results.parquet`."""
    folder, renderer = request.folder, request.renderer
    with lease(folder.state / "lease", f"another catalog job is writing to {folder.root}") as held:
        plan = CatalogPlan(request)
        log.info("%s", counted(plan))
        if request.prune and (refusal := too_many(plan, request.confirm_prune)):
            raise InputError(refusal)  # at once, since the wrong table would cost GPU hours too
        folder.remove_partial_files()
        plan.load_warnings()
        mlflow_run, status, gpu_seconds = CatalogRun(renderer, folder.root), "FAILED", 0.0
        try:
            if due := plan.due()[: request.limit]:
                with open_executor(renderer.recipe) as executor:
                    files = [url for entry in due for url in entry.pair.files]
                    executor.require_shared([folder.root, request.cache], files + renderer.files, renderer.pretrained)
                    ready = _prepare_inputs(executor, plan, due)
                    plan.load_warnings()
                    try:
                        _render_within(executor, plan, ready, request.max_gpu_hours)
                    finally:
                        gpu_seconds = executor.counters.get(GPU_SECONDS)
            if request.prune and (refusal := unreadable_input(plan, request.confirm_prune)):
                log.warning("%s", refusal)
            elif request.prune:
                prune(plan, held)
            status = "FINISHED"
        finally:
            rows = []
            try:
                held.check()
                rows = write_results(plan)
            finally:
                mlflow_run.finish(status if rows else "FAILED", rows, plan.rendered, gpu_seconds)

    for line in (*warnings(plan), *reasons([entry for entry in plan.entries.values() if entry.reason])):
        log.warning("%s", line)
    counts = Counter(row["status"] for row in rows)
    now = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    made = f"{len(plan.rendered)} {'key frames' if request.keyframes_only else 'pairs'}"
    log.info("this run rendered %s; now %s. Review them at %s", made, now, folder.root / REVIEW)
    return Tally({name: counts[name] for name in STATUSES}, len(plan.rendered), gpu_seconds / 3600), rows


def on_the_tracking_pool(
    executor: Executor, recipe: Recipe, make_worker: Callable[[str], StageWorker], items: list[Any]
) -> list[JobStage]:
    """Makes a one-stage job for small models, such as SAM or DINOv2. `make_worker` is given their device."""
    pool = rendering_pools(recipe, False, executor.capacity())["inputs"].at_most(len(items))
    return [JobStage(partial(make_worker, pool.device), pool)]


def _prepare_inputs(executor: Executor, plan: CatalogPlan, due: list[Entry]) -> list[Entry]:
    """Fills the cache, and returns the entries whose video and product are both in it."""
    recipe, pairs = plan.renderer.recipe, [entry.pair for entry in due]
    videos = {pair.video.id: InputItem(pair.video, plan.video_keys[pair.video.id]) for pair in pairs}
    products = {pair.product.id: InputItem(pair.product, plan.product_keys[pair.product.id]) for pair in pairs}
    items = [item for item in (*videos.values(), *products.values()) if item.keys and not plan.preparer.has(item.keys)]
    if items:
        to_track = sum(isinstance(item.row, VideoRow) for item in items)
        log.info("tracking %d videos and cutting out %d products", to_track, len(items) - to_track)
    stage = partial(InputStage, recipe, plan.preparer.cache.root, plan.folder.state / "candidates")
    results = executor.run(items, partial(on_the_tracking_pool, executor, recipe, stage), outages_fail_items=True)
    errors = {item.name: error for ((item, error),) in progress(results, len(items), "tracking and cutting out")}
    ready = []
    for entry in due:
        if error := errors.get(entry.pair.video.label) or errors.get(entry.pair.product.label):
            entry.reason = error.reason
        else:
            ready.append(entry)
    return ready


def _render_within(executor: Executor, plan: CatalogPlan, ready: list[Entry], gpu_hours: float | None) -> None:
    """Renders the entries that fit into `gpu_hours`, or their key frames."""
    estimate = CatalogEstimate(plan)
    chosen = estimate.within(ready, gpu_hours)
    for entry in chosen:
        assert entry.origin
        entry.origin.flops, entry.reason = estimate.flops(entry.pair), None
    if plan.renderer.denoises and chosen:
        log.info("rendering %d pairs: about %s, %s", len(chosen), in_words(estimate.hours(chosen)), estimate.assumption)
    write_results(plan)
    _embed_prompts(executor, plan, chosen)
    render = _make_keyframes if plan.keyframes_only else _render
    if render(executor, plan, chosen, 3600 * (gpu_hours or math.inf)) or len(chosen) < len(ready):
        log.info("--max-gpu-hours %g is reached; run the command again to go on", gpu_hours)


def _embed_prompts(executor: Executor, plan: CatalogPlan, entries: list[Entry]) -> None:
    """Embeds the products' prompts that the cache lacks. Those workers are gone before any DiT is loaded."""
    renderer, root = plan.renderer, plan.preparer.cache.root
    prompts = {one for text in {entry.pair.product.description for entry in entries} for one in renderer.prompts(text)}
    stored = set(files_under(root / "prompts")) if prompts else set()
    items = [PromptItem(prompt) for prompt in prompts if prompt_path(root, prompt).name not in stored]

    def stages(items: list[PromptItem]) -> list[JobStage]:
        return on_the_tracking_pool(executor, renderer.recipe, partial(PromptEmbedder, root), items[::PROMPTS_A_WORKER])

    for ((_, error),) in progress(executor.run(items, stages), len(items), "embedding prompts"):
        if error:
            raise RunFailed(f"a prompt could not be embedded: {error.reason}")


def _make_keyframes(executor: Executor, plan: CatalogPlan, entries: list[Entry], budget: float) -> bool:
    """Makes the entries' key frames. Returns whether the `budget`, in GPU seconds, ran out."""

    def stages(items: list[KeyframeItem]) -> list[JobStage]:
        pools = rendering_pools(renderer.recipe, renderer.denoises, executor.capacity())
        pool = pools["render" if renderer.denoises else "encode"].at_most(len(items))
        return [JobStage(partial(KeyframeStage, renderer, plan.folder, executor.counters, budget, pool.device), pool)]

    renderer, is_over_budget = plan.renderer, False
    items = (KeyframeItem(entry.pair.name, plan.spec(entry.pair), entry.origin) for entry in entries if entry.origin)
    for ((item, error),) in progress(executor.run(items, stages, outages_fail_items=True), len(entries), "key frames"):
        plan.settle_keyframe(item.pair, bool(item.record), error.reason if error else None)
        is_over_budget |= not (item.record or error)
    return is_over_budget


def _render(executor: Executor, plan: CatalogPlan, entries: list[Entry], budget: float) -> bool:
    """Renders the entries, and notes how each ended. Returns whether the `budget`, in GPU seconds, ran out."""

    def stages(items: list[RenderItem]) -> list[JobStage]:
        pools = rendering_pools(renderer.recipe, renderer.denoises, executor.capacity())
        encode = partial(EncodeStage, renderer, plan.folder, executor.counters, uuid.uuid4().hex)
        if not renderer.denoises:
            return [JobStage(encode, pools["encode"].at_most(len(items)))]
        render = partial(RenderStage, renderer, plan.folder, executor.counters, budget, pools["render"].device)
        return [JobStage(render, pools["render"].at_most(len(items))), JobStage(encode, pools["encode"])]

    renderer, is_over_budget, saved, work = plan.renderer, False, time.monotonic(), plan.folder.state / "work"
    items = _render_items(plan, entries)
    results = executor.run(items, stages, count_stored=lambda: len(files_under(work)), outages_fail_items=True)
    for ((item, error),) in progress(results, len(entries), "rendering pairs"):
        plan.settle(item.pair, item.record, error.reason if error else None)
        is_over_budget |= item.is_over_budget
        if time.monotonic() - saved > RESULTS_SECONDS:
            write_results(plan)
            saved = time.monotonic()
    return is_over_budget


def _render_items(plan: CatalogPlan, entries: list[Entry]) -> Iterator[RenderItem]:
    """An item for each segment of each pair. Without windows to wait for, each chunk is an item from the start."""
    renderer, segments = plan.renderer, cache(lambda keys: segments_of(plan.preparer.cache.summary(keys).outline))
    for entry in entries:
        assert entry.origin
        spec = plan.spec(entry.pair)
        for segment in segments(spec.video):
            chunks = [None] if renderer.denoises else chunks_of(segment, renderer.recipe.rendering.chunk)
            yield from (RenderItem(entry.pair.name, spec, entry.origin, segment, chunk) for chunk in chunks)
