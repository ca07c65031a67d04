"""The package as users get it: in an environment of its own, with none of the checkout or the tests' libraries."""

import re
import shutil
import subprocess
import sys

import pytest

from support import QUICK, ROOT, as_flags

pytestmark = pytest.mark.full


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # an environment takes several GB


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
def test_the_demo_runs(package, scratch):
    programs = scratch / "environment" / "bin"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    install = [programs / "pip", "install", "--quiet", "--no-compile", package(scratch)]
    subprocess.run(install, check=True)
    subprocess.run([programs / "hoi", "demo", "--clips", "8", *as_flags(QUICK)], cwd=scratch, check=True)
    assert (scratch / "demo" / "index.html").exists()
