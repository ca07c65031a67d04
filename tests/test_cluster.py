"""`hoi train` on a cluster that it did not start."""

import json
import os
import subprocess

import pytest
import torch

from hoi_core.store import locate
from hoi_core.training.checkpoint import Checkpoint
from hoi_core.training.job import read_run_config
from hoi_pipelines.mlflow_runs import connect
from nodes import free_port, in_background, kill_family, local_cluster, wait_for
from ranks import job_for, losses_of, saved
from support import QUICK, command_line, prepare_here, recipe_of

STEPS = 150
PRETEND_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
RECIPE = recipe_of("small", *QUICK, "cluster.workers=2", f"video.training.steps={STEPS}")


@pytest.fixture(scope="module")
def dataset(clips, tmp_path_factory):
    return prepare_here(clips, RECIPE, locate(tmp_path_factory.mktemp("dataset")))


@pytest.fixture
def train(dataset, folder):
    return command_line("train", dataset.root, "--out", folder / "run", "--stage", "video")


@pytest.mark.slow
@pytest.mark.parametrize("like_kuberay", [pytest.param("0", marks=pytest.mark.full), "1"])
def test_a_fixed_cluster_refuses_too_many_workers(train, folder, like_kuberay):
    with local_cluster() as nodes:
        nodes.start_head(RAY_enable_autoscaler_v2=like_kuberay)
        refused = subprocess.run(train, env=nodes.environment, capture_output=True, text=True, timeout=300)
        assert refused.returncode == 2
        assert refused.stderr.endswith("asks Ray for 2 workers with 1 CPU each, but it has room for 1\n")
        assert not (folder / "run" / "video").exists()


@pytest.mark.full
def test_a_run_survives_a_lost_node(dataset, train, folder):
    stage, log = folder / "run" / "video", folder / "log"
    with local_cluster() as nodes:
        nodes.start_head()
        doomed = nodes.start_worker()
        with in_background(train, log, nodes.environment) as job:
            wait_for(lambda: any(stage.glob("checkpoints/*/checkpoint.json")) or job.poll() is not None)
            kill_family(doomed)
            wait_for(lambda: "a node was lost" in log.read_text() or job.poll() is not None)
            assert 0 < Checkpoint.latest(stage).meta.step < STEPS, log.read_text()
            nodes.start_worker()
            assert job.wait(600) == 0, log.read_text()

    undisturbed = job_for("video", RECIPE, dataset, folder / "undisturbed")
    history = connect()[0].get_metric_history(read_run_config(stage)["run_id"], "loss")
    assert sorted(metric.step for metric in history) == list(range(1, STEPS + 1))
    assert {metric.step: metric.value for metric in history} == pytest.approx(losses_of(undisturbed), abs=1e-5)
    assert torch.allclose(saved(stage), saved(undisturbed.folder), atol=1e-5)


def test_an_address_where_nothing_listens_is_refused_at_once(train):
    environment = os.environ | {"RAY_ADDRESS": f"127.0.0.1:{free_port()}"}
    refused = subprocess.run(train, env=environment, capture_output=True, text=True, timeout=120)
    assert (refused.returncode, len(refused.stderr.splitlines())) == (2, 1)
    assert "no Ray cluster answers" in refused.stderr


@pytest.mark.full
@pytest.mark.parametrize("version", ["1", "2"])
def test_an_autoscaling_cluster_is_waited_for(train, folder, version):
    """Ray's own autoscaler runs, with its pretend provider and a worker type that can never hold the job."""
    config = {
        "cluster_name": "test",
        "max_workers": 1,
        "provider": {"type": "external", "module": PRETEND_PROVIDER, "use_node_id_as_ip": True}
        | dict.fromkeys(("disable_node_updaters", "disable_launch_config_check"), True),
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 1},
        },
        "head_node_type": "ray.head.default",
        "auth": {},
        "file_mounts": {},
        "idle_timeout_minutes": 5,
        **{f"{when}_commands": [] for when in ("initialization", "setup", "head_setup", "worker_setup")},
        **{f"{node}_start_ray_commands": [] for node in ("head", "worker")},
        "cluster_synced_files": [],
    }
    (folder / "autoscaling.yaml").write_text(json.dumps(config))
    environment = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": str(int(version == "2"))}
    with local_cluster() as nodes:
        nodes.start_head(f"--autoscaling-config={folder / 'autoscaling.yaml'}", **environment)
        with in_background(train, folder / "log", nodes.environment) as job:
            wait_for(lambda: (folder / "run" / "video" / "run.json").exists() or job.poll() is not None)
            assert "waiting for the autoscaler: the job needs 2 workers" in (folder / "log").read_text()
            assert job.poll() is None
