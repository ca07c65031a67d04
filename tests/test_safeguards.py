"""What a job refuses to delete, replace or keep quiet about."""

import http.server
import shutil
import threading
import time

import pyarrow.parquet as pq
import pytest
from PIL import Image

from client import service
from factories import BLUE, RECIPE, as_arguments, write_photo, write_source
from hoi_core.catalog.folder import Folder
from hoi_core.catalog.plan import CatalogPlan
from hoi_core.errors import ModelError, RunFailed
from hoi_core.inputs import preparer
from hoi_core.lease import lease
from hoi_core.listing import files_under, local_folder, remove_folder
from hoi_core.render.renderer import Renderer
from hoi_core.store import locate
from hoi_jobs.cli import main
from nodes import wait_for

pytestmark = pytest.mark.usefixtures("in_this_process")
DRAFT = ["--model", "draft", "--set", "judges.dinov2=null"]
CRUMBS = "has crumbs, haze or a shadow"


def hoi(*words):
    return main(list(map(str, words)))


def catalog(root, *flags, products="photos"):
    return hoi("catalog", root / "videos.csv", root / products, *DRAFT, "--out", root / "out", *flags)


def results(root):
    return {path.stem for path in root.glob("out/a/*.mp4")}


def rows(root):
    return {row["product_id"]: row for row in pq.read_table(root / "out/results.parquet").to_pylist()}


def write_photo_with_a_crumb(path):
    canvas = Image.new("RGBA", (400, 400))
    canvas.paste((0, 200, 0, 255), (20, 20, 120, 120))
    canvas.paste((0, 200, 0, 255), (390, 390, 393, 393))
    canvas.save(path)
    return path


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = locate(tmp_path_factory.mktemp("safeguards"))
    write_source(root, "a", 5)
    (root / "videos.csv").write_text("id,video,mask,fingers\na,a.mp4,a.mask.mkv,a.fingers.mkv")
    for name in "pqr":
        write_photo(root / f"photos/{name}.png")
    write_photo_with_a_crumb(root / "photos/s.png")
    assert catalog(root) == 0
    return root


@pytest.fixture
def root(made, folder):
    shutil.copytree(made, folder / "copy")
    return folder / "copy"


@pytest.fixture
def source(root):
    return {"video": root / "a.mp4", "mask": root / "a.mask.mkv", "fingers": root / "a.fingers.mkv"}


def test_prune_deletes_most_results_only_if_that_is_confirmed(root, capsys):
    assert catalog(root, "--prune", products="photos/p.png") == 2
    assert "add --confirm-prune 3" in capsys.readouterr().err
    assert catalog(root, "--prune", "--confirm-prune", 2, products="photos/p.png") == 2
    assert results(root) == set("pqrs")
    assert catalog(root, "--prune", "--confirm-prune", 3, products="photos/p.png") == 0
    assert results(root) == {"p"}
    assert f"--prune deleted {root}/out/a/q.mp4" in capsys.readouterr().err


def test_prune_waits_while_an_input_cannot_be_read(root, capsys):
    (root / "products.csv").write_text("id,image\np,photos/p.png\nq,photos/q.png\nr,lost/r.png")
    assert catalog(root, "--prune", products="products.csv") == 3
    assert "an input cannot be read" in capsys.readouterr().err
    assert results(root) == set("pqrs")


def test_a_linked_folder_whose_mount_is_gone_is_not_empty(root, capsys):
    (root / "photos/more").symlink_to(root / "mount")
    for products in ("photos", "photos/**/*.png"):
        assert catalog(root, "--prune", products=products) == 2
        assert "which is not there: mount it" in capsys.readouterr().err


def test_a_retouched_result_outlives_a_change_and_prune(root):
    (root / "out/a/p.mp4").write_text("retouched")
    write_photo(root / "photos/p.png", BLUE)
    assert catalog(root) == 3
    assert "is not the file that this catalog made" in rows(root)["p"]["reason"]
    (root / "photos/p.png").unlink()
    assert catalog(root, "--prune") == 0
    assert (root / "out/a/p.mp4").read_text() == "retouched"


def test_a_crash_between_record_and_result_is_not_taken_for_retouching(root, monkeypatch):
    earlier, save = (root / "out/a/p.mp4").read_bytes(), Folder.save_record
    write_photo(root / "photos/p.png", BLUE, (40, 20))

    def crash(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "save_record", crash)
        assert catalog(root) == 130
    assert (root / "out/a/p.mp4").read_bytes() == earlier
    assert catalog(root) == 0
    assert (root / "out/a/p.mp4").read_bytes() != earlier


def test_a_warning_about_an_input_comes_on_every_run(root, source, capsys):
    assert catalog(root) == 0
    assert CRUMBS in capsys.readouterr().err
    assert {name for name, row in rows(root).items() if CRUMBS in (row["warnings"] or "")} == {"s"}
    video, *masks = as_arguments(source)
    flags = ["--out", root / "one.mp4", "--cache", root / "out/_catalog/cache"]
    assert hoi("reenact", video, root / "photos/s.png", *masks, *DRAFT, *flags) == 0
    assert CRUMBS in capsys.readouterr().err
    with service(Renderer.of("draft", RECIPE), root / "store") as client:
        for _ in range(2):
            job = client.ended(client.submit(**client.upload(**source, product=root / "photos/s.png")))
            assert [CRUMBS in line and str(root) not in line for line in job["warnings"]] == [True]


def test_a_web_address_that_fails_costs_only_its_own_pairs_and_names_the_cause(root):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(int(self.path[1:4]))

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cells = [f"{code},http://127.0.0.1:{server.server_port}/{code}.png" for code in (503, 404)]
        (root / "products.csv").write_text("\n".join(["id,image", "p,photos/p.png", *cells]))
        assert catalog(root, products="products.csv") == 3
        server.shutdown()
    assert rows(root)["p"]["status"] == "done"
    assert "cannot be had: 503" in rows(root)["503"]["reason"]
    assert "does not exist" in rows(root)["404"]["reason"]


def test_reenact_replaces_its_own_result_and_another_video_only_when_told(root, source, capsys):
    video, *masks = as_arguments(source)
    command = ["reenact", video, root / "photos/p.png", *masks, *DRAFT, "--out", root / "other.mp4"]
    shutil.copy(video, root / "other.mp4")
    assert hoi(*command) == 2
    assert "add --overwrite" in capsys.readouterr().err
    assert (root / "other.mp4").read_bytes() == video.read_bytes()
    assert hoi(*command, "--overwrite") == hoi(*command) == 0


def test_masks_that_are_replaced_while_they_are_read_leave_nothing_in_the_cache(root, source, monkeypatch, capsys):
    read, (video, *masks) = preparer.read_masks, as_arguments(source)

    def replaced(*arguments):
        shutil.copy(source["mask"], source["fingers"])
        return read(*arguments)

    monkeypatch.setattr(preparer, "read_masks", replaced)
    flags = ["--out", root / "one.mp4", "--cache", root / "cache"]
    assert hoi("reenact", video, root / "photos/p.png", *masks, *DRAFT, *flags) == 2
    assert "changed while it was read" in capsys.readouterr().err
    assert not files_under(root / "cache/tracks")


@pytest.mark.parametrize("flag", ["--pairs", "--recipe", "--cache", "--set", "--limit"])
def test_an_empty_option_is_an_error(root, flag, capsys):
    assert catalog(root, flag, "") == 2
    assert f"{flag} is empty" in capsys.readouterr().err


def test_a_model_that_cannot_be_priced_is_an_error(root, bundle, monkeypatch, capsys):
    def unreadable(*_):
        raise ModelError("its config cannot be read")

    monkeypatch.setattr("hoi_core.catalog.estimate.SwapCost", unreadable)
    flags = ["--model", bundle, "--out", root / "priced", "--dry-run", "--max-gpu-hours", 1]
    assert hoi("catalog", root / "videos.csv", root / "photos", *flags) == 2
    assert "its config cannot be read" in capsys.readouterr().err


def test_a_service_that_starts_without_its_jobs_deletes_no_result(root, source):
    model, store = Renderer.of("draft", RECIPE), root / "store"
    with service(model, store) as client:
        job = client.ended(client.submit(**client.upload(**source, product=root / "photos/p.png")))
    shutil.rmtree(store / "jobs")
    with service(model, store, keep_hours=0.0001):
        wait_for(lambda: not files_under(store / "files"))  # the sweep's last step
    assert (store / f"results/{job['id']}.mp4").exists()


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.full)])
def remote(request, folder):
    return request.getfixturevalue("bucket") if request.param == "s3" else locate(f"memory://{folder.name}")


def test_brackets_in_a_folders_name_are_no_glob(remote):
    for name in ("run[1]/x/a", "run1/x/a"):
        (remote / "runs" / name).write_text(name)
    with local_folder(remote / "runs/run[1]") as copy:
        assert (copy / "x/a").read_text() == "run[1]/x/a"
    remove_folder(remote / "runs/run[1]/x")
    assert files_under(remote / "runs") == ["run1/x/a"]


def test_a_holder_that_has_lost_its_lease_stops_and_leaves_its_successors(remote, monkeypatch):
    monkeypatch.setattr("hoi_core.lease.BEAT_SECONDS", 2)
    with lease(remote / "lease", "taken") as held:
        held.check()
        (remote / "lease").write_text("of a successor")
        with pytest.raises(RunFailed, match="another job has taken over"):
            held.check()
    assert (remote / "lease").read_text() == "of a successor"


def test_a_catalog_that_has_lost_its_lease_prunes_nothing(root, monkeypatch, capsys):
    monkeypatch.setattr("hoi_core.lease.BEAT_SECONDS", 0.05)
    out, load = locate(f"memory://{root.parent.name}/out"), CatalogPlan.load_warnings
    for name in files_under(root / "out"):
        (out / name).write_bytes((root / "out" / name).read_bytes())

    def taken_over(plan):
        monkeypatch.setattr("hoi_core.lease.BEAT_SECONDS", 60)
        time.sleep(0.2)  # past the last quick beat, which could overwrite the successor's
        (out / "_catalog/lease").write_text("of a successor")
        load(plan)

    monkeypatch.setattr(CatalogPlan, "load_warnings", taken_over)
    (root / "photos/p.png").unlink()
    assert catalog(root, "--prune", "--out", out) == 1
    assert "another job has taken over" in capsys.readouterr().err
    assert (out / "a/p.mp4").exists()
