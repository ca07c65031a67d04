import os
import shutil
import sys

import pytest
from hypothesis import settings

import hoi_pipelines  # noqa: F401  (before anything imports Ray)

pytest_plugins = ["tiers"]

os.environ.update(AWS_EC2_METADATA_DISABLED="true", DO_NOT_TRACK="1", RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/")
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps the tests out of the developer's own cache, cluster and MLflow."""
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        os.environ.pop(name, None)
    os.environ["HOI_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def ordinary_priority():
    """As root, the AV1 encoder leaves its caller at real-time priority, and later tests' processes would inherit it."""
    yield
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_FIFO:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@pytest.fixture(scope="module")
def one_ray(private_home):
    """An embedded Ray, for tests that need a real one."""
    from hoi_pipelines.cluster.session import ray_session

    with ray_session():
        yield


@pytest.fixture(scope="module")
def in_this_process(private_home):
    """The module's jobs start no Ray, unless a test asks for `on_ray`."""
    from support import executor

    with executor("local"):
        yield


@pytest.fixture
def on_ray(one_ray, monkeypatch):
    monkeypatch.setenv("HOI_EXECUTOR", "ray")


@pytest.fixture
def folder(tmp_path):
    from hoi_core.store import locate

    return locate(tmp_path)


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """A table of six studio clips with masks of the object and the hands; the last two are for validation."""
    from hoi_core.store import locate
    from hoi_core.studio.files import TRAINING_COLUMNS, training_row, write_training_clip

    root = locate(tmp_path_factory.mktemp("clips"))
    lines = [f"{TRAINING_COLUMNS},split"]
    for seed in range(6):
        write_training_clip(seed, root)
        lines.append(f"{training_row(seed)},{'train' if seed < 4 else 'validation'}")
    (root / "clips.csv").write_text("\n".join(lines))
    return root / "clips.csv"


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    from tiny_hub import write_hub

    return write_hub(tmp_path_factory.mktemp("hub"))


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    from factories import write_random_bundle
    from hoi_core.store import locate

    return write_random_bundle(locate(tmp_path_factory.mktemp("bundle")), seed=0)


@pytest.fixture
def bucket(clips, monkeypatch):
    """On an S3 server of its own, with the clips in it."""
    from moto.server import ThreadedMotoServer

    from hoi_core.store import locate
    from nodes import free_port

    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server.start()
    bucket = locate(f"s3://team-{port}")
    bucket.fs.mkdir(bucket.path)
    bucket.fs.put(f"{clips.parent}/", (bucket / "clips").path, recursive=True)
    yield bucket
    server.stop()
    bucket.fs.clear_instance_cache()


@pytest.fixture
def page():
    """A Chromium tab. A script's error fails the test."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
        tab, errors = browser.new_page(viewport={"width": 1400, "height": 1000}), []
        tab.on("pageerror", errors.append)
        yield tab
        browser.close()
    assert errors == []
