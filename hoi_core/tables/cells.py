"""A table's cells as text."""

import json
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from typing import Any


@dataclass(frozen=True)
class Unreadable:
    """A cell whose value cannot be trusted. That is an error only in a column that we use."""

    shown: str
    cause: str


def as_text(cell: Any) -> str:
    if isinstance(cell, Unreadable):
        return cell.shown
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if isinstance(cell, timedelta):
        return str(cell.total_seconds())
    if isinstance(cell, datetime) and cell.time() == time():
        return str(cell.date())
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell).strip()
