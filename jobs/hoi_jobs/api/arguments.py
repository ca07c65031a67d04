"""What a job's arguments may be. The command line hands over its words, and they are checked and converted here."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any, ParamSpec, TypeVar, get_type_hints

from pydantic import ConfigDict, PlainValidator, TypeAdapter, ValidationError
from upath import UPath

from hoi_core.errors import InputError, explain
from hoi_core.machine import JOB_UPLOADS
from hoi_core.store import locate, require_folder
from hoi_jobs.resolve import Name

Given = ParamSpec("Given")
Returned = TypeVar("Returned")
FLAGS = {"overrides": "--set", "baseline_overrides": "--baseline-set", "corrections": "--correction"}


def _as_text(url: object) -> str:
    if not isinstance(url, str | os.PathLike | UPath):
        raise ValueError(f"needs a path, a URL or a name, not {type(url).__name__}")
    if isinstance(url, UPath) and locate(url).storage_options != locate(str(url)).storage_options:
        raise ValueError("its storage options would not reach the workers: set them in every node's variables")
    return str(url)


Url = Annotated[Name, PlainValidator(_as_text)]


def job(function: Callable[Given, Returned]) -> Callable[Given, Returned]:
    @wraps(function)
    def checked(*positional: Any, **named: Any) -> Returned:
        arguments = validated(function, inspect.signature(function).bind(*positional, **named).arguments)
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        return function(**arguments)  # type: ignore[call-arg]

    return checked


def validated(function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    kinds, values = get_type_hints(function, include_extras=True), {}
    for name, value in given.items():
        flag = FLAGS.get(name, "--" + name.replace("_", "-"))
        words = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(word, str) and not word.strip() for word in words):  # such as a shell's unset variable
            raise InputError(f"{flag} is empty: give it a value, or leave it out")
        try:
            values[name] = TypeAdapter(kinds[name], config=ConfigDict(allow_inf_nan=False)).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{flag}: {explain(error)}") from error
    return values


def output(url: Url) -> UPath:
    """A place that will still be there after the job."""
    if JOB_UPLOADS in f"{(path := locate(url))}/":
        raise InputError(f"{url} lies in Ray's copy of --working-dir, which is deleted: use a URL or a shared mount")
    return path


def output_folder(url: Url) -> UPath:
    return require_folder(output(url))
