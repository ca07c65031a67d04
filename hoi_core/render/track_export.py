"""`hoi track`: writes a track as numbered PNGs, which `--mask` takes back, with a preview to judge it by."""

import hashlib
from contextlib import suppress

import numpy as np
from PIL import Image, PngImagePlugin, UnidentifiedImageError
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.inputs.preparer import InputPreparer
from hoi_core.machine import best_device
from hoi_core.media.masks import Masks, images_in
from hoi_core.media.mp4 import write_mp4
from hoi_core.progress import progress
from hoi_core.recipe import Tracking
from hoi_core.reports.ownership import is_own_video, not_ours
from hoi_core.reports.pictures import track_frame
from hoi_core.store import atomic_write, exists, is_folder, locate, remove_file
from hoi_core.tables.rows import VideoRow
from hoi_core.tracking.track import Track

HANDS, PREVIEW, NOTICE = "hands", "preview.mp4", "A track by idit-hoi"
DIGEST = "idit-hoi"  # the PNG text chunk with a digest of the pixels, by which a retouched mask is known


def export_track(
    row: VideoRow, settings: Tracking, cache: UPath, out: UPath, with_hands: bool, overwrite: bool
) -> None:
    """Tracks the video, unless the cache has the track, and writes its masks to the folder `out`."""
    _check_output(row, out, with_hands, overwrite)
    inputs = InputPreparer(settings, cache, best_device())
    keys = inputs.keys_of_video(row, with_hands)
    inputs.repeat_warnings(keys)
    inputs.prepare_video(row, keys, out.with_name(f"{out.name}.candidates.png"))
    video, masks = inputs.cache.video(keys), Track.load(cache, keys.track).masks
    hands = Track.load(cache, keys.fingers).masks if keys.fingers else None

    _check_output(row, out, with_hands, overwrite)  # again, since tracking takes minutes
    _write_masks(masks, out)
    if hands is not None:
        _write_masks(hands, out / HANDS)
    shown = (
        track_frame(frame, masks[index], None if hands is None else hands[index], video.time_of(index))
        for index, frame in progress(enumerate(video.frames()), len(video), "writing the preview")
    )
    write_mp4(out / PREVIEW, shown, video.timeline, video.colour, crf=23, comment=NOTICE)


def _write_masks(masks: Masks, folder: UPath) -> None:
    """Writes a PNG a frame, and deletes those that a longer track left."""
    names = [f"{index:06d}.png" for index in range(len(masks))]
    for file in {*_masks_in(folder)} - {folder / name for name in names}:
        remove_file(file)
    for name, mask in progress(zip(names, masks, strict=True), len(names), "writing masks"):
        image, info = Image.fromarray(255 * mask.astype(np.uint8)), PngImagePlugin.PngInfo()
        info.add_text(DIGEST, _digest(image))
        with atomic_write(folder / name) as partial:
            image.save(partial, "PNG", pnginfo=info)


def _check_output(row: VideoRow, out: UPath, with_hands: bool, overwrite: bool) -> None:
    """Refuses to replace an input, or what we cannot show to be ours and untouched."""
    folders = [out, out / HANDS] if with_hands else [out]
    if {place.resolve() for place in (*folders, out / PREVIEW)} & {locate(url).resolve() for url in row.files}:
        raise InputError(f"output {out} would overwrite an input")
    if exists(out / PREVIEW) and not is_own_video(out / PREVIEW, NOTICE):
        raise not_ours(out / PREVIEW)
    for file in (file for folder in folders for file in _masks_in(folder)):
        if not (file.stem.isdigit() and file.suffix == ".png"):
            raise InputError(f"{file} would be taken for a mask: move it, or choose another --out")
        if not overwrite and not _is_untouched(file):
            raise InputError(
                f"{file} was retouched, or is not this command's own: choose another --out, or add --overwrite"
            )


def _masks_in(folder: UPath) -> list[UPath]:
    return images_in(folder) if is_folder(folder) else []


def _is_untouched(file: UPath) -> bool:
    with suppress(UnidentifiedImageError), file.open("rb") as reader:
        image = Image.open(reader)
        return image.info.get(DIGEST) == _digest(image)
    return False


def _digest(image: Image.Image) -> str:
    return hashlib.sha256(image.tobytes()).hexdigest()
