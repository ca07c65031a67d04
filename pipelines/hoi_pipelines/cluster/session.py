"""Connects to the cluster in RAY_ADDRESS, or starts an embedded Ray that is closed to the outside.

Ray reads these settings when it is imported, so `hoi_pipelines/__init__.py` calls `configure` before anything else.
"""

import logging
import os
import re
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hoi_core.errors import InputError
from hoi_core.machine import ON_LOOPBACK

_CLOSED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, on every system: bind to 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    **ON_LOOPBACK,
    "RAY_TRAIN_ENABLE_STATE_ACTOR_RECONCILIATION": "0",  # needs the dashboard
    # Ray Train and Ray Data would ask the shell's dashboard, or the last `ray start`'s, or wait for one.
    "RAY_API_SERVER_ADDRESS": "off",  # malformed, so they give up at once
}
_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}
# Ray warns of things that are normal here: more actors than cores, and how Ray Data builds its own actors.
_QUIET_EMBEDDED = {"RAY_worker_maximum_startup_concurrency": "8", "RAY_BACKEND_LOG_LEVEL": "fatal"}
_configured_in_time = False


def cluster_address() -> str | None:
    return None if (address := os.environ.get("RAY_ADDRESS", "")) in ("", "local") else address


def is_embedded() -> bool:
    """Whether jobs start their own Ray. They do not where a program has connected to Ray by itself."""
    return _configured_in_time and not cluster_address()


def configure() -> None:
    global _configured_in_time
    for name, value in (_QUIET if cluster_address() else _QUIET | _QUIET_EMBEDDED).items():
        os.environ.setdefault(name, value)
    # Workers, and programs that imported Ray first, keep the settings that their Ray started with.
    if not cluster_address() and "ray" not in sys.modules:
        os.environ.update(_CLOSED, RAY_AUTH_TOKEN=secrets.token_hex(32))
        _configured_in_time = True


@contextmanager
def ray_session() -> Iterator[None]:
    """Connects to Ray for the block. A connection that is already open is used and left open."""
    import ray

    if ray.is_initialized():
        yield
        return
    on_term = signal.getsignal(signal.SIGTERM)
    if address := cluster_address():
        _connect(address)
    else:
        _start_embedded()
    if callable(on_term) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_term)  # Ray's own prints a stack trace, as for a crash
    try:
        yield
    finally:
        ray.shutdown()


def _logging() -> dict[str, Any]:
    return {"logging_level": logging.ERROR, "log_to_driver": os.environ.get("RAY_LOG_TO_DRIVER") == "1"}


def _connect(address: str) -> None:
    import ray
    from ray.exceptions import AuthenticationError

    if address.startswith(("http://", "https://")):
        raise InputError(f"RAY_ADDRESS={address} is a dashboard's: run the command through `ray job submit`")
    if _configured_in_time:
        raise InputError("this process is set up for the embedded Ray: set RAY_ADDRESS before its first job")
    try:
        if host_and_port := re.fullmatch(r"\[?([^/]+?)]?:(\d+)", address):  # Ray would retry for a quarter of an hour
            socket.create_connection((host_and_port[1], int(host_and_port[2])), timeout=30).close()
        ray.init(**_logging())
    except OSError as error:
        raise InputError(f"no Ray cluster answers at RAY_ADDRESS={address}: {error}") from error
    except AuthenticationError as error:
        raise InputError(f"the Ray cluster at {address} needs its token in RAY_AUTH_TOKEN") from error


def _start_embedded() -> None:
    import ray

    if not _configured_in_time:
        raise InputError("Ray was imported too early to be closed to the network: set RAY_ADDRESS, or call ray.init()")
    real_home = str(Path.home())
    # Unless it finds this file in HOME, Ray asks three cloud metadata addresses where it runs.
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, HOME=home), _stderr_only_on_failure():
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        ray.init(address="local", include_dashboard=False, runtime_env={"env_vars": {"HOME": real_home}}, **_logging())


@contextmanager
def _stderr_only_on_failure() -> Iterator[None]:
    """Holds back standard error, where Ray's C++ core announces its log level."""
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            stderr.write(held.read())
            raise
        finally:
            os.dup2(stderr.fileno(), 2)
