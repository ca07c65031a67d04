"""Finds and loads the parts of a checkpoint in the hub's layout."""

from pathlib import Path
from typing import Any

import torch

from hoi_core.errors import ModelError
from hoi_core.recipe import Base

# Everything but pickled weights.
SAFE_FILES = ("*.json", "*.safetensors", "*.txt", "*.model")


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
    """diffusers and transformers report every load at length. We check what matters ourselves."""
    library.utils.logging.set_verbosity_error()
    library.utils.logging.disable_progress_bar()


def load_strictly(model_class: Any, folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    """A frozen diffusers or transformers model. Both libraries would fill missing weights at random and go on."""
    import diffusers
    import transformers

    quiet(diffusers)
    quiet(transformers)
    dtype_argument = "torch_dtype" if issubclass(model_class, diffusers.ModelMixin) else "dtype"
    try:
        model, report = model_class.from_pretrained(
            str(folder), use_safetensors=True, output_loading_info=True, **{dtype_argument: dtype}
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"cannot load {folder}: {str(error).strip().splitlines()[0]}") from error
    for problem in ("missing", "unexpected"):
        if names := sorted(report[f"{problem}_keys"]):
            raise ModelError(
                f"{folder} has {len(names)} {problem} weights for {model_class.__name__}, such as {names[0]}"
            )
    return model.eval().requires_grad_(False)
