"""Fills HTML templates. Every value is escaped."""

from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from upath import UPath

from hoi_core.store import atomic_write


def fill_template(template: str, package: str = __package__, **values: Any) -> str:
    loader = ChoiceLoader([PackageLoader(package, "."), PackageLoader(__package__, ".")])  # the latter has `page.html`
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return templates.get_template(template).render(**values)


def encodable(cell: Any) -> Any:
    """Escapes what a table cannot hold: a file's name need not be UTF-8."""
    return cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell


def write_html(path: UPath, template: str, **values: Any) -> None:
    with atomic_write(path) as partial:
        partial.write_text(fill_template(template, **values), "utf-8", errors="backslashreplace")
