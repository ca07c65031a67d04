"""`--prune`: deletes the results of pairs that are no longer listed, unless that looks like a mistake."""

import logging

from hoi_core.catalog.plan import CatalogPlan
from hoi_core.lease import Lease

log = logging.getLogger(__name__)


def too_many(plan: CatalogPlan, confirmed: int | None) -> str | None:
    """The refusal if most results would go, as with the wrong table, or more than the user has confirmed."""
    if confirmed is not None and len(plan.removed) > confirmed:
        return _refusal(plan, f"only {confirmed:,} are confirmed")
    if confirmed is None and 2 * len(plan.removed) > plan.recorded:
        return _refusal(plan, f"that is more than half of the {plan.recorded:,} that there are")
    return None


def unreadable_input(plan: CatalogPlan, confirmed: int | None) -> str | None:
    """The refusal if an input cannot be read: others may be missing from the listing for the same cause."""
    if confirmed is None and plan.removed and plan.unread:
        return _refusal(plan, f"an input cannot be read ({plan.unread[0]})")
    return None


def prune(plan: CatalogPlan, held: Lease) -> None:
    """Deletes the removed pairs' results and unfinished work, and logs each."""
    held.check()
    for name, record in list(plan.removed.items()):
        held.raise_if_lost()
        if plan.folder.remove(name, record):
            log.info("--prune deleted %s", plan.folder.result(name))
        else:
            log.warning("--prune left %s, which is not the file that this catalog made", plan.folder.result(name))
        del plan.removed[name]
    plan.folder.remove_work_but(set(plan.entries))


def _refusal(plan: CatalogPlan, cause: str) -> str:
    count, example = len(plan.removed), plan.folder.result(min(plan.removed))
    return (
        f"--prune refuses to delete {count:,} results, such as {example}: {cause}. "
        f"If they should go, add --confirm-prune {count}"
    )
