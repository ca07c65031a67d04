"""`hoi prepare`: reruns, bad files, and workers, jobs and nodes that die."""

import json
import os
import signal
import subprocess

import pyarrow.parquet as pq
import pytest

from hoi_core.dataset.manifest import manifest_path
from hoi_core.dataset.shards import Dataset, shard_path, stored_shards
from hoi_core.errors import InputError
from hoi_core.preparation.stages import CutStage
from hoi_core.store import locate
from hoi_jobs.cli import main
from nodes import in_background, kill_family, local_cluster, wait_for
from scenes import joined, square_shot, write_row, write_table
from support import QUICK, as_flags, command_line, executor, prepare_here, recipe_of

SETTINGS = [*QUICK, "clips.longest=0.4"]


def rows_of(root):
    dataset = Dataset(root)
    shards = [shard.key for clip in dataset.manifest.clips for shard in clip.shards]
    return dataset.version, [pq.read_table(str(shard_path(root, key))).to_pylist() for key in shards]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """A table, and the rows that it gives without Ray."""
    root = locate(tmp_path_factory.mktemp("undisturbed"))
    rows = [write_row(root, f"{seed:03}", *joined(square_shot(seed, 20), square_shot(seed + 99))) for seed in range(24)]
    table = write_table(root / "clips.csv", rows)
    return table, rows_of(prepare_here(table, recipe_of("small", *SETTINGS), root / "dataset").root)


@pytest.mark.full
def test_after_sigkill_a_rerun_gives_the_rows_of_an_undisturbed_run(undisturbed, folder):
    (table, expected), out = undisturbed, folder / "dataset"
    command = command_line("prepare", table, "--out", out, *as_flags(SETTINGS))
    with in_background(command, folder / "log") as job:
        wait_for(lambda: len(list(out.glob("shards/*.parquet"))) >= 6 or job.poll() is not None)
    assert job.returncode == -signal.SIGKILL, (folder / "log").read_text()
    assert not (out / "dataset.json").exists()
    kept = {shard: shard.stat().st_mtime_ns for shard in out.glob("shards/*.parquet")}
    assert len(kept) < len(expected[1])

    assert subprocess.run(command, timeout=600).returncode == 0
    assert rows_of(out) == expected
    assert all(shard.stat().st_mtime_ns == written for shard, written in kept.items())


@pytest.mark.full
def test_a_job_that_loses_a_node_gives_the_rows_of_an_undisturbed_run(undisturbed, folder):
    (table, expected), out = undisturbed, folder / "dataset"
    command = command_line("prepare", table, "--out", out, *as_flags(SETTINGS))
    with local_cluster() as nodes:
        nodes.start_head()
        doomed = nodes.start_worker()
        with in_background(command, folder / "log", nodes.environment) as job:
            wait_for(lambda: len(stored_shards(out)) >= 6 or job.poll() is not None)
            kill_family(doomed)
            assert len(stored_shards(out)) < len(expected[1])
            assert job.wait(600) == 0, (folder / "log").read_text()
    assert "Traceback" not in (folder / "log").read_text()
    assert rows_of(out) == expected


@pytest.fixture
def prepare(folder, capsys):
    def run(source, *settings, status=0, on="local"):
        one_each = "preparation={cut: {count: 1}, track: {count: 1}, encode: {count: 1}}"
        flags = as_flags([*SETTINGS, one_each, *settings])
        with executor(on):
            assert main(["prepare", str(source), "--out", str(folder / "dataset"), *flags]) == status
        return capsys.readouterr().err

    return run


def test_reruns_do_only_what_is_new_and_leave_old_versions_whole(prepare, folder):
    rows = [write_row(folder, name, *square_shot(ord(name))) for name in "abcd"]
    table, root = write_table(folder / "clips.csv", rows), folder / "dataset"
    (folder / "d.mp4").write_bytes((folder / "d.mp4").read_bytes()[:900])
    assert "from 3 of 4 clips; this run tracked 3 and encoded 3" in prepare(table, status=3)
    running_job, first = Dataset(root), rows_of(root)
    batch = running_job.read(running_job.samples("train")[:1], "video")

    printed = prepare(table, status=3)
    assert "new or changed" not in printed
    assert f"left out d: video {rows[3].video} is cut short" in printed
    assert rows_of(root) == first

    write_row(folder, "a", *square_shot(1))
    (folder / "b.mp4").unlink()
    (folder / "c.mp4").touch()
    assert "from 2 of 4 clips; this run tracked 1 and encoded 1" in prepare(table, status=3)
    assert [clip.id for clip in Dataset(root).manifest.clips] == ["a", "c"]
    assert Dataset(root, running_job.version).manifest == running_job.manifest
    assert running_job.read(running_job.samples("train")[:1], "video")["latents"].equal(batch["latents"])


def test_ray_gives_the_same_dataset_and_its_reasons(one_ray, prepare, folder):
    rows = [write_row(folder, name, *joined(square_shot(ord(name), 20), square_shot(0, 3))) for name in "ab"]
    table = write_table(folder / "clips.csv", [*rows, rows[0].model_copy(update={"id": "c", "video": "gone.mp4"})])
    assert f"left out c: video {folder}/gone.mp4 does not exist" in prepare(table, status=3, on="ray")
    assert rows_of(folder / "dataset") == rows_of(
        prepare_here(table, recipe_of("small", *SETTINGS), folder / "here").root
    )


@pytest.mark.parametrize("failures", [2, 3])
def test_a_failing_store_is_retried_and_no_dataset_is_committed_without_its_clips(
    prepare, folder, monkeypatch, failures
):
    errors = [ConnectionResetError("reset by peer")] * failures

    class Flaky(CutStage):
        def work(self, item):
            if item.row.id == "b" and errors:
                raise errors.pop()
            super().work(item)

    monkeypatch.setattr("hoi_pipelines.prepare.CutStage", Flaky)
    monkeypatch.setattr("hoi_pipelines.executor.LONGEST_BACKOFF", 0)
    table = write_table(folder / "clips.csv", [write_row(folder, name, *square_shot(ord(name))) for name in "ab"])
    if failures == 3:
        assert "(a rerun resumes them): clip b: ConnectionReset" in prepare(table, status=1)
        assert not (folder / "dataset" / "dataset.json").exists()
    assert f"from 2 of 2 clips; this run tracked {4 - failures}" in prepare(table)


@pytest.mark.parametrize(
    ("setting", "changed", "kept"), [("keyframe.panel=0.5", "keyframe", "video"), ("fusion=false", "video", "keyframe")]
)
def test_each_stage_is_encoded_and_checked_by_itself(prepare, folder, setting, changed, kept):
    table, root = write_table(folder / "clips.csv", [write_row(folder, "a", *square_shot(0))]), folder / "dataset"
    prepare(table)
    first, (joint,), recipe = Dataset(root), root.glob("shards/*"), recipe_of("small", *SETTINGS, setting)
    first.check_encoded_for(recipe, kept)
    with pytest.raises(InputError, match=setting.partition("=")[0]):
        first.check_encoded_for(recipe, changed)

    prepare(table, setting)
    (added,) = set(root.glob("shards/*")) - {joint}
    assert set(pq.read_schema(str(added)).names) & {changed, kept} == {changed}
    mixed, fresh = Dataset(root), prepare_here(table, recipe, folder / "fresh")
    for stage in (changed, kept):
        mixed.check_encoded_for(recipe, stage)
        found, expected = (one.read(one.samples("train")[:1], stage) for one in (mixed, fresh))
        assert all(found[name].equal(expected[name]) for name in expected)
    formats = [json.loads(manifest_path(root, one.version).read_text())["version"] for one in (first, mixed)]
    assert formats == [1, 2]  # an earlier release would read the wrong file, and so must refuse it

    added.unlink()
    assert "tracked 0 and encoded 1" in prepare(table, setting)
    assert "tracked 0 and encoded 0" in prepare(table)
    assert Dataset(root).version == first.version


def test_a_run_that_accepts_nothing_fails_and_keeps_the_last_version(prepare, folder):
    (folder / "raw").mkdir()
    table = write_table(folder / "clips.csv", [write_row(folder, "a", *square_shot(0))])
    before = prepare_here(table, recipe_of("small", *SETTINGS), folder / "dataset").version
    (folder / "raw" / "a.MP4").write_text("no video")
    assert "none of the 1 clips can be used" in prepare(folder / "raw", status=1)
    assert "a.MP4 is damaged" in (folder / "dataset" / "failed.html").read_text()
    assert Dataset(folder / "dataset").version == before


def test_a_model_that_will_not_load_stops_the_run_and_commits_nothing(prepare, folder):
    write_row(folder, "a", *square_shot(0))
    (folder / "detr").mkdir()
    printed = prepare(folder / "*.mp4", f"tracking.detector={folder / 'detr'}", status=2)
    assert "stopped at clip a: cannot load tracking.detector" in printed
    assert not (folder / "dataset" / "dataset.json").exists()


def test_many_unexpected_errors_commit_nothing(prepare, folder, monkeypatch):
    class Breaks(CutStage):
        def work(self, item):
            if item.row.id != "a":
                raise RuntimeError("cuDNN error")
            super().work(item)

    monkeypatch.setattr("hoi_pipelines.prepare.CutStage", Breaks)
    row = write_row(folder, "a", *square_shot(0))
    table = write_table(folder / "clips.csv", [row.model_copy(update={"id": name}) for name in "abcdefg"])
    assert "6 of 7 clips met an unexpected error" in prepare(table, status=1)
    assert not (folder / "dataset" / "dataset.json").exists()


@pytest.mark.full
def test_a_file_that_kills_its_worker_costs_only_itself(one_ray, prepare, folder, monkeypatch):
    class Crashes(CutStage):
        def work(self, item):
            if item.row.id == "b":
                os.kill(os.getpid(), signal.SIGKILL)
            super().work(item)

    monkeypatch.setattr("hoi_pipelines.prepare.CutStage", Crashes)
    monkeypatch.setattr("hoi_pipelines.executor.BATCHES_A_WORKER", 1)  # all three in one batch
    table = write_table(folder / "clips.csv", [write_row(folder, name, *square_shot(ord(name))) for name in "abc"])
    assert "left out b: its worker died 3 times" in prepare(table, status=3, on="ray")
    assert [clip.id for clip in Dataset(folder / "dataset").manifest.clips] == ["a", "c"]


def test_a_lost_mount_commits_nothing_until_the_loss_is_confirmed(prepare, folder):
    (folder / "nas").mkdir()
    rows = [write_row(folder / "nas" if name > "b" else folder, name, *square_shot(ord(name))) for name in "abcde"]
    table, root = write_table(folder / "clips.csv", rows), folder / "dataset"
    prepare(table)
    (folder / "nas").rename(folder / "unmounted")
    assert "3 of 5 clips are missing" in prepare(table, status=1)
    assert len(Dataset(root).manifest.clips) == 5
    (root / "missing-clips.txt").rename(root / "deleted-clips.txt")
    assert "from 2 of 5 clips" in prepare(table, status=3)


def test_a_listed_folder_may_lose_a_file_but_not_a_linked_folder(prepare, folder, monkeypatch):
    (folder / "raw").mkdir()
    (folder / "nas").mkdir()
    (folder / "raw" / "linked").symlink_to(folder / "nas")
    places = {"a": "raw", "b": "raw", "c": "raw", "d": "raw/linked"}
    rows = [write_row(folder / place, name, *square_shot(ord(name))) for name, place in places.items()]
    monkeypatch.setattr("hoi_core.tables.sources.list_videos", lambda _: rows)  # with masks, so that no detector runs
    prepare(folder / "raw")
    locate(rows.pop(0).video).unlink()
    assert "from 3 of 3 clips" in prepare(folder / "raw")
    (folder / "nas").rename(folder / "unmounted")
    rows.pop()
    assert "linked is empty or leads nowhere" in prepare(folder / "raw", status=1)


@pytest.mark.parametrize("second", ["a.mp4", "copy.mp4"])
def test_one_video_is_not_kept_in_two_splits(prepare, folder, second):
    write_row(folder, "a", *square_shot(0, 20))
    (folder / "a.mp4").copy(folder / "copy.mp4")
    (folder / "clips.csv").write_text(
        "id,video,mask,fingers,end,split\na,a.mp4,a.mask.mkv,a.fingers.mkv,,train\n"
        f"b,{second},a.mask.mkv,a.fingers.mkv,0.3,test"
    )
    assert "in both the train and the test split, as a and b" in prepare(folder / "clips.csv", status=2)


def test_a_workers_warning_is_repeated_by_every_run_and_leaves_the_version_alone(prepare, folder, monkeypatch):
    class Notices(CutStage):
        def work(self, item):
            super().work(item)
            item.warnings = ["3 frames are damaged"]

    monkeypatch.setattr("hoi_pipelines.prepare.CutStage", Notices)
    table, root = write_table(folder / "clips.csv", [write_row(folder, "a", *square_shot(0))]), folder / "dataset"
    for _ in range(2):
        assert "a: 3 frames are damaged" in prepare(table)
        assert "3 frames are damaged" in (root / "report.html").read_text()
    assert Dataset(root).version == prepare_here(table, recipe_of("small", *SETTINGS), folder / "plain").version
