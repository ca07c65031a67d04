"""Reads any slice of a tensor from safetensors files on any store, without loading the files.

A file may hold just a shard of a flattened tensor; its `starts` metadata says where each begins. Whole tensors, as
on the hub, start at 0. So one reader serves base models, bundles, and checkpoints from any number of workers.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.store import require_file

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
FILE_BYTES = 2 << 30  # what a writer holds in memory at once
MAX_HEADER_BYTES = 100 << 20


@dataclass(frozen=True)
class TensorShard:
    """Elements `start` to `start + len(values)` of a flattened tensor."""

    start: int
    values: Tensor


@dataclass(frozen=True)
class _Entry:
    file: UPath
    offset: int  # bytes
    dtype: torch.dtype
    start: int
    shape: torch.Size


class TensorFiles:
    """An index of safetensors files, from their headers, for range reads of their tensors."""

    def __init__(self, files: Iterable[UPath]) -> None:
        self._stored: dict[str, list[_Entry]] = defaultdict(list)
        for file in files:
            require_file(file, "weights file")
            try:
                self._index(file)
            except (ValueError, KeyError) as error:
                raise InputError(f"{file} is not a whole safetensors file of floats: {error}") from error

    @classmethod
    def of_model(cls, folder: UPath) -> "TensorFiles":
        """The weights of a diffusers model's folder."""
        index = folder / "diffusion_pytorch_model.safetensors.index.json"
        if not index.exists():
            return cls([folder / "diffusion_pytorch_model.safetensors"])
        return cls(folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values())))

    def shapes(self) -> dict[str, torch.Size]:
        """The shape of each tensor. It is right only for tensors that are stored whole."""
        return {name: stored[0].shape for name, stored in self._stored.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, name: str, start: int, count: int) -> Tensor:
        """Reads `count` elements of the flattened tensor from `start` on, as (count,) fp32."""
        values, found = torch.empty(count), 0
        for stored in self._stored.get(name, ()):
            first, last = max(start, stored.start), min(start + count, stored.start + stored.shape.numel())
            if first < last:
                begin, end = (stored.offset + (at - stored.start) * stored.dtype.itemsize for at in (first, last))
                data = bytearray(stored.file.fs.cat_file(stored.file.path, start=begin, end=end))
                values[first - start : last - start] = torch.frombuffer(data, dtype=stored.dtype)
                found += last - first
        if found != count:
            raise InputError(f"the stored weights hold {found} of the {count} values of {name} from {start} on")
        return values

    def _index(self, file: UPath) -> None:
        size = file.fs.size(file.path)
        length = int.from_bytes(file.fs.cat_file(file.path, start=0, end=8), "little")
        if length > min(MAX_HEADER_BYTES, size):
            raise ValueError("it has no header")
        header = json.loads(file.fs.cat_file(file.path, start=8, end=8 + length))
        starts = json.loads(header.pop("__metadata__", {}).get("starts", "{}"))
        for name, entry in header.items():
            begin, end = (8 + length + offset for offset in entry["data_offsets"])
            if end > size:
                raise ValueError(f"it ends inside {name}")
            stored = _Entry(file, begin, DTYPES[entry["dtype"]], starts.get(name, 0), torch.Size(entry["shape"]))
            self._stored[name].append(stored)


def write_tensor_files(folder: UPath, prefix: str, shards: Iterable[tuple[str, TensorShard]]) -> dict[str, str]:
    """Writes `prefix-00001.safetensors` and so on. Returns the file name for each tensor."""
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    for number, group in enumerate(_group_into_files(shards), start=1):
        name = f"{prefix}-{number:05}.safetensors"
        metadata = {"format": "pt", "starts": json.dumps({key: part.start for key, part in group.items()})}
        with (folder / name).open("wb") as writer:
            writer.write(save({key: part.values for key, part in group.items()}, metadata))
            if isinstance(folder, Path):  # on disk before the commit marker is
                writer.flush()
                os.fsync(writer.fileno())
        files |= dict.fromkeys(group, name)
        group.clear()
    return files


def _group_into_files(shards: Iterable[tuple[str, TensorShard]]) -> Iterator[dict[str, TensorShard]]:
    group: dict[str, TensorShard] = {}
    size = 0
    for name, shard in shards:
        if group and size + shard.values.nbytes > FILE_BYTES:
            yield group
            group, size = {}, 0
        group[name] = shard
        size += shard.values.nbytes
    if group:
        yield group
