"""`hoi evaluate` on Ray Data: track and cut out, render each model as a catalog, score, and report."""

import logging
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from upath import UPath

from hoi_core.catalog.folder import Folder
from hoi_core.catalog.plan import Request
from hoi_core.errors import MOST_REASONS_PRINTED, RunFailed
from hoi_core.evaluation.cases import Case, find_results
from hoi_core.evaluation.report import Findings
from hoi_core.evaluation.scoring import VideoMetrics
from hoi_core.evaluation.stages import STATE, Gather, Score, ToGather, ToScore
from hoi_core.evaluation.summary import ScoredCase, rank_products, summarise
from hoi_core.lease import lease
from hoi_core.progress import progress
from hoi_core.recipe import Recipe
from hoi_core.render.renderer import Renderer
from hoi_core.store import locate
from hoi_pipelines.catalog import catalog
from hoi_pipelines.cluster.nodes import can_grow, live_nodes
from hoi_pipelines.cluster.pools import rendering_pools
from hoi_pipelines.cluster.session import ray_session
from hoi_pipelines.cluster.shared_paths import require_shared
from hoi_pipelines.messages import Kind, exchange
from hoi_pipelines.mlflow_runs import EvaluationRun
from hoi_pipelines.streaming import TRIES

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    cases: list[Case]
    methods: dict[str, Renderer | UPath]  # `model` and perhaps `baseline`: a renderer, or a folder of videos
    recipe: Recipe  # for tracking, judges and workers
    out: UPath
    cache: UPath
    frames: int | None


def evaluate(job: Evaluation) -> Findings:
    names = {role: method.name if isinstance(method, Renderer) else str(method) for role, method in job.methods.items()}
    with lease(job.out / STATE / "lease", f"another evaluation is writing to {job.out}"):
        tracked, findings = EvaluationRun(job.methods, job.recipe, job.out, job.frames), None
        try:
            with ray_session():
                _check_paths(job)
                scored = {case.name: ScoredCase(case) for case in job.cases}
                ready = _gather(job, list(scored.values()))
                for role, method in job.methods.items() if ready else ():
                    _collect_videos(job, role, method, ready)
                missing = _score(job, [one for one in ready if one.videos])
            every = list(scored.values())
            photos = rank_products(every)
            findings = Findings(names, every, list(summarise(every, list(names), missing)), photos)
            findings.write(job.out)
        finally:
            tracked.finish(findings)
    for reason in missing.values():
        log.warning("missing: %s", reason)
    for reason, count in Counter(reason for _, _, reason in findings.troubles).most_common(MOST_REASONS_PRINTED):
        log.warning("%d not scored: %s", count, reason)
    return findings


def _check_paths(job: Evaluation) -> None:
    rows = [row for case in job.cases for row in (case.pair.video, case.pair.product, case.truth) if row]
    files, models = [url for row in rows for url in row.files], [*job.recipe.tracking.models, *job.recipe.judges.models]
    for method in job.methods.values():
        if isinstance(method, Renderer):
            files += method.files
            models += method.pretrained
        else:
            files += find_results(method, job.cases).values()
    require_shared([job.out, job.cache], files, models)


def _gather(job: Evaluation, scored: list[ScoredCase]) -> list[ScoredCase]:
    """Returns the cases whose inputs are in the cache now."""
    messages = {}
    for case in sorted(job.cases, key=lambda case: case.task == "self"):
        video, product = case.pair.video, case.pair.product
        own = product if case.task == "self" else None
        messages[f"video {video.id}"] = ToGather(name=f"video {video.id}", video=video, product=own)
        if not own:
            messages[f"product {product.id}"] = ToGather(name=f"product {product.id}", product=product)
    log.info("tracking and cutting out %d inputs, unless the cache has them", len(messages))
    stage = partial(Gather, job.recipe, job.cache, job.out)
    ended = _through(list(messages.values()), stage, job.recipe, "tracking and cutting out")
    for one in scored:
        needed = (ended.get(f"video {one.case.pair.video.id}"), ended.get(f"product {one.case.pair.product.id}"))
        if reason := next((message.reason for message in needed if message and message.ending == "failed"), None):
            one.troubles = dict.fromkeys(job.methods, reason)
    return [one for one in scored if not one.troubles]


def _collect_videos(job: Evaluation, role: str, method: Renderer | UPath, scored: list[ScoredCase]) -> None:
    if isinstance(method, Renderer):
        pairs, folder = [one.case.pair for one in scored], Folder(job.out / role)
        _, rows = catalog(Request(pairs, method, folder, job.cache, refresh=True, frames=job.frames))
        for one, row in zip(scored, rows, strict=False):  # rows of removed pairs come last
            if row["status"] == "done":
                one.videos[role] = str(folder.result(one.case.name))
            else:
                one.troubles[role] = row["reason"]
        return
    found = find_results(method, job.cases)
    for one in scored:
        if one.case.name in found:
            one.videos[role] = found[one.case.name]
        else:
            one.troubles[role] = f"{method} has no video of it"


def _score(job: Evaluation, scored: list[ScoredCase]) -> dict[str, str]:
    """Fills in the cards. Returns why each judge that a worker lacked is missing."""
    log.info("scoring %d videos", sum(len(one.videos) for one in scored))
    messages = [ToScore(name=one.case.name, case=one.case, videos=one.videos) for one in scored]
    ended = _through(messages, partial(Score, job.recipe, job.cache, job.out, job.frames), job.recipe, "scoring")
    missing: dict[str, str] = {}
    for one in scored:
        message = ended[one.case.name]
        one.troubles |= dict.fromkeys(one.videos, message.reason) if message.ending == "failed" else message.troubles
        one.cards = {role: VideoMetrics.load(locate(url)) for role, url in message.cards.items()}
        one.comparison, missing = message.comparison, missing | message.missing
    return missing


def _through(messages: list[Kind], stage: Callable[[str], Any], recipe: Recipe, label: str) -> dict[str, Kind]:
    """Each message, done or failed. What a lost or failing worker held goes into another round."""
    ended: dict[str, Kind] = {}
    run, trouble = uuid.uuid4().hex, "workers keep dying"
    for _ in range(TRIES + 1 + recipe.cluster.restarts):
        if waiting := [message for message in messages if message.name not in ended]:
            pool = rendering_pools(recipe, False, live_nodes(), can_grow)["inputs"].at_most(len(waiting))
            answers = exchange(waiting, [(partial(stage, pool.share.device), pool)], run)
            for message in progress(answers, len(waiting), label):
                if message.ending == "again":
                    trouble = message.reason
                else:
                    ended[message.name] = message
    if len(ended) < len(messages):
        raise RunFailed(f"{len(messages) - len(ended)} items are not done (a rerun resumes): {trouble}")
    return ended
