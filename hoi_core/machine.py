"""What this machine has: its device, its loopback interface, and the facts that `hoi doctor` compares."""

import platform
import shutil
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE, "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE}
JOB_UPLOADS = "/runtime_resources/working_dir_files/"  # where a node keeps its copy of a Ray job's --working-dir
# Nodes exchange these libraries' objects, or must compute alike with them.
PACKAGES = ("idit-hoi", "ray", "torch", "diffusers", "transformers", "peft", "av", "pyarrow", "pydantic", "fsspec")


class Machine(NamedTuple):
    versions: dict[str, str]
    gpus: list[tuple[str, int]]  # the name and bytes of each that torch can use
    shared_memory: int | None  # bytes


def best_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def describe_machine() -> Machine:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = map(torch.cuda.get_device_properties, range(count))
    shared_memory = shutil.disk_usage("/dev/shm").total if Path("/dev/shm").is_dir() else None
    return Machine(installed_versions(), [(card.name, card.total_memory) for card in cards], shared_memory)


def installed_versions() -> dict[str, str]:
    versions = {"python": ".".join(platform.python_version_tuple()[:2])}
    for package in PACKAGES:
        try:
            versions[package] = version(package).partition("+")[0]  # a CPU node may have torch's +cpu build
        except PackageNotFoundError:
            versions[package] = "none"
    return versions
