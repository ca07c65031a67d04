"""Fetches pretrained models in the hub's layout and loads them strictly, or checks that a machine could."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import constants, errors, get_hf_file_metadata, get_token, hf_hub_url, try_to_load_from_cache
from upath import UPath

from hoi_core.errors import InputError, ModelError, reason_of
from hoi_core.listing import files_under, sampled_digest
from hoi_core.recipe import Base, PublishedFile
from hoi_core.store import fingerprint, locate, require_folder

SAFE_FILES = ("*.json", "*.safetensors", "*.txt", "*.model", "*.jinja")  # everything but pickled weights
WEIGHTS_AND_SETTINGS = (".safetensors", ".safetensors.index.json", "config.json")
PINNED = {  # the revisions that are taken unless a recipe names another
    "black-forest-labs/FLUX.2-klein-4B": "e7b7dc27f91deacad38e78976d1f2b499d76a294",
    "Wan-AI/Wan2.1-VACE-14B-diffusers": "db79b90c60bbb45ceec9e41b9d5a4df934538ac4",
    "lightx2v/Wan2.1-Distill-Loras": "27ae38da91014b947dd39cc3fa78b97cd7b386dd",
}
LOAD_LOCK = threading.Lock()  # transformers patches torch while it loads a model, and a service tracks in threads


def revision_of(base: Base) -> str | None:
    return base.revision or PINNED.get(base.model)


def fetch(base: Base, *parts: str, files: tuple[str, ...] = SAFE_FILES) -> Path:
    """A local folder with `parts` (such as "vae") of `base`, which is a folder or a hub id."""
    folder = _snapshot(base, [f"{part}/{pattern}" for part in parts for pattern in files])
    for part in parts:
        if not (folder / part).is_dir():
            raise ModelError(f"base model {base.model} has no {part}/ folder")
    return folder


def fetch_as(base: Base, identity: str, *parts: str) -> Path:
    """Like `fetch`, but raises unless `base` still has the `weights_identity` that the job began with."""
    folder = fetch(base, *parts)
    if weights_identity(base) != identity:
        raise ModelError(f"base model {base.model} has changed since this job began: put it back, or start again")
    return folder


def fetch_file(wanted: PublishedFile) -> Path:
    if not (path := _snapshot(wanted, [wanted.file]) / wanted.file).is_file():
        raise ModelError(f"{wanted.model} has no file {wanted.file}")
    return path


def _snapshot(base: Base, patterns: list[str]) -> Path:
    if (folder := Path(base.model).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(base.model, revision=revision_of(base), allow_patterns=patterns))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ModelError(f"base model {base.model} is no folder, and the hub did not give it: {reason}") from error


def weights_identity(base: Base) -> str:
    """A hash of a folder's weights, or of a hub id with its revision. Nothing is downloaded."""
    if not (folder := Path(base.model).expanduser()).is_dir():
        return fingerprint(base.model, revision_of(base))
    if isinstance(base, PublishedFile):
        return sampled_digest(locate(fetch_file(base)))
    return folder_digest(locate(folder), depth=2)


def folder_digest(folder: UPath, depth: int = 1) -> str:
    """Hashes a model's folder. Large files are sampled, since every worker does this at every start."""
    names = [name for name in files_under(folder, depth) if name.endswith(WEIGHTS_AND_SETTINGS) and name[0] != "."]
    return fingerprint({name: sampled_digest(folder / name) for name in names})


def quiet(library: Any) -> None:
    """Turns off the logs and progress bars of diffusers or transformers. We check what matters ourselves."""
    library.utils.logging.set_verbosity_error()
    library.utils.logging.disable_progress_bar()


@contextmanager
def loading(what: str, *other_errors: type[Exception]) -> Iterator[None]:
    """Silences transformers, and turns an OSError, a ValueError or `other_errors` of the block into a ModelError."""
    import transformers

    quiet(transformers)
    errors: tuple[type[Exception], ...] = (OSError, ValueError, *other_errors)
    try:
        yield
    except errors as error:
        raise ModelError(f"cannot load {what}: {str(error).strip().splitlines()[0]}") from error


def from_pretrained(
    model_class: Any, source: str, what: str, exact: bool = False, optional: tuple[str, ...] = (), **options: Any
) -> Any:
    """Loads a model in eval mode and refuses missing weights, which diffusers and transformers would fill at random.

    Weights under the `optional` prefixes may be missing. `exact` refuses unexpected weights too.
    """
    model, report = model_class.from_pretrained(source, use_safetensors=True, output_loading_info=True, **options)
    problems = ("missing", "unexpected") if exact else ("missing",)
    for problem in problems:
        if names := sorted(name for name in report[f"{problem}_keys"] if not name.startswith(optional)):
            kind = type(model).__name__
            raise ModelError(f"{what} has {len(names)} {problem} weights for {kind}, such as {names[0]}")
    return model.eval()


def load_strictly(model_class: Any, folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    """Loads a frozen diffusers or transformers model from a folder that has exactly its weights."""
    import diffusers

    quiet(diffusers)
    options: dict[str, Any] = {"torch_dtype" if issubclass(model_class, diffusers.ModelMixin) else "dtype": dtype}
    with loading(str(folder), RuntimeError):
        return from_pretrained(model_class, str(folder), str(folder), exact=True, **options).requires_grad_(False)


class ModelRef(NamedTuple):
    model: str  # a hub id or a folder
    revision: str | None
    file: str  # one that is gated if the weights are


class Obstacle(NamedTuple):
    finding: str
    remedy: str
    may_work: bool = False


def check_access(wanted: list[ModelRef]) -> list[Obstacle | None]:
    with ThreadPoolExecutor() as pool:  # behind a firewall each waits for its timeout
        return list(pool.map(_obstacle_to, wanted))


def unreachable(cause: str) -> Obstacle:
    return Obstacle(f"cannot be fetched ({cause})", "open the hub to the nodes, set HF_ENDPOINT, or fill HF_HOME")


def _obstacle_to(wanted: ModelRef) -> Obstacle | None:
    model, revision, file = wanted
    if (folder := Path(model).expanduser()).is_dir():
        return None if (folder / file).exists() else Obstacle(f"has no {file}", "name a folder in the hub's layout")
    try:
        is_cached = isinstance(try_to_load_from_cache(model, file, revision=revision), str)
        get_hf_file_metadata(hf_hub_url(model, file, revision=revision), timeout=8)
        require_folder(locate(constants.HF_HUB_CACHE))
    except errors.HFValidationError:
        return Obstacle("is neither a folder nor a hub id", "mount the folder on every node")
    except errors.GatedRepoError:
        if get_token():
            return Obstacle("is gated, and HF_TOKEN does not open it", f"accept its terms at huggingface.co/{model}")
        return Obstacle("is gated", f"accept its terms at huggingface.co/{model}, and set HF_TOKEN on every node")
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.EntryNotFoundError):
        return Obstacle("is not on the hub", "check its name and revision in the recipe, and HF_TOKEN if it is private")
    except InputError as error:
        return Obstacle(f"has nowhere to go ({error})", "point HF_HOME at a writable disk", is_cached)
    except Exception as error:
        if is_cached:
            return Obstacle("is in the cache, but the hub does not answer", "make sure that the copy is whole", True)
        return unreachable(reason_of(error).strip().splitlines()[0])
    return None
