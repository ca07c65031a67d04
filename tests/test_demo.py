"""`hoi demo` as a user runs it, watched from outside."""

import ipaddress
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from chained_windows import measure_chains
from hoi_core.bundle import Bundle
from hoi_core.store import locate
from nodes import family_of, in_background, short_folder
from support import QUICK, as_flags, command_line, hoi
from tiers import SHARED_CORES
from videos import times_of

pytestmark = pytest.mark.slow
ASK_RAY = "import sys, ray; ray._raylet.GcsClient(sys.argv[1]).internal_kv_keys(b'', timeout=20)"


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_let_in(port, **environment):
    bare = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
    impatient = {"RAY_py_gcs_connect_timeout_s": "5"}
    command = [sys.executable, "-c", ASK_RAY, f"127.0.0.1:{port}"]
    return subprocess.run(command, env=bare | impatient | environment, capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A short demo with two workers. Our socket stands for its web proxy, and for a cluster that its user once used."""
    out = locate(tmp_path_factory.mktemp("demo"))
    seen = SimpleNamespace(out=out / "demo", log=out / "log", sockets=set(), let_in=None)
    flags = as_flags([*QUICK, "cluster.workers=2"])
    with socket.create_server(("127.0.0.1", 0)) as proxy, short_folder() as scratch:
        address = f"127.0.0.1:{proxy.getsockname()[1]}"
        Path(scratch, "ray").mkdir()
        Path(scratch, "ray", "ray_current_cluster").write_text(address)
        bare = {"PATH": os.environ["PATH"], "HOME": str(out), "no_proxy": "127.0.0.1,localhost", "RAY_TMPDIR": scratch}
        bare |= {name: value for name, value in os.environ.items() if name in SHARED_CORES}
        bare |= dict.fromkeys(("http_proxy", "https_proxy", "RAY_API_SERVER_ADDRESS"), f"http://{address}")
        with in_background(command_line("demo", "--out", seen.out, "--clips", 8, *flags), seen.log, bare) as demo:
            while demo.poll() is None:
                for member in family_of(demo):
                    with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                        _look_at(member, seen)
                time.sleep(0.5)
            assert demo.returncode == 0, seen.log.read_text()
        proxy.setblocking(False)
        seen.requests = []
        with suppress(BlockingIOError):
            seen.requests.append(proxy.accept()[0].recv(200))
    return seen


def _look_at(process, seen):
    for connection in process.net_connections("tcp"):
        seen.sockets.add((process.name(), (connection.raddr or connection.laddr).ip))
        if process.name() == "gcs_server" and connection.status == psutil.CONN_LISTEN and seen.let_in is None:
            token = {name: value for name, value in process.environ().items() if name.startswith("RAY_AUTH")}
            seen.let_in = is_let_in(connection.laddr.port, **token), is_let_in(connection.laddr.port)


def test_it_names_a_draft_first_and_its_page_last(watched):
    lines = watched.log.read_text().splitlines()
    assert lines[0].endswith(str(watched.out / "swap-0" / "draft.mp4"))
    assert lines[-1] == str(watched.out / "index.html")
    assert not [line for line in lines if re.search(r"warn|error|\.cc:", line, re.I)]
    assert 'src="swap-2/side-by-side.mp4"' in (watched.out / "index.html").read_text()
    assert times_of(watched.out / "swap-2" / "side-by-side.mp4") == times_of(watched.out / "swap-2" / "video.mp4")


def test_the_embedded_ray_stays_on_loopback(watched):
    assert {"gcs_server", "raylet"} <= {name for name, _ in watched.sockets}
    assert any("TrainWork" in name for name, _ in watched.sockets)
    assert [(name, host) for name, host in watched.sockets if not is_loopback(host)] == []


def test_it_asks_nothing_of_the_web_or_of_another_cluster(watched):
    assert watched.requests == []


def test_the_embedded_ray_needs_its_token(watched):
    assert watched.let_in == (True, False)


@pytest.fixture(scope="module")
def whole_demo(tmp_path_factory):
    hoi("demo", "--out", out := locate(tmp_path_factory.mktemp("whole")), timeout=3600)
    return out


@pytest.fixture(scope="module")
def chains(whole_demo):
    return measure_chains(Bundle.open(whole_demo / "run" / "bundle"))


@pytest.mark.full
def test_the_whole_demo_learns_to_swap_products_that_it_never_saw(whole_demo):
    scores = json.loads((whole_demo / "scores.json").read_text())
    assert scores["hole"] >= scores["hole_from_draft"]
    assert scores["hole"] > scores["hole_without_dits"]
    assert scores["placed"] - scores["placed_on_grey"] >= 2
    assert scores["product"] - scores["product_from_other_photo"] >= 2


@pytest.mark.full
def test_nothing_of_the_old_object_stays_while_the_view_moves(chains):
    assert min(chain.view_travel for chain in chains) > 20
    assert max(chain.magenta for chain in chains) == 0


@pytest.mark.full
def test_no_colour_cast_builds_up_and_no_join_jumps(chains):
    assert np.mean([chain.final_drift for chain in chains]) < 3
    assert np.mean([chain.join_ratio for chain in chains]) <= 1.5


@pytest.mark.full
def test_the_products_colour_holds_over_ten_windows(chains):
    assert np.mean([chain.drift for chain in chains]) < 3
