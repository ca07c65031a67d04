"""The `hoi` commands as functions, for a scheduler or a notebook. docs/scripts.md explains them.

A job imports `hoi_pipelines` only once it needs it, since that reads RAY_ADDRESS and sets Ray's variables.
"""

from hoi_core.errors import InputError, RunFailed
from hoi_jobs.api.evaluation import evaluate
from hoi_jobs.api.first_steps import demo, doctor
from hoi_jobs.api.rendering import catalog, reenact, track
from hoi_jobs.api.results import (
    Catalogued,
    Diagnosis,
    Evaluated,
    JobFailed,
    Planned,
    Prepared,
    Result,
    Trained,
    Written,
)
from hoi_jobs.api.serving import serve
from hoi_jobs.api.training import export, plan, prepare, train
from hoi_jobs.console import show_progress

__all__ = [
    "Catalogued",
    "Diagnosis",
    "Evaluated",
    "InputError",
    "JobFailed",
    "Planned",
    "Prepared",
    "Result",
    "RunFailed",
    "Trained",
    "Written",
    "catalog",
    "demo",
    "doctor",
    "evaluate",
    "export",
    "plan",
    "prepare",
    "reenact",
    "serve",
    "show_progress",
    "track",
    "train",
]
