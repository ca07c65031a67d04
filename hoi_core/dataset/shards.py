"""A prepared dataset: a Parquet shard of encoded pairs for each part of a clip, and a manifest for each version.

Shards are named by content and never rewritten, so a new version changes nothing under a running job.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load, save
from upath import UPath

from hoi_core.dataset.encoding import changes_since, encoding_of
from hoi_core.dataset.manifest import VERSION, Manifest, Split, commit_manifest, latest_version, read_manifest
from hoi_core.dataset.pairs import TrainingPair
from hoi_core.errors import InputError
from hoi_core.listing import files_under
from hoi_core.models.family import Tensors
from hoi_core.recipe import Recipe, Stage
from hoi_core.store import atomic_write

INDEX_COLUMNS = [(name, pa.int32()) for name in ("first_frame", "variant", "width", "height")]


@dataclass(frozen=True)
class Sample:
    shard: str
    row: int
    bucket: tuple[int, int]


class Dataset:
    """One version of a dataset: the latest, unless one is named."""

    def __init__(self, root: UPath, version: str | None = None) -> None:
        self.root, self.version = root, version or latest_version(root)
        self.manifest = read_manifest(root, self.version)

    @classmethod
    def commit(cls, root: UPath, manifest: Manifest) -> "Dataset":
        commit_manifest(root, manifest)
        return cls(root, manifest.fingerprint)

    def check_encoded_for(self, recipe: Recipe, stage: Stage) -> None:
        if stage not in self.manifest.encoding:
            raise InputError(f"dataset {self.root} has no {stage} latents: prepare it without pretrained_keyframes")
        if changes := changes_since(self.manifest, stage, recipe, encoding_of(recipe, [stage])):
            raise InputError(f"dataset {self.root} was encoded for another recipe; in this one, {'; '.join(changes)}")

    def samples(self, split: Split) -> list[Sample]:
        shards = (shard for clip in self.manifest.clips if clip.split == split for shard in clip.shards)
        return [Sample(shard.key, row, bucket) for shard in shards for row, bucket in enumerate(shard.buckets)]

    def read(self, samples: Iterable[Sample], stage: Stage) -> Tensors:
        """Reads a batch, in fp32. The samples share a bucket."""
        rows = []
        for sample in samples:
            key = self.manifest.keyframe_keys.get(sample.shard, sample.shard) if stage == "keyframe" else sample.shard
            with shard_path(self.root, key).open("rb") as reader:
                cell = pq.ParquetFile(reader).read_row_group(sample.row, columns=[stage], use_threads=False)
            rows.append(load(cell[stage][0].as_py()))
        return {name: torch.cat([row[name] for row in rows]).float() for name in rows[0]}


def shard_path(root: UPath, shard: str) -> UPath:
    return root / "shards" / f"{shard}.parquet"


def thumbnail_path(root: UPath, shard: str) -> UPath:
    return root / "thumbnails" / f"{shard}.jpg"


def stored_shards(root: UPath) -> set[str]:
    return {name.removesuffix(".parquet") for name in files_under(root / "shards")}


def write_shard(path: UPath, pairs: Iterable[TrainingPair], stages: tuple[Stage, ...], signature: str) -> None:
    """Writes a row group for each pair, so that one can be read alone, with a column of safetensors for each stage."""
    schema = pa.schema([*INDEX_COLUMNS, *((stage, pa.large_binary()) for stage in stages)], {"version": str(VERSION)})
    with (
        atomic_write(path) as partial,
        pq.ParquetWriter(partial, schema, use_dictionary=False, write_statistics=False) as writer,
    ):
        for pair in pairs:
            encoded = [_serialised(pair.tensors[stage]) for stage in stages]
            row = (pair.first_frame, pair.variant, *pair.bucket, *encoded)
            writer.write_table(pa.table([[value] for value in row], schema=schema))
        writer.add_key_value_metadata({"signature": signature})


def describe_shard(path: UPath) -> tuple[list[tuple[int, int]], str]:
    """Reads each row's bucket, and the signature of the footage."""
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
