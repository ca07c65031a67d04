"""What the jobs return. Every field is plain data, and is what `--json` prints."""

from dataclasses import dataclass, field
from typing import Any

from hoi_core.errors import RunFailed


@dataclass(frozen=True)
class Result:
    def lines(self) -> list[str]:
        """What the command prints. A path comes last, for a script to pick up."""
        raise NotImplementedError

    @property
    def some_items_failed(self) -> bool:
        return False


class JobFailed(RunFailed):
    """The job ran to its end, and what it found is a failure."""

    def __init__(self, reason: str, result: Result) -> None:
        super().__init__(reason, result)  # both, so that a scheduler can copy it between processes
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class Written(Result):
    path: str

    def lines(self) -> list[str]:
        return [self.path]


@dataclass(frozen=True)
class Prepared(Result):
    dataset: str
    version: str
    clips: int
    pairs: int
    rejected: int
    failed: int  # clips that met an unexpected error, in whole or in part

    def lines(self) -> list[str]:
        return [self.dataset]

    @property
    def some_items_failed(self) -> bool:
        return bool(self.rejected or self.failed)


@dataclass(frozen=True)
class Trained(Result):
    path: str  # the bundle, or the folder of a single stage
    registered: str | None = None  # models:/name@alias
    version: str | None = None  # models:/name/number, which stays the same model when the alias moves on

    def lines(self) -> list[str]:
        return [self.path, *filter(None, [self.registered])]


@dataclass(frozen=True)
class Planned(Result):
    pairs: int
    dataset_bytes: int
    stages: dict[str, dict[str, float]]
    text: str

    def lines(self) -> list[str]:
        return [self.text]


@dataclass(frozen=True)
class Catalogued(Result):
    counts: dict[str, int]  # of all pairs: by status, or in a dry run by what a run would find
    pairs: int  # that this run rendered, or would
    gpu_hours: float
    results: str | None = None  # results.parquet
    text: str = ""  # of a dry run

    def lines(self) -> list[str]:
        return [self.results or self.text]

    @property
    def some_items_failed(self) -> bool:
        return bool(self.counts.get("failed"))


@dataclass(frozen=True)
class Evaluated(Result):
    page: str
    summary: list[dict[str, Any]]  # the rows of summary.parquet
    objections: list[str]  # why the model does not pass against its baseline
    not_scored: int
    text: str
    left_out: dict[str, str] = field(default_factory=dict)  # the clips that were trained on, with the reason

    def lines(self) -> list[str]:
        return [self.text, self.page]

    @property
    def some_items_failed(self) -> bool:
        return bool(self.not_scored)


@dataclass(frozen=True)
class Diagnosis(Result):
    checks: list[dict[str, str]]  # topic, verdict, finding and remedy

    def lines(self) -> list[str]:
        lines = []
        for check in self.checks:
            lines.append("{verdict:5}{topic:9}{finding}".format(**check))
            if check["remedy"]:
                lines.append(f"{'':14}remedy: {check['remedy']}")
        return lines
