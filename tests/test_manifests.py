"""What can be known of `cluster/` without a cluster."""

import gzip
import json
import os
import re
import shlex
import subprocess
from importlib.metadata import version
from string import Template

import jsonschema
import pytest
from mlflow.server.security_utils import get_default_allowed_hosts, is_allowed_host_header
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.serve.schema import ServeDeploySchema
from ruamel.yaml import YAML

from hoi_core.models.families import family_of
from hoi_core.recipe import STAGES
from hoi_core.training.job import check_ulysses
from hoi_core.training.sampler import busy_share
from hoi_pipelines.registry import split_model_name
from manifests import KUBERNETES, built, program, serve_config
from support import ROOT, example, recipe_in

NAMES = ("hoi-doctor", "hoi-prepare", "hoi-train", "hoi-evaluate", "hoi-catalog", "hoi-serve")
LAUNCHER = ROOT / "cluster" / "launcher.yaml"


@pytest.fixture(scope="module", params=["one-node", "four-nodes"])
def resources(request):
    return built(KUBERNETES / request.param)


def without_unknown_fields(schema):
    """Kubernetes refuses or drops them, where JSON Schema would let them pass."""
    if not isinstance(schema, dict):
        return schema
    strict = {key: without_unknown_fields(value) for key, value in schema.items()}
    return (
        {"additionalProperties": False} | strict
        if schema.get("type") == "object" and "properties" in schema
        else strict
    )


def validate(resource):
    packed = ROOT / "tests" / "schemas" / f"{resource['kind'].lower()}s.schema.json.gz"
    jsonschema.Draft7Validator(without_unknown_fields(json.loads(gzip.decompress(packed.read_bytes())))).validate(
        resource
    )


def cluster_of(resource):
    return resource["spec"].get("rayClusterSpec") or resource["spec"]["rayClusterConfig"]


def pods_of(resource):
    cluster = cluster_of(resource)
    return [group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def words_of(resources, name):
    command = resources[name]["spec"].get("entrypoint") or serve_config(resources)["applications"][0]["args"]["command"]
    words = shlex.split(Template(command).substitute(resources["hoi-settings"]["data"]))
    assert words[:2] == name.split("-")
    return words[1:]


@pytest.mark.parametrize("name", NAMES)
def test_each_resource_fits_kuberays_schema_and_the_command_line(resources, name):
    validate(resources[name])
    assert recipe_in(words_of(resources, name))
    assert cluster_of(resources[name])["rayVersion"] == version("ray")


def test_a_misspelt_field_would_be_noticed():
    job = built(KUBERNETES / "one-node")["hoi-train"]
    pods_of(job)[1]["toleration"] = []
    with pytest.raises(jsonschema.ValidationError, match="toleration"):
        validate(job)


def test_the_serve_config_fits_rays_schema(resources):
    assert ServeDeploySchema.model_validate(serve_config(resources)).applications[0].import_path


def test_training_keeps_every_gpu_busy(resources):
    recipe = recipe_in(words_of(resources, "hoi-train"))
    (group,) = cluster_of(resources["hoi-train"])["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert recipe.cluster.workers == group["replicas"] * limits["nvidia.com/gpu"]
    assert recipe.cluster.cpus * limits["nvidia.com/gpu"] <= limits["cpu"]
    for stage in STAGES:
        family = family_of(recipe, stage)
        check_ulysses(family, family.config(), set(recipe.views.buckets))
        assert busy_share(recipe.model_of(stage).training.batch, recipe.cluster) == 1


@pytest.mark.parametrize("name", NAMES)
def test_pods_are_closed_and_find_what_they_refer_to(resources, name):
    assert cluster_of(resources[name])["authOptions"] == {"mode": "token"}
    for pod in pods_of(resources[name]):
        (container,) = pod["containers"]
        assert pod["securityContext"]["runAsNonRoot"]
        assert {mount["name"] for mount in container["volumeMounts"]} == {volume["name"] for volume in pod["volumes"]}
        claim, settings = (
            pod["volumes"][0]["persistentVolumeClaim"]["claimName"],
            container["envFrom"][0]["configMapRef"],
        )
        for needed in (pod["serviceAccountName"], claim, settings["name"]):
            assert resources[needed]["metadata"]["labels"]["idit-hoi/step"] == "shared"


def test_the_manuals_overlay_reaches_every_pod(tmp_path):
    overlay = example("clusters.md", "yaml").replace(
        "../four-nodes", os.path.relpath(KUBERNETES / "four-nodes", tmp_path)
    )
    (tmp_path / "kustomization.yaml").write_text(overlay)
    resources = built(tmp_path)
    assert set(re.findall(r'"image": "(.*?)"', json.dumps(resources))) == {"registry.example.com/idit-hoi:0.1.0"}
    assert resources["hoi-settings"]["data"].items() >= {"STORE": "s3://my-bucket/hoi", "GPUS": "32"}.items()
    for name in NAMES:
        validate(resources[name])
        assert resources[name]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "my-queue"


def test_the_launcher_file_fits_rays_schema():
    config = YAML(typ="safe").load(LAUNCHER)
    validate_config(filled := prepare_config(config))
    assert filled["head_setup_commands"] == filled["worker_setup_commands"] == []
    with pytest.raises(jsonschema.ValidationError):
        validate_config(filled | {"max_worker": 1})


def test_the_launchers_containers_get_the_gpus_that_ray_offers():
    config = AutoscalingConfig(YAML(typ="safe").load(LAUNCHER), skip_content_hash=True)
    for name, kind in config.get_node_type_configs().items():
        options = config.get_docker_config(name).get("worker_run_options", [])
        assert ("--gpus all" in options) == ("GPU" in kind.resources)


def test_an_mlflow_server_with_default_settings_answers_at_the_example_addresses():
    files = [LAUNCHER, KUBERNETES / "base" / "kustomization.yaml", ROOT / "docs" / "clusters.md"]
    for file in files:
        (host,) = re.findall(r"MLFLOW_TRACKING_URI=http://(\S+)", file.read_text())
        assert is_allowed_host_header(get_default_allowed_hosts(), host), file


def test_training_does_not_replace_the_model_in_use(resources):
    train, evaluate, catalog, serve = (words_of(resources, name) for name in NAMES[2:])
    name, alias = split_model_name(train[train.index("--register") + 1])
    assert f"models:/{name}@{alias}" in evaluate
    assert f"models:/{name}@champion" in set(catalog) & set(serve)


def test_the_scripts_pass_shellcheck():
    subprocess.run([program("shellcheck"), ROOT / "cluster" / "slurm.sh", ROOT / ".ci" / "run"], check=True)
