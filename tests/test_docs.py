"""The manual agrees with the code."""

import inspect
import re
import shlex
from typing import get_args

import pytest
from pydantic import BaseModel

from hoi_core.recipe import Recipe
from hoi_core.tables.sources import list_products, list_videos
from hoi_jobs import api
from hoi_jobs.parser import build_parser
from support import ROOT, example, recipe_in, recipe_of

PAGES = {page: page.read_text() for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
TEXT = "\n".join([*PAGES.values(), (ROOT / "cluster" / "slurm.sh").read_text()]).replace("\\\n", "")
# At the start of a line, or handed to ray, sbatch or docker; a pipe or a closing quote ends it.
COMMANDS = sorted(set(re.findall(r"(?:^|^\.venv/bin/|-- |slurm\.sh |:0\.1\.0 )hoi ([^|}\n]*)", TEXT, re.M)))
MENTIONS = sorted(set(re.findall(r"`hoi ([^`]*)`", TEXT)) - {"--help"})


def fields_of(section, prefix=""):
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        yield from fields_of(inner[0], f"{prefix}{name}.") if inner else [prefix + name]


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_parse_with_their_recipes(command):
    assert recipe_in(shlex.split(command, comments=True))


def options_by_command():
    (commands,) = build_parser()._subparsers._group_actions
    return {name: parser._actions for name, parser in commands.choices.items()}


def test_commands_that_a_sentence_names_exist_with_their_options():
    known = {
        name: {flag for one in options for flag in one.option_strings} for name, options in options_by_command().items()
    }
    assert len(MENTIONS) > 5
    for name, *words in map(str.split, MENTIONS):
        assert {word for word in words if word.startswith("--")} <= known[name]


def test_each_command_is_a_function_with_the_same_arguments_and_the_defaults_that_its_help_names():
    for name, options in options_by_command().items():
        parameters = inspect.signature(getattr(api, name)).parameters
        assert {option.dest for option in options} - {"help", "json"} == parameters.keys() - {"on_ready"}
        for option in options:
            if stated := re.search(r"default: ([\d.]+)", option.help or ""):
                assert parameters[option.dest].default == float(stated[1])


def test_the_example_files_are_read(folder):
    (folder / "clips.csv").write_text(example("data.md", "csv"))
    (folder / "recipe.yaml").write_text(example("recipes.md", "yaml"))
    assert list_videos(folder / "clips.csv")[0].box == (304, 122, 418, 386)
    (folder / "products.csv").write_text(example("catalog.md", "csv"))
    assert list_products(folder / "products.csv")[0].id == "00123"
    assert recipe_of(folder / "recipe.yaml").cluster.workers == 32


def test_every_recipe_field_is_explained():
    explained = set(re.findall(r"`([\w.]+)`", PAGES[ROOT / "docs" / "recipes.md"]))
    shared = r"^(keyframe|video|preparation\.\w+)\."  # sections of one kind are explained once
    missing = [name for name in fields_of(Recipe) if not {name, re.sub(shared, "", name)} & explained]
    assert missing == []


def test_links_lead_somewhere():
    links = [page.parent / link for page, text in PAGES.items() for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_links_to_sections_find_their_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", PAGES[page.resolve()], re.M)
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    links = [(page, *link) for page, text in PAGES.items() for link in re.findall(r"\]\(([\w./]*)#([^)]+)", text)]
    assert links
    assert [link for link in links if link[2] not in anchors(link[0].parent / (link[1] or link[0].name))] == []


def test_source_files_that_the_manual_names_exist():
    named = set(re.findall(r"`((?:\w+/)+\w+\.py)`", TEXT))
    assert len(named) > 20
    assert [name for name in named if not any((ROOT / folder / name).exists() for folder in ("", "hoi_core"))] == []
