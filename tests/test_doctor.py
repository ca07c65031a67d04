"""`hoi doctor`, and the refusal of paths that only the driver sees, on a head and a worker that differ."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest

from factories import write_photo
from hoi_core.store import locate
from hoi_pipelines.cluster import shared_paths
from nodes import free_port, local_cluster
from support import QUICK, as_flags, hoi, prepare_here, recipe_of
from tiny_hub import pretrained_on

GATED = "black-forest-labs/FLUX.1-Fill-dev"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        is_refused = GATED in self.path and self.headers.get("Authorization") != "Bearer accepted"
        self.send_response(401 if is_refused else 200)
        for header in {"X-Error-Code": "GatedRepo"}.items() if is_refused else {"ETag": '"0"'}.items():
            self.send_header(*header)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub_settings(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        place = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path_factory.mktemp("hf"))}
        yield place | {"HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        server.shutdown()


@pytest.fixture(scope="module")
def cluster(hub_settings, tmp_path_factory, private_home):
    """The head claims a GPU. The worker has another diffusers, and no token for the hub."""
    stale = tmp_path_factory.mktemp("stale") / "diffusers-0.1.dist-info"
    stale.mkdir()
    (stale / "METADATA").write_text("Name: diffusers\nVersion: 0.1\n")
    with local_cluster() as nodes:
        nodes.start_head("--num-gpus=1", **hub_settings | {"HF_TOKEN": "accepted", "CUDA_VISIBLE_DEVICES": "99"})
        nodes.start_worker(**hub_settings, PYTHONPATH=str(stale.parent))
        yield nodes.environment


def by_verdict(finished, verdict):
    checks = json.loads(finished.stdout)["checks"]
    assert all(bool(check["remedy"]) == (check["verdict"] != "ok") for check in checks)
    return [f"{check['topic']}: {check['finding']}" for check in checks if check["verdict"] == verdict]


@pytest.mark.slow
def test_each_fault_of_a_cluster_is_named_with_its_remedy(cluster, folder):
    down = f"127.0.0.1:{free_port()}"
    environment = cluster | {"MLFLOW_TRACKING_URI": f"http://ann:secret@{down}"}
    finished = hoi("doctor", "--storage", folder, "--storage", "memory://mine", "--json", status=1, env=environment)
    versions, gpus, gated, room, storage, mlflow = by_verdict(finished, "fail")
    assert "diffusers 0.1, not" in versions
    assert "Ray offers 1, but torch can use 0" in gpus
    assert gated.endswith(f"{GATED} is gated")
    assert "more" not in versions + gpus + gated  # each is of one node
    assert "8 GPU workers, and 0 fit" in room
    assert "and 1 more does not share memory://mine" in storage
    assert down in mlflow
    assert "secret" not in finished.stdout + finished.stderr
    assert f"storage: every node can write to {folder}" in by_verdict(finished, "ok")
    assert not any(folder.iterdir())


@pytest.mark.full
def test_a_laptop_passes(hub_settings, monkeypatch):
    for name, value in hub_settings.items():
        monkeypatch.setenv(name, value)
    finished = hoi("doctor")
    assert {line.split()[0] for line in finished.stdout.splitlines()} == {"ok"}
    assert finished.stderr == ""


@pytest.mark.full
def test_a_model_is_tried_on_a_ray_worker_and_needs_no_room_to_train(hub_settings, hub, folder, monkeypatch):
    for name, value in hub_settings.items():
        monkeypatch.setenv(name, value)
    tiny = [*pretrained_on(hub), "views={window: 5, buckets: [[64, 48]]}", "judges.dinov2=null"]
    finished = hoi("doctor", "--model", "pretrained", "--storage", folder, *as_flags(tiny), "--json", status=1)
    (failure,) = by_verdict(finished, "fail")  # of the random weights
    assert "dB against the truth" in failure
    assert len([*folder.glob("doctor/*/swap.mp4")]) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"RAY_ADDRESS": "http://127.0.0.1:9"}, "ray job submit"),
        pytest.param({"RAY_AUTH_TOKEN": "wrong"}, "token", marks=pytest.mark.full),
    ],
)
@pytest.mark.slow
def test_a_cluster_that_cannot_be_joined_is_one_failure(cluster, change, cause):
    (failure,) = by_verdict(hoi("doctor", "--json", status=1, env=cluster | change), "fail")
    assert cause in failure


def refusal(cluster, cwd, *arguments):
    return hoi(*arguments, status=2, timeout=300, env=cluster, cwd=cwd).stderr.splitlines()[-1]


@pytest.mark.slow
def test_clips_that_only_the_driver_sees_are_refused_before_any_work(cluster, clips, folder):
    own = "/proc/self/cwd"  # another folder in each process
    assert f"does not see {own}/00000/video.mp4" in refusal(
        cluster, clips.parent, "prepare", f"{own}/clips.csv", "--out", folder
    )
    assert not any(folder.iterdir())


@pytest.mark.full
def test_every_job_refuses_what_only_the_driver_sees(cluster, clips, bundle, folder):
    dataset = prepare_here(clips, recipe_of("small", *QUICK), folder / "dataset").root
    photo, own, out = write_photo(folder / "tea.png"), "/proc/self/cwd", ["--out", folder / "out"]
    for cwd, arguments, cause in [
        (folder, ["prepare", clips, "--out", "memory://out", *as_flags(QUICK)], "does not share memory://out"),
        (folder, ["train", dataset, "--out", f"{own}/run"], f"does not share {own}/run"),
        (folder, ["train", f"{own}/dataset", *out], f"does not see {own}/dataset"),
        (bundle, ["train", dataset, "--init", own, *out], f"does not see {own}/bundle.json"),
        (bundle, ["catalog", clips, photo, "--model", own, *out], f"does not see {own}/bundle.json"),
        (folder, ["evaluate", clips, "--model", "draft", "--cache", f"{own}/c", *out], f"does not share {own}/c"),
        (folder, ["serve", "--model", "draft", "--store", f"{own}/store"], f"does not share {own}/store"),
    ]:
        assert cause in refusal(cluster, cwd, *arguments)


@pytest.mark.parametrize(
    ("nodes", "grows", "path", "is_refused"),
    [
        (["head"], True, "/no-such-mount/out", True),
        ([], True, "/no-such-mount/out", True),
        (["head"], False, "/no-such-mount/out", False),
        (["head", "worker"], True, "/no-such-mount/out", False),  # the worker is asked instead
        (["head"], True, "/dev/out", False),  # on another file system
        (["head"], True, "/ray/runtime_resources/working_dir_files/clips.csv", False),
    ],
)
def test_the_disk_of_a_lone_head_is_refused_if_nodes_may_come(monkeypatch, nodes, grows, path, is_refused):
    monkeypatch.setattr("ray.get_runtime_context", lambda: Mock(get_node_id=lambda: "head"))
    monkeypatch.setattr(shared_paths, "is_on_one_machine", lambda: False)
    monkeypatch.setattr(shared_paths, "can_grow", lambda: grows)
    assert bool(shared_paths.on_the_drivers_disk({node: node for node in nodes}, [locate(path)])) == is_refused
