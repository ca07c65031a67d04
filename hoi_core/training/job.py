"""One stage's training job: its stored run config, and the checks that it must pass before a GPU is booked."""

from dataclasses import dataclass, field
from typing import Any

from safetensors.torch import save
from upath import UPath

from hoi_core.effects import Affects
from hoi_core.errors import InputError
from hoi_core.models.families import family_of
from hoi_core.models.family import PROMPTS, Bucket, Config, Family
from hoi_core.models.loading import fetch
from hoi_core.models.parallel import require_divisible
from hoi_core.models.tensor_files import TensorFiles
from hoi_core.recipe import Recipe, Stage, differences
from hoi_core.store import atomic_write, is_file, read_json, write_json
from hoi_core.training.origin import OriginPin, origin_of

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
    pin: OriginPin = field(default_factory=OriginPin)


def read_run_config(folder: UPath) -> dict[str, Any] | None:
    return read_json(folder / "run.json", "run", VERSION) if is_file(folder / "run.json") else None


def pin_in(run_config: dict[str, Any]) -> OriginPin:
    """The run's pin on its starting weights. It is empty for a run that an earlier release began."""
    return OriginPin(**run_config.get("origin", {}))


def write_run_config(job: TrainingJob) -> None:
    pinned = {"run_id": job.run_id, "dataset_version": job.dataset_version, "init": job.init and str(job.init)}
    settings = {"origin": job.pin.model_dump(), "recipe": job.recipe.dump()}
    write_json(job.folder / "run.json", {"version": VERSION, **pinned, **settings})


def check_run_config(folder: UPath, stored: dict[str, Any], stage: Stage, recipe: Recipe, init: UPath | None) -> None:
    """Refuses to resume with anything that would change what is learnt."""
    before = Recipe.from_stored(stored["recipe"]).dump_stage(stage, Affects.WEIGHTS) | {"--init": stored["init"]}
    if changes := differences(before, recipe.dump_stage(stage, Affects.WEIGHTS) | {"--init": init and str(init)}):
        raise InputError(f"{folder} was started with other settings (now {'; '.join(changes)}): use a new --out")
    if init:  # a base model is checked by the workers, which have it
        pin_in(stored).checked(family_of(recipe, stage), init / stage)


def check_ulysses(family: Family, config: Config, buckets: set[Bucket]) -> None:
    counts = {"attention heads": config["num_attention_heads"]}
    counts |= {f"tokens in bucket {w}x{h}": family.token_count(config, (w, h)) for w, h in sorted(buckets)}
    if family.text_joins_the_sequence:
        counts["text tokens"] = family.blank_prompts(config)["text"].shape[1]
    require_divisible("cluster.ulysses", family.recipe.cluster.ulysses, family, counts)


def prepare_origin(stage: Stage, recipe: Recipe, init: UPath | None, folder: UPath) -> OriginPin:
    """Checks and pins the starting weights, and embeds the prompts into `folder`: no later job loads a text encoder."""
    family = family_of(recipe, stage)
    origin = origin_of(family, init)
    pin = OriginPin.of(family, origin)
    config = family.config(origin)
    if origin:
        _check_weights(family, config, origin)
    if init:
        prompts = (init / stage / PROMPTS).read_bytes()
    elif family.settings.base:
        embedded = family.embed_prompts(fetch(family.settings.base, *family.text_parts))
        prompts = save({name: tensor.contiguous() for name, tensor in embedded.items()})
    else:
        prompts = save(family.blank_prompts(config))
    with atomic_write(folder / PROMPTS) as partial:
        partial.write_bytes(prompts)
    return pin


def _check_weights(family: Family, config: Config, origin: UPath) -> None:
    """Refuses weights that are not exactly the model's."""
    wanted = {name: parameter.shape for name, parameter in family.build_empty(config).named_parameters()}
    stored = TensorFiles.of_model(origin / "transformer").shapes()
    unused = {name for name in stored if any(part in name for part in family.unused_weights)}
    problems = {
        "missing": wanted.keys() - stored.keys(),
        "unexpected": stored.keys() - wanted.keys() - unused,
        "misshapen": {name for name in wanted.keys() & stored.keys() if wanted[name] != stored[name]},
    }
    for problem, names in problems.items():
        if names:
            count = f"{len(names)} {problem} weights"
            raise InputError(f"{origin} has {count} for the {family.stage} DiT, such as {min(names)}")
