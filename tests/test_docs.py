"""The manual agrees with the code."""

import re
import shlex
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

from hoi_core.media.tables import ProductRow, read_table, read_video_table
from hoi_core.recipe import Recipe, build_recipe, read_recipe
from hoi_jobs.cli import build_parser
from hoi_jobs.naming import BUILT_IN

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text() for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
COMMANDS = sorted({line for text in PAGES.values() for line in re.findall(r"^(?:\.venv/bin/)?hoi (.*)", text, re.M)})


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", PAGES[ROOT / "docs" / page], re.S)[1]


def fields_of(section, prefix=""):
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        yield from fields_of(inner[0], f"{prefix}{name}.") if inner else [prefix + name]


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_parse_with_their_recipes(command):
    arguments = build_parser().parse_args(shlex.split(command, comments=True))
    assert build_recipe(read_recipe(arguments.recipe or "small", BUILT_IN), arguments.set)


def test_the_example_files_are_read(folder):
    (folder / "clips.csv").write_text(example("data.md", "csv"))
    (folder / "recipe.yaml").write_text(example("recipes.md", "yaml"))
    assert read_video_table(folder / "clips.csv")[0].box == (304, 122, 418, 386)
    (folder / "products.csv").write_text(example("catalog.md", "csv"))
    assert read_table(folder / "products.csv", ProductRow)[0].id == "00123"
    assert build_recipe(read_recipe(str(folder / "recipe.yaml"), BUILT_IN)).cluster.workers == 32


def test_every_recipe_field_is_explained():
    explained = set(re.findall(r"`([\w.]+)`", PAGES[ROOT / "docs" / "recipes.md"]))
    shared = r"^(keyframe|video|preparation\.\w+)\."  # sections of one kind are explained once
    missing = [name for name in fields_of(Recipe) if not {name, re.sub(shared, "", name)} & explained]
    assert missing == []


def test_links_lead_somewhere():
    links = [page.parent / link for page, text in PAGES.items() for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    assert links
    assert [link for link in links if not link.exists()] == []
