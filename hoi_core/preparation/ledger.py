"""What earlier runs made of each row, so that a rerun neither reads unchanged files nor starts Ray for them."""

from collections.abc import Iterable
from importlib.metadata import version

from hoi_core.dataset.shards import stored_shards
from hoi_core.effects import Affects
from hoi_core.listing import file_versions
from hoi_core.preparation.items import RETRIED_BY_A_RERUN, Item, Workspace
from hoi_core.store import fingerprint, is_file, read_json, write_json
from hoi_core.tables.rows import VideoRow

VERSION = 1
# The columns that change nothing in a clip's shards.
LABELS = {"id", "group", "split", "keep_mask", "object_height_cm", "extra"}


class Ledger:
    """A cache of finished items by file version. Without it, the stages find their results by content."""

    def __init__(self, workspace: Workspace, rows: list[VideoRow]) -> None:
        self._path = workspace.root / "ledger.json"
        settings = fingerprint(workspace.recipe.dump(Affects.CLIPS), workspace.encoding, version("idit-hoi"))
        self._uses_hands = workspace.recipe.uses_hands
        self._versions = file_versions({name for row in rows for name in self._files(row)})
        self._keys = {row.id: self._key(row, settings) for row in rows}
        self._entries = read_json(self._path, "ledger", VERSION)["clips"] if is_file(self._path) else {}
        shards = stored_shards(workspace.root)
        self.known: dict[str, Item] = {}
        for row in rows:
            if entry := self._entries.get(self._keys[row.id]):
                item = Item(row=row, **entry)
                if all(part.shards <= shards for part in item.open_parts):
                    self.known[row.id] = item

    def size_of(self, row: VideoRow) -> int:
        return self._versions[row.video].size

    def save(self, items: Iterable[Item]) -> None:
        """Adds the items. Other entries stay, since their files may only be out of reach."""
        self._entries |= {
            key: item.model_dump(mode="json", exclude={"row"}, exclude_defaults=True)
            for item in items
            if (key := self._keys[item.row.id]) and _is_lasting(item)
        }
        write_json(self._path, {"version": VERSION, "clips": self._entries})

    def forget_other_rows(self) -> None:
        current = {key: self._entries[key] for key in self._keys.values() if key in self._entries}
        if len(current) < len(self._entries):
            self._entries = current
            self.save([])

    def _key(self, row: VideoRow, settings: str) -> str | None:
        versions = [self._versions[name] for name in self._files(row)]
        if not all(one.mark for one in versions):
            return None
        is_used = {"fingers": self._uses_hands, "corrections": bool(row.corrections)}
        unused = {column for column in is_used if not is_used[column]}
        return fingerprint(row.model_dump(exclude=LABELS | unused), versions, settings)

    def _files(self, row: VideoRow) -> list[str]:
        return [name for name in (row.video, row.mask, row.fingers if self._uses_hands else None) if name]


def _is_lasting(item: Item) -> bool:
    problems = (item.problem, *(part.problem for part in item.parts))
    return not any(problem and problem.kind in RETRIED_BY_A_RERUN for problem in problems)
