"""A pytest plugin for the three tiers: quick (no mark), `slow` and `full`.

A quick test fails if it starts Ray, opens a browser or asks the network for a model.
"""

import gc
import ipaddress
import os
import socket
import tempfile
from pathlib import Path

import huggingface_hub.constants  # noqa: F401  (it reads its variables once, and must not get a quick test's)
import pytest

# For xdist's workers: thread pools would spin, and Ray's low-priority processes would starve.
SHARED_CORES = {"OMP_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1", "RAY_worker_niceness": "0"}
SLOW_FIXTURES = {"one_ray", "page"}
# Each xdist worker takes a whole file at a time, so a long file that starts last would leave the others idle.
LONGEST_FIRST = [
    "test_demo",
    "test_workflow",
    "test_install",
    "test_job_submission",
    "test_sharding",
    "test_serve",
    "test_catalog",
    "test_prepare",
    "test_object_store",
    "test_earlier_releases",
    "test_store_outages",
    "test_doctor",
    "test_cluster",
    "test_plan",
    "test_evaluate",
    "test_service",
    "test_savings",
    "test_finder",
    "test_api",
    "test_sam",
    "test_metrics",
]


def is_quick(item):
    return not (item.get_closest_marker("slow") or item.get_closest_marker("full"))


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        os.environ.update(SHARED_CORES)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the libraries' objects: it takes a quarter of the time to import them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    if SLOW_FIXTURES.intersection(item.fixturenames):
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        places = {name: place for place, name in enumerate(LONGEST_FIRST)}
        items.sort(key=lambda item: places.get(item.path.stem, len(places)))


class Guard:
    """What the running quick test has tried that only a slow one may."""

    current = None

    def __init__(self, scratch):
        self.attempts = []
        # Too long a path for Ray's sockets, so Ray gives up as soon as it has made this folder.
        self.ray_folder = Path(scratch, "a-test-that-starts-ray-needs-the-mark-slow" * 2)

    def check(self):
        if self.ray_folder.exists() and any(self.ray_folder.glob("ray/session_*")):
            self.attempts.append("starts Ray")
        if self.attempts:
            pytest.fail(f"this test {self.attempts[0]}, so it needs @pytest.mark.slow", pytrace=False)


def refuse_if_quick(attempt):
    if Guard.current:
        Guard.current.attempts.append(attempt)  # the code under test may swallow the error
        raise RuntimeError(f"a quick test {attempt}")


def _guarded_lookup(host, *arguments, lookup=socket.getaddrinfo, **options):
    name = os.fsdecode(host or "localhost")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        if name not in ("localhost", socket.gethostname()):
            refuse_if_quick(f"reaches for {name}")
    return lookup(host, *arguments, **options)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Guards a quick test and its fixtures. The variables also hold for the processes that it starts."""
    if not is_quick(item):
        return (yield)
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Guard, "current", guard := Guard(scratch))
        patch.setattr(socket, "getaddrinfo", _guarded_lookup)
        patch.setenv("RAY_TMPDIR", str(guard.ray_folder))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HUB_CACHE", scratch)
        patch.setenv("PLAYWRIGHT_NODEJS_PATH", "a-test-that-opens-a-browser-needs-the-mark-slow")
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    finally:
        if Guard.current:
            Guard.current.check()


pytest_runtest_setup = pytest_runtest_call
