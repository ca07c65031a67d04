"""One stage's training job: what it is pinned to, and the checks that it must pass before a GPU is booked."""

from dataclasses import dataclass
from typing import Any

from safetensors.torch import save
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.models.architecture import Config, blank_prompts, check_weights, config_of, token_count
from hoi_core.models.loading import fetch
from hoi_core.models.prompts import ENCODER_PARTS, TEXT_PARTS, embed_prompts
from hoi_core.models.tensor_files import TensorFiles
from hoi_core.recipe import Recipe, Stage, differences
from hoi_core.store import atomic_write, locate, read_json, write_json
from hoi_core.training.checkpoint import PROMPTS

VERSION = 1


@dataclass(frozen=True)
class TrainingJob:
    stage: Stage
    recipe: Recipe
    dataset: UPath
    dataset_version: str
    folder: UPath  # RUN/<stage>
    init: UPath | None  # a bundle
    run_id: str


def origin_of(stage: Stage, recipe: Recipe, init: UPath | None, with_dit: bool = True) -> UPath | None:
    """The folder with the starting `transformer/` and the encoders: a bundle's stage, the base model, or none."""
    if init:
        return init / stage
    base = recipe.model_of(stage).base
    return locate(fetch(base, *ENCODER_PARTS[stage], *["transformer"] * with_dit)) if base else None


def read_run_config(folder: UPath) -> dict[str, Any] | None:
    return read_json(folder / "run.json", "run", VERSION) if (folder / "run.json").exists() else None


def write_run_config(job: TrainingJob) -> None:
    run_config = {"run_id": job.run_id, "dataset_version": job.dataset_version, "init": job.init and str(job.init)}
    write_json(
        job.folder / "run.json", {"version": VERSION, **run_config, "recipe": job.recipe.model_dump(mode="json")}
    )


def check_run_config(
    folder: UPath, run_config: dict[str, Any], stage: Stage, recipe: Recipe, init: UPath | None
) -> None:
    """Refuses to resume with anything that would change what is learnt."""

    def learning(recipe: Recipe) -> dict[str, Any]:
        settings = recipe.model_of(stage).model_dump(exclude={"sampling": True, "training": {"micro_batch"}})
        return {"seed": recipe.seed, stage: settings}

    before = learning(Recipe.model_validate(run_config["recipe"])) | {"--init": run_config["init"]}
    if changes := differences(before, learning(recipe) | {"--init": init and str(init)}):
        raise InputError(f"{folder} was started with other settings (now {'; '.join(changes)}): use a new --out")


def check_ulysses(stage: Stage, recipe: Recipe, config: Config, buckets: set[tuple[int, int]]) -> None:
    counts = {"attention heads": config["num_attention_heads"]}
    counts |= {f"tokens in bucket {w}x{h}": token_count(stage, recipe, config, (w, h)) for w, h in sorted(buckets)}
    if stage == "keyframe":
        counts["text tokens"] = blank_prompts(stage, recipe, config)["text"].shape[1]
    for what, count in counts.items():
        if count % recipe.cluster.ulysses:
            raise InputError(
                f"cluster.ulysses {recipe.cluster.ulysses} does not divide the {stage} DiT's {count} {what}"
            )


def prepare_origin(stage: Stage, recipe: Recipe, init: UPath | None, folder: UPath) -> None:
    """Checks the starting weights, and leaves the embedded prompts in `folder`."""
    base = recipe.model_of(stage).base
    origin = origin_of(stage, recipe, init)
    config = config_of(stage, recipe, origin)
    if origin:
        check_weights(stage, config, TensorFiles.of_model(origin / "transformer"), str(origin))
    if init:
        prompts = (init / stage / PROMPTS).read_bytes()
    elif base:
        embedded = embed_prompts(stage, recipe, fetch(base, *TEXT_PARTS[stage]))
        prompts = save({name: tensor.contiguous() for name, tensor in embedded.items()})
    else:
        prompts = save(blank_prompts(stage, recipe, config))
    with atomic_write(folder / PROMPTS) as partial:
        partial.write_bytes(prompts)
