"""The footage that a DiT was trained on, which goes with its weights so that no evaluation scores it."""

from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel, ConfigDict
from upath import UPath

from hoi_core.dataset.manifest import Clip, Shard, read_sources
from hoi_core.dataset.shards import Dataset, describe_shard, shard_path
from hoi_core.listing import MAX_REQUESTS
from hoi_core.store import is_file, read_json, write_json

VERSION = 1
FOOTAGE = "footage.json"


class TrainedPart(BaseModel):
    """One part of a clip of the train split."""

    model_config = ConfigDict(frozen=True)

    clip: str  # its id
    source: str  # the video's SHA-256; its URL, if the dataset kept none
    seconds: float
    signature: str  # of its first, middle and last frame


class UnrecordedRun(BaseModel):
    """A run of an earlier release, which kept no record of its footage."""

    model_config = ConfigDict(frozen=True)

    run_id: str
    dataset_version: str


class Footage(BaseModel):
    parts: list[TrainedPart] = []
    unrecorded: list[UnrecordedRun] = []

    @classmethod
    def of_dataset(cls, dataset: Dataset) -> "Footage":
        """A dataset's train split. The ledger spares a request for each shard that it still knows."""
        ledger, sources = dataset.root / "ledger.json", read_sources(dataset.root, dataset.version)
        entries = read_json(ledger, "ledger", VERSION)["clips"].values() if is_file(ledger) else []
        known = {
            part["shard"]: (entry["source"], part["signature"])
            for entry in entries
            for part in entry.get("parts", ())
            if "shard" in part
        }

        def described(clip: Clip, shard: Shard) -> TrainedPart:
            source, signature = known.get(shard.key, (clip.video, None))
            return TrainedPart(
                clip=clip.id,
                source=sources.get(clip.id, source),
                seconds=round(shard.end - shard.start, 2),
                signature=signature or describe_shard(shard_path(dataset.root, shard.key))[1],
            )

        trained = [(clip, shard) for clip in dataset.manifest.clips if clip.split == "train" for shard in clip.shards]
        with ThreadPoolExecutor(MAX_REQUESTS) as pool:
            return cls(parts=list(pool.map(lambda pair: described(*pair), trained)))

    @classmethod
    def load(cls, folder: UPath) -> "Footage":
        return cls.model_validate(read_json(folder / FOOTAGE, "record of footage", VERSION))

    def save(self, folder: UPath) -> None:
        write_json(folder / FOOTAGE, {"version": VERSION, **self.model_dump()})

    def __or__(self, other: "Footage") -> "Footage":
        return Footage(
            parts=list(dict.fromkeys(self.parts + other.parts)),
            unrecorded=list(dict.fromkeys(self.unrecorded + other.unrecorded)),
        )
