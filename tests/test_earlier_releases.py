"""What an earlier release stored is taken up as it is. That release's own code writes it, from git's history."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from client import serving
from factories import mark_as_an_hour_each, pixels_of, write_photo, write_random_bundle, write_source
from hoi_core.dataset.shards import Dataset
from hoi_jobs.resolve import open_recipe
from nodes import wait_for
from support import QUICK, ROOT, as_flags, hoi

pytestmark = pytest.mark.full
FIRST, LAST = "d1fcc94", "d828596"  # the release with version 1 of every format, and the last that wrote only those
NEW_FIELDS = {
    "class Pairs(Section):\n": "    both_ends: bool = False\n",
    "class Hole(Section):\n": "    tight: Annotated[bool, Legacy(False)] = True\n",
    "class Training(Section):\n": "    loss_scale: Annotated[float, Legacy(1)] = 2\n",
    "class Recipe(Section):\n": "    untagged: int = 0\n",
}


def running(source):
    """What makes a process run the code in `source`."""
    launch = {"cwd": source, "env": os.environ | {"PYTHONPATH": f"{source}:{source}/pipelines:{source}/jobs"}}
    where = subprocess.check_output([sys.executable, "-c", "import hoi_jobs; print(hoi_jobs.__file__)"], **launch)
    assert where.decode().startswith(str(source))
    return launch


@pytest.fixture(params=[FIRST, LAST])
def then(request, folder):
    if (archive := subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)).returncode:
        pytest.skip("needs the repository's history")
    (old := folder / "release").mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=old, check=True)
    return running(old)


@pytest.fixture
def now(request, folder):
    """Today's code. For the last release it has new recipe fields too, some of them with new behaviour."""
    for package in ("hoi_core", "pipelines", "jobs"):
        shutil.copytree(ROOT / package, folder / "today" / package)
    if request.node.callspec.params["then"] == LAST:
        source = (recipe := folder / "today/hoi_core/recipe.py").read_text()
        for line, field in NEW_FIELDS.items():
            assert line in source
            source = source.replace(line, line + field)
        recipe.write_text(source.replace("from hoi_core.effects import ", "from hoi_core.effects import Legacy, "))
    launch = running(folder / "today")
    launch["env"]["HOI_EXECUTOR"] = "local"
    return launch


def test_nothing_is_done_again(then, now, clips, folder):
    dataset, run, out, photo = folder / "dataset", folder / "run", folder / "out", write_photo(folder / "tea.png")
    prepare, catalog = ["prepare", clips, "--out", dataset, *as_flags(QUICK)], ["catalog", clips, photo, "--out", out]
    hoi(*prepare, **then)
    hoi("train", dataset, "--out", run, **then)
    hoi(*catalog, "--model", run / "bundle", "--limit", 2, **then)

    version, shards = Dataset(dataset).version, set(dataset.glob("shards/*"))
    assert "new or changed" not in hoi(*prepare, **now).stderr
    (dataset / "ledger.json").unlink()  # so that every key is worked out anew
    assert "this run tracked 0 and encoded 0" in hoi(*prepare, **now).stderr
    assert (Dataset(dataset).version, set(dataset.glob("shards/*"))) == (version, shards)

    (run / "video" / "checkpoints" / "step-00000006" / "checkpoint.json").unlink()
    assert "video: 3 of 6 steps are already done" in hoi("train", dataset, "--out", run, **now).stderr
    counts = json.loads(hoi(*catalog, "--model", run / "bundle", "--dry-run", "--json", **now).stdout)["counts"]
    assert (counts["current"], counts["new"]) == (2, 4)

    hoi(*prepare, "--set", "keyframe.panel=0.5", **now)
    assert {shard.key for clip in Dataset(dataset).manifest.clips for shard in clip.shards} == {s.stem for s in shards}


def fields_of(answer, like):
    """The answer without the fields that were added since `like`."""
    return {name: fields_of(answer[name], old) for name, old in like.items()} if isinstance(like, dict) else answer


def test_a_service_keeps_its_results_and_verdicts_and_finishes_its_jobs(then, now, folder):
    first_recipe = open_recipe("small", [*QUICK, "rendering.chunk=7"], stored={"seed": 0})
    bundle = write_random_bundle(folder / "bundle", 0, first_recipe)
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
    stored = list(store.glob(f"work/{unfinished}/*/window-*.parquet"))
    mark_as_an_hour_each(stored)

    with serving(folder, bundle, **now) as (_, client):
        assert fields_of(client.job(done), like=job) == job
        assert client.get(f"/jobs/{done}/result").content == result
        assert client.post("/jobs", **request).json()["id"] == done
        finished = client.ended(unfinished)
    assert (finished["status"], finished["gpu_seconds"] // 3600) == ("done", len(stored))
    assert len(pixels_of(store / "results" / f"{unfinished}.mp4")) == 200
