"""A file of any store as an HTTP response, whole or one range of it."""

import re
from collections.abc import Iterator

from starlette.datastructures import Headers
from starlette.responses import Response, StreamingResponse
from upath import UPath

BLOCK = 1 << 20
MOST_FOR_A_PLAYER = 8 * BLOCK  # it asks for all the rest and reads little, while Ray's proxy would hold all of it


def video_response(path: UPath, asked: Headers, with_body: bool) -> Response:
    size, tag = path.stat().st_size, f'"{path.stem}"'  # a result never changes
    headers = {"Accept-Ranges": "bytes", "ETag": tag, "Content-Disposition": f'inline; filename="{path.name}"'}
    wanted = re.fullmatch(r"bytes=(?=-?\d)(\d{0,18})-(\d{0,18})", asked.get("range", ""))
    span, status = range(size), 200
    if wanted and asked.get("if-range", tag) == tag:
        first, last = wanted.groups()
        start = int(first) if first else max(size - int(last), 0)
        span, status = range(start, min(int(last) + 1, size) if first and last else size), 206
        if not span:
            return Response(status_code=416, headers={"Content-Range": f"bytes */{size}"})
        span = span[:MOST_FOR_A_PLAYER] if asked.get("sec-fetch-dest") == "video" else span
        headers["Content-Range"] = f"bytes {span.start}-{span[-1]}/{size}"
    headers["Content-Length"] = str(len(span))
    return StreamingResponse(_blocks(path, span) if with_body else [], status, headers, "video/mp4")


def _blocks(path: UPath, span: range) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(span.start)
        for start in span[::BLOCK]:
            yield file.read(min(BLOCK, span.stop - start))
