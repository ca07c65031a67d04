"""What the stages share: where they store, and how one clip's failure is kept from the others."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from upath import UPath

from hoi_core.errors import InputError, UnreadableFile, is_systemic, reason_of
from hoi_core.preparation.items import Item, Problem, ProblemKind, Unusable
from hoi_core.recipe import Recipe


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


class ClipStage(ABC):
    """Lives as long as its actor, so that models load once. It skips what is stored already."""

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
        except Unusable as error:
            item.fail(error.problem)
        except Exception as error:
            if is_systemic(error):
                raise
            kind: ProblemKind = "bad input" if isinstance(error, InputError) else "failed"
            item.fail(
                Problem(kind="unreadable" if isinstance(error, UnreadableFile) else kind, reason=reason_of(error))
            )
        return self.hand_on(item)
