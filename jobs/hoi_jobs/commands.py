"""What each command does with its arguments. Each imports only what it needs, and prints its result's path last."""

import os
import re
from argparse import Namespace
from functools import partial
from typing import TYPE_CHECKING, Any

import hoi_pipelines  # noqa: F401  (closes the embedded Ray and turns telemetry off, before anything imports them)
from hoi_core.errors import InputError, RunFailed
from hoi_core.recipe import STAGES, Recipe, Stage, build_recipe, read_recipe
from hoi_core.store import home, locate, require_folder
from hoi_jobs.cli import DONE, SOME_ITEMS_FAILED

if TYPE_CHECKING:
    from hoi_core.render.model import Model

BUILT_IN = {path.stem: path for path in (locate(__file__).parent / "recipes").glob("*.yaml")}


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
    reenact(Swap(video, product, arguments.seed, audio), _model(arguments), cache, out)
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
    request = Request(pairs, _model(arguments), Folder(out), cache, *caps, bool(arguments.refresh), arguments.prune)
    if arguments.dry_run:
        print(*dry_run(request), sep="\n")
        return DONE
    from hoi_pipelines.catalog import catalog

    statuses = {row["status"] for row in catalog(request)}
    print(out / RESULTS)
    if statuses - {"removed"} == {"failed"}:
        raise RunFailed("every pair failed")
    return SOME_ITEMS_FAILED if "failed" in statuses else DONE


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

    run_service(_model(arguments), settings, arguments.host, arguments.port, partial(print, flush=True))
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
    chosen = arguments.recipe or default
    return build_recipe(read_recipe(chosen, BUILT_IN) if isinstance(chosen, str) else chosen, arguments.set)


def _stages(arguments: Namespace) -> tuple[Stage, ...]:
    return STAGES if arguments.stage == "both" else (arguments.stage,)


def _check_registration(arguments: Namespace) -> None:
    if arguments.register:
        from hoi_pipelines.registry import split_model_name

        split_model_name(arguments.register)


def _model(arguments: Namespace) -> "Model":
    from hoi_core.bundle import Bundle
    from hoi_core.render.model import Model

    if arguments.model == "draft":
        return Model.of("draft", _recipe(arguments, "small"))
    if arguments.model.startswith("models:"):
        from hoi_pipelines.registry import registered_bundle

        bundle = registered_bundle(arguments.model)
    else:
        bundle = Bundle.open(locate(arguments.model))
    return Model.of(arguments.model, _recipe(arguments, bundle.recipe.model_dump()), bundle)
