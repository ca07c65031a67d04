"""Fails the store at each request of a job in turn. The job is right or can be run again, and loses nothing."""

import random
import threading
from contextlib import suppress

import fsspec
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

from client import service
from factories import BLUE, GREEN, RECIPE, write_photo, write_source
from hoi_core.dataset.shards import Dataset
from hoi_core.listing import files_under, sizes_under
from hoi_core.render.renderer import Renderer
from hoi_core.store import locate
from hoi_jobs.cli import main
from scenes import square_shot, write_row
from support import QUICK, as_flags

pytestmark = pytest.mark.usefixtures("in_this_process")
REQUESTS = ("info", "ls", "_open", "put_file", "pipe_file", "cat_file", "rm_file")
SEEDED_OR_ALL = pytest.mark.parametrize("sample", [4, pytest.param(None, marks=pytest.mark.full)])


class Outages:
    """Makes one request to the memory store fail. Its probes then say no, as those of fsspec's other stores do."""

    def __init__(self, monkeypatch):
        self._count, self._failing, self._inside, self._lock = 0, None, threading.local(), threading.Lock()
        for name in REQUESTS:
            monkeypatch.setattr(MemoryFileSystem, name, self._counted(getattr(MemoryFileSystem, name)))
        for name in ("exists", "isfile", "isdir"):
            monkeypatch.setattr(MemoryFileSystem, name, getattr(fsspec.AbstractFileSystem, name))

    def in_turn(self, job, sample):
        """Runs `job` from the same start for each request, or a seeded `sample`, and yields what it returns."""
        start, self._count = self.files(), 0
        job()
        requests = range(self._count)
        assert len(requests) > 20
        for request in random.Random(0).sample(requests, sample) if sample else requests:
            MemoryFileSystem.store.clear()
            MemoryFileSystem.store.update({name: MemoryFile(None, name, data) for name, data in start.items()})
            self._count, self._failing = 0, request
            outcome = job()
            self._failing = None
            print("failed request", request, "of", len(requests))
            yield outcome

    def files(self, suffix=""):
        return {name: file.getvalue() for name, file in MemoryFileSystem.store.items() if name.endswith(suffix)}

    def _counted(self, method):
        def request(*arguments, **options):
            if getattr(self._inside, "is_set", False) or "_beat" in threading.current_thread().name:
                return method(*arguments, **options)
            with self._lock:
                self._count += 1
                if self._count - 1 == self._failing:
                    raise OSError("503 Slow Down")
            self._inside.is_set = True
            try:
                return method(*arguments, **options)
            finally:
                self._inside.is_set = False

        return request


@pytest.fixture
def outages(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    monkeypatch.setattr("hoi_core.lease.BEAT_SECONDS", 0.05)
    for pause in ("hoi_pipelines.executor.LONGEST_BACKOFF", "hoi_core.service.scheduler.LONGEST_PAUSE"):
        monkeypatch.setattr(pause, 0)
    monkeypatch.setattr("hoi_core.service.manager.STORE_PAUSE", 0)
    return Outages(monkeypatch)


def uploaded(folder):
    root = locate("memory://team")
    for name in files_under(folder):
        (root / name).write_bytes((folder / name).read_bytes())
    return root


@SEEDED_OR_ALL
def test_a_catalog_with_prune(outages, folder, sample):
    write_source(folder, "a", 5)
    (folder / "videos.csv").write_text("id,video,mask,fingers\na,a.mp4,a.mask.mkv,a.fingers.mkv")
    for name in ("x/kept", "y/kept", "y/gone"):
        write_photo(folder / f"photos/{name}.png", GREEN)
    write_photo(folder / "new.png", BLUE)
    root = uploaded(folder)

    def job():
        tables = [root / "videos.csv", root / "photos/*/*.png"]
        flags = ["--model", "draft", "--out", root / "out", "--prune", "--set", "judges.dinov2=null"]
        return main(list(map(str, ["catalog", *tables, *flags])))

    assert job() == 0
    good = outages.files("kept.mp4")
    (root / "photos/y/gone.png").unlink()
    (root / "photos/y/new.png").write_bytes((folder / "new.png").read_bytes())
    start = dict(MemoryFileSystem.store)
    assert job() == 0
    expected = outages.files(".mp4")
    assert sorted(name.rpartition("%2F")[2] for name in expected if "/out/" in name) == [*["kept.mp4"] * 2, "new.mp4"]
    MemoryFileSystem.store.clear()
    MemoryFileSystem.store.update(start)
    for status in outages.in_turn(job, sample):
        assert status in (0, 1, 3)
        assert outages.files("kept.mp4") == good
        assert status == 0 or job() == 0
        assert outages.files(".mp4") == expected
        with (root / "out/results.parquet").open("rb") as file:
            assert pq.read_table(file)["status"].to_pylist() == ["done"] * 3


@SEEDED_OR_ALL
def test_prepare(outages, folder, sample):
    for name in "ab":
        write_row(folder, name, *square_shot(ord(name)))
    lines = "".join(f"{name},{name}.mp4,{name}.mask.mkv,{name}.fingers.mkv\n" for name in "ab")
    (folder / "clips.csv").write_text("id,video,mask,fingers\n" + lines)
    root, expected = uploaded(folder), []

    def job():
        status = main(["prepare", str(root / "clips.csv"), "--out", str(root / "data"), *as_flags(QUICK)])
        if not expected:
            expected.append(outages.files(".parquet"))
        return status

    for status in outages.in_turn(job, sample):
        assert status in (0, 1)
        assert status == 0 or job() == 0
        assert [clip.id for clip in Dataset(root / "data").manifest.clips] == ["a", "b"]
        assert outages.files(".parquet") == expected[0]


@SEEDED_OR_ALL
def test_a_service_job(outages, folder, sample):
    files = write_source(folder, "a", 5) | {"product": write_photo(folder / "photo.png")}
    store, model = locate("memory://store"), Renderer.of("draft", RECIPE)

    def run():
        with service(model, store) as client:
            uploads = {name: client.post("/files", data=path.read_bytes()) for name, path in files.items()}
            answers = [*uploads.values()]
            if all(answer.ok for answer in answers):
                answers.append(client.post("/jobs", json={name: one.json()["id"] for name, one in uploads.items()}))
            if refusals := {answer.status_code for answer in answers if not answer.ok}:
                assert refusals == {503}
                return None
            job = client.ended(answers[-1].json()["id"])
            assert job["status"] == "done", job["reason"]
            return outages.files(f"{job['id']}.mp4").popitem()[1]

    def job():
        with suppress(OSError):  # it did not start
            return run()

    expected = job()
    earlier = outages.files(".mp4")
    for name in outages.files():
        if "/cache/" in name:
            del MemoryFileSystem.store[name]
    for result in outages.in_turn(job, sample):
        assert (result or job()) == expected
        assert outages.files(".mp4").items() >= earlier.items()


@pytest.mark.parametrize("depth", [None, 2])
def test_a_listing_that_fails_is_never_a_shorter_one(outages, depth):
    root = locate("memory://team")
    for number in range(25):
        (root / f"{number}/clip.mp4").write_text("")

    def job():
        with suppress(OSError):
            return len(files_under(root, depth) if depth else sizes_under(root))

    assert set(outages.in_turn(job, None)) == {None}
