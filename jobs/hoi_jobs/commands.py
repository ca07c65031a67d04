"""What each command does with its arguments. Each imports only what it needs, and prints its result's path last."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

import hoi_pipelines  # noqa: F401  (closes the embedded Ray and turns telemetry off, before anything imports them)
from hoi_core.errors import InputError
from hoi_core.recipe import STAGES, Recipe, Stage, build_recipe, read_recipe
from hoi_core.store import home, locate, require_folder
from hoi_jobs.cli import DONE, SOME_ITEMS_FAILED

if TYPE_CHECKING:
    from hoi_core.bundle import Bundle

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
    from hoi_core.render.reenact import Swap, reenact
    from hoi_core.tracking.target import Target

    if arguments.end is not None and arguments.end <= arguments.start:
        raise InputError(f"--end {arguments.end:g} is not after --start {arguments.start:g}")
    masks = {name: locate(url) if (url := getattr(arguments, name)) else None for name in ("mask", "fingers", "keep")}
    swap = Swap(
        locate(arguments.video),
        locate(arguments.product),
        Target(arguments.box, arguments.point, masks["mask"], arguments.at, arguments.text),
        fingers=masks["fingers"],
        keep=masks["keep"],
        audio=arguments.audio if arguments.audio in ("keep", "drop") else locate(arguments.audio),
        **{name: getattr(arguments, name) for name in ("start", "end", "product_box", "scale", "rotate", "seed")},
    )
    cache, out = require_folder(locate(arguments.cache or home() / "cache")), locate(arguments.out)
    if arguments.model == "draft":
        reenact(swap, "draft", _recipe(arguments, "small"), cache, out)
    else:
        bundle = _open_bundle(arguments.model)
        reenact(swap, bundle, _recipe(arguments, bundle.recipe.model_dump()), cache, out)
    print(out)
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


def _open_bundle(model: str) -> "Bundle":
    if model.startswith("models:"):
        from hoi_pipelines.registry import registered_bundle

        return registered_bundle(model)
    from hoi_core.bundle import Bundle

    return Bundle.open(locate(model))
