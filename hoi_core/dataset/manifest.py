"""One version of a dataset: every input, as a clip or as a rejection."""

from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel, Field
from upath import UPath

from hoi_core.store import fingerprint, is_file, read_json, write_json

Split = Literal["train", "validation", "test"]
VERSION, MANIFEST_VERSION = 1, 2  # a manifest in which no shard has a `keyframe_key` is still written as version 1


class Shard(BaseModel):
    """The training pairs from `start` to `end` seconds of a clip."""

    start: float
    end: float
    key: str
    # The file with the key frames' latents, if only that stage was encoded anew, or only the other.
    keyframe_key: str | None = Field(None, exclude_if=lambda key: key is None)
    buckets: list[tuple[int, int]]  # of each row
    doubtful: bool  # whether the detector chose the right object


class Gap(BaseModel):
    """A part of a clip that was left out."""

    start: float
    end: float
    kind: str
    reason: str


class Clip(BaseModel):
    id: str
    video: str
    extra: dict[str, str]  # the table's other columns
    split: Split
    shards: list[Shard]
    left_out: list[Gap]


class Rejection(BaseModel):
    id: str
    video: str
    extra: dict[str, str]
    kind: str
    reason: str


class Manifest(BaseModel):
    recipe: dict[str, Any]
    encoding: dict[str, Any]
    clips: list[Clip]
    rejected: list[Rejection]

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.model_dump(mode="json"))

    @cached_property
    def keyframe_keys(self) -> dict[str, str]:
        return {shard.key: shard.keyframe_key for clip in self.clips for shard in clip.shards if shard.keyframe_key}

    @property
    def failures(self) -> list[tuple[str, str]]:
        """The id and reason of each clip that an unexpected error has cost, in whole or in part."""
        lost: list[tuple[str, Rejection | Gap]] = [(rejection.id, rejection) for rejection in self.rejected]
        lost += [(clip.id, gap) for clip in self.clips for gap in clip.left_out]
        return list({name: problem.reason for name, problem in lost if problem.kind == "failed"}.items())

    @property
    def pairs(self) -> int:
        return sum(len(shard.buckets) for clip in self.clips for shard in clip.shards)


def manifest_path(root: UPath, version: str) -> UPath:
    return root / "versions" / f"{version}.json"


def latest_version(root: UPath) -> str:
    return str(read_json(root / "dataset.json", "dataset", VERSION)["latest"])


def read_manifest(root: UPath, version: str) -> Manifest:
    return Manifest(**read_json(manifest_path(root, version), "dataset", MANIFEST_VERSION))


def read_sources(root: UPath, version: str) -> dict[str, str]:
    """The SHA-256 of each clip's video, by id; empty for a version that only an earlier release has committed."""
    path = root / "sources" / f"{version}.json"
    return dict(read_json(path, "dataset", VERSION)["sha256"]) if is_file(path) else {}


def write_sources(root: UPath, version: str, sources: dict[str, str]) -> None:
    """Stores them beside the manifest: in it, they would change the version of every earlier dataset."""
    write_json(root / "sources" / f"{version}.json", {"version": VERSION, "sha256": sources})


def commit_manifest(root: UPath, manifest: Manifest) -> None:
    version = MANIFEST_VERSION if manifest.keyframe_keys else VERSION
    write_json(manifest_path(root, manifest.fingerprint), {"version": version, **manifest.model_dump()})
    write_json(root / "dataset.json", {"version": VERSION, "latest": manifest.fingerprint})
