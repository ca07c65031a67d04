"""`hoi track`, and the corrections that a track takes."""

import json

import numpy as np
import pytest
from PIL import Image

from factories import pixels_of, write_photo
from hoi_core.media.masks import read_masks
from hoi_core.media.video import Video
from hoi_core.studio.files import write_clip
from hoi_core.studio.swaps import StudioSwap
from hoi_core.tables.rows import VideoRow, read_table
from hoi_core.tables.values import Correction
from hoi_core.tracking.sam import bounding_rect
from hoi_jobs import api
from hoi_jobs.cli import main
from scenes import square_shot, write_masks, write_row


@pytest.fixture
def row(folder):
    return write_row(folder, "clip", *square_shot(0, 12))


def written(out, video):
    return np.array([*read_masks(out, Video(out.parent / video), "object")])


def test_the_masks_that_it_writes_give_the_same_swap(row, folder, capsys):
    assert main(["track", row.video, "--mask", row.mask, "--out", str(folder / "masks")]) == 0
    assert capsys.readouterr().out == f"{folder / 'masks'}\n"
    assert np.array_equal(written(folder / "masks", "clip.mp4"), square_shot(0, 12)[1])
    assert len(Video(folder / "masks" / "preview.mp4")) == 12
    swap = {"product": write_photo(folder / "tea.png"), "model": "draft", "fingers": row.fingers}
    for name, mask in (("given", row.mask), ("written", folder / "masks")):
        api.reenact(row.video, **swap, mask=mask, out=folder / f"{name}.mp4")
    assert (pixels_of(folder / "given.mp4") == pixels_of(folder / "written.mp4")).all()


def test_a_shorter_track_replaces_a_longer_one_whole(row, folder):
    api.track(row.video, mask=row.mask, out=folder / "masks")
    api.track(row.video, mask=row.mask, out=folder / "masks", end=Video(folder / "clip.mp4").time_of(6))
    assert sorted(file.name for file in (folder / "masks").glob("*.png")) == [f"00000{n}.png" for n in range(6)]


def test_a_retouched_mask_and_other_files_stay(row, folder):
    out = folder / "masks"
    api.track(row.video, mask=row.mask, out=out)
    with Image.open(out / "000003.png") as image:
        image.putpixel((1, 1), 255)
        image.save(out / "000003.png")
    retouched = (out / "000003.png").read_bytes()
    with pytest.raises(api.InputError, match=r"000003\.png was retouched"):
        api.track(row.video, mask=row.mask, out=out)
    with pytest.raises(api.InputError, match="would overwrite an input"):
        api.track(row.video, mask=out, out=out, overwrite=True)
    write_photo(out / "holiday.png")
    with pytest.raises(api.InputError, match=r"holiday\.png would be taken for a mask"):
        api.track(row.video, mask=row.mask, out=out, overwrite=True)
    assert (out / "000003.png").read_bytes() == retouched
    (out / "holiday.png").unlink()
    api.track(row.video, mask=row.mask, out=out, overwrite=True)
    assert (out / "000003.png").read_bytes() != retouched


def test_corrections_are_read_as_people_write_them(folder):
    wanted = (Correction(at=2.5, points=[(3, 4)], negatives=[(5, 6), (7, 8)]), Correction(at=65, box=(1, 2, 30, 40)))
    cell = "2,5s Point = 3, 4 not=5,6, not=(7,8);\n1:05 box=1,2,30,40;"
    (folder / "videos.csv").write_text(f'id,video,corrections\na,a.mp4,"{cell}"\nb,b.mp4,\n')
    assert [row.corrections for row in read_table(folder / "videos.csv", VideoRow)] == [wanted, ()]
    listed = ["2.5 point=3,4 not=5,6 not=7,8", {"at": 65, "box": [1, 2, 30, 40]}]
    (folder / "videos.jsonl").write_text(json.dumps({"id": "a", "video": "a.mp4", "corrections": listed}))
    assert read_table(folder / "videos.jsonl", VideoRow)[0].corrections == wanted


@pytest.mark.parametrize(
    ("corrections", "cause"),
    [
        (["point=3,4"], "needs a time"),
        (["0.1 3,4"], "needs a time"),
        (["0.1 point=3"], "needs 2 numbers"),
        (["0.1 not=300,4"], "correction at 0.1 s: point 300,4 is outside the 64x48 frame"),
        (["0.1 box=9,9,3,3"], "is empty"),
        (["9 point=3,4"], "time 9 s is outside"),
        (["0.1 point=3,4", "0.101 not=9,9"], "two corrections are for the frame"),
    ],
)
def test_a_wrong_correction_is_refused_before_any_model_loads(row, folder, corrections, cause):
    with pytest.raises(api.InputError, match=cause):
        api.track(row.video, mask=row.mask, corrections=corrections, out=folder / "masks")
    assert not (folder / "masks").exists()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["lost", "took in the hand"])
def test_a_correction_mends_its_stretch_and_leaves_the_rest(folder, fault):
    film = StudioSwap(0, 20).source
    write_clip(film, folder)
    truth, hand = np.array([one.product for one in film]), film[2].fingers
    given = truth.copy()
    given[:5] = False if fault == "lost" else truth[:5] | np.array([one.fingers for one in film[:5]])
    if fault == "lost":
        prompt = "box={},{},{},{}".format(*bounding_rect(truth[2]))
    else:
        rows, columns = np.nonzero(hand)
        prompt = " ".join(f"not={columns[at]},{rows[at]}" for at in (len(rows) // 3, 2 * len(rows) // 3))
    mask = write_masks(folder / "given.mkv", given)
    api.track(folder / "video.mp4", mask=mask, corrections=[f"{2 / 24} {prompt}"], out=folder / "masks")
    masks = written(folder / "masks", "video.mp4")
    assert ((masks & truth).sum(axis=(1, 2)) / (masks | truth).sum(axis=(1, 2))).min() > 0.85
    assert np.array_equal(masks[-1], given[-1])
