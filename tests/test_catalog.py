"""`hoi catalog`: what it renders, what it leaves alone, and what it says."""

import re
import shutil
import threading
from contextlib import suppress
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

from factories import (
    BLUE,
    GREEN,
    RECIPE,
    as_arguments,
    mark_as_an_hour_each,
    pixels_of,
    write_photo,
    write_random_bundle,
    write_source,
)
from hoi_core.bundle import Bundle
from hoi_core.catalog.folder import Folder
from hoi_core.catalog.plan import CatalogPlan, Request
from hoi_core.catalog.results import write_results
from hoi_core.lease import lease
from hoi_core.media.masks import masks_digest
from hoi_core.metrics.scores import Scores
from hoi_core.render.renderer import Renderer
from hoi_core.render.worker import WindowWorker
from hoi_core.store import content_digest, locate
from hoi_core.tables.pairs import file_name, list_pairs
from hoi_core.tables.sources import list_products, list_videos
from hoi_jobs.cli import main
from hoi_pipelines.mlflow_runs import connect
from nodes import in_background, kill_family, wait_for
from support import ONE_WORKER, command_line

NO_DINOV2 = ["--set", "judges.dinov2=null"]
CLIMBER = "../<b>up"
PRODUCTS = f"id,image,scale,name\n00123,green.png,,Tea\n{CLIMBER},blue.png,1,=1+1\nbad,bad.jpg,,Broken\n"


pytestmark = pytest.mark.usefixtures("in_this_process")


def write_videos(root, **sources):
    rows = [f"{name},{','.join(path.name for path in cells.values())},Ann,x" for name, cells in sources.items()]
    (root / "videos.csv").write_text("\n".join(["id,video,mask,fingers,name,seed", *rows]))


def arguments_for(root, model, *flags):
    tables = [root / "videos.csv", root / "products.csv"]
    return list(map(str, ["catalog", *tables, "--model", model, "--out", root / "out", *flags]))


def catalog(root, model, *flags, status=3):
    assert main(arguments_for(root, model, *flags)) == status
    return {
        (row["video_id"], row["product_id"]): row for row in pq.read_table(root / "out/results.parquet").to_pylist()
    }


def snapshot(folder, pattern="*"):
    return {str(path.relative_to(folder)): path.stat().st_mtime_ns for path in folder.rglob(pattern) if path.is_file()}


def rewritten(folder, before):
    return {name for name, time in snapshot(folder, "*.mp4").items() if before.get(name) != time}


@pytest.fixture
def dry_run(capsys):
    def lines(root, model, *flags):
        capsys.readouterr()
        before = snapshot(root)
        assert main(arguments_for(root, model, "--dry-run", *flags)) == 0
        assert snapshot(root) == before
        return capsys.readouterr().out

    return lines


@pytest.fixture(scope="module")
def made(tmp_path_factory, bundle):
    root = locate(tmp_path_factory.mktemp("catalog"))
    sources = {"cuts": write_source(root, "a", 9, 12, absent=[4]), "plain": write_source(root, "b", 6, sound="aac")}
    write_videos(root, **sources)
    write_photo(root / "green.png", GREEN)
    write_photo(root / "blue.png", BLUE, (40, 20))
    (root / "bad.jpg").write_text("not a photo")
    (root / "products.csv").write_text(PRODUCTS)
    return root, sources, catalog(root, bundle)


@pytest.fixture
def root(made, folder):
    """A copy in another place, which changes no pair."""
    shutil.copytree(made[0], folder / "copy")
    return folder / "copy"


def test_every_pair_has_a_row_and_a_bad_photo_fails_only_its_own(made):
    root, _, rows = made
    assert {pair: row["status"] for pair, row in rows.items()} == {
        (video, product): "failed" if product == "bad" else "done"
        for video in ("cuts", "plain")
        for product in ("00123", CLIMBER, "bad")
    }
    assert "bad.jpg is damaged" in rows["plain", "bad"]["reason"]
    assert set(snapshot(root / "out", "*.mp4")) == {row["output"] for row in rows.values()} - {None}
    assert rows["cuts", CLIMBER]["output"] == "cuts/%2E.%2F%3Cb%3Eup.mp4"
    row = rows["cuts", "00123"]
    assert (row["output"], row["frames"], row["image_sha256"]) == (
        "cuts/00123.mp4",
        21,
        content_digest(root / "green.png"),
    )
    assert (row["video.name"], row["product.name"], row["video.seed"]) == ("Ann", "Tea", "x")
    assert 0 < row["gpu_seconds"] < row["seconds"]
    assert (row["product_score"] > 0.5, row["edited_share"]) == (True, 20 / 21)
    assert (row["dropouts"], row["worst_at"], "dropout" in row["flags"]) == (1, 4 / 25, True)
    assert rows["plain", "00123"]["dropouts"] == 0
    assert len({row["seed"] for row in rows.values()}) == 6
    assert not snapshot(root / "out/_catalog/work")
    assert [len(snapshot(root / "out/_catalog/cache" / kind)) for kind in ("surveys", "products")] == [2, 2]


def test_ray_gives_the_same_results(on_ray, made, root, bundle):
    shutil.rmtree(root / "out")
    rows = catalog(root, bundle, "--max-gpu-hours", 1, *ONE_WORKER)
    assert {pair: row["status"] for pair, row in rows.items()} == {pair: row["status"] for pair, row in made[2].items()}
    for output in filter(None, (row["output"] for row in rows.values())):
        assert np.abs(pixels_of(root / "out" / output) - pixels_of(made[0] / "out" / output)).mean() < 0.5
    client, experiment = connect()
    (run,) = client.search_runs([experiment], f"tags.catalog = '{root / 'out'}'")
    assert run.data.metrics["gpu_hours"] > 0  # the workers' shared counter


@pytest.mark.slow
def test_a_draft_is_scored_by_dinov2(root):
    (root / "products.csv").write_text("id,image\nnew,green.png")
    assert 0 < catalog(root, "draft", "--limit", 1, status=0)["cuts", "new"]["fidelity"] < 1


def test_a_chunk_is_encoded_before_the_later_windows_of_its_shot_are_denoised(folder, bundle, monkeypatch):
    write_videos(folder, long=write_source(folder, "long", 21))
    (folder / "products.csv").write_text(f"id,image\ngreen,{write_photo(folder / 'green.png')}")
    chunks_stored, run = [], WindowWorker.run

    def watched(worker, todo):
        chunks_stored.append(len(list(folder.rglob("chunk-*.clip"))))
        run(worker, todo)

    monkeypatch.setattr(WindowWorker, "run", watched)
    catalog(folder, bundle, status=0)
    assert chunks_stored == [0, 0, 0, 1, 1, 2]


def test_an_interrupted_catalog_logs_its_gpu_hours_and_a_rerun_only_joins(root, bundle, monkeypatch):
    (root / "products.csv").write_text("id,image\nnew,green.png")
    with monkeypatch.context() as patch:
        patch.setattr("hoi_core.catalog.stages.join_chunks", Mock(side_effect=KeyboardInterrupt))
        catalog(root, bundle, "--limit", 1, status=130)
    client, experiment = connect()
    (run,) = client.search_runs([experiment], f"tags.catalog = '{root / 'out'}'")
    assert (run.info.status, run.data.metrics["gpu_hours"] > 0) == ("FAILED", True)
    monkeypatch.setattr(WindowWorker, "run", Mock(side_effect=AssertionError))
    monkeypatch.setattr("hoi_core.render.chunks.write_mp4", Mock(side_effect=AssertionError))
    assert catalog(root, bundle, "--limit", 1, status=0)["cuts", "new"]["frames"] == 21


def test_a_pair_that_was_finished_by_a_worker_that_then_failed_is_not_made_again(root, bundle, monkeypatch):
    (root / "products.csv").write_text("id,image\nnew,green.png")
    monkeypatch.setattr("hoi_pipelines.executor.LONGEST_BACKOFF", 0)
    monkeypatch.setattr("hoi_core.catalog.stages.remove_folder", clean_up := Mock(side_effect=OSError("lost")))
    rows = catalog(root, bundle, status=0)
    assert ([rows[video, "new"]["status"] for video in ("cuts", "plain")], clean_up.call_count) == (["done"] * 2, 2)


def test_the_run_is_in_mlflow(made):
    client, experiment = connect()
    (run,) = client.search_runs([experiment], f"tags.catalog = '{made[0] / 'out'}'")
    assert (run.info.status, run.data.metrics["pairs_done"], run.data.metrics["pairs_failed"]) == ("FINISHED", 4, 2)
    assert run.data.params["model_digest"] == made[2]["cuts", "00123"]["model_digest"]
    assert "results.parquet" in [artifact.path for artifact in client.list_artifacts(run.info.run_id)]


def test_reenact_with_the_pairs_seed_gives_the_same_result(made, bundle, folder):
    root, sources, rows = made
    video, *masks = as_arguments(sources["cuts"])
    flags = ["--model", bundle, "--seed", rows["cuts", "00123"]["seed"], "--out", folder / "one.mp4"]
    assert main(["reenact", *map(str, [video, root / "green.png", *masks, *flags])]) == 0
    assert np.abs(pixels_of(folder / "one.mp4") - pixels_of(root / "out/cuts/00123.mp4")).mean() < 0.5


def test_a_changed_photo_or_row_redoes_only_its_pairs(root, bundle, dry_run):
    assert "2 new, 0 changed, 0 stale, 4 current, 0 removed" in dry_run(root, bundle)
    write_photo(root / "green.png", (0, 120, 0))
    (root / "products.csv").write_text(PRODUCTS.replace("=1+1", "Renamed").replace("bad,bad.jpg,,Broken\n", ""))
    (root / "pairs.csv").write_text(f"video,product,rotate\ncuts,00123,\ncuts,{CLIMBER},\nplain,{CLIMBER},10\n")
    flags, before = ["--pairs", root / "pairs.csv"], snapshot(root / "out")
    assert "0 new, 2 changed, 0 stale, 1 current, 1 removed" in dry_run(root, bundle, *flags)
    rows = catalog(root, bundle, *flags, *ONE_WORKER, status=0)
    assert rewritten(root / "out", before) == {"cuts/00123.mp4", f"plain/{file_name(CLIMBER)}.mp4"}
    assert rows["cuts", CLIMBER]["product.name"] == "Renamed"
    assert snapshot(root / "out", "tracks/*").items() <= before.items()

    assert (rows["plain", "00123"]["status"], (root / "out/plain/00123.mp4").exists()) == ("removed", True)
    (root / "out/plain/notes.mp4").write_text("the user's own")
    before = snapshot(root / "out", "*.mp4")
    assert len(catalog(root, bundle, *flags, "--prune", status=0)) == 3
    assert before.items() - snapshot(root / "out", "*.mp4").items() == {("plain/00123.mp4", before["plain/00123.mp4"])}


def test_another_model_makes_results_stale_and_redoes_them_only_when_asked(root, bundle, folder, dry_run):
    (root / "products.csv").write_text("id,image\n00123,green.png")
    newer, before = write_random_bundle(folder / "newer", seed=1), snapshot(root / "out")
    for model, *flags in ([newer], ["draft"], [bundle, "--set", "video.sampling.steps=3"]):
        assert "0 changed, 2 stale, 0 current" in dry_run(root, model, *flags)
    shutil.copytree(bundle, folder / "moved")
    assert "0 stale, 2 current" in dry_run(root, folder / "moved", "--set", "rendering.chunk=50")
    assert catalog(root, newer, status=0)["plain", "00123"]["status"] == "stale"
    assert not rewritten(root / "out", before)
    rows = catalog(root, "draft", "--refresh", "all", "--limit", 1, *NO_DINOV2, status=0)
    assert [rows[video, "00123"]["status"] for video in ("cuts", "plain")] == ["done", "stale"]
    assert rewritten(root / "out", before) == {"cuts/00123.mp4"}


def test_other_hands_change_a_result_and_a_file_managers_droppings_do_not(root, bundle, dry_run):
    write_source(root / "other", "b", 6)["mask"].rename(root / "b.fingers.mkv")
    assert "2 changed, 0 stale, 2 current" in dry_run(root, bundle)
    before = masks_digest(write_photo(root / "masks/0.png").parent)
    (root / "masks/.DS_Store").write_text("x")
    assert masks_digest(root / "masks") == before


def test_a_lost_result_is_due_and_a_strangers_file_is_never_overwritten(root, bundle, dry_run):
    (root / "out/results.parquet").unlink()
    (root / "out/cuts/00123.mp4").unlink()
    (root / "out/plain/00123.mp4").write_bytes(b"retouched")
    (root / "out/plain/bad.mp4").write_text("the user's own")
    said = dry_run(root, bundle)
    assert "2 new, 0 changed, 0 stale, 2 current, 0 removed, 2 unusable" in said
    assert "bad.mp4 exists, and this catalog has no record of making it" in said


def test_the_estimate_follows_each_pairs_own_views(root, bundle, dry_run):
    def hours(size, *flags):
        write_photo(root / "new.png", GREEN, size)
        (root / "products.csv").write_text("id,image\nnew,new.png")
        said = dry_run(root, bundle, "--set", "views.buckets=[[48, 48], [64, 48]]", *flags)
        return float(re.search(r"in (\S+) GPU hours", said)[1])

    assert hours((100, 10)) > 1.3 * hours((30, 30))  # only the wide product needs the wide bucket
    twice = ["--set", "video.sampling.steps=4", "--set", "keyframe.sampling.steps=4"]
    assert hours((30, 30), *twice) == pytest.approx(2 * hours((30, 30)), rel=0.02)


def test_a_cap_stops_the_dits_and_keeps_their_windows(root, bundle, dry_run):
    (root / "products.csv").write_text("id,image\n00123,green.png\nnew,green.png")
    assert "would render 1 pairs" in dry_run(root, bundle, "--max-gpu-hours", 1e-8)
    rows = catalog(root, bundle, "--max-gpu-hours", 1e-8, *ONE_WORKER, status=0)
    assert [rows[video, "new"]["status"] for video in ("cuts", "plain")] == ["pending", "pending"]
    assert len(snapshot(root / "out", "window-*")) == 1


@pytest.mark.full
def test_after_sigkill_no_stored_window_is_made_again_and_the_result_is_the_same(on_ray, folder, bundle):
    source = write_source(folder, "long", 150, 130)
    write_videos(folder, long=source)
    write_photo(folder / "green.png")
    (folder / "products.csv").write_text("id,image\ngreen,green.png")
    with in_background(command_line(*arguments_for(folder, bundle)), folder / "log") as job:
        wait_for(lambda: len(list(folder.rglob("window-*"))) > 20 or job.poll() is not None)
        kill_family(job)
    stored = list(folder.rglob("window-*"))
    assert 20 < len(stored) < 73, (folder / "log").read_text()
    assert not list(folder.glob("out/long/*.mp4"))
    mark_as_an_hour_each(stored)
    row = catalog(folder, bundle, *ONE_WORKER, status=0)["long", "green"]
    assert row["gpu_seconds"] // 3600 == len(stored)

    video, *masks = as_arguments(source)
    flags = ["--model", bundle, "--seed", row["seed"], "--out", folder / "steady.mp4"]
    assert main(["reenact", *map(str, [video, folder / "green.png", *masks, *flags])]) == 0
    assert np.abs(pixels_of(folder / "steady.mp4") - pixels_of(folder / "out/long/green.mp4")).mean() < 0.5


@pytest.mark.full
def test_a_killed_renderer_costs_another_round_in_the_same_run(on_ray, folder, bundle, monkeypatch, capsys):
    write_videos(folder, long=write_source(folder, "long", 300))
    write_photo(folder / "green.png")
    (folder / "products.csv").write_text("id,image\none,green.png\ntwo,green.png")
    monkeypatch.setattr("hoi_pipelines.executor.ITEMS_A_WAVE", 1)

    def kill_the_actors():
        wait_for(lambda: len(list(folder.rglob("window-*"))) > 5)
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "MapWorker" in process.name():
                    process.kill()

    threading.Thread(target=kill_the_actors, daemon=True).start()
    assert [row["frames"] for row in catalog(folder, bundle, *ONE_WORKER, status=0).values()] == [300, 300]
    assert "another round" in capsys.readouterr().err


def test_a_pair_whose_store_keeps_failing_fails_with_that_cause(root, monkeypatch):
    monkeypatch.setattr("hoi_pipelines.executor.LONGEST_BACKOFF", 0)
    (root / "products.csv").write_text("id,image\nnew,green.png")
    (root / "out/_catalog/previews/plain/new.jpg").mkdir()
    rows = catalog(root, "draft", *NO_DINOV2)
    assert [rows[video, "new"]["status"] for video in ("cuts", "plain")] == ["done", "failed"]
    assert "Is a directory" in rows["plain", "new"]["reason"]


@pytest.mark.parametrize(
    ("table", "content", "cause"),
    [
        ("pairs.csv", "video,product\nplain,123", "names the product '123', which is not among"),
        ("pairs.csv", "video_id,product_id\nplain,bad\nplain,bad", "the video 'plain' with the product 'bad' 2 times"),
        ("products.csv", "id,image\nTea,green.png\ntea,blue.png", "'Tea' and 'tea' would be one file"),
        ("products.csv", "id,image,scale\ntea,blue.png,0", "row 2: scale"),
        ("products.csv", "id,photo\ntea,blue.png", "no line names the columns id and image"),
    ],
)
def test_a_wrong_table_is_refused_before_any_work(root, capsys, table, content, cause):
    (root / table).write_text(content)
    before, flags = snapshot(root), ["--pairs", root / table] if table == "pairs.csv" else []
    assert main(arguments_for(root, "draft", *flags)) == 2
    assert cause in capsys.readouterr().err
    assert snapshot(root) == before


def test_a_second_job_on_the_folder_is_refused(root, capsys):
    with lease(root / "out/_catalog/lease", ""):
        assert main(arguments_for(root, "draft")) == 2
    assert "another catalog job is writing" in capsys.readouterr().err


def test_results_inside_the_videos_folder_are_not_taken_for_videos(root, capsys):
    assert main(["catalog", str(root), str(root / "*.png"), "--model=draft", f"--out={root / 'out'}", "--dry-run"]) == 0
    assert capsys.readouterr().out.startswith("12 pairs")  # two videos and their four masks, with two photos
    (root / "green.jpg").write_text("")
    assert main(["catalog", str(root), str(root), "--model=draft", f"--out={root / 'out'}", "--dry-run"]) == 2
    assert "green.jpg and green.png" in capsys.readouterr().err


def test_the_review_page_shows_ids_as_text_and_plays_a_result(made, page):
    page.goto((made[0] / "out/review.html").as_uri())
    assert page.locator("figure").count() == 6
    assert "bad.jpg is damaged" in page.locator("figure").first.inner_text()
    page.fill("#search", "<B>")
    assert page.locator("figcaption b").all_inner_texts().count(CLIMBER) == 2
    page.wait_for_function("document.querySelector('figure img').naturalWidth > 0")
    page.click("figure button")
    page.wait_for_function("document.querySelector('video').videoWidth == 64")


def test_the_review_page_puts_the_worst_of_ten_thousand_first_and_holds_one_page(root, bundle, page):
    pairs = list_pairs(list_videos(root / "videos.csv"), list_products(root / "products.csv"), None)
    plan = CatalogPlan(
        Request(pairs, Renderer.of("", RECIPE, Bundle.open(bundle)), Folder(root / "out"), root / "cache")
    )
    entry, plan.entries = plan.entries["plain/00123"], {}
    for number, flicker in enumerate(np.random.default_rng(0).permutation(10_000) / 1000):
        record = entry.record.model_copy(deep=True)
        record.origin.product_id, record.outcome.scores = f"p{number}", Scores(product=1, leftover=0, flicker=flicker)
        plan.entries[str(number)] = replace(entry, record=record)
    write_results(plan)
    page.goto((root / "out/review.html").as_uri())
    assert page.locator("figure").count() == 48
    assert page.locator("figure mark").first.inner_text() == "flicker 10.0"
    page.select_option("#show", "flagged")
    page.click("#next")
    assert page.inner_text("#position") == "49 to 96 of 7999"
