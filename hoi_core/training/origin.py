"""The weights that a run starts from, an `--init` bundle or a base model, and the pin that identifies them."""

from pathlib import Path

from pydantic import BaseModel
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.models.family import Family
from hoi_core.models.loading import fetch, folder_digest
from hoi_core.store import locate


class OriginPin(BaseModel):
    """What lay at a run's origin when it began. A path or a hub id may come to mean other weights."""

    digests: dict[str, str] = {}  # of `transformer/` and of each encoder's folder
    revision: str | None = None  # the commit, for a model from the hub

    @classmethod
    def of(cls, family: Family, origin: UPath | None, with_dit: bool = True) -> "OriginPin":
        if origin is None:
            return cls()
        digests = {part: folder_digest(origin / part) for part in _parts(family, with_dit)}
        return cls(digests=digests, revision=origin.name if origin.parent.name == "snapshots" else None)

    def checked(self, family: Family, origin: UPath | None, with_dit: bool = True) -> "OriginPin":
        """Raises unless `origin` still has the pinned weights. Returns the pin, with any parts that it lacked."""
        found = self.of(family, origin, with_dit)
        for part, digest in found.digests.items():
            if self.digests.get(part, digest) != digest:
                raise InputError(
                    f"{origin}/{part} no longer has the weights that this run started from: "
                    "put them back, or train anew with another --out"
                )
        return OriginPin(digests=found.digests | self.digests, revision=self.revision or found.revision)


def origin_of(family: Family, init: UPath | None, with_dit: bool = True, pin: OriginPin | None = None) -> UPath | None:
    """The folder with the starting `transformer/` and the encoders: a bundle's stage, the base model, or none."""
    if init:
        return init / family.stage
    if not (base := family.settings.base):
        return None
    if pin and pin.revision and not Path(base.model).expanduser().is_dir():
        base = base.model_copy(update={"revision": pin.revision})
    return locate(fetch(base, *_parts(family, with_dit)))


def _parts(family: Family, with_dit: bool) -> list[str]:
    parts = list(family.encoder_parts) if family.settings.base else []
    return [*parts, "transformer"] if with_dit else parts
