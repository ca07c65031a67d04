"""The Kubernetes manifests as kustomize builds them."""

import shutil
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from support import ROOT

KUBERNETES = ROOT / "cluster" / "kubernetes"


def program(name):
    if not (found := shutil.which(name) or shutil.which(name, path=ROOT / ".venv" / "tools" / "bin")):
        pytest.skip(f"needs {name} on PATH, or micromamba for `make tools`")
    return Path(found)


def built(overlay):
    """Each resource, by its name."""
    text = subprocess.run([program("kustomize"), "build", overlay], check=True, stdout=subprocess.PIPE).stdout
    return {resource["metadata"]["name"]: resource for resource in YAML(typ="safe").load_all(text)}


def serve_config(resources):
    return YAML(typ="safe").load(resources["hoi-serve"]["spec"]["serveConfigV2"])
