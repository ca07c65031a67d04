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
from unittest.mock import patch

from hoi_core.errors import InputError

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_CLOSED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, on every system: bind to 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "RAY_TRAIN_ENABLE_STATE_ACTOR_RECONCILIATION": "0",  # needs the dashboard
}
_QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_DISABLE_TELEMETRY": "1", "RAY_DATA_DISABLE_PROGRESS_BARS": "1"}
# Ray warns of things that are normal here: more actors than cores, and how Ray Data builds its own actors.
_QUIET_EMBEDDED = {"RAY_worker_maximum_startup_concurrency": "8", "RAY_BACKEND_LOG_LEVEL": "fatal"}
_configured_in_time = False


def is_embedded() -> bool:
    return os.environ.get("RAY_ADDRESS", "") in ("", "local")


def configure() -> None:
    global _configured_in_time
    for name, value in (_QUIET | _QUIET_EMBEDDED if is_embedded() else _QUIET).items():
        os.environ.setdefault(name, value)
    # Workers, and programs that imported Ray first, keep the settings that their Ray started with.
    if is_embedded() and "ray" not in sys.modules:
        os.environ.update(_CLOSED, RAY_AUTH_TOKEN=secrets.token_hex(32))
        _configured_in_time = True


@contextmanager
def ray_session() -> Iterator[None]:
    """Ray for the length of the block. A connection that is already open is used and left open."""
    import ray

    if ray.is_initialized():
        yield
        return
    on_term = signal.getsignal(signal.SIGTERM)
    if is_embedded():
        _start_embedded()
    else:
        _connect(os.environ["RAY_ADDRESS"])
    if callable(on_term) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_term)  # Ray's own prints a stack trace, as for a crash
    try:
        yield
    finally:
        ray.shutdown()


def _connect(address: str) -> None:
    import ray

    try:
        if host_and_port := re.fullmatch(r"\[?([^/]+?)]?:(\d+)", address):  # Ray would retry for a quarter of an hour
            socket.create_connection((host_and_port[1], int(host_and_port[2])), timeout=30).close()
        ray.init(logging_level=logging.ERROR, log_to_driver=False)
    except OSError as error:
        raise InputError(f"no Ray cluster answers at RAY_ADDRESS={address}: {error}") from error


def _start_embedded() -> None:
    import ray

    if not _configured_in_time:
        raise RuntimeError("import hoi_pipelines before ray, or the embedded Ray would be open to the network")
    real_home = str(Path.home())
    # Unless it finds this file in HOME, Ray asks three cloud metadata addresses where it runs.
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, HOME=home), _stderr_only_on_failure():
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            runtime_env={"env_vars": {"HOME": real_home}},
        )


@contextmanager
def _stderr_only_on_failure() -> Iterator[None]:
    """Ray's C++ core announces its log level there."""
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
