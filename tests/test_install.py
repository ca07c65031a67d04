"""The package as users get it: in an environment of its own, with none of the checkout or the tests' libraries."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support import QUICK, ROOT, as_flags

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The `bin` of a new environment. Both packages use it in turn, since their dependencies take minutes."""
    environment = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    yield environment / "bin"
    shutil.rmtree(environment)  # several GB


def wheel(scratch):
    """Built from no more than the Dockerfile copies."""
    (source := scratch / "source").mkdir()
    for names in re.findall(r"^COPY (.*) \S+$", (ROOT / "cluster" / "Dockerfile").read_text(), re.M):
        subprocess.run(["cp", "-R", *names.split(), source], cwd=ROOT, check=True)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", source], cwd=scratch, check=True)
    shutil.rmtree(source)
    return next(scratch.glob("*.whl"))


def last_commit(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("package", [wheel, last_commit])
def test_the_demo_runs(package, programs, tmp_path):
    # Nothing is compiled on installing, so without a bytecode cache each Ray worker would compile torch anew.
    unset = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    for program, *arguments in [
        ["pip", "uninstall", "--quiet", "--yes", "idit-hoi"],
        ["pip", "install", "--quiet", "--no-compile", package(tmp_path)],
        ["hoi", "demo", "--clips", "8", *as_flags(QUICK)],
    ]:
        subprocess.run([programs / program, *arguments], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "demo" / "index.html").exists()
