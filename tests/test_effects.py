"""What each recipe field affects, and what a field that a later release adds means for what is stored."""

from typing import Annotated

import pytest

from hoi_core.dataset.encoding import encoding_of
from hoi_core.effects import VERSION_1_FIELDS, Affects, Legacy, marker_of, section_of
from hoi_core.recipe import Hole, Recipe, Vace, differences
from hoi_core.store import fingerprint
from hoi_jobs.resolve import open_dataset_recipe, open_recipe
from support import recipe_of
from test_stored_keys import FIRST_SMALL, GOLDEN, digests_of

STORED = open_recipe("small", FIRST_SMALL, stored={"seed": 0}).dump()  # as the first release stored it


class LaterHole(Hole):
    margin: Annotated[float, Legacy(0.03)] = 0.01  # a new default
    soft: bool = False  # a new field that is off
    tight: Annotated[bool, Legacy(False)] = True  # a new field that is on


class LaterRecipe(Recipe):
    hole: Annotated[LaterHole, marker_of(Recipe.model_fields["hole"], Affects)] = LaterHole()
    untagged: int = 0


def later(fields, stored):
    return LaterRecipe.model_validate(LaterRecipe.with_legacy(fields, stored))


def walk(section, tag=None, prefix=""):
    for name, field in section.model_fields.items():
        own = marker_of(field, Affects) or tag
        if inner := section_of(field):
            yield from walk(inner, own, f"{prefix}{name}.")
        else:
            yield prefix + name, own, section, field


def test_every_field_says_what_it_affects():
    assert [name for name, tag, *_ in walk(Recipe) if tag is None] == []


def test_no_default_of_version_one_has_changed_without_keeping_its_legacy_value():
    legacy = {
        name: marker.value if (marker := marker_of(field, Legacy)) else field.default
        for name, _, section, field in walk(Recipe)
        if any(name.split(".")[-1] in VERSION_1_FIELDS.get(cls.__name__, "").split() for cls in section.__mro__)
        and name.split(".")[0] in VERSION_1_FIELDS["Recipe"].split()
        and not field.is_required()
    }
    assert fingerprint(legacy, Vace().base.model) == "4e3aaec4cbca312d0ff9f488"


def test_new_fields_and_defaults_change_no_hash_of_what_was_stored_before(folder):
    recipe = LaterRecipe.from_stored(STORED)
    assert (recipe.hole.margin, recipe.hole.soft, recipe.hole.tight) == (0.03, False, False)
    assert digests_of(recipe, folder) == GOLDEN["small"]


def test_a_named_recipe_takes_new_defaults_only_where_nothing_was_stored(folder):
    named = STORED | {"hole": {"fill": "smooth"}}
    assert digests_of(later(named, STORED), folder) == GOLDEN["small"]

    fresh = later(named | {"hole": named["hole"] | {"margin": 0.01, "tight": True}}, STORED)
    assert LaterRecipe.model_validate(named).hole.tight
    assert differences(encoding_of(later(named, STORED)), encoding_of(fresh)) == [
        "hole.margin is 0.01, not 0.03",
        "hole.tight is True, not None",
    ]
    assert digests_of(fresh, folder)["draft"] != GOLDEN["small"]["draft"]
    assert LaterRecipe.from_stored(fresh.dump()) == later(named, fresh.dump()) == fresh
    assert later(named | {"hole": {"tight": True}}, STORED).hole.tight


@pytest.mark.parametrize("change", [{"hole": STORED["hole"] | {"soft": True}}, {"untagged": 1}])
def test_a_new_field_that_is_set_counts_even_if_it_was_left_untagged(folder, change):
    digests = digests_of(LaterRecipe.from_stored(STORED | change), folder)
    assert [name for name, digest in digests.items() if digest == GOLDEN["small"][name]] == []


@pytest.mark.parametrize(
    ("setting", "effects"),
    [
        ("video.training.learning_rate=1", {"WEIGHTS"}),
        ("video.training.micro_batch=1", set()),
        ("video.sampling.steps=9", {"DIT_PIXELS"}),
        ("video.prompt=other", {"WEIGHTS", "ARCHITECTURE"}),
        ("fusion=false", {"VIDEO_LATENTS", "LAYOUT", "DIT_PIXELS"}),
        ("clips.longest=5", {"CLIPS"}),
        ("pairs.validation_share=0.5", set()),
        ("rendering.chunk=5", set()),
    ],
)
def test_a_field_changes_what_it_affects_and_nothing_else(setting, effects):
    before, after = recipe_of("small"), recipe_of("small", setting)
    assert {effect.name for effect in Affects if before.dump(effect) != after.dump(effect)} - {"NOTHING"} == effects


def test_a_dataset_that_is_encoded_anew_takes_nothing_from_its_earlier_recipe(caplog):
    for earlier in ("small", "paper"):
        assert open_dataset_recipe("wan14b-klein", (), recipe_of(earlier).dump()) == recipe_of("wan14b-klein")
    assert not caplog.text
    stored = recipe_of("wan14b", "views.own_scale=false").dump()
    assert not open_dataset_recipe("wan14b-klein", (), stored).views.own_scale  # Wan's latents stay
    assert "views.own_scale is False, not True" in caplog.text
