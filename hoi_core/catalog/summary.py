"""A plan in figures and words: all of a dry run, and the lines that a real one shares with it."""

from collections.abc import Iterator
from typing import NamedTuple

from hoi_core.catalog.estimate import CatalogEstimate
from hoi_core.catalog.plan import CatalogPlan, Entry, Request
from hoi_core.errors import MOST_REASONS_PRINTED
from hoi_core.tables.pairs import Pair

STATES = ("new", "changed", "stale", "current", "removed", "unusable")


class Tally(NamedTuple):
    counts: dict[str, int]  # of all pairs
    pairs: int  # that one run renders
    gpu_hours: float


def dry_run(request: Request) -> tuple[Tally, list[str]]:
    plan = CatalogPlan(request)
    estimate = CatalogEstimate(plan)
    chosen = estimate.within(plan.due()[: request.limit], request.max_gpu_hours)
    counts = plan.counts()
    tally = Tally({state: counts[state] for state in STATES}, len(chosen), estimate.hours(chosen))
    return tally, list(_described(request, plan, estimate, chosen))


def _described(request: Request, plan: CatalogPlan, estimate: CatalogEstimate, chosen: list[Entry]) -> Iterator[str]:
    yield counted(plan)
    yield from reasons([entry for entry in plan.entries.values() if entry.state == "unusable"])
    if not request.renderer.denoises:
        yield f"this run would draft {len(chosen):,} pairs, which takes 0 GPU hours besides tracking"
    else:
        hours = in_words(estimate.hours(chosen))
        yield f"this run would render {len(chosen):,} pairs in {hours}, {estimate.assumption}"
    if len(chosen) < len(everything := plan.due()):
        yield f"all {len(everything):,} that are due would take {in_words(estimate.hours(everything))}"
    if not request.refresh and (stale := [entry for entry in plan.entries.values() if entry.state == "stale"]):
        yield f"--refresh all would add {len(stale):,} pairs and {in_words(estimate.hours(stale))}"
    if estimate.untracked:
        yield f"{len(estimate.untracked):,} videos are not tracked yet, and count as all in the largest bucket"
    if estimate.uncut:
        yield f"{len(estimate.uncut):,} photos are not cut out yet, and count as square, or as their box"
    if plan.removed:
        yield f"--prune {'would delete' if request.prune else 'deletes'} the {len(plan.removed):,} removed results"


def counted(plan: CatalogPlan) -> str:
    counts = plan.counts()
    states = STATES if counts["unusable"] else STATES[:-1]
    return f"{len(plan.entries):,} pairs: " + ", ".join(f"{counts[state]:,} {state}" for state in states)


def reasons(failed: list[Entry]) -> Iterator[str]:
    """Yields a line for each distinct reason, since one bad photo fails many pairs."""
    by_reason: dict[str | None, list[Pair]] = {}
    for entry in failed:
        by_reason.setdefault(entry.reason, []).append(entry.pair)
    for reason, (pair, *others) in list(by_reason.items())[:MOST_REASONS_PRINTED]:
        more = f" and {len(others):,} more" if others else ""
        yield f"{pair.product.id} in {pair.video.id}{more}: {reason}"


def in_words(hours: float) -> str:
    return f"{hours:,.0f} GPU hours" if hours >= 100 else f"{hours:.3g} GPU hours"
