"""Real Ray nodes on loopback, ended by process id."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tiers import refuse_if_quick

# `ray start --address` refuses to join a cluster that is bound to loopback.
WORKER_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
node = Node(RayParams(gcs_address=sys.argv[1], num_cpus=1, object_store_memory=10**8, **ports), head=False)
print("Ray runtime started")
signal.pause()
"""
PORTS = range(20_000, 32_768)  # above those of Ray's workers, and below those that the kernel hands out
_reservations = []


def free_port():
    """A TCP port that stays free until its server binds it.

    The UDP port of the same number is held until this process ends, which reserves it against other test processes.
    """
    for port in PORTS:
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            reservation.close()
        else:
            _reservations.append(reservation)
            return port
    raise OSError("no port is free")


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def family_of(process):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        return [parent, *parent.children(recursive=True)]
    return []


def kill_family(process):
    if process.returncode is None:
        for member in family_of(process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


class Nodes:
    def __init__(self, scratch):
        refuse_if_quick("starts Ray")
        # Importing hoi_pipelines has already bound Ray to loopback and set its token; the file stops its cloud probes.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        self.scratch, self.port, self.started = scratch, free_port(), []
        self.environment = os.environ | {"HOME": scratch, "RAY_ADDRESS": f"127.0.0.1:{self.port}"}

    def start_head(self, *options, **environment):
        command = [Path(sys.executable).with_name("ray"), "start", "--block", "--head", f"--port={self.port}"]
        settings = ["--num-cpus=1", "--include-dashboard=false", f"--temp-dir={self.scratch}"]
        ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        ports.append(f"--ray-client-server-port={free_port()}")  # two heads at once would both take 10001
        return self.start([*command, *settings, *ports, "--object-store-memory=100000000", *options], environment)

    def start_worker(self, **environment):
        return self.start([sys.executable, "-c", WORKER_NODE, f"127.0.0.1:{self.port}"], environment)

    def start(self, command, environment):
        log = Path(self.scratch, f"node-{len(self.started)}.log")
        with log.open("w") as output:
            environment = self.environment | {"PYTHONUNBUFFERED": "1", "RAY_ADDRESS": ""} | environment
            node = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        self.started.append(node)
        wait_for(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node


def short_folder():
    """For Ray, whose sockets need a short path."""
    return tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)


@contextmanager
def local_cluster():
    with short_folder() as scratch:
        nodes = Nodes(scratch)
        try:
            yield nodes
        finally:
            for node in nodes.started:
                kill_family(node)


@contextmanager
def in_background(command, log, env=None, cwd=None):
    with log.open("w") as output:
        process = subprocess.Popen(command, env=env, cwd=cwd, stdout=output, stderr=output)
    try:
        yield process
    finally:
        kill_family(process)
