"""The application builder that a KubeRay RayService, or any Ray Serve config, names as `hoi_jobs.ray_service:build`."""

import inspect
import os
import shlex
from typing import Any

from hoi_core.errors import InputError
from hoi_jobs.api.arguments import validated
from hoi_jobs.api.serving import open_service, serve
from hoi_jobs.parser import build_parser
from hoi_pipelines.serve import unattended_application


def build(arguments: dict[str, str]) -> Any:
    """Builds the application from `command`: a `hoi serve` command line, with $NAME for the nodes' variables."""
    words = [os.path.expandvars(word) for word in shlex.split(arguments.get("command", ""))]
    if unset := [word for word in words if "$" in word]:
        raise InputError(f"{unset[0]} names a variable that this node does not have")
    if words[:2] != ["hoi", "serve"]:
        raise InputError("args.command must be a `hoi serve` command line")
    given = vars(build_parser().parse_args(words[1:]))
    if given.keys() & {"host", "port", "json"}:
        raise InputError("--host, --port and --json have no effect here: the Serve config's http_options decide")
    del given["command"]
    bound = inspect.signature(serve).bind(**validated(serve, given))
    bound.apply_defaults()
    options = {name: value for name, value in bound.arguments.items() if name not in ("port", "on_ready")}
    options["host"] = "0.0.0.0"  # whatever Serve listens on, so that a token is required
    return unattended_application(*open_service(**options))
