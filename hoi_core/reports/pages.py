"""Fills the HTML templates of this folder. Every value is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from upath import UPath

from hoi_core.store import staged


def write_html(path: UPath, template: str, **values: Any) -> None:
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    with staged(path) as partial:
        partial.write_text(templates.get_template(template).render(**values), "utf-8", errors="backslashreplace")
