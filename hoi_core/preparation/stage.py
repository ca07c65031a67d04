"""What the stages share: where they store, and how one clip's failure is kept from the others."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from upath import UPath

from hoi_core.errors import FormatError, InputError, ModelError
from hoi_core.preparation.items import Item, Problem, Unusable
from hoi_core.recipe import Recipe
from hoi_core.store import locate
from hoi_core.tracking.target import Target

STORE_CLIENTS = ("botocore", "aiobotocore", "aiohttp", "gcsfs", "azure")  # their errors are no OSErrors
OF_ONE_OBJECT = (None, "403", "AccessDenied", "InvalidObjectState")  # S3's refusals, but for those of the credentials


@dataclass(frozen=True)
class Workspace:
    recipe: Recipe
    encoding: dict[str, Any]
    root: UPath
    cache: UPath

    def clean_path(self, key: str) -> UPath:
        return self.cache / "clips" / f"{key}.clip"  # an MP4, named so that no listing takes it for a recording

    def stored_clean(self, key: str) -> UPath:
        if not (path := self.clean_path(key)).exists():
            raise FileNotFoundError(f"{path} is gone: every node must see the same cache, until the run ends")
        return path


class Stage(ABC):
    """Lives as long as its actor, so that models load once. It skips what is stored already."""

    # A broken GPU or store fails fast, so it would take most of the queue and leave a dataset that looks finished.
    no_fault_of_the_clip: tuple[type[Exception], ...] = (ModelError, FormatError, OSError, MemoryError)

    def __init__(self, workspace: Workspace, device: str = "cpu") -> None:
        self.workspace, self.recipe, self.device = workspace, workspace.recipe, device

    @abstractmethod
    def work(self, item: Item) -> None: ...

    def hand_on(self, item: Item) -> list[Item]:
        return item.apart()

    def __call__(self, item: Item) -> list[Item]:
        try:
            if item.open_parts or not (item.parts or item.problem):
                self.work(item)
        except self.no_fault_of_the_clip:
            raise
        except Unusable as error:
            item.fail(error.problem)
        except InputError as error:
            item.fail(Problem(kind="bad input", reason=str(error)))
        except Exception as error:
            if type(error).__module__.partition(".")[0] in STORE_CLIENTS:
                raise OSError(str(error)) from error
            item.fail(Problem(kind="failed", reason=f"{type(error).__name__}: {error}"))
        return self.hand_on(item)


@contextmanager
def reading_input() -> Iterator[None]:
    """One file that is missing, locked or archived is neither damaged nor a store that is down."""
    try:
        yield
    except InputError as error:
        raise Unusable("unreadable", str(error)) from error
    except OSError as error:
        code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
        is_refused = isinstance(error, PermissionError) and code in OF_ONE_OBJECT
        if not is_refused and error.errno not in (errno.ELOOP, errno.ENAMETOOLONG):
            raise
        raise Unusable("unreadable", f"it cannot be read: {error}") from error


def target_of(item: Item) -> Target:
    row = item.row
    return Target(row.box, row.point, locate(row.mask) if row.mask else None, row.at, row.text)
