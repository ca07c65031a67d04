"""A client of the service, and two ways to start one."""

import asyncio
import threading
from contextlib import contextmanager
from functools import partial

import requests
import uvicorn

from hoi_core.service.api import build_api
from hoi_core.service.jobs import open_store
from hoi_core.service.manager import JobManager
from hoi_core.service.scheduler import PrioritySemaphore, Workers
from hoi_core.service.settings import Settings
from hoi_core.service.workers import EncodeWorker, RenderWorker, TrackWorker
from nodes import free_port, in_background, wait_for
from support import command_line


class Client(requests.Session):
    def __init__(self, url, token=None):
        super().__init__()
        self.url, self.trust_env = url, False
        if token:
            self.headers["Authorization"] = f"Bearer {token}"

    def request(self, method, path, **options):
        return super().request(method, self.url + path, **{"timeout": 120} | options)

    def upload(self, **paths):
        return {name: self.post("/files", data=path.read_bytes()).json()["id"] for name, path in paths.items()}

    def submit(self, **fields):
        answer = self.post("/jobs", json=fields)
        assert answer.status_code == 202, answer.text
        return answer.json()["id"]

    def job(self, job_id):
        return self.get(f"/jobs/{job_id}").json()

    def ended(self, job_id):
        return wait_for(lambda: (job := self.job(job_id))["finished_at"] and job)


@contextmanager
def serving(folder, model, *flags, **launch):
    """`hoi serve` itself, on `folder/store`."""
    port, log = free_port(), folder / "log"
    command = command_line("serve", "--model", model, "--store", folder / "store", "--port", port, *flags)
    with in_background(command, log, **launch) as process:
        wait_for(lambda: f"http://127.0.0.1:{port}" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process, Client(f"http://127.0.0.1:{port}")


@contextmanager
def service(model, store, before_window=lambda spec, task: None, **changes):
    """Without Ray: the real API and workers, in threads. One slot for each pool, and two for tracking."""
    defaults = {"allowed": (), "max_upload_bytes": 10**6, "max_jobs": 20, "keep_hours": 1}
    settings = Settings(store, store / "cache", **defaults | changes)
    open_store(settings)
    renderer, encoder = model.denoises and RenderWorker(model, "cpu"), EncodeWorker(model, settings)

    def render(spec, task):
        return before_window(spec, task) or renderer.render([(spec, task)])[0]

    methods = (TrackWorker(model, settings, "cpu").prepare, render, encoder.encode, encoder.finish)
    slots = {
        "prepare": PrioritySemaphore(2, kept_for_previews=1),
        "render": PrioritySemaphore(1),
        "encode": PrioritySemaphore(1),
    }
    workers = Workers(*(partial(asyncio.to_thread, method) for method in methods), slots)
    port = free_port()
    server = uvicorn.Server(
        uvicorn.Config(build_api(JobManager(settings, workers), model), port=port, log_level="error")
    )
    (thread := threading.Thread(target=server.run, daemon=True)).start()
    wait_for(lambda: server.started)
    try:
        with Client(f"http://127.0.0.1:{port}") as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()
