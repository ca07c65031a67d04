"""What the operator decides, and where the service keeps things."""

import hashlib
import ipaddress
from dataclasses import dataclass

from upath import UPath


@dataclass(frozen=True)
class Settings:
    store: UPath
    cache: UPath
    allowed: tuple[str, ...]  # folders whose files a job may name
    max_upload_bytes: int
    max_jobs: int  # unfinished at once
    keep_hours: float
    token_digest: str | None = None  # so that Ray's stored configuration holds no secret

    @property
    def marker(self) -> UPath:
        return self.store / "service.json"

    def upload(self, file_id: str) -> UPath:
        return self.store / "files" / file_id

    def work(self, job_id: str) -> UPath:
        return self.store / "work" / job_id

    def result(self, job_id: str) -> UPath:
        return self.store / "results" / f"{job_id}.mp4"

    def picture(self, job_id: str) -> UPath:
        """A key frame, a result's preview, or the candidates of a job that failed in doubt."""
        return self.store / "results" / f"{job_id}.picture"


def digest_of(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
