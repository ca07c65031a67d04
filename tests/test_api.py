"""The jobs as functions, `--json`, and what a terminal is shown."""

import copy
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from ruamel.yaml import YAML
from upath import UPath

from factories import as_arguments, pixels_of, write_photo, write_source
from hoi_jobs import api
from hoi_jobs.cli import main
from hoi_jobs.resolve import open_recipe
from support import QUICK, command_line, example, recipe_of


@pytest.fixture
def swap(folder):
    return write_source(folder, "clip", 12) | {"product": write_photo(folder / "tea.png"), "model": "draft"}


@pytest.fixture
def words(swap, folder):
    flags = ["--model", "draft", "--out", folder / "command.mp4"]
    return ["reenact", *map(str, [*as_arguments(swap), swap["product"], *flags])]


def test_a_function_gives_what_its_command_gives(swap, words, folder, capsys):
    result = api.reenact(**swap, out=folder / "function.mp4", scale=1.5, overrides={"rendering.crf": 40})
    assert main([*words, "--scale", "1.5", "--set", "rendering.crf=40", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"status": 0, "error": None, "path": str(folder / "command.mp4")}
    assert (pixels_of(folder / "command.mp4") == pixels_of(folder / result.path)).all()


def test_overrides_keep_their_types_and_text():
    overrides = {"video.prompt": "no: 1, # 🥤", "video.training.learning_rate": 1e-5, "cluster": {"shard_size": None}}
    recipe = open_recipe("wan14b", overrides)
    assert (recipe.video.prompt, recipe.video.training.learning_rate) == ("no: 1, # 🥤", 1e-5)
    assert recipe.cluster == recipe_of("wan14b", "cluster.shard_size=null").cluster


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"scale": 0}, "--scale: Input should be greater"),
        ({"rotate": float("nan")}, "--rotate: Input should be a finite"),
        ({"product": 7}, "needs a path, a URL or a name, not int"),
        ({"out": UPath("s3://team/a.mp4", key="mine")}, "storage options would not reach"),
        ({"overrides": "seed=1"}, "--set: "),
        ({"box": (1, 2, 30, 40)}, "not box and mask"),
        ({"out": "/tmp/ray/session/runtime_resources/working_dir_files/_ray_pkg_1/a.mp4"}, "copy of --working-dir"),
    ],
)
def test_wrong_arguments_are_input_errors(swap, folder, change, cause):
    with pytest.raises(api.InputError, match=cause):
        api.reenact(**swap | {"out": folder / "out.mp4"} | change)


@pytest.mark.parametrize(("flags", "cause"), [(["--sacle", "2"], "--sacle"), (["--scale", "big"], "valid number")])
def test_json_carries_the_error_too(words, capsys, flags, cause):
    assert main([*words, *flags, "--json"]) == 2
    printed = capsys.readouterr()
    assert json.loads(printed.out) == {"status": 2, "error": printed.err.strip()}
    assert cause in printed.err


def test_a_dry_run_and_a_plan_give_their_figures(swap, bundle, folder):
    dry = api.catalog(swap["video"], swap["product"], model=bundle, out=folder / "out", dry_run=True)
    assert (dry.counts["new"], dry.pairs, dry.results, dry.gpu_hours > 0) == (1, 1, None, True)
    planned = api.plan(recipe="small", stage="video", pairs=10)
    assert f"{planned.stages['video']['parameters']:,}" in planned.text


def test_a_job_that_fails_at_its_end_still_hands_over_its_result(swap, folder):
    (folder / "gone.csv").write_text("id,image\ngone,gone.png\n")
    with pytest.raises(api.JobFailed, match=r"^every pair failed$") as failure:
        api.catalog(swap["video"], folder / "gone.csv", model="draft", out=folder / "out")
    assert copy.deepcopy(failure.value).result.counts["failed"] == 1


def test_an_import_changes_no_variable_and_loads_nothing_heavy():
    script = (
        "import os, sys; before = dict(os.environ); import hoi_jobs.api; "
        "print(dict(os.environ) == before, {'ray', 'torch', 'mlflow'} & sys.modules.keys())"
    )
    bare = {"PATH": os.environ["PATH"]}
    assert subprocess.check_output([sys.executable, "-c", script], env=bare, text=True) == "True set()\n"


@pytest.mark.full
def test_the_manuals_example_runs(clips, folder, monkeypatch):
    clips.parent.copy(folder / "work")
    write_photo(folder / "work" / "photos" / "tea.png")
    YAML().dump(recipe_of("small", *QUICK).model_dump(mode="json"), folder / "work" / "quick.yaml")
    script = example("scripts.md", "python").replace('"small"', '"quick.yaml"')
    monkeypatch.setenv("HOI_HOME", str(folder / "home"))
    assert subprocess.check_output([sys.executable, "-c", script], cwd=folder / "work", text=True).startswith("2 done")


def test_a_terminal_gets_bars(words):
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "100", "rows", "30"], stdin=theirs, check=True)
    shown = b""
    with subprocess.Popen(command_line(*words), stderr=theirs) as process:
        os.close(theirs)
        with suppress(OSError):  # how Linux ends a terminal's output
            while block := os.read(ours, 4096):
                shown += block
    os.close(ours)
    assert process.returncode == 0
    assert b"\rencoding chunks:   0%|" in shown
