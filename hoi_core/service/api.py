"""The service's routes."""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Query, Request, Response
from fastapi.concurrency import contextmanager_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from PIL import Image
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from hoi_core.errors import InputError, explain, is_systemic
from hoi_core.media.video import Video
from hoi_core.render.renderer import Renderer
from hoi_core.reports.pages import fill_template
from hoi_core.service.admission import NotAllowed, TooLarge, for_clients, new_upload
from hoi_core.service.auth import COOKIE, AuthMiddleware, token_of
from hoi_core.service.jobs import Job, JobKind, JobRequest, Status, StoredJob, Verdict, made_at
from hoi_core.service.manager import Conflict, JobManager, QueueFull
from hoi_core.service.ranges import video_response
from hoi_core.store import exists

STATUS_OF = {QueueFull: 429, NotAllowed: 403, TooLarge: 413, Conflict: 409, InputError: 422, OSError: 503}
RAW_BODY = {
    "requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
}
router = APIRouter(dependencies=[Depends(HTTPBearer(auto_error=False))])  # for OpenAPI; the middleware checks it


class Uploaded(BaseModel):
    id: str
    size: int


class JobList(BaseModel):
    jobs: list[Job]
    next: str | None  # the `before` of the next page


def _manager(request: Request) -> JobManager:
    manager: JobManager = request.app.state.manager
    return manager


async def _job(job_id: str, request: Request) -> StoredJob:
    if not (job := await _manager(request).find(job_id)):
        raise HTTPException(404, "there is no such job")
    return job


TheManager = Annotated[JobManager, Depends(_manager)]
TheJob = Annotated[StoredJob, Depends(_job)]


def build_api(manager: JobManager, model: Renderer) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        running = asyncio.create_task(manager.run())
        yield
        running.cancel()

    async def refuse(_: Request, error: Any) -> Response:
        if isinstance(error, RequestValidationError):
            return JSONResponse({"detail": explain(error).encode(errors="replace").decode()}, 422)
        codes = [code for kind, code in STATUS_OF.items() if isinstance(error, kind)]
        status = codes[0] if codes else 503 if is_systemic(error) else 500
        reason = for_clients(str(error), manager.settings) if status < 500 else type(error).__name__
        return JSONResponse({"detail": reason}, status, {"Retry-After": "30"} if status in (429, 503) else None)

    # FastAPI's own pages load their scripts from the web.
    api = FastAPI(title="idit-hoi", version=version("idit-hoi"), lifespan=lifespan, docs_url=None, redoc_url=None)
    api.state.manager, api.state.model = manager, model
    api.include_router(router)
    api.add_middleware(AuthMiddleware, token_digest=manager.settings.token_digest)
    for kind in (*STATUS_OF, RequestValidationError, Exception):
        api.add_exception_handler(kind, refuse)
    return api


@router.post("/files", status_code=201, openapi_extra=RAW_BODY, responses={413: {"description": "Too large"}})
async def upload(request: Request, manager: TheManager) -> Uploaded:
    """The body is the file itself: a video, a photo or a mask."""
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(415, "send the file itself as the body, not a form: curl -X POST -T FILE")
    async with contextmanager_in_threadpool(new_upload(manager.settings)) as file:
        file.check(int(request.headers.get("content-length", 0)))
        async for block in request.stream():
            await asyncio.to_thread(file.write, block)
    return Uploaded(id=file.id, size=file.size)


@router.get("/files/{file_id}/frame", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
def frame(file_id: str, manager: TheManager, at: Annotated[float, Query(ge=0, le=1e9)] = 0) -> Response:
    """The frame of an uploaded video that is shown at `at` seconds, in the pixels that a box is given in."""
    if not made_at(file_id, "file") or not exists(manager.settings.upload(file_id)):
        raise HTTPException(404, "there is no such upload")
    video = Video(manager.settings.upload(file_id), max(at - 2, 0), at + 2)
    index, jpeg = video.frame_at(at), io.BytesIO()
    Image.fromarray(next(video.frames(span=range(index, index + 1)))).save(jpeg, "JPEG", quality=90)
    return Response(jpeg.getvalue(), media_type="image/jpeg")


@router.post("/jobs", status_code=202, responses={429: {"description": "The queue is full; see Retry-After"}})
async def submit(
    wanted: JobRequest,
    request: Request,
    response: Response,
    manager: TheManager,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=500)] = None,
) -> Job:
    """Sent again with the same `Idempotency-Key`, it answers 200 with the same job."""
    if wanted.kind == "keyframe" and not request.app.state.model.keyframes:
        raise InputError(f"this service runs {request.app.state.model.name}, which has no key frame")
    job, is_new = await manager.submit(wanted, idempotency_key)
    response.status_code, response.headers["Location"] = 202 if is_new else 200, f"/jobs/{job.id}"
    return job


@router.get("/jobs")
async def list_jobs(
    manager: TheManager,
    status: Status | None = None,
    kind: JobKind | None = None,
    before: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> JobList:
    """Newest first, without the expired."""
    wanted = (job for job in manager.jobs.values() if status in (None, job.status) and kind in (None, job.request.kind))
    page = sorted((job.id for job in wanted if not before or job.id < before), reverse=True)[: limit + 1]
    return JobList(jobs=[manager.jobs[name] for name in page[:limit]], next=page[-2] if len(page) > limit else None)


@router.get("/jobs/{job_id}")
async def show(job: TheJob) -> Job:
    return job


@router.post("/jobs/{job_id}/cancel")
async def cancel(job: TheJob, manager: TheManager) -> Job:
    await manager.cancel(job)
    return job


@router.put("/jobs/{job_id}/verdict")
async def judge(verdict: Verdict, job: TheJob, manager: TheManager) -> Job:
    await manager.judge(job, verdict)
    return job


@router.head("/jobs/{job_id}/result", include_in_schema=False)
@router.get("/jobs/{job_id}/result", response_class=Response, responses={200: {"content": {"video/mp4": {}}}})
def result(job: TheJob, request: Request, manager: TheManager) -> Response:
    """The MP4, with range requests; for a `keyframe` job, its picture. 409 before it is done, 410 once it expired."""
    if job.status != "done":
        raise HTTPException(410 if job.status == "expired" else 409, f"the job is {job.status}")
    if job.request.kind == "keyframe":
        return picture(job, manager)
    return video_response(manager.settings.result(job.id), request.headers, request.method == "GET")


@router.get("/jobs/{job_id}/picture", response_class=Response, responses={200: {"content": {"image/*": {}}}})
def picture(job: TheJob, manager: TheManager) -> Response:
    """Source, result and photo in the worst stretch; or the candidates, if it was not clear which object is held."""
    if job.status not in ("done", "failed") or not exists(path := manager.settings.picture(job.id)):
        raise HTTPException(404, "the job has no picture")
    return Response(path.read_bytes(), media_type="image/png" if job.status == "failed" else "image/jpeg")


@router.get("/health")
def health(manager: TheManager) -> dict[str, str]:
    """503 if the store does not answer."""
    manager.settings.marker.stat()
    return {"status": "ok"}


@router.get("/metrics", response_class=Response, name="metrics")
async def prometheus_metrics(manager: TheManager) -> Response:
    return Response(generate_latest(manager.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.post("/session", status_code=204, include_in_schema=False)
async def session(request: Request, response: Response) -> None:
    response.set_cookie(
        COOKIE, token_of(request), httponly=True, samesite="strict", secure=request.url.scheme == "https"
    )


@router.get("/", include_in_schema=False)
def page(request: Request) -> HTMLResponse:
    return HTMLResponse(fill_template("service_page.html", __package__, model=request.app.state.model))


@router.get("/page.js", include_in_schema=False)
def script() -> Response:
    return Response(files(__package__).joinpath("service_page.js").read_bytes(), media_type="text/javascript")
