"""A team's set-up in small: `ray job submit` to a head and a worker, with an S3 server and an MLflow server.

`ray start` joins no cluster that is bound to loopback, so all of it runs in a network namespace that leads nowhere.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import requests
from mlflow import MlflowClient
from ruamel.yaml import YAML

from client import Client
from factories import write_photo
from hoi_core.bundle import Bundle
from hoi_core.media.video import Video
from hoi_pipelines.registry import register_bundle
from manifests import KUBERNETES, built, serve_config
from nodes import free_port, in_background, local_cluster, wait_for
from support import QUICK, ROOT, as_flags, hoi

pytestmark = pytest.mark.full
BIN = Path(sys.executable).parent
HEAD, WORKER = "192.0.2.1", "192.0.2.2"
ISOLATED = ["unshare", "--map-root-user", "--net"]
is_inside = "HOI_TEST_ISOLATED" in os.environ


@pytest.mark.skipif(is_inside, reason="it is what started this run")
def test_in_a_network_namespace():
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs unshare, ip and the right to make a network namespace")
    addresses = " && ".join(f"ip address add {address} dev lo" for address in (HEAD, WORKER))
    script = ["sh", "-c", f'ip link set lo up && {addresses} && exec "$@"', "sh"]
    environment = os.environ | {"HOI_TEST_ISOLATED": "1", "HF_HUB_OFFLINE": "1"}
    subprocess.run([*ISOLATED, *script, BIN / "pytest", "-s", __file__], env=environment, cwd=ROOT, check=True)


def answers(url):
    with suppress(requests.ConnectionError, requests.Timeout):  # Serve holds a request while its replicas start
        return requests.get(url, timeout=30).ok
    return False


@pytest.fixture
def mlflow(folder, monkeypatch):
    url = f"http://127.0.0.1:{(port := free_port())}"
    stores = ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db", "--artifacts-destination", folder / "artifacts"]
    command = [BIN / "mlflow", "server", "--port", str(port), "--workers", "1", *stores]
    with in_background(command, folder / "mlflow.log", os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}):
        wait_for(lambda: answers(f"{url}/health"))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        yield MlflowClient(url, url)


@pytest.fixture
def nodes(bucket, mlflow, folder, monkeypatch):
    """The worker has a disk of its own at `folder/disk`, which holds each node's HOI_HOME."""
    (disk := folder / "disk").mkdir()
    settings = {"STORE": str(bucket).rstrip("/"), "MODEL": "hands", "ALIAS": "champion", "GPUS": "1"}
    settings |= {"HOI_TOKEN": "sixteen-or-more-letters"}
    settings |= {"HOI_HOME": str(disk), "PATH": f"{BIN}:{os.environ['PATH']}", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for name in ("RAY_BACKEND_LOG_LEVEL", "RAY_API_SERVER_ADDRESS"):  # the embedded Ray's, which a cluster lacks
        monkeypatch.delenv(name)
    with local_cluster() as nodes:
        start = [
            "ray",
            "start",
            "--block",
            "--object-store-memory=100000000",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        head = ["--head", f"--port={nodes.port}", "--num-cpus=0", f"--temp-dir={nodes.scratch}"]
        nodes.start([*start, f"--node-ip-address={HEAD}", *head], {})
        own_disk = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {disk} && exec "$@"', "sh"]
        worker = [f"--address={HEAD}:{nodes.port}", "--num-cpus=2", "--dashboard-agent-listen-port=0"]
        nodes.start([*own_disk, *start, f"--node-ip-address={WORKER}", *worker], {})
        nodes.environment["RAY_ADDRESS"] = "http://127.0.0.1:8265"
        yield nodes


@pytest.mark.skipif(not is_inside, reason="test_in_a_network_namespace runs it")
def test_from_recordings_to_a_catalog(nodes, bucket, mlflow, folder):
    def submit(*command, options=(), fails=False):
        """What the job itself printed."""
        words = ["ray", "job", "submit", "--submission-id", (name := f"job-{free_port()}"), *options, "--", *command]
        ended = subprocess.run(
            list(map(str, words)), env=nodes.environment, capture_output=True, text=True, timeout=900
        )
        assert bool(ended.returncode) == fails, ended.stdout + ended.stderr
        log = next(Path(nodes.scratch).glob(f"session_latest/logs/job-driver-{name}.log")).read_text()
        print(log)
        return log.partition(f"Running entrypoint for job {name}")[2].splitlines()[1:]

    def run(*arguments, **settings):
        *lines, last = submit("hoi", *arguments, "--json", **settings)
        assert [
            line
            for line in lines
            if any(sign in line for sign in ("\x1b", "pid=", "WARN", "INFO", ".py:", ".cc:", "View run"))
        ] == []
        return json.loads(last if last.startswith("{") else lines[-1])

    (folder / "upload").mkdir()
    YAML().dump({"extends": "small"}, folder / "upload" / "recipe.yaml")
    upload, table = ["--working-dir", folder / "upload"], bucket / "clips" / "clips.csv"
    (bucket / "products" / "tea.png").write_bytes(write_photo(folder / "tea.png").read_bytes())

    checks = run("doctor", "--recipe", "small", "--storage", bucket, "--storage", folder / "disk", fails=True)["checks"]
    verdicts = [(check["topic"], check["verdict"]) for check in checks if check["topic"] != "models"]  # no hub in here
    assert [pair for pair in verdicts if pair[1] != "ok"] == [("storage", "fail")]
    assert "does not share" in run("prepare", table, "--out", folder / "disk" / "dataset", fails=True)["error"]
    assert "--working-dir" in run("prepare", table, "--out", "dataset", options=upload, fails=True)["error"]

    prepared = run(
        "prepare", table, "--recipe", "recipe.yaml", "--out", bucket / "dataset", *as_flags(QUICK), options=upload
    )
    assert (prepared["clips"], prepared["rejected"]) == (6, 0)
    trained = run(
        "train", bucket / "dataset", "--out", bucket / "run", "--set", "cluster.workers=2", "--register", "hands"
    )
    assert (trained["registered"], trained["version"]) == ("models:/hands@candidate", "models:/hands/1")
    made = run("catalog", table, bucket / "products", "--model", trained["registered"], "--out", bucket / "results")
    assert made["counts"]["done"] == 6
    assert len(Video(bucket / "results" / "00005" / "tea.mp4")) == 12
    runs = mlflow.search_runs([mlflow.get_experiment_by_name("idit-hoi").experiment_id])
    assert sorted((one.data.tags["stage"], one.info.status) for one in runs) == [
        (stage, "FINISHED") for stage in ("catalog", "keyframe", "video")
    ]


@pytest.mark.skipif(not is_inside, reason="test_in_a_network_namespace runs it")
def test_the_rayservices_config_serves_a_bundle_that_only_mlflow_can_hand_out(nodes, bucket, bundle, clips, folder):
    register_bundle(Bundle.open(bundle), "hands@champion")
    write_photo(folder / "tea.png")
    YAML().dump(serve_config(built(KUBERNETES / "one-node")), folder / "serve.yaml")
    subprocess.run(["serve", "deploy", folder / "serve.yaml"], env=nodes.environment, check=True)
    status = ["serve", "status"]
    wait_for(
        lambda: (
            answers("http://127.0.0.1:8000/health")
            or b"FAILED" in subprocess.check_output(status, env=nodes.environment)
        )
    )
    assert answers("http://127.0.0.1:8000/health"), subprocess.check_output(status, env=nodes.environment, text=True)
    assert Client("http://127.0.0.1:8000").get("/jobs").status_code == 401
    client = Client("http://127.0.0.1:8000", os.environ["HOI_TOKEN"])
    clip = clips.parent / "00005"
    uploads = client.upload(
        video=clip / "video.mp4", mask=clip / "mask.mp4", fingers=clip / "fingers.mp4", product=folder / "tea.png"
    )
    assert client.ended(client.submit(**uploads))["status"] == "done"
    assert (
        "another service is using" in hoi("serve", "--model", "draft", "--store", bucket / "service", status=2).stderr
    )
