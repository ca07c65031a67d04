"""`hoi serve` on Ray Serve, with its replicas and then all of it killed."""

import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest
import requests

from client import Client, serving
from factories import as_arguments, pixels_of, write_photo, write_source
from hoi_core.service.settings import is_loopback
from hoi_jobs.cli import main
from nodes import family_of, kill_family, wait_for
from support import ONE_WORKER

pytestmark = pytest.mark.slow


def replicas(process, deployment):
    found = []
    for member in family_of(process):
        with suppress(psutil.NoSuchProcess):
            if f":{deployment}" in " ".join(member.cmdline()) and "ServeReplica" in " ".join(member.cmdline()):
                found.append(member)
    return found


def statuses(client):
    with suppress(requests.RequestException, KeyError):
        return Counter(job["status"] for job in client.get("/jobs").json()["jobs"])
    return Counter()


def test_it_serves_a_job_on_loopback_and_sigterm_ends_all_of_it(folder, bundle):
    files = write_source(folder, "clip", 12) | {"product": write_photo(folder / "photo.png")}
    with serving(folder, bundle, *ONE_WORKER) as (process, client):
        job = client.ended(client.submit(**client.upload(**files)))
        assert (job["status"], job["frames"]) == ("done", 12)
        members = family_of(process)
        sockets = []
        for member in members:
            with suppress(psutil.NoSuchProcess):
                sockets += [(member.name(), socket.laddr.ip) for socket in member.net_connections("tcp")]
        assert sockets
        assert [(name, host) for name, host in sockets if not is_loopback(host)] == []
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 0
        assert not psutil.wait_procs(members, 30)[1]


@pytest.mark.full
def test_fifty_jobs_finish_once_though_a_replica_and_then_the_service_are_killed(folder, bundle):
    files = write_source(folder, "clip", 18, 15) | {"product": write_photo(folder / "photo.png")}
    with serving(folder, bundle, *ONE_WORKER) as (process, client), ThreadPoolExecutor(50) as pool:
        uploads = client.upload(**files)
        ids = list(pool.map(lambda seed: Client(client.url).submit(**uploads, seed=seed), range(50)))

        wait_for(lambda: any(folder.glob("store/work/*/*/window-*")))
        (renderer,) = replicas(process, "Renderer")
        renderer.kill()
        wait_for(lambda: statuses(client)["done"] >= 3)
        assert replicas(process, "Renderer") != [renderer]
        kill_family(process)
    before = {path: path.stat().st_mtime_ns for path in folder.glob("store/results/*.mp4")}
    assert 3 <= len(before) < 50

    with serving(folder, bundle, *ONE_WORKER) as (_, client):
        wait_for(lambda: (now := statuses(client)) and not now["queued"] + now["running"])
        assert statuses(client) == {"done": 50}
        assert sorted(path.stem for path in folder.glob("store/results/*.mp4")) == sorted(ids)
        assert {path: path.stat().st_mtime_ns for path in before} == before
        (folder / "served.mp4").write_bytes(client.get(f"/jobs/{ids[7]}/result").content)

    video, *masks = as_arguments(files)
    flags = ["--model", bundle, "--seed", 7, "--out", folder / "alone.mp4"]
    assert main(["reenact", *map(str, [video, files["product"], *masks, *flags])]) == 0
    assert np.abs(pixels_of(folder / "served.mp4") - pixels_of(folder / "alone.mp4")).mean() < 0.5


@pytest.mark.full
def test_renderers_are_added_under_load_and_a_killed_api_takes_its_jobs_up_again(folder, bundle):
    files = write_source(folder, "clip", 200, 200) | {"product": write_photo(folder / "photo.png")}
    with serving(folder, bundle, "--set", "rendering.workers=2") as (process, client):
        assert len(replicas(process, "Renderer")) == 1
        uploads = client.upload(**files)
        for seed in range(12):
            client.submit(**uploads, seed=seed)
        wait_for(lambda: len(replicas(process, "Renderer")) == 2)
        assert statuses(client)["done"] < 12
        replicas(process, "Api")[0].kill()
        wait_for(lambda: statuses(client) == {"done": 12}, 600)
