"""Reads any slice of a tensor from safetensors files on any store, without loading the files.

A file may hold just a shard of a flattened tensor; its `starts` metadata says where each begins. Whole tensors, as
on the hub, start at 0. So one reader serves base models, bundles, and checkpoints from any number of workers.
Our own files also have a CRC-32 for each block of each tensor, so that a reader checks just what it reads.
"""

import hashlib
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor
from upath import UPath

from hoi_core.errors import FormatError, InputError
from hoi_core.store import is_file, require_file

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
FILE_BYTES = 2 << 30  # what a writer holds in memory at once
MAX_HEADER_BYTES = 100 << 20
BLOCK_BYTES = 256 << 10  # that one CRC covers; part of the stored format
INDEX = "diffusion_pytorch_model.safetensors.index.json"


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
    crcs: bytes | None  # four bytes a block


class WrittenFiles(NamedTuple):
    weight_map: dict[str, str]  # the file's name for each tensor
    digests: dict[str, str]  # by the file's name


class TensorFiles:
    """An index of safetensors files, from their headers, for range reads of their tensors."""

    def __init__(self, files: Iterable[UPath], header_digests: Mapping[str, str] | None = None) -> None:
        """`header_digests` has the expected `header_digest` of each file, by its name."""
        self._stored: dict[str, list[_Entry]] = defaultdict(list)
        for file in files:
            require_file(file, "weights file")
            try:
                self._index(file, (header_digests or {}).get(file.name))
            except (ValueError, KeyError) as error:
                raise InputError(f"{file} is not a whole safetensors file of floats: {error}") from error

    @classmethod
    def of_model(cls, folder: UPath) -> "TensorFiles":
        """The weights of a diffusers model's folder."""
        if not is_file(index := folder / INDEX):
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
                begin, end = ((at - stored.start) * stored.dtype.itemsize for at in (first, last))
                data = _read_checked(stored, name, begin, end)
                values[first - start : last - start] = torch.frombuffer(data, dtype=stored.dtype)
                found += last - first
        if found != count:
            raise InputError(f"the stored weights hold {found} of the {count} values of {name} from {start} on")
        return values

    def _index(self, file: UPath, expected: str | None) -> None:
        size = file.fs.size(file.path)
        length = int.from_bytes(file.fs.cat_file(file.path, start=0, end=8), "little")
        if length > min(MAX_HEADER_BYTES, size):
            raise ValueError("it has no header")
        content = file.fs.cat_file(file.path, start=0, end=8 + length)
        if expected and header_digest(content) != expected:
            raise FormatError(f"{file} is damaged, or of another checkpoint: its header fails its checksum")
        header = json.loads(content[8:])
        metadata = header.pop("__metadata__", {})
        starts, crcs = (json.loads(metadata.get(key, "{}")) for key in ("starts", "crc32"))
        for name, entry in header.items():
            begin, end = (8 + length + offset for offset in entry["data_offsets"])
            if end > size:
                raise ValueError(f"it ends inside {name}")
            dtype, shape = DTYPES[entry["dtype"]], torch.Size(entry["shape"])
            own = bytes.fromhex(crcs[name]) if name in crcs else None
            self._stored[name].append(_Entry(file, begin, dtype, starts.get(name, 0), shape, own))


def _read_checked(stored: _Entry, name: str, begin: int, end: int) -> bytearray:
    """Reads bytes `begin` to `end` of a stored tensor, and checks the blocks that they lie in."""
    first, last = begin, end
    if stored.crcs is not None:
        size = stored.shape.numel() * stored.dtype.itemsize
        first, last = begin - begin % BLOCK_BYTES, min(end + -end % BLOCK_BYTES, size)
    data = memoryview(stored.file.fs.cat_file(stored.file.path, start=stored.offset + first, end=stored.offset + last))
    is_whole = len(data) == last - first
    if not is_whole or not (stored.crcs is None or stored.crcs.startswith(_crcs(data), 4 * first // BLOCK_BYTES)):
        raise FormatError(f"{stored.file} is damaged: {name} fails its checksum")
    return bytearray(data[begin - first : end - first])


def _crcs(data: memoryview) -> bytes:
    return b"".join(zlib.crc32(data[at : at + BLOCK_BYTES]).to_bytes(4) for at in range(0, len(data), BLOCK_BYTES))


def header_digest(content: bytes) -> str:
    """SHA-256 of a safetensors file's header. Through the CRCs in it, that identifies one of our files."""
    return hashlib.sha256(content[: 8 + int.from_bytes(content[:8], "little")]).hexdigest()


def write_tensor_files(
    folder: UPath, prefix: str, shards: Iterable[tuple[str, TensorShard]], digest: Callable[[bytes], str]
) -> WrittenFiles:
    """Writes `prefix-00001.safetensors` and so on, and takes each file's `digest` while it is in memory."""
    if isinstance(folder, Path):  # on S3 it would try to create the bucket
        folder.mkdir(parents=True, exist_ok=True)
    written = WrittenFiles({}, {})
    for number, group in enumerate(_group_into_files(shards), start=1):
        name, content = f"{prefix}-{number:05}.safetensors", _serialised(group)
        with (folder / name).open("wb") as writer:
            writer.write(content)
            if isinstance(folder, Path):  # on disk before the commit marker is
                writer.flush()
                os.fsync(writer.fileno())
        written.weight_map.update(dict.fromkeys(group, name))
        written.digests[name] = digest(content)
        group.clear()
        del content  # before the next file's tensors are gathered
    return written


def _serialised(group: dict[str, TensorShard]) -> bytes:
    crcs = {
        name: _crcs(part.values.flatten().view(torch.uint8).numpy().data).hex()
        for name, part in group.items()
        if part.values.numel()
    }
    starts = {name: part.start for name, part in group.items()}
    metadata = {"format": "pt", "starts": json.dumps(starts), "crc32": json.dumps(crcs)}
    return save({name: part.values for name, part in group.items()}, metadata)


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
