"""What each command does with its arguments. Each imports only what it needs, and prints its result's path last."""

import itertools
import os
import re
from argparse import Namespace
from functools import partial
from typing import Any

from upath import UPath

import hoi_pipelines  # noqa: F401  (closes the embedded Ray and turns telemetry off, before anything imports them)
from hoi_core.errors import InputError, RunFailed
from hoi_core.recipe import STAGES, Recipe, Stage
from hoi_core.store import home, locate, require_folder
from hoi_jobs.cli import DONE, SOME_ITEMS_FAILED
from hoi_jobs.naming import open_methods, open_model, open_recipe


def demo(arguments: Namespace) -> int:
    from hoi_core.studio.swaps import HELD_OUT
    from hoi_jobs.demo import demo

    if not 0 < arguments.clips < HELD_OUT:
        raise InputError(f"--clips must be from 1 to {HELD_OUT - 1}")
    out = require_folder(locate(arguments.out))
    print(demo(out, _recipe(arguments, "small"), arguments.clips, locate(arguments.cache or out / "cache")))
    return DONE


def reenact(arguments: Namespace) -> int:
    from hoi_core.media.tables import ProductRow, VideoRow
    from hoi_core.render.reenact import Swap, reenact

    if arguments.end is not None and arguments.end <= arguments.start:
        raise InputError(f"--end {arguments.end:g} is not after --start {arguments.start:g}")
    urls = {"video": arguments.video, "mask": arguments.mask, "fingers": arguments.fingers, "keep_mask": arguments.keep}
    cells = {name: getattr(arguments, name) for name in ("box", "point", "text", "at", "start", "end")}
    video = VideoRow.model_validate({"id": ""} | cells | {name: str(locate(url)) for name, url in urls.items() if url})
    placing = {"box": arguments.product_box, "scale": arguments.scale, "rotate": arguments.rotate}
    product = ProductRow(id="", image=str(locate(arguments.product)), **placing)
    audio = arguments.audio if arguments.audio in ("keep", "drop") else locate(arguments.audio)
    cache, out = require_folder(locate(arguments.cache or home() / "cache")), locate(arguments.out)
    reenact(
        Swap(video, product, arguments.seed, audio),
        open_model(arguments.model, arguments.recipe, arguments.set),
        cache,
        out,
    )
    print(out)
    return DONE


def catalog(arguments: Namespace) -> int:
    from hoi_core.catalog.pairs import RESULTS, STATE, list_pairs
    from hoi_core.media.sources import list_products, list_videos
    from hoi_core.media.tables import PairRow, read_table

    out = require_folder(locate(arguments.out))
    cache = require_folder(locate(arguments.cache or out / STATE / "cache"))
    videos, products = list_videos(locate(arguments.videos), out), list_products(locate(arguments.products), out)
    pairs = list_pairs(videos, products, read_table(locate(arguments.pairs), PairRow) if arguments.pairs else None)
    from hoi_core.catalog.folder import Folder
    from hoi_core.catalog.plan import Request
    from hoi_core.catalog.summary import dry_run

    caps = (arguments.limit, arguments.max_gpu_hours)
    request = Request(
        pairs,
        open_model(arguments.model, arguments.recipe, arguments.set),
        Folder(out),
        cache,
        *caps,
        bool(arguments.refresh),
        arguments.prune,
    )
    if arguments.dry_run:
        print(*dry_run(request), sep="\n")
        return DONE
    from hoi_pipelines.catalog import catalog

    statuses = {row["status"] for row in catalog(request)}
    print(out / RESULTS)
    if statuses - {"removed"} == {"failed"}:
        raise RunFailed("every pair failed")
    return SOME_ITEMS_FAILED if "failed" in statuses else DONE


def evaluate(arguments: Namespace) -> int:
    from hoi_core.evaluation.cases import TASKS, Task, TruePair, find_results, held_out, list_cases, of_tasks_in
    from hoi_core.media.sources import list_products, list_videos
    from hoi_core.media.tables import read_table

    if not arguments.products and (arguments.pairs or arguments.task == "cross"):
        raise InputError("cross-reenactment needs --products")
    out = require_folder(locate(arguments.out))
    videos = list_videos(locate(arguments.clips), out)
    videos = videos if arguments.pairs and arguments.task != "self" else held_out(videos)
    products = list_products(locate(arguments.products), out) if arguments.products else []
    table = read_table(locate(arguments.pairs), TruePair) if arguments.pairs else None
    tasks: list[Task] = (
        [arguments.task] if arguments.task else ["cross"] if table else list(TASKS[: 1 + bool(products)])
    )
    cases = list_cases(videos, products, table, tasks, out)

    methods, recipe = open_methods(arguments)
    folders = {role: method for role, method in methods.items() if isinstance(method, UPath)}
    for folder, role in itertools.product(folders.values(), methods.keys() - folders.keys()):
        if folder.resolve().is_relative_to((out / role).resolve()):
            raise InputError(f"the {role}'s videos would replace those in {folder}: choose another --out")
    if (deciding := list(methods)[-1]) in folders:  # the baseline, if there is one: a model must do all that it does
        cases = of_tasks_in(folders[deciding], cases)
    for folder in folders.values():
        find_results(folder, cases)  # which refuses one without any
    if arguments.baseline and len({case.clip for case in cases}) < 2:
        raise InputError("--baseline needs at least 2 clips of different groups, to tell a difference from chance")
    from hoi_core.evaluation.report import PAGE
    from hoi_pipelines.evaluate import Evaluation, evaluate

    cache = require_folder(locate(arguments.cache or out / "_evaluation" / "cache"))
    findings = evaluate(Evaluation(cases, methods, recipe, out, cache, arguments.frames))
    print(*findings.as_text(), out / PAGE, sep="\n")
    if not any("model" in one.cards for one in findings.judged):
        raise RunFailed("no video could be scored")
    if findings.objections:
        raise RunFailed(f"the model does not pass against the baseline: {'; '.join(findings.objections)}")
    return SOME_ITEMS_FAILED if findings.troubles else DONE


def serve(arguments: Namespace) -> int:
    from hoi_core.service.admission import as_root
    from hoi_core.service.settings import Settings, digest_of, is_loopback

    token = os.environ.pop("HOI_TOKEN", "").strip()  # or the embedded Ray's workers would inherit it
    if not token and not is_loopback(arguments.host):
        raise InputError(f"--host {arguments.host} can be reached from other machines, so set HOI_TOKEN")
    if token and not re.fullmatch(r"[!-~]{16,}", token):
        raise InputError("HOI_TOKEN needs at least 16 ASCII characters and no spaces: try `openssl rand -hex 24`")
    store = require_folder(locate(arguments.store))
    settings = Settings(
        store=store,
        cache=require_folder(locate(arguments.cache or store / "cache")),
        allowed=tuple(map(as_root, arguments.allow)),
        max_upload_bytes=round(1e6 * arguments.max_upload_mb),
        max_jobs=arguments.max_jobs,
        keep_hours=arguments.keep_hours,
        token_digest=digest_of(token) if token else None,
    )
    from hoi_pipelines.serve import run_service

    run_service(
        open_model(arguments.model, arguments.recipe, arguments.set),
        settings,
        arguments.host,
        arguments.port,
        partial(print, flush=True),
    )
    return DONE


def prepare(arguments: Namespace) -> int:
    from hoi_core.media.sources import list_videos

    recipe, root = _recipe(arguments, "small"), require_folder(locate(arguments.out))
    cache = require_folder(locate(arguments.cache or root / "cache"))
    rows = list_videos(locate(arguments.clips))
    from hoi_pipelines.prepare import prepare

    manifest = prepare(rows, recipe, root, cache).manifest
    print(root)
    return SOME_ITEMS_FAILED if manifest.rejected or manifest.failures else DONE


def train(arguments: Namespace) -> int:
    from hoi_core.bundle import Bundle
    from hoi_core.training.dataset import Dataset

    root, run = locate(arguments.dataset), require_folder(locate(arguments.out))
    recipe = _recipe(arguments, Dataset(root).manifest.recipe)
    if arguments.register and arguments.stage != "both":
        raise InputError("--register needs a bundle: train both stages, or give it to hoi export")
    _check_registration(arguments)
    init = Bundle.open(locate(arguments.init)) if arguments.init else None
    from hoi_pipelines.train import train

    train(root, run, recipe, _stages(arguments), init)
    if arguments.stage != "both":
        print(run / arguments.stage)
        return DONE
    return export(
        Namespace(keyframe=run, video=run, out=run / "bundle", register=arguments.register, recipe=None, set=[])
    )


def export(arguments: Namespace) -> int:
    from hoi_core.bundle import export_bundle
    from hoi_core.training.checkpoint import Checkpoint

    _check_registration(arguments)
    checkpoints = {stage: Checkpoint.find(locate(getattr(arguments, stage)), stage) for stage in STAGES}
    bundle = export_bundle(
        checkpoints, require_folder(locate(arguments.out)), lambda fields: _recipe(arguments, fields)
    )
    print(bundle.folder)
    if arguments.register:
        from hoi_pipelines.registry import register

        print(register(bundle, arguments.register))
    return DONE


def plan(arguments: Namespace) -> int:
    from hoi_core.reports.plan import describe_plan
    from hoi_core.training.dataset import Dataset

    if arguments.pairs < 1:
        raise InputError("--pairs must be at least 1")
    dataset = Dataset(locate(arguments.dataset)) if arguments.dataset else None
    recipe = _recipe(arguments, dataset.manifest.recipe if dataset else "wan14b")
    for line in describe_plan(recipe, _stages(arguments), dataset, arguments.pairs, arguments.mfu):
        print(line, flush=True)
    return DONE


def _recipe(arguments: Namespace, default: str | dict[str, Any]) -> Recipe:
    return open_recipe(arguments.recipe or default, arguments.set)


def _stages(arguments: Namespace) -> tuple[Stage, ...]:
    return STAGES if arguments.stage == "both" else (arguments.stage,)


def _check_registration(arguments: Namespace) -> None:
    if arguments.register:
        from hoi_pipelines.registry import split_model_name

        split_model_name(arguments.register)
