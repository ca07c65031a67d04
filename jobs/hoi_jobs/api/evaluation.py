"""Scoring a renderer, or any method's videos."""

import itertools
from typing import Annotated, Literal

from pydantic import BeforeValidator, PositiveInt
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.store import locate
from hoi_core.tables.rows import read_table
from hoi_jobs.api.arguments import Url, job, output_folder
from hoi_jobs.api.results import Evaluated, JobFailed
from hoi_jobs.resolve import Overrides, open_baseline, open_model, open_recipe, open_results

Frames = Annotated[PositiveInt | None, BeforeValidator(lambda count: None if count == "all" else count)]


@job
def evaluate(
    clips: Url,
    *,
    out: Url,
    model: Url | None = None,
    results: Url | None = None,
    products: Url | None = None,
    pairs: Url | None = None,
    task: Literal["self", "cross"] | None = None,
    true_keyframe: bool = False,
    frames: Frames = 81,
    baseline: Url | None = None,
    baseline_overrides: Overrides = (),
    recipe: Url | None = None,
    overrides: Overrides = (),
    cache: Url | None = None,
) -> Evaluated:
    """Scores a `model`, or any method's `results`. It raises `JobFailed` if that is clearly worse than `baseline`."""
    from hoi_core.evaluation.cases import TASKS, EvalTask, TruePair, find_results, held_out, list_cases, of_tasks_in
    from hoi_core.tables.sources import list_products, list_videos

    if not products and (pairs or task == "cross"):
        raise InputError("cross-reenactment needs --products")
    root = output_folder(out)
    videos = list_videos(locate(clips), root)
    videos = videos if pairs and task != "self" else held_out(videos)
    photos = list_products(locate(products), root) if products else []
    table = read_table(locate(pairs), TruePair) if pairs else None
    tasks: list[EvalTask] = [task] if task else ["cross"] if table else list(TASKS) if photos else ["self"]
    cases = list_cases(videos, photos, table, tasks, root)
    if true_keyframe and (unknown := [case for case in cases if case.task == "cross" and not case.truth]):
        raise InputError(f"--true-keyframe needs a truth, and {unknown[0].name} has none: add it, or give --task self")
    from hoi_core.render.renderer import Renderer

    methods: dict[str, Renderer | UPath] = {}
    if model and not results:
        methods["model"] = opened = open_model(model, recipe, overrides)
        shared = opened.recipe
    elif results and not model:
        methods["model"], shared = open_results(results), open_recipe(recipe or "small", overrides)
    else:
        raise InputError("give either --model or --results")
    if other := open_baseline(baseline, shared, baseline_overrides):
        methods["baseline"] = other

    folders = {role: method for role, method in methods.items() if isinstance(method, UPath)}
    for folder, role in itertools.product(folders.values(), methods.keys() - folders.keys()):
        if folder.resolve().is_relative_to((root / role).resolve()):
            raise InputError(f"the {role}'s videos would replace those in {folder}: choose another --out")
    if (deciding := list(methods)[-1]) in folders:  # the baseline, if there is one: a model must do all that it does
        cases = of_tasks_in(folders[deciding], cases)
    for folder in folders.values():
        find_results(folder, cases)  # which refuses one without any
    if baseline and len({case.clip for case in cases}) < 2:
        raise InputError("--baseline needs at least 2 clips of different groups, to tell a difference from chance")
    from hoi_core.evaluation.cases import STATE
    from hoi_core.evaluation.report import PAGE
    from hoi_pipelines.evaluate import Evaluation, evaluate

    tracks = output_folder(cache or root / STATE / "cache")
    found = evaluate(Evaluation(cases, methods, shared, root, tracks, frames, true_keyframe))
    text = "\n".join(found.as_text())
    result = Evaluated(
        str(root / PAGE), list(found.summary()), found.objections, len(found.errors), text, found.left_out
    )
    if not any("model" in one.cards for one in found.scored):
        raise JobFailed("no video could be scored", result)
    if found.objections:
        raise JobFailed(f"the model does not pass against the baseline: {'; '.join(found.objections)}", result)
    return result
