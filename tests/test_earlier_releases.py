"""What an earlier release stored is taken up as it is. That release's own code writes it, from git's history."""

import os
import subprocess

import pytest

from client import service, serving
from factories import RECIPE, pixels_of, write_photo, write_source
from hoi_core.bundle import Bundle
from hoi_core.dataset.shards import Dataset
from hoi_core.render.plan import RenderPlan
from hoi_core.render.renderer import Renderer
from hoi_jobs import api
from nodes import wait_for
from support import QUICK, ROOT, as_flags, hoi

pytestmark = pytest.mark.full
FIRST_WITH_FORMAT = {1: "d1fcc94"}


@pytest.fixture(params=FIRST_WITH_FORMAT.values())
def then(request, folder):
    """What makes a process run that release."""
    if (archive := subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)).returncode:
        pytest.skip("needs the repository's history")
    (old := folder / "release").mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=old, check=True)
    launch = {"cwd": old, "env": os.environ | {"PYTHONPATH": f"{old}:{old / 'pipelines'}:{old / 'jobs'}"}}
    assert "doctor" not in hoi("--help", **launch).stdout
    return launch


def test_nothing_is_done_again(then, clips, folder):
    dataset, run, out, photo = folder / "dataset", folder / "run", folder / "out", write_photo(folder / "tea.png")
    hoi("prepare", clips, "--out", dataset, *as_flags(QUICK), **then)
    hoi("train", dataset, "--out", run, **then)
    hoi("catalog", clips, photo, "--model", run / "bundle", "--out", out, "--limit", 2, **then)

    version = Dataset(dataset).version
    (dataset / "ledger.json").unlink()  # so that every key is worked out anew
    assert "this run tracked 0 and encoded 0" in hoi("prepare", clips, "--out", dataset, *as_flags(QUICK)).stderr
    assert Dataset(dataset).version == version
    (run / "video" / "checkpoints" / "step-00000006" / "checkpoint.json").unlink()
    assert "video: 3 of 6 steps are already done" in hoi("train", dataset, "--out", run).stderr
    counts = api.catalog(clips, photo, model=run / "bundle", out=out, dry_run=True).counts
    assert (counts["current"], counts["new"]) == (2, 4)


def test_a_service_keeps_its_results_and_verdicts_and_finishes_its_jobs(then, bundle, folder):
    short, long = write_source(folder, "short", 12), write_source(folder, "long", 200)
    store, photo = folder / "store", write_photo(folder / "tea.png")
    with serving(folder, bundle, **then) as (_, client):
        request = {"json": client.upload(**short, product=photo), "headers": {"Idempotency-Key": "first"}}
        done = client.ended(client.post("/jobs", **request).json()["id"])["id"]
        assert client.put(f"/jobs/{done}/verdict", json={"verdict": "approved", "note": "good"}).ok
        job, result = client.job(done), client.get(f"/jobs/{done}/result").content
        unfinished = client.submit(**client.upload(**long, product=photo))
        wait_for(lambda: any(store.glob(f"work/{unfinished}/*/window-*.parquet")))
    assert not (store / "results" / f"{unfinished}.mp4").exists()
    stored, rendered = set(store.glob("work/*/*/window-*.parquet")), []

    model = Renderer.of("random", RECIPE, Bundle.open(bundle))
    with service(
        model, store, lambda order, step: rendered.append(RenderPlan(order, RECIPE).step_path(step))
    ) as client:
        assert client.job(done) == job
        assert client.get(f"/jobs/{done}/result").content == result
        assert client.post("/jobs", **request).json()["id"] == done
        assert client.ended(unfinished)["status"] == "done"
    assert len(pixels_of(store / "results" / f"{unfinished}.mp4")) == 200
    assert rendered
    assert stored.isdisjoint(rendered)
