"""Folders and globs of videos."""

import pytest

from hoi_core.errors import InputError
from hoi_core.store import locate
from hoi_core.tables.sources import list_videos

VIDEOS = ["00123.mp4", "Day [1]/IMG 手.MOV", "a.mkv", "a.mp4", "a/b/100%.ts"]
OTHERS = ["notes.txt", "._a.mp4", ".trash/old.mp4", "a/dataset.json", "old/cache/clips/c.clip"]


@pytest.fixture(params=["local", "memory"])
def root(request, folder):
    root = folder if request.param == "local" else locate(f"memory://{folder.name}")
    for name in (*VIDEOS, *OTHERS):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


def test_a_folder_gives_every_video_below_it_that_is_not_hidden(root):
    rows = list_videos(root)
    assert [row.id for row in rows] == ["00123", "Day [1]/IMG 手", "a.mkv", "a.mp4", "a/b/100%"]
    assert [locate(row.video).read_text() for row in rows] == VIDEOS


@pytest.mark.parametrize(
    ("pattern", "ids"),
    [("*.mp4", ["00123", "a"]), ("Day [1]/*.mov", ["IMG 手"]), ("**/*.ts", ["a/b/100%"]), ("a.mkv", ["a"])],
)
def test_a_glob_or_one_file(root, pattern, ids):
    assert [row.id for row in list_videos(root / pattern)] == ids


@pytest.mark.parametrize(("name", "cause"), [("gone", "does not exist"), ("*.webm", "has no video files")])
def test_nothing_to_read_is_said(root, name, cause):
    with pytest.raises(InputError, match=cause):
        list_videos(root / name)


def test_linked_folders_are_entered_once(folder):
    for name in ("disk/a.mp4", "clips/b.mp4"):
        (folder / name).parent.mkdir()
        (folder / name).touch()
    (folder / "clips" / "linked").symlink_to(folder / "disk")
    (folder / "disk" / "back").symlink_to(folder / "clips")
    assert [row.id for row in list_videos(folder / "clips")] == ["b", "linked/a"]
