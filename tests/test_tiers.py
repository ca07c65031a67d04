"""The guard of the quick tier, on a test file of its own."""

import subprocess
import sys
from pathlib import Path

CONFTEST = """
import socket
import hoi_pipelines
socket.getaddrinfo = lambda *_, **__: []  # nothing is looked up, whatever the guard lets through
pytest_plugins = ["tiers"]
"""
TESTS = """
import socket
from contextlib import suppress
import pytest
from hoi_pipelines.cluster.session import ray_session
from nodes import local_cluster

@pytest.fixture(scope="module")
def own_ray():
    with ray_session():
        yield

@pytest.fixture
def page():
    pass

def test_embedded(own_ray):
    pass

def test_cluster():
    with local_cluster():
        pass

def test_download():
    with suppress(Exception):
        socket.getaddrinfo("models.invalid", 443)

def test_loopback():
    socket.getaddrinfo("127.0.0.1", 80)

def test_page(page):
    socket.getaddrinfo("models.invalid", 443)
"""


def test_a_quick_test_may_not_start_ray_or_download_and_a_page_makes_a_test_slow(tmp_path, monkeypatch):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_it.py").write_text(TESTS)
    monkeypatch.setenv("COLUMNS", "200")
    command = [sys.executable, "-m", "pytest", "-rfEp", "--tb=no", "-o", f"pythonpath={Path(__file__).parent}"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300).stdout
    needs = "so it needs @pytest.mark.slow"
    assert printed.splitlines()[-6:-1] == [
        f"FAILED test_it.py::test_cluster - Failed: this test starts Ray, {needs}",
        f"FAILED test_it.py::test_download - Failed: this test reaches for models.invalid, {needs}",
        f"ERROR test_it.py::test_embedded - Failed: this test starts Ray, {needs}",
        "PASSED test_it.py::test_loopback",
        "PASSED test_it.py::test_page",
    ]
