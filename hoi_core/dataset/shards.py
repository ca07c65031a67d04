"""A prepared dataset: a Parquet shard of encoded pairs for each part of a clip, and a manifest for each version.

Shards are named by content and never rewritten, so a new version changes nothing under a running job.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load, save
from upath import UPath

from hoi_core.dataset.manifest import Manifest, Split
from hoi_core.dataset.pairs import TrainingPair
from hoi_core.errors import InputError
from hoi_core.listing import files_under
from hoi_core.models.conditioning import Tensors
from hoi_core.models.loading import fetch
from hoi_core.models.prompts import ENCODER_PARTS
from hoi_core.recipe import STAGES, Recipe, Stage, differences
from hoi_core.store import atomic_write, content_digest, fingerprint, locate, read_json, write_json

VERSION = 1
SCHEMA = pa.schema(
    [(name, pa.int32()) for name in ("first_frame", "variant", "width", "height")]
    + [(stage, pa.large_binary()) for stage in STAGES],  # safetensors, in fp16
    metadata={"version": str(VERSION)},
)


@dataclass(frozen=True)
class Sample:
    shard: str
    row: int
    bucket: tuple[int, int]


def encoding_of(recipe: Recipe) -> dict[str, Any]:
    """Everything that the latents depend on. Encoders count by their weights and settings, wherever they came from."""
    encoding = recipe.model_dump(mode="json", include={"hole", "placement", "views", "fusion", "use_keyframe", "pairs"})
    del encoding["pairs"]["validation_share"]
    for stage in STAGES:
        model = recipe.model_of(stage)
        encoding[stage] = {"codec": model.codec.model_dump()}
        if model.base:
            folder = locate(fetch(model.base, *ENCODER_PARTS[stage]))
            for part in ENCODER_PARTS[stage]:
                weights = sorted((folder / part).glob("*.safetensors"))
                configs = sorted((folder / part).glob("*config.json"))
                encoding[stage][part] = fingerprint(*map(content_digest, weights), *map(_settings_in, configs))
    encoding["keyframe"]["panel"] = recipe.keyframe.panel
    return encoding


def _settings_in(config: UPath) -> dict[str, Any]:
    """Without the notes on what saved the file."""
    fields = json.loads(config.read_bytes())
    return {name: value for name, value in fields.items() if not name.startswith("_") and not name.endswith("_version")}


def latest_version(root: UPath) -> str:
    return str(read_json(root / "dataset.json", "dataset", VERSION)["latest"])


class Dataset:
    def __init__(self, root: UPath, version: str | None = None) -> None:
        """The latest version, unless one is named."""
        self.root = root
        self.version = version or latest_version(root)
        self.manifest = Manifest(**read_json(manifest_path(root, self.version), "dataset", VERSION))

    @classmethod
    def commit(cls, root: UPath, manifest: Manifest) -> "Dataset":
        write_json(manifest_path(root, manifest.fingerprint), {"version": VERSION, **manifest.model_dump()})
        write_json(root / "dataset.json", {"version": VERSION, "latest": manifest.fingerprint})
        return cls(root, manifest.fingerprint)

    def check_encoded_for(self, recipe: Recipe) -> None:
        if changes := differences(self.manifest.encoding, encoding_of(recipe)):
            raise InputError(f"dataset {self.root} was encoded for another recipe; in this one, {'; '.join(changes)}")

    def samples(self, split: Split) -> list[Sample]:
        shards = (shard for clip in self.manifest.clips if clip.split == split for shard in clip.shards)
        return [Sample(shard.key, row, bucket) for shard in shards for row, bucket in enumerate(shard.buckets)]

    def read(self, samples: Iterable[Sample], stage: Stage) -> Tensors:
        """A batch, in fp32. The samples share a bucket."""
        rows = []
        for sample in samples:
            with shard_path(self.root, sample.shard).open("rb") as reader:
                cell = pq.ParquetFile(reader).read_row_group(sample.row, columns=[stage], use_threads=False)
            rows.append(load(cell[stage][0].as_py()))
        return {name: torch.cat([row[name] for row in rows]).float() for name in rows[0]}


def manifest_path(root: UPath, version: str) -> UPath:
    return root / "versions" / f"{version}.json"


def shard_path(root: UPath, shard: str) -> UPath:
    return root / "shards" / f"{shard}.parquet"


def thumbnail_path(root: UPath, shard: str) -> UPath:
    return root / "thumbnails" / f"{shard}.jpg"


def stored_shards(root: UPath) -> set[str]:
    return {name.removesuffix(".parquet") for name in files_under(root / "shards")}


def write_shard(path: UPath, pairs: Iterable[TrainingPair], signature: str) -> None:
    """A row group for each pair, so that one can be read alone."""
    with (
        atomic_write(path) as partial,
        pq.ParquetWriter(partial, SCHEMA, use_dictionary=False, write_statistics=False) as writer,
    ):
        for pair in pairs:
            encoded = [_serialised(pair.tensors[stage]) for stage in STAGES]
            row = (pair.first_frame, pair.variant, *pair.bucket, *encoded)
            writer.write_table(pa.table([[value] for value in row], schema=SCHEMA))
        writer.add_key_value_metadata({"signature": signature})


def describe_shard(path: UPath) -> tuple[list[tuple[int, int]], str]:
    """Each row's bucket, and the signature of the footage."""
    with path.open("rb") as reader:
        file = pq.ParquetFile(reader)
        table = file.read(columns=["width", "height"], use_threads=False)
    buckets = list(zip(table["width"].to_pylist(), table["height"].to_pylist(), strict=True))
    return buckets, file.metadata.metadata[b"signature"].decode()


def _serialised(tensors: Tensors) -> bytes:
    halves = {name: tensor.half().cpu().contiguous() for name, tensor in tensors.items()}
    if not all(tensor.isfinite().all() for tensor in halves.values()):
        raise FloatingPointError("an encoder gave values that are not finite in fp16")
    return save(halves)
