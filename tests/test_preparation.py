"""The stages of `hoi prepare`, in this process."""

import json
import os
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from botocore.exceptions import ClientError, EndpointConnectionError
from s3fs.errors import translate_boto_error
from safetensors.torch import load_file, save_file

from hoi_core.dataset.encoding import encoding_of
from hoi_core.dataset.shards import shard_path
from hoi_core.errors import InputError, TaskError
from hoi_core.listing import cached_digest
from hoi_core.media.masks import Masks
from hoi_core.media.mp4 import CleanClip, write_clean_clip
from hoi_core.media.video import Video
from hoi_core.preparation.filters import usable_runs
from hoi_core.preparation.items import Item, Part, Problem, Workspace
from hoi_core.preparation.ledger import Ledger
from hoi_core.preparation.selection import assign_splits, check_splits, select
from hoi_core.preparation.stages import CutStage
from hoi_core.preparation.tracks import TrackStage
from hoi_core.reports.dataset_page import write_dataset_page
from hoi_core.store import content_digest
from hoi_core.tables.rows import VideoRow
from hoi_core.tracking.finder import Finder
from hoi_core.tracking.reid import drop_id_switches
from hoi_core.tracking.target import Candidate, Finding
from scenes import joined, square_shot, write_masks, write_row
from support import QUICK, on_tiny_hub, recipe_of, run_stages
from videos import numbered, numbers_of, write_video


def workspace_in(folder, *overrides, name="small"):
    recipe = recipe_of(name, *QUICK, *overrides)
    return Workspace(recipe, encoding_of(recipe), folder / "dataset", folder / "cache")


def manifest_of(rows, folder, *overrides):
    workspace = workspace_in(folder, *overrides)
    return select(run_stages(rows, workspace), workspace)


def windows_of(folder, shard):
    firsts = pq.read_table(str(shard_path(folder / "dataset", shard.key)))["first_frame"].to_pylist()
    return [range(round(25 * shard.start) + first, round(25 * shard.start) + first + 5) for first in firsts]


def test_a_clean_clip_reads_at_random(folder):
    write_clean_clip(Video(write_video(folder / "in.ts", numbered(30))).frames(), 30, 25, folder / "clean.mp4")
    clip = CleanClip(folder / "clean.mp4")
    assert [numbers_of(clip.read(range(first, first + 2))) for first in (21, 3)] == [[21, 22], [3, 4]]
    interrupted = [(frame, clip[2]) for frame in clip.read(range(14, 19))]
    assert numbers_of(frame for frame, _ in interrupted) == [14, 15, 16, 17, 18]


def test_a_recording_is_cut_at_its_shots_and_long_shots_into_parts(folder):
    row = write_row(
        folder, "show", *joined(square_shot(0, 12), square_shot(1, 4), square_shot(2, 45), square_shot(3, 1))
    )
    (clip,) = manifest_of([row], folder, "clips.longest=0.7").clips
    assert [(shard.start, shard.end) for shard in clip.shards] == [(0, 0.48), (0.64, 1.24), (1.24, 1.84), (1.84, 2.44)]
    assert [(gap.start, gap.end, gap.kind) for gap in clip.left_out] == [
        (0.48, 0.64, "too short"),
        (2.44, 2.48, "too short"),
    ]
    assert all(window.stop <= round(25 * shard.end) for shard in clip.shards for window in windows_of(folder, shard))


def test_fast_footage_is_trained_at_half_its_rate(folder, monkeypatch):
    read, spans = CleanClip.read, []
    monkeypatch.setattr(CleanClip, "read", lambda self, frames: spans.append(frames) or read(self, frames))
    frames, masks = square_shot(0, 20)
    rows = [write_row(folder, name, frames[:count], masks[:count]) for name, count in (("long", 20), ("short", 8))]
    manifest = manifest_of(rows, folder, "clips.max_fps=20")  # they have 25
    assert {span.step for span in spans if len(span) == 5} == {2}
    assert [(rejection.id, rejection.kind) for rejection in manifest.rejected] == [("short", "too short")]
    write_clean_clip(Video(write_video(folder / "in.ts", numbered(30))).frames(), 30, 25, folder / "clean.mp4")
    clip = CleanClip(folder / "clean.mp4")
    assert numbers_of(read(clip, range(3, 12, 2))) == [3, 5, 7, 9, 11]
    clip._decord, clip._video = None, Video(folder / "clean.mp4")  # as where decord is not installed
    assert numbers_of(read(clip, range(3, 12, 2))) == [3, 5, 7, 9, 11]


def test_a_doubtful_pick_is_left_out_with_the_cells_that_confirm_it(folder, monkeypatch):
    rivals = [Candidate(frame=2, box=(x, 16, x + 16, 32), label="cup", score=0.5) for x in (12, 40)]
    monkeypatch.setattr(Finder, "search", lambda *_: [Finding(candidates=rivals)])
    sure = write_row(folder, "sure", *square_shot(0, 12))
    doubtful = VideoRow(id="doubtful", video=str(write_video(folder / "two.mp4", square_shot(1, 20)[0])), start=0.2)
    (rejection,) = manifest_of([sure, doubtful], folder).rejected
    assert (rejection.id, rejection.kind) == ("doubtful", "doubtful pick")
    assert "--box 12,16,28,32 --at 0.28" in rejection.reason and "--box 40,16,56,32" in rejection.reason
    assert len([*(folder / "dataset").glob("candidates/*.png")]) == 1


def test_no_window_has_a_frame_without_the_object(folder):
    frames, masks = square_shot(0, 24)
    masks[7:12] = masks[14] = False
    (clip,) = manifest_of([write_row(folder, "leaves", frames, masks)], folder).clips
    windows = windows_of(folder, clip.shards[0])
    assert {window.start > 12 for window in windows} == {False, True}
    assert all(masks[window].any(axis=(1, 2)).all() for window in windows)


def test_each_input_is_accepted_or_rejected_with_its_reason(folder):
    frames, masks = square_shot(0)
    good = write_row(folder, "good", frames, masks)
    (folder / "text.mp4").write_text("no video")
    rows = [
        good,
        good.model_copy(update={"id": "gone", "video": str(folder / "gone.mp4")}),
        good.model_copy(update={"id": "damaged", "video": str(folder / "text.mp4")}),
        good.model_copy(update={"id": "twice marked", "point": (3, 3)}),
        write_row(folder, "brief", frames[:4], masks[:4]),
        write_row(folder, "flickers", square_shot(1)[0], masks & (np.arange(10) % 4 > 0)[:, None, None]),
        write_row(folder, "tiny", *square_shot(2, side=1)),
        write_row(folder, "unmasked", square_shot(3)[0], masks[:9]),
    ]
    manifest = manifest_of(rows, folder)
    assert [clip.id for clip in manifest.clips] == ["good"]
    causes = {
        "brief": "too short: a shot of 4 frames",
        "damaged": "text.mp4 is damaged",
        "flickers": "lost track: the object is in view for at most 3 frames",
        "gone": f"unreadable: video {folder}/gone.mp4 does not exist",
        "tiny": "tiny object: the object covers 0.033%",
        "twice marked": "not point and mask",
        "unmasked": "has 9 frames",
    }
    assert [rejection.id for rejection in manifest.rejected] == list(causes)
    for rejection in manifest.rejected:
        assert causes[rejection.id] in f"{rejection.kind}: {rejection.reason}"


def test_no_window_crosses_a_jump_or_a_spill_of_a_tracked_mask():
    masks, recipe = square_shot(0, 20)[1], recipe_of("small", *QUICK)
    masks[7:] = np.roll(masks[7:], 24, axis=2)
    masks[17] = True
    assert usable_runs(masks, recipe, 25, is_given=False) == [range(7), range(7, 17)]
    assert usable_runs(masks, recipe, 25, is_given=True) == [range(20)]
    with pytest.raises(TaskError, match="jumps or spills"):
        usable_runs(masks[3:11], recipe, 25, is_given=False)


def test_a_mask_that_jumps_to_another_thing_is_dropped_there(folder):
    frames, masks = square_shot(0, 12, colour=(200, 40, 40))
    frames[:, :12, 50:], masks[4:8] = (30, 60, 200), False
    masks[4:8, :12, 50:] = True
    kept = drop_id_switches(Video(write_video(folder / "in.mp4", frames)), Masks.of(masks), cuts=(), anchors=[0])
    assert [mask.any() for mask in kept] == [True] * 4 + [False] * 4 + [True] * 4


def test_small_products_in_one_scene_are_no_duplicates(folder):
    shots = [square_shot(0, side=3, colour=colour) for colour in ((160, 60, 60), (110, 60, 110))]
    assert not manifest_of([write_row(folder, str(n), *shot) for n, shot in enumerate(shots)], folder).rejected


def refusal(code):
    return translate_boto_error(ClientError({"Error": {"Code": code, "Message": code}}, "GetObject"))


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (EndpointConnectionError(endpoint_url="the store"), "retryable"),
        (refusal("ExpiredToken"), "retryable"),
        (refusal("InvalidObjectState"), "unreadable"),
        (refusal("AccessDenied"), "unreadable"),
    ],
)
def test_a_store_that_fails_is_retryable_and_one_locked_file_is_not(folder, monkeypatch, error, kind):
    monkeypatch.setattr("hoi_core.store.open_file", Mock(side_effect=error))
    with pytest.raises((type(error), InputError)) as raised:
        CutStage(workspace_in(folder))(Item(row=VideoRow(id="a", video=str(folder / "a.mp4"))))
    assert TaskError.of(raised.value).kind == kind


def test_a_path_that_the_system_refuses_costs_only_itself(folder):
    (folder / "loop.mp4").symlink_to(folder / "loop.mp4")
    rows = [VideoRow(id=name[:4], video=str(folder / name)) for name in ("loop.mp4", "long" * 99)]
    assert not Ledger(workspace_in(folder), rows).known
    assert [rejection.kind for rejection in manifest_of(rows, folder).rejected] == ["unreadable"] * 2


def test_a_cache_that_a_node_cannot_see_is_not_blamed_on_the_clip(folder):
    row, workspace = VideoRow(id="a", video=write_row(folder, "a", *square_shot(0)).video), workspace_in(folder)
    (item,) = CutStage(workspace)(Item(row=row))
    with pytest.raises(FileNotFoundError, match="every node must see the same cache"):
        TrackStage(replace(workspace, cache=folder / "elsewhere"))(item)


def test_a_large_file_is_hashed_once_until_it_changes(folder, monkeypatch):
    monkeypatch.setattr("hoi_core.listing.LARGE_FILE_BYTES", 0)
    monkeypatch.setattr("hoi_core.listing.content_digest", hashed := Mock(wraps=content_digest))
    for content in ("one", "other"):
        (folder / "a.mp4").write_text(content)
        assert {cached_digest(folder / "a.mp4", "video", folder) for _ in range(3)} == {
            content_digest(folder / "a.mp4")
        }
    assert hashed.call_count == 2


def test_a_stated_split_reaches_all_that_share_a_group_or_a_video_even_from_a_rejected_row(folder):
    grouped = write_row(folder, "b", *square_shot(0), group="g", end=0.2)
    rows = [
        VideoRow(id="a", video=str(folder / "gone.mp4"), group="g", split="test"),
        grouped,
        grouped.model_copy(update={"id": "c", "group": None, "start": 0.2, "end": None}),
        write_row(folder, "d", *square_shot(1)),
    ]
    assert [clip.split for clip in manifest_of(rows, folder).clips] == ["test", "test", "train"]


def test_a_copy_is_a_duplicate_but_another_product_or_object_in_the_same_scene_is_not(folder):
    def enlarged(times, colour=(200, 40, 40)):
        return [pictures.repeat(times, 1).repeat(times, 2) for pictures in square_shot(0, colour=colour)]

    (frames, masks), original = enlarged(3), write_row(folder, "b original", *enlarged(4))
    rows = [
        write_row(folder, "a small copy", frames, masks),
        original,
        original.model_copy(update={"id": "c listed twice"}),
        write_row(folder, "d other product", *enlarged(3, colour=(200, 70, 40))),
        write_row(folder, "e other object", frames, np.roll(masks, 60, axis=2)),
    ]
    manifest = manifest_of(rows, folder)
    assert [(rejection.id[0], rejection.reason) for rejection in manifest.rejected] == [
        (name, "the same footage as b original") for name in "ac"
    ]
    assert manifest_of(rows[::-1], folder) == manifest
    assert not manifest_of(rows, folder, "clips.drop_duplicates=false").rejected


def work_done(rows, workspace):
    items = run_stages(rows, workspace)
    assert all(item.open_parts for item in items)
    return [item.row.id for item in items if item.was_tracked], [item.row.id for item in items if item.was_encoded]


def test_work_is_cached_by_content_and_tracks_apart_from_latents(folder, hub):
    shutil.copytree(hub[recipe_of("wan1.3b").video.base.model], str(folder / "wan"))
    settings = [*on_tiny_hub("wan1.3b", hub), f"video.base.model={folder / 'wan'}"]
    rows, workspace = (
        [write_row(folder, n, *square_shot(ord(n), 5)) for n in "ab"],
        workspace_in(folder, *settings, name="wan1.3b"),
    )
    assert work_done(rows, workspace) == (["a", "b"], ["a", "b"])
    moved = rows[0].model_copy(update={"video": shutil.copy(rows[0].video, str(folder / "moved.mp4"))})
    assert work_done([moved, rows[1]], workspace) == ([], [])
    write_row(folder, "b", *square_shot(7, 5))
    assert work_done(rows, workspace) == (["b"], ["b"])

    config = folder / "wan" / "vae" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_diffusers_version": "9"}))
    assert encoding_of(workspace.recipe) == workspace.encoding
    config.write_text(json.dumps(json.loads(config.read_text()) | {"latents_std": [2.0] * 16}))
    assert (rescaled := encoding_of(workspace.recipe)) != workspace.encoding
    weights = next((folder / "wan" / "vae").glob("*.safetensors"))
    save_file({name: 0.9 * tensor for name, tensor in load_file(weights).items()}, weights)
    assert encoding_of(workspace.recipe) != rescaled
    shutil.rmtree(folder / "cache" / "clips")
    assert work_done(rows, replace(workspace, encoding=encoding_of(workspace.recipe))) == ([], ["a", "b"])


def test_the_ledger_forgets_whatever_could_now_go_otherwise(folder):
    rows, workspace = [write_row(folder, n, *square_shot(ord(n))) for n in "abcdef"], workspace_in(folder)
    items = run_stages(rows, workspace)
    items[1].parts[0].problem = Problem(kind="failed", reason="its worker died")
    Ledger(workspace, rows).save(items)

    before, content = os.stat(rows[2].video), (folder / "c.mp4").read_bytes()  # noqa: PTH116
    (folder / "c.mp4").write_bytes(content[::-1])
    os.utime(rows[2].video, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` and rsync leave it
    write_masks(folder / "d.mask.mkv", square_shot(0, side=9)[1])
    shard_path(workspace.root, items[4].parts[0].shard).unlink()
    rows[5] = rows[5].model_copy(update={"end": 0.3})
    rows[0] = rows[0].model_copy(update={"id": "renamed", "split": "test"})
    known = Ledger(workspace, rows).known
    assert [(item.row, item.parts) for item in known.values()] == [(rows[0], items[0].parts)]
    for setting in ("clips.least_area=0.5", "tracking.size=256", "pairs.variants=3", "seed=1"):
        assert not Ledger(workspace_in(folder, setting), rows).known


def test_the_report_shows_users_text_as_text(folder):
    name = "<img src=x onerror=alert(1)> 手"
    good = write_row(folder, "good", *square_shot(0), extra={"SKU": "007"})
    manifest = manifest_of([good.model_copy(update={"id": name}), VideoRow(id="b", video="/<script>.mp4")], folder)
    page = write_dataset_page(folder / "dataset", manifest).read_text()
    assert "2 inputs: 1 accepted, 1 rejected" in page
    assert "&lt;img src=x onerror=alert(1)&gt; 手" in page
    assert "/&lt;script&gt;.mp4 does not exist" in page
    assert (page.count("<img"), page.count("data:image/jpeg"), page.count("<script")) == (1, 1, 0)
    assert manifest.clips[0].extra == {"SKU": "007"}


def test_a_group_or_a_source_video_is_never_split():
    grouped = [Item(row=VideoRow(id=str(n), video=f"{n}.mp4", group=str(n // 3)), source=str(n)) for n in range(90)]
    cut_up = [Item(row=VideoRow(id=str(n), video=f"{n}.mp4"), source=str(n // 3)) for n in range(90)]
    for items in (grouped, cut_up):
        for item in items:
            item.parts = [Part(first=0, stop=5)]
        splits = assign_splits(items, validation_share=0.3)
        assert set(splits) == {"train", "validation"}
        assert splits[0::3] == splits[1::3] == splits[2::3]
        assert assign_splits(items[:45], validation_share=0.3) == splits[:45]
    with pytest.raises(InputError, match="group g is in both the train and the test split"):
        check_splits([VideoRow(id=split, video="v", group="g", split=split) for split in ("train", "test")])
