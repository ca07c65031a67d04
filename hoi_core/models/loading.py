"""Fetches pretrained models in the hub's layout, and loads them strictly."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from hoi_core.errors import ModelError
from hoi_core.recipe import Base

SAFE_FILES = ("*.json", "*.safetensors", "*.txt", "*.model")  # everything but pickled weights
LOAD_LOCK = threading.Lock()  # transformers patches torch while it loads a model, and a service tracks in threads


def fetch(base: Base, *parts: str, files: tuple[str, ...] = SAFE_FILES) -> Path:
    """A local folder with `parts` (such as "vae") of `base`, which is a folder or a hub id."""
    folder = Path(base.model).expanduser()
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        try:
            patterns = [f"{part}/{pattern}" for part in parts for pattern in files]
            folder = Path(snapshot_download(base.model, revision=base.revision, allow_patterns=patterns))
        except (OSError, ValueError) as error:
            reason = str(error).strip().splitlines()[0]
            raise ModelError(f"base model {base.model} is no folder, and the hub did not give it: {reason}") from error
    for part in parts:
        if not (folder / part).is_dir():
            raise ModelError(f"base model {base.model} has no {part}/ folder")
    return folder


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
