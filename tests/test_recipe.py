import pytest

from hoi_core.errors import InputError
from hoi_core.models.families import family_of
from hoi_core.recipe import STAGES, Recipe, build_recipe, read_recipe
from hoi_jobs.resolve import BUILT_IN
from support import recipe_of


@pytest.mark.parametrize("name", sorted(BUILT_IN))
def test_built_in_recipes_fit_their_dits_and_survive_storage(name):
    recipe = recipe_of(name)
    assert all(family_of(recipe, stage).config()["in_channels"] for stage in STAGES)
    assert Recipe.from_stored(recipe.dump()) == recipe


def test_the_paper_recipe_turns_our_additions_off():
    paper = recipe_of("paper")
    assert (paper.hole.kind, paper.placement.size) == ("paper", "hole")
    assert not (paper.placement.turn or paper.views.crop or paper.colour_anchor)
    assert paper.keyframe.training.outside_weight == paper.video.training.outside_weight == 1


def test_a_file_extends_another_and_set_comes_last(folder):
    (folder / "team.yaml").write_text("extends: wan14b\nseed: 4\nvideo: {training: {learning_rate: 3e-5}}\n")
    (folder / "mine.yaml").write_bytes("extends: team.yaml\r\nvideo:\r\n  prompt: no\r\n".encode("utf-16"))
    recipe = build_recipe(read_recipe(str(folder / "mine.yaml"), BUILT_IN), ["seed=5"])
    assert (recipe.seed, recipe.video.prompt, recipe.video.training.learning_rate) == (5, "no", 3e-5)
    assert recipe.video.training.steps == recipe_of("wan14b").video.training.steps


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("video.training.stpes=3", "video.training.stpes: unknown field"),
        ("views.window=8", r"1\+4k"),
        ("views.buckets=[[40, 32]]", "multiple of 16"),
        ("video.training.learning_rate=.nan", "finite"),
        ("video.sampling.product_guidance=2", "product_dropout"),
        ("cluster={workers: 6, ulysses: 4}", "ulysses 4 does not divide 6 workers"),
        ("seed", "a.b=c"),
        ("seed=[", "not valid YAML"),
    ],
)
def test_a_bad_field_is_refused_with_its_cause(override, cause):
    with pytest.raises(InputError, match=cause):
        recipe_of("small", override)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("extends: r.yaml", "extends itself"), ("seed: 1\nseed: 2", "duplicate key"), ("- a", "must be a YAML mapping")],
)
def test_a_bad_file_is_refused_with_its_cause(folder, text, cause):
    (folder / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_recipe(str(folder / "r.yaml"), BUILT_IN)


def test_a_fill_checkpoint_is_refused_for_token_conditioning():
    with pytest.raises(InputError, match="needs in_channels 64 and out_channels 64, but the DiT has 384"):
        family_of(recipe_of("wan14b", "keyframe.conditioning=tokens"), "keyframe").config()


@pytest.mark.parametrize("name", ["flux", "hunyuan"])
def test_a_family_that_cannot_make_the_stage_is_refused(name):
    with pytest.raises(InputError, match=f"video.family must be wan, not '{name}'"):
        family_of(recipe_of("small", f"video.family={name}"), "video")
