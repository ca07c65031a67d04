"""Authentication: with a token, whoever has it may ask; without, only this machine, and no other site's page."""

import hmac
import re
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hoi_core.service.settings import digest_of, is_loopback

COOKIE = "hoi_token"  # a page's pictures and videos cannot send a header
OPEN = ("/", "/page.js", "/health")
LARGEST_JSON = 1 << 16  # bytes
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class AuthMiddleware:
    def __init__(self, app: ASGIApp, token_digest: str | None) -> None:
        self._app, self._token_digest = app, token_digest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        app = self._app
        if scope["type"] == "http" and (refusal := self._refusal(HTTPConnection(scope))):
            status, reason = refusal
            app = JSONResponse({"detail": reason}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
        await app(scope, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection) -> tuple[int, str] | None:
        headers, path = request.headers, request.scope["path"]
        if request.scope["method"] not in ("GET", "HEAD"):
            if _is_from_another_site(request):
                return 403, "pages of other sites may not use this service"
            if path != "/files" and "transfer-encoding" in headers:
                return 411, "this request needs a Content-Length"
            if path != "/files" and int(headers.get("content-length", 0)) > LARGEST_JSON:
                return 413, f"the request is larger than {LARGEST_JSON} bytes; files go to POST /files"
        if self._token_digest:
            is_known = hmac.compare_digest(digest_of(token_of(request)), self._token_digest)
            return (
                None if is_known or path in OPEN else (401, "this service needs its token: Authorization: Bearer ...")
            )
        # A name that an attacker points at 127.0.0.1 would otherwise make their page one of ours.
        name = re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")
        if is_loopback(name) and request.client and is_loopback(request.client.host):
            return None
        return 403, "without a token this service answers only on loopback"


def token_of(request: HTTPConnection) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else request.cookies.get(COOKIE, "")


def _is_from_another_site(request: HTTPConnection) -> bool:
    if site := request.headers.get("sec-fetch-site"):
        return site != "same-origin"
    origin = request.headers.get("origin")
    return origin is not None and urlsplit(origin).netloc != request.headers.get("host")
