"""A plan in words: all of a dry run, and the lines that a real one shares with it."""

from collections.abc import Iterator

from hoi_core.catalog.estimate import Estimate
from hoi_core.catalog.pairs import Pair
from hoi_core.catalog.plan import Entry, Plan, Request

MOST_REASONS_PRINTED = 20


def dry_run(request: Request) -> Iterator[str]:
    model, plan = request.model, Plan(request)
    estimate = Estimate(plan)
    chosen = estimate.within(plan.due()[: request.limit], request.max_gpu_hours)
    yield counted(plan)
    yield from reasons([entry for entry in plan.entries.values() if entry.state == "unusable"])
    if not model.denoises:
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


def counted(plan: Plan) -> str:
    counts = plan.counts()
    states = ("new", "changed", "stale", "current", "removed", *["unusable"] * bool(counts["unusable"]))
    return f"{len(plan.entries):,} pairs: " + ", ".join(f"{counts[state]:,} {state}" for state in states)


def reasons(failed: list[Entry]) -> Iterator[str]:
    """One bad photo fails many pairs, and gets one line."""
    by_reason: dict[str | None, list[Pair]] = {}
    for entry in failed:
        by_reason.setdefault(entry.reason, []).append(entry.pair)
    for reason, (pair, *others) in list(by_reason.items())[:MOST_REASONS_PRINTED]:
        yield f"{pair.product.id} in {pair.video.id}{f' and {len(others):,} more' * bool(others)}: {reason}"


def in_words(hours: float) -> str:
    return f"{hours:,.0f} GPU hours" if hours >= 100 else f"{hours:.3g} GPU hours"
