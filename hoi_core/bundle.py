"""A bundle: all that rendering needs, in one folder. `bundle.json` is its commit marker: it is written last.

Each stage's folder is in the hub's layout: `transformer/`, and `vae/` and so on if it has them.
"""

import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import load
from upath import UPath

from hoi_core.dataset.footage import FOOTAGE, Footage, UnrecordedRun
from hoi_core.effects import Affects
from hoi_core.errors import InputError, ModelError
from hoi_core.listing import cached_digest, sampled_digest, sizes_under
from hoi_core.models.acceleration import accelerate_sampling, attention_for, compute_dtype
from hoi_core.models.family import PROMPTS, Family
from hoi_core.models.flow import Denoiser
from hoi_core.models.loading import load_strictly
from hoi_core.recipe import STAGES, Recipe, Stage, differences
from hoi_core.store import cached_copy, download_files, fingerprint, home, is_file, locate, read_json, require_folder

VERSION = 1
MARKER = "bundle.json"
CHECKSUMS = "checksums.json"  # in a stage's folder: the SHA-256 of each of its other files
HASHING_THREADS = 8


@dataclass(frozen=True)
class Bundle:
    folder: UPath
    recipe: Recipe
    stages: dict[Stage, dict[str, Any]]  # where each DiT came from
    fetch: Callable[[], Path] | None = None  # if `folder` is a download: makes one on whichever machine calls it
    target: UPath | None = None  # where `folder`'s links led when it was opened

    @classmethod
    def open(cls, folder: UPath) -> "Bundle":
        content = read_json(folder / MARKER, "bundle", VERSION)
        target = folder.resolve() if isinstance(folder, Path) else None
        return cls(folder, Recipe.from_stored(content["recipe"]), content["stages"], target=target)

    def check_fits(self, recipe: Recipe, stages: tuple[Stage, ...] = STAGES, rendering: bool = True) -> None:
        """Refuses a recipe that these weights and embedded prompts were not made for."""
        for stage in stages:
            if stage not in self.stages:
                raise InputError(f"bundle {self.folder} has no {stage} DiT, so it needs pretrained_keyframes")
            ours, theirs = (one.dump_stage(stage, Affects.ARCHITECTURE) for one in (self.recipe, recipe))
            if changes := differences(ours, theirs):
                raise InputError(f"bundle {self.folder} does not fit the recipe, in which {'; '.join(changes)}")
            is_guided = rendering and recipe.model_of(stage).sampling.product_guidance > 1
            if is_guided and not self.stages[stage].get("product_dropout"):
                raise InputError(f"bundle {self.folder} had no product dropout, so {stage} product guidance must be 1")

    @cached_property
    def _file_digests(self) -> dict[str, str]:
        return _sampled_digests(self.folder)

    @property
    def weights_digest(self) -> str:
        """A hash of the weights, the same for every copy, and fixed at its first use.

        It samples large files, so as not to read 60 GB, and covers their other bytes through `CHECKSUMS`.
        """
        return fingerprint(self._file_digests)

    @property
    def digest(self) -> str:
        return fingerprint(self.weights_digest, self.stages, self.recipe.dump(sparse=True))

    def footage(self, stage: Stage) -> Footage:
        """What a DiT and its ancestors were trained on. A bundle of an earlier release names only its run."""
        if is_file(self.folder / stage / FOOTAGE):
            return Footage.load(self.folder / stage)
        origin = self.stages[stage]
        return Footage(unrecorded=[UnrecordedRun.model_validate(origin)] if "run_id" in origin else [])

    @contextmanager
    def loading(self, stage: Stage) -> Iterator[Path]:
        """Yields a stage's local folder, and raises unless it has the weights of `weights_digest` throughout."""
        with _checking_lock(self.weights_digest) as cache:
            is_in_place = isinstance(self.folder, Path) and not self.fetch
            local = self._in_place(stage, cache) if is_in_place else self._downloaded(stage, cache)
        yield Path(str(local), stage)
        if fault := self._change_in(local):
            raise self._refusal(fault)

    def _in_place(self, stage: Stage, cache: UPath) -> UPath:
        places = [place for place in (self.target, self.folder) if place and is_file(place / MARKER)]
        if not places:
            raise ModelError(f"bundle {self.folder} is not on {platform.node()}: every node must see it")
        if fault := self._change_in(places[0]) or _damage_in(places[0], stage, cache):
            raise self._refusal(fault)
        return places[0]

    def _downloaded(self, stage: Stage, cache: UPath) -> UPath:
        """This machine's copy. One that is wrong is deleted, and downloaded once more."""
        fetch = self.fetch or partial(cached_copy, self.digest, self._download)
        for _ in range(2):
            copy = locate(fetch())
            if not (fault := self._change_in(copy) or _damage_in(copy, stage, cache)):
                return copy
            shutil.rmtree(str(copy))
            refusal = self._refusal(fault)
        raise refusal

    def _download(self, copy: Path) -> None:
        if fault := self._change_in(self.folder):
            raise self._refusal(fault)
        download_files(self.folder, (MARKER, *self._file_digests), copy)

    def _change_in(self, copy: UPath) -> str | None:
        expected, found = self._file_digests, _sampled_digests(copy)
        if changed := [name for name in expected | found if expected.get(name) != found.get(name)]:
            return f"has changed since this job began, in {min(changed)}: put it back, or start the job again"
        return None

    def _refusal(self, fault: str) -> ModelError:
        return ModelError(f"bundle {self.folder}, as {platform.node()} sees it, {fault}")


def _sampled_digests(folder: UPath) -> dict[str, str]:
    names = [name for name in sizes_under(folder) if name.split("/")[0] in STAGES and "/." not in name]
    return {name: sampled_digest(folder / name) for name in names}


def _damage_in(local: UPath, stage: Stage, cache: UPath) -> str | None:
    """Checks a stage's files against its checksums, if it has any. An unchanged large file is read once a machine."""

    def is_whole(name: str) -> bool:
        return is_file(folder / name) and cached_digest(folder / name, "weights file", cache) == checksums[name]

    if not is_file((folder := local / stage) / CHECKSUMS):
        return None
    checksums = read_json(folder / CHECKSUMS, "bundle", VERSION)["sha256"]
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        damaged = [name for name, whole in zip(checksums, pool.map(is_whole, checksums), strict=True) if not whole]
    return f"is damaged: {stage}/{min(damaged)} fails its checksum. Copy or export it again" if damaged else None


@contextmanager
def _checking_lock(key: str) -> Iterator[UPath]:
    """Lets a machine's workers check a bundle in turn, and yields the folder in which the first leaves its hashes."""
    try:
        cache = require_folder(home())
    except InputError:
        cache = locate(tempfile.gettempdir()) / f"idit-hoi-{fingerprint(str(home()))}"
    (cache / "digests").mkdir(parents=True, exist_ok=True)
    with FileLock(str(cache / "digests" / f"{key}.lock")):
        yield cache


def load_denoiser(family: Family, folder: Path, device: torch.device) -> Denoiser:
    """Loads one DiT from its folder in a bundle, ready to sample."""
    dtype = compute_dtype(family.recipe.cluster) if device.type == "cuda" else torch.float32
    transformer = load_strictly(family.transformer_class(), folder / "transformer", dtype).to(device)
    if device.type == "cpu":  # they are still memory-mapped, and would change with the files
        for parameter in transformer.parameters():
            parameter.data = parameter.data.clone()
    accelerate_sampling(transformer, family, device)
    prompts = {name: tensor.to(device) for name, tensor in load((folder / PROMPTS).read_bytes()).items()}
    attention = attention_for(family.recipe.rendering, device, dtype, has_text=bool(family.settings.base))
    return Denoiser(family, transformer, prompts, dtype, attention)
