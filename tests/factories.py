"""Videos, photos and a bundle for the tests of long videos, catalogs and the service."""

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from safetensors.torch import save_file

from hoi_core.bundle import MARKER, VERSION
from hoi_core.media.video import Video
from hoi_core.models.families import family_of
from hoi_core.models.family import PROMPTS
from hoi_core.recipe import STAGES
from hoi_core.store import write_json
from scenes import joined, square_shot, write_masks
from support import QUICK, recipe_of
from videos import write_video

RECIPE = recipe_of("small", *QUICK, "rendering.chunk=7")
GREEN, BLUE = (0, 200, 0), (20, 40, 220)


def write_random_bundle(folder, seed, recipe=RECIPE):
    """Untrained, it still adds to its condition something that depends on all that it is told."""
    torch.manual_seed(seed)
    for stage in STAGES:
        family = family_of(recipe, stage)
        transformer = family.transformer_class()(**(config := family.config()))
        transformer.proj_out.weight.data *= 0.2
        transformer.save_pretrained(str(folder / stage / "transformer"))
        save_file(family.blank_prompts(config), str(folder / stage / PROMPTS))
    stages = {stage: {"step": 0, "prompt_dropout": 0} for stage in STAGES}
    write_json(folder / MARKER, {"version": VERSION, "stages": stages, "recipe": recipe.dump()})
    return folder


def write_photo(path, colour=GREEN, size=(20, 40)):
    path.parent.mkdir(parents=True, exist_ok=True)
    photo = Image.new("RGBA", (size[0] + 20, size[1] + 20))
    photo.paste(colour, (10, 10, 10 + size[0], 10 + size[1]))
    photo.save(str(path))
    return path


def write_source(folder, name, *lengths, seed=0, absent=(), **options):
    """A shot of each length. Returns the cells `video`, `mask` and `fingers`."""
    folder.mkdir(parents=True, exist_ok=True)
    frames, masks = joined(*(square_shot(seed + number, count) for number, count in enumerate(lengths)))
    masks[list(absent)] = False
    return {
        "video": write_video(folder / f"{name}.mp4", frames, **options),
        "mask": write_masks(folder / f"{name}.mask.mkv", masks),
        "fingers": write_masks(folder / f"{name}.fingers.mkv", masks & False),
    }


def as_arguments(source):
    return [source["video"], "--mask", source["mask"], "--fingers", source["fingers"]]


def pixels_of(path):
    return np.stack(list(Video(path).frames())).astype(int)


def mark_as_an_hour_each(windows):
    """Makes each stored window say that it took an hour, so that a result's time tells how many were kept."""
    for path in windows:
        pq.write_table(pq.read_table(path).replace_schema_metadata({"seconds": "3600"}), path)
        for chunk in list(path.parent.glob("chunk-*.json")):
            chunk.unlink()
