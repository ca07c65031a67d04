"""What an earlier release stored is taken up as it is. That release's own code writes it, from git's history."""

import os
import subprocess

import pytest

from hoi_core.training.dataset import Dataset
from hoi_jobs import api
from shop import write_photo
from support import QUICK, ROOT, as_flags, hoi

FIRST_WITH_FORMAT = {1: "d1fcc94"}


@pytest.mark.full
@pytest.mark.parametrize("commit", FIRST_WITH_FORMAT.values())
def test_nothing_is_done_again(commit, clips, folder):
    if (archive := subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)).returncode:
        pytest.skip("needs the repository's history")
    (old := folder / "release").mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=old, check=True)
    then = {"cwd": old, "env": os.environ | {"PYTHONPATH": f"{old}:{old / 'pipelines'}:{old / 'jobs'}"}}
    assert "doctor" not in hoi("--help", **then).stdout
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
