"""Golden values of the hashes that name what users have stored. If one changes, their work is redone."""

import pytest
import torch

from hoi_core.bundle import Bundle
from hoi_core.dataset.encoding import encoding_of
from hoi_core.inputs.cache import ProductKeys, VideoKeys
from hoi_core.layout.adjustment import Adjustment
from hoi_core.recipe import STAGES
from hoi_core.render.plan import RenderSpec
from hoi_core.render.renderer import Renderer
from hoi_core.store import fingerprint, seed_from
from hoi_core.tables.rows import VideoRow
from hoi_core.tracking.target import Target
from hoi_core.tracking.tracker import Tracker
from hoi_jobs.resolve import open_recipe
from support import recipe_of

FIRST_SMALL = ["keyframe.training.steps=1500", "video.training.steps=1600"]  # as the first release trained it
EVERY_SECTION_CHANGED = [
    "seed=3",
    "tracking={model: a, size: 256, detector: b, text_detector: c, looks: 2}",
    "hole={kind: paper, margin: 0.1, feather: 0.2, keep_faces: false}",
    "placement={turn: false, size: hole}",
    "views={crop: false, margin: 0.2, short_side: 480}",
    "fusion=false",
    "use_keyframe=false",
    "colour_anchor=false",
    "clips={longest: 9, least_area: 0.1, drop_duplicates: false}",
    "pairs={decoy_aspect: 2, validation_share: 0.5}",
    "rendering={crf: 20, chunk: 9, workers: 2}",
    "vace={base: {model: other}, steps: 4, prompt: x}",
    "keyframe={panel: 0.25, embedded_guidance: 2, sampling: {euler: true}}",
    "video.sampling.compute_every=2",
    "cluster.workers=2",
    "preparation.cut.count=1",
]
GOLDEN = {
    "small": {
        "recipe": "cd32bc3d1cb2711f1762c094",
        "encoding": "d059934fb344642964e40e5f",
        "bundle": "977dffef4b9e5c1918124a17",
        "dits": "3efcf6069b0f353f8cffecda",
        "draft": "aa998e66c852ca4313e0c9be",
        "vace": "61441b617bd57dcf9ec6aa20",
    },
    "changed": {
        "recipe": "e4ce959d1b728d4cadebdfc0",
        "encoding": "308ea44af2a45500a22a17fc",
        "bundle": "9cf3e335da81501f15ac6131",
        "dits": "04b420ce936b6ba7804fe30a",
        "draft": "e820c0a56393586e404bfa6f",
        "vace": "13a4605b0330adbdc41c9e90",
    },
}


def digests_of(recipe, folder):
    for stage in STAGES:
        (folder / stage).mkdir(exist_ok=True)
        (folder / stage / "weights").write_text(stage)
    bundle = Bundle(folder, recipe, {stage: {"prompt_dropout": 0} for stage in STAGES})
    return {
        "recipe": fingerprint(recipe.dump()),
        "encoding": fingerprint(encoding_of(recipe)),
        "bundle": bundle.digest,
        "dits": Renderer.of("", recipe, bundle).digest,
        "draft": Renderer.of("draft", recipe).digest,
        "vace": Renderer.of("vace", recipe).digest,
    }


@pytest.mark.parametrize(("name", "overrides"), [("small", []), ("changed", EVERY_SECTION_CHANGED)])
def test_encodings_and_model_digests(folder, name, overrides):
    assert digests_of(open_recipe("small", [*FIRST_SMALL, *overrides], stored={"seed": 0}), folder) == GOLDEN[name]


@pytest.mark.parametrize(
    ("prompt", "key"),
    [
        ({}, "9955dbd8cf4f0180efdb8b80"),
        ({"box": (1, 2, 30, 40), "at": 0.5}, "d33fed8e0b42e0f274ce63f5"),
        ({"point": (3, 4)}, "2f2dc4da7264486bf582a20a"),
        ({"text": "cup"}, "66bbbefc02dd560e5321f3a7"),
    ],
)
def test_track_keys(folder, prompt, key):
    tracker = Tracker(recipe_of("small").tracking, folder, torch.device("cpu"))
    assert tracker.key("0" * 64, 0, None, Target.of(VideoRow(id="", video="v.mp4", **prompt))) == key


def test_the_work_key_and_a_windows_seed():
    video = VideoKeys(url="u", start=0, end=None, content="c", identity="i", index="x", track="t")
    product = ProductKeys(content="p", identity="q", cutout="r")
    places = {"cache": "c", "work": "w"}
    spec = RenderSpec(
        video=video,
        product=product,
        adjustment=Adjustment(scale=1, rotate=0),
        seed=7,
        renderer="dits",
        model="m",
        **places,
    )
    assert spec.key == "059c9bcf7dc0cc970ad1b2ee"
    assert seed_from(7, "video", 4) == 206888648690212620
