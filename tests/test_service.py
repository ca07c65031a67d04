"""The service's API, its order of work and its guards, over HTTP."""

import functools
import http.server
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from client import Client, service
from factories import GREEN, RECIPE, as_arguments, write_photo, write_source
from hoi_core.bundle import Bundle
from hoi_core.errors import RunFailed, TaskError
from hoi_core.progress import progress
from hoi_core.render.renderer import Renderer
from hoi_core.service.admission import as_root
from hoi_core.service.scheduler import WorkerLost
from hoi_core.service.settings import digest_of
from hoi_core.tracking.tracker import Tracker
from hoi_jobs.cli import main
from nodes import wait_for
from videos import sound_packets

TOKEN = "a-token-for-the-tests"


@pytest.fixture(scope="module")
def model(bundle):
    return Renderer.of("random", RECIPE, Bundle.open(bundle))


@pytest.fixture
def files(folder):
    return write_source(folder / "in", "clip", 12, sound="aac") | {"product": write_photo(folder / "in/photo.png")}


@pytest.fixture
def store(folder):
    return folder / "store"


@pytest.fixture
def held():
    """Steps wait until it is set."""
    event = threading.Event()
    event.step = lambda *_: None if event.wait(60) else TaskError("failed", "held for too long")
    yield event
    event.set()


def test_a_job_gives_the_file_that_reenact_gives_and_serves_ranges_of_it(model, bundle, store, files, folder):
    with service(model, store) as client:
        job = client.ended(client.submit(**client.upload(**files), seed=3))
        assert (job["status"], job["progress"], job["frames"], job["renderer"]) == ("done", 1, 12, "dits")
        assert str(store) not in str(job)
        url = f"/jobs/{job['id']}/result"
        whole = client.get(url).content
        for asked, part in {"0-9": whole[:10], "100-": whole[100:], "-7": whole[-7:], "5-99999999": whole[5:]}.items():
            answer = client.get(url, headers={"Range": f"bytes={asked}"})
            assert (answer.status_code, answer.content) == (206, part)
        assert answer.headers["Content-Range"] == f"bytes 5-{len(whole) - 1}/{len(whole)}"
        assert client.get(url, headers={"Range": f"bytes={len(whole)}-"}).status_code == 416
        assert client.head(url).headers["Content-Length"] == str(len(whole))
        assert 'hoi_jobs{status="done"} 1.0' in client.get("/metrics").text
        assert "/jobs/{job_id}/verdict" in client.get("/openapi.json").json()["paths"]
    video, *masks = as_arguments(files)
    flags = ["--model", bundle, "--seed", 3, "--out", folder / "out.mp4"]
    assert main(["reenact", *map(str, [video, files["product"], *masks, *flags])]) == 0
    assert (folder / "out.mp4").read_bytes() == whole
    assert sound_packets(folder / "out.mp4") == sound_packets(video)


def test_a_key_frame_takes_one_step_and_a_draft_none(model, store, files):
    steps = []
    with service(model, store, lambda spec, step: steps.append(step.stage)) as client:
        uploads = client.upload(**files)
        key_frame, draft = (client.ended(client.submit(**uploads, kind=kind)) for kind in ("keyframe", "draft"))
        picture = np.asarray(Image.open(io.BytesIO(client.get(f"/jobs/{key_frame['id']}/result").content)), int)
    assert (steps, draft["renderer"], picture.shape) == (["keyframe"], "draft", (48, 64, 3))
    assert np.abs(picture[24, 30] - GREEN).max() < 60


def test_a_long_video_does_not_hold_up_a_preview(model, store, files, folder):
    long, seeds, started = write_source(folder / "in", "long", 200, 200), [], threading.Event()

    def before_window(spec, step):
        seeds.append(spec.seed)
        started.wait(60)

    with service(model, store, before_window) as client:
        uploads = client.upload(**files)
        slow = [client.submit(**uploads | client.upload(**long), seed=1) for _ in range(3)]
        wait_for(lambda: 'hoi_tasks_waiting{task="render"} 2' in client.get("/metrics").text)
        quick = client.submit(**uploads, kind="keyframe", seed=2)
        wait_for(lambda: 'hoi_tasks_waiting{task="render"} 3' in client.get("/metrics").text)
        started.set()
        assert client.ended(quick)["status"] == "done"
        assert seeds[:2] == [1, 2]
        assert 0 < wait_for(lambda: client.job(slow[0])["progress"]) < 1


def test_a_key_gets_one_job_even_at_once_when_full_and_after_a_restart(model, store, files, held):
    def post(client, key, **changes):
        return Client(client.url).post("/jobs", json=request | changes, headers={"Idempotency-Key": key})

    with service(model, store, held.step, max_jobs=2) as client, ThreadPoolExecutor(8) as pool:
        request = client.upload(**files)
        answers = list(pool.map(lambda _: post(client, "one"), range(8)))
        assert sorted(answer.status_code for answer in answers) == [*[200] * 7, 202]
        (job_id,) = {answer.json()["id"] for answer in answers}
        others = list(pool.map(lambda number: post(client, f"other {number}"), range(8)))
        assert sorted(answer.status_code for answer in others) == [202, *[429] * 7]
        assert post(client, "more").headers["Retry-After"]
        assert post(client, "one").status_code == 200
        assert post(client, "one", seed=9).status_code == 409
        held.set()
    with service(model, store) as client:
        assert post(client, "one").json()["id"] == job_id
        assert client.ended(job_id)["status"] == "done"
        first = client.get("/jobs?limit=1").json()
        assert [job["id"] for job in client.get(f"/jobs?before={first['next']}").json()["jobs"]] == [job_id]


def test_a_cancelled_job_frees_its_place_and_stays_cancelled(model, store, files, held):
    with service(model, store, held.step, max_jobs=1) as client:
        uploads = client.upload(**files)
        job_id = client.submit(**uploads)
        wait_for(lambda: client.job(job_id)["status"] == "running")
        assert client.get(f"/jobs/{job_id}/result").status_code == 409
        assert client.post(f"/jobs/{job_id}/cancel").json()["status"] == "cancelled"
        held.set()
        done = client.ended(client.submit(**uploads))
        assert client.post(f"/jobs/{done['id']}/cancel").status_code == 409
    with service(model, store) as client:
        assert client.job(job_id)["status"] == "cancelled"
        wait_for(lambda: not any(store.glob("work/*/*/*")))


def test_cancelling_stops_the_tracking_and_frees_its_place_only_then(model, store, files, monkeypatch):
    events, follow = [], Tracker.follow

    def endless_at_first(*arguments):
        events.append("began")
        try:
            for _ in progress(range(6000 * (len(events) == 1)), 6000, "tracking"):
                time.sleep(0.01)
        except RunFailed:
            events.append("stopped")
            raise
        return follow(*arguments)

    monkeypatch.setattr(Tracker, "follow", endless_at_first)
    monkeypatch.setattr("hoi_core.progress.EVERY_SECONDS", 1)
    with service(model, store) as client:
        uploads = client.upload(**files)
        first = client.submit(**uploads)
        wait_for(lambda: events)
        client.post(f"/jobs/{first}/cancel")
        assert [client.ended(job)["status"] for job in [client.submit(**uploads) for _ in range(2)]] == ["done"] * 2
    assert events == ["began", "stopped", "began"]


def test_results_and_uploads_expire_and_the_verdict_stays(model, store, files):
    with service(model, store, keep_hours=2 / 3600) as client:
        job_id = client.ended(client.submit(**client.upload(**files)))["id"]
        assert client.put(f"/jobs/{job_id}/verdict", json={"verdict": "approved", "note": "good"}).ok
        (store / "results" / "notes.txt").write_text("the operator's own")
        wait_for(lambda: not any(store.glob("files/*")))
        assert [path.name for path in store.glob("results/*")] == ["notes.txt"]
        assert client.get(f"/jobs/{job_id}/result").status_code == 410
        assert client.job(job_id)["verdict"] == {"verdict": "approved", "note": "good"}
        assert client.get("/jobs").json()["jobs"] == []


def test_a_lost_worker_costs_a_retry_and_a_bad_photo_one_job(model, store, files, folder):
    troubles = [WorkerLost()]

    def before_window(spec, step):
        if troubles:
            raise troubles.pop()

    (folder / "bad.jpg").write_text("not a photo")
    with service(model, store, before_window) as client:
        uploads, bad = client.upload(**files), client.upload(product=folder / "bad.jpg")
        failed, good = (client.ended(job) for job in (client.submit(**uploads | bad), client.submit(**uploads)))
    assert (failed["status"], good["status"]) == ("failed", "done")
    assert failed["reason"].startswith(f"product photo {bad['product']} is damaged")


def test_wrong_requests_are_refused_with_their_cause_and_leave_nothing(model, store, files):
    with service(model, store, max_upload_bytes=50_000) as client:
        good = client.upload(**files)
        for changes, cause in [
            ({"video": good["product"]}, "is a still image"),
            ({"box": [1, 2, 30, 40]}, "not box and mask"),
            ({"start": 2, "end": 1}, "end 1 is not after start 2"),
            ({"scale": 0}, "scale"),
            ({"colour": "red"}, "colour: unknown field"),
            ({"label": "\ud800"}, "label"),
            ({"product": "file-" + "1" * 34}, "there is no upload"),
        ]:
            answer = client.post("/jobs", json=good | changes)
            assert (answer.status_code, cause in answer.json()["detail"]) == (422, True), answer.text
        assert client.post("/files", data=bytes(50_001)).status_code == 413
        assert client.post("/files", data=iter([bytes(30_000)] * 2)).status_code == 413  # no length is stated
        assert client.post("/files", files={"file": b"x"}).status_code == 415
        assert client.post("/jobs", json={"label": "x" * 70_000}).status_code == 413
        assert client.get("/jobs/..%2Fservice").status_code == client.get("/files/x/frame").status_code == 404
    assert (len(list(store.glob("files/*"))), list(store.glob("jobs/*"))) == (4, [])


def test_only_files_under_an_allowed_folder_can_be_named(model, store, files, folder):
    secret, inside = write_photo(folder / "in-private/photo.png"), folder / "in"
    (inside / "link.png").symlink_to(secret)
    with service(model, store, allowed=(as_root(str(inside)),)) as client:
        named = {name: str(path) for name, path in files.items()}
        assert client.ended(client.submit(**named | {"product": files["product"].as_uri()}))["status"] == "done"
        outside = [
            secret,
            inside / "link.png",
            f"{inside}/../in-private/photo.png",
            f"{inside}/x::{secret}",
            "photo.png",
        ]
        for field in ("video", "product", "mask", "fingers", "keep_mask", "product_mask"):
            assert {client.post("/jobs", json=named | {field: str(path)}).status_code for path in outside} == {403}


def test_a_web_file_is_fetched_without_following_redirects(model, store, files, folder):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    (folder / "in/moved").mkdir()  # a folder without its slash is redirected
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{web.server_port}/in"
        with service(model, store, allowed=(as_root(root),)) as client:
            uploads = client.upload(**files)
            assert client.ended(client.submit(**uploads | {"product": f"{root}/photo.png"}))["status"] == "done"
            assert "a redirect" in client.post("/jobs", json=uploads | {"product": f"{root}/moved"}).text
            for url in (f"{root}/%2e%2e/x.png", f"{root}/%252e%252e/x.png", f"{root}side/x.png"):
                assert client.post("/jobs", json=uploads | {"product": url}).status_code == 403
        web.shutdown()
    assert asked == ["/in/photo.png", "/in/moved"]


def test_without_a_token_other_hosts_and_sites_are_refused(model, store):
    with service(model, store) as client:
        assert client.get("/jobs", headers={"Host": "localhost:8000"}).ok
        assert client.get("/jobs", headers={"Host": "rebound.example"}).status_code == 403
        assert client.get("/jobs", headers={"X-Forwarded-For": "192.0.2.1"}).status_code == 403
        assert client.post("/files", data=b"x", headers={"Origin": "http://other.example"}).status_code == 403


def test_with_a_token_only_the_empty_page_and_health_are_open(model, store):
    with service(model, store, token_digest=digest_of(TOKEN)) as client:
        for path, methods in Client(client.url, TOKEN).get("/openapi.json").json()["paths"].items():
            for method, stranger in ((method, one) for method in methods for one in (client, Client(client.url, "no"))):
                assert stranger.request(method, path).status_code == (200 if path == "/health" else 401)
        assert (client.get("/").status_code, client.get("/openapi.json").status_code) == (200, 401)


@pytest.mark.parametrize(("token", "cause"), [("", "so set HOI_TOKEN"), ("short", "at least 16")])
def test_another_host_needs_a_token(store, monkeypatch, capsys, token, cause):
    monkeypatch.setenv("HOI_TOKEN", token)
    assert main(["serve", "--model", "draft", "--store", str(store), "--host", "0.0.0.0"]) == 2
    assert cause in capsys.readouterr().err
    assert not store.exists()


def test_the_page_takes_a_user_from_two_files_to_a_stored_verdict(bundle, store, folder, page):
    model = Renderer.of(
        "random",
        RECIPE.model_copy(update={"tracking": RECIPE.tracking.model_copy(update={"size": 128})}),
        Bundle.open(bundle),
    )
    video = write_source(folder, "clip", 6)["video"].rename(folder / "<img src=x onerror=alert(1)>.mp4")
    with service(model, store, token_digest=digest_of(TOKEN)) as client:
        page.set_default_timeout(120_000)
        page.goto(client.url)
        page.fill("#token", TOKEN)
        page.click("text=Sign in")
        page.set_input_files("#video", str(video))
        page.locator("#frame").evaluate(
            "frame => { frame.style.width = '640px'; return frame.decode().catch(() => {}); }"
        )
        page.locator("#frame:visible").and_(page.locator("[src]")).wait_for()
        corner = page.locator("#frame").bounding_box()
        page.mouse.move(corner["x"] + 390, corner["y"] + 330)
        page.mouse.down()
        page.mouse.move(corner["x"] + 210, corner["y"] + 150)
        page.mouse.up()
        page.set_input_files("#photo", str(write_photo(folder / "photo.png")))
        page.click("#preview")
        for shown in ("#draft", "#keyframe"):
            page.locator(shown).wait_for()
        wait_for(lambda: page.locator("#keyframe").evaluate("picture => picture.naturalWidth") == 64)

        page.click("#run")
        page.click("#reject")
        page.locator("#verdict", has_text="rejected").wait_for()
        page.click("#again")
        page.locator("#scores", has_text="seed 1").wait_for()
        page.locator("#source").wait_for()
        page.locator("#result").evaluate("video => { video.muted = true; return video.play(); }")
        wait_for(
            lambda: all(page.locator(one).evaluate("video => video.currentTime") for one in ("#source", "#result"))
        )
        page.click("#approve")
        page.locator("#jobs td", has_text="approved").wait_for()
        assert page.locator("#jobs td").first.inner_text() == f"photo.png in {video.name}"
        assert page.locator("#error").is_hidden()

    with service(model, store) as client:
        jobs = client.get("/jobs?kind=result").json()["jobs"]
        assert len(client.get("/jobs?kind=source").json()["jobs"]) == 1
    assert [(job["request"]["seed"], job["verdict"]["verdict"]) for job in jobs] == [(1, "approved"), (0, "rejected")]
    assert jobs[0]["request"]["box"] == [21, 15, 39, 33]
