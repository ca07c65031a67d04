"""`hoi evaluate` with a real MLflow, with studio swaps whose right answer is known."""

from unittest.mock import Mock

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import ImageOps

from factories import pixels_of
from hoi_core.media.video import Video
from hoi_core.store import locate
from hoi_core.studio.files import write_clip
from hoi_core.studio.swaps import StudioSwap
from hoi_jobs.cli import main
from hoi_pipelines.mlflow_runs import connect
from support import executor
from videos import write_video

IDS, FRAMES = ("00123", "<b>two", "three", "four"), 10
ONLY_DINOV2 = ["--set", "judges={dino: null, inception: null, amt: null}", "--set", "rendering.workers=1"]
NO_JUDGES = [*ONLY_DINOV2, "--set", "judges.dinov2=null"]


pytestmark = pytest.mark.usefixtures("in_this_process")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """`true` has the right answers, and `wrong` another product, smaller and under another suffix."""
    root = locate(tmp_path_factory.mktemp("evaluate"))
    clips, products, pairs = ["id,video,mask,fingers"], ["id,image"], ["video,product,truth,truth_mask,truth_hand"]
    for number, name in enumerate(IDS):
        swap = StudioSwap(number, FRAMES, 256, 192)
        write_clip(swap.source, root / str(number), "fingers")
        write_clip(swap.truth, root / str(number) / "truth", "hand")
        ImageOps.expand(swap.product.image, 2).save(str(root / str(number) / "photo.png"))  # so that it needs no SAM
        for method in ("true", "wrong"):
            (root / method / name).mkdir(parents=True)
        (root / str(number) / "truth" / "video.mp4").copy(root / "true" / name / f"p{number}.mp4")
        wrong = [
            cv2.resize(shot.frame, (208, 160), interpolation=cv2.INTER_AREA) for shot in swap.scene.film(swap.other)
        ]
        write_video(root / "wrong" / name / f"p{number}.MKV", np.stack(wrong))
        clips.append(f"{name},{number}/video.mp4,{number}/mask.mp4,{number}/fingers.mp4")
        products.append(f"p{number},{number}/photo.png")
        pairs.append(
            f"{name},p{number}," + ",".join(f"{number}/truth/{file}.mp4" for file in ("video", "mask", "hand"))
        )
    for name, lines in (("clips", clips), ("products", products), ("pairs", pairs)):
        (root / f"{name}.csv").write_text("\n".join(lines))
    return root


def evaluate(root, out, *flags, status=0):
    assert (
        main(list(map(str, ["evaluate", root / "clips.csv", "--out", out, "--cache", root / "cache", *flags])))
        == status
    )
    if status != 2:
        return {(r["task"], r["metric"], r["role"]): r for r in pq.read_table(out / "summary.parquet").to_pylist()}
    return None


def paired(root):
    return ["--products", root / "products.csv", "--pairs", root / "pairs.csv"]


def run_of(out):
    client, experiment = connect()
    return client.search_runs([experiment], f"tags.evaluation = '{out}'")[0]


@pytest.fixture(scope="module")
def gated(root):
    flags = ["--results", root / "wrong", "--baseline", root / "true", *paired(root), *ONLY_DINOV2]
    return evaluate(root, root / "gated", *flags, status=1)


@pytest.mark.slow
def test_a_wrong_product_fails_the_gate(root, gated):
    worse = {metric for (_, metric, _), row in gated.items() if row["clearly_worse"]}
    assert {"hole_psnr", "hole_ssim", "product_score"} <= worse
    change, model, baseline = (gated["cross", "fidelity", role] for role in ("difference", "model", "baseline"))
    assert change["mean"] == pytest.approx(model["mean"] - baseline["mean"])
    assert change["low"] < change["mean"] < 0 and change["clips"] == 4
    assert gated["cross", "fidelity_rank", "baseline"]["mean"] == 1 < gated["cross", "fidelity_rank", "model"]["mean"]
    assert gated["cross", "frechet_dinov2", "baseline"]["mean"] < 1 < gated["cross", "frechet_dinov2", "model"]["mean"]
    product, hand, background = (
        gated["cross", f"{part}_psnr", "model"]["mean"] for part in ("product", "hand", "background")
    )
    assert product < min(hand, background)

    run = run_of(root / "gated")
    assert (run.data.tags["gate"], run.data.metrics["cross/difference/fidelity.low"]) == ("failed", change["low"])


@pytest.mark.slow
def test_a_metric_without_weights_is_missing_and_its_stand_in_has_another_name(root, gated):
    for metric, stand_in in {
        "fid": "frechet_dinov2",
        "subject_consistency": "consistency_dinov2",
        "motion_smoothness": "smoothness_dis",
    }.items():
        assert gated["cross", metric, "model"]["mean"] is None
        assert "is off" in gated["cross", metric, "model"]["missing"]
        assert gated["cross", stand_in, "model"]["mean"] > 0
        assert f"cross/{metric}" not in run_of(root / "gated").data.metrics


def test_the_page_has_the_verdict_and_each_swap_side_by_side(root, gated, page):
    page.goto((root / "gated" / "index.html").as_uri())
    assert page.inner_text("#verdict").startswith("Failed")
    assert page.get_by_text("<b>two", exact=True).count() == 1
    sources = [video.get_attribute("src") for video in page.locator("video").all()]
    assert [len(Video(root / "gated" / source)) for source in sources] == [FRAMES] * 4


@pytest.mark.slow
def test_the_better_model_passes_and_no_video_is_scored_twice(root, gated, folder):
    (root / "gated").copy(folder / "out")
    before = {card: card.stat().st_mtime_ns for card in (folder / "out").glob("_evaluation/cards/*")}
    evaluate(
        root, folder / "out", "--results", root / "true", "--baseline", root / "wrong", *paired(root), *ONLY_DINOV2
    )
    assert {card: card.stat().st_mtime_ns for card in (folder / "out").glob("_evaluation/cards/*")} == before != {}


def test_a_bad_result_costs_only_its_row_but_cannot_pass_a_gate(root, folder, capsys):
    (root / "true").copy(folder / "results")
    (folder / "results" / "three" / "p2.mp4").unlink()
    write_video(folder / "results" / "four" / "p3.mp4", np.zeros((3, 192, 256, 3), np.uint8))
    flags = ["--results", folder / "results", *paired(root), *NO_JUDGES]
    assert evaluate(root, folder / "out", *flags, status=3)["cross", "hole_psnr", "model"]["clips"] == 2
    reasons = [row["reason"] for row in pq.read_table(folder / "out" / "scores.parquet").to_pylist()]
    assert reasons[:2] == [None, None] and "has no video" in reasons[2] and "has 3 frames" in reasons[3]
    evaluate(root, folder / "out", *flags, "--baseline", root / "true", status=1)
    assert "lacks 2 of the baseline's videos" in capsys.readouterr().err


def test_ray_gives_the_same_scores(on_ray, root, folder):
    flags = ["--results", root / "wrong", *paired(root), *NO_JUDGES]
    with_ray = evaluate(root, folder / "ray", *flags)
    with executor("local"):
        without = evaluate(root, folder / "local", *flags)
    means = [{key: row["mean"] for key, row in summary.items()} for summary in (with_ray, without)]
    assert means[0] == pytest.approx(means[1]) and means[0]["cross", "hole_psnr", "model"] > 0


def test_a_store_that_keeps_failing_ends_the_evaluation_without_a_verdict(root, folder, monkeypatch, capsys):
    monkeypatch.setattr("hoi_pipelines.executor.LONGEST_BACKOFF", 0)
    monkeypatch.setattr("hoi_core.evaluation.stages.score_video", Mock(side_effect=OSError("the store is down")))
    flags = ["--results", root / "true", "--baseline", root / "wrong", *paired(root), *NO_JUDGES]
    assert main(list(map(str, ["evaluate", root / "clips.csv", "--out", folder, *flags]))) == 1
    assert "4 items met a failing store or machine" in capsys.readouterr().err
    assert not (folder / "summary.parquet").exists()


def test_renderers_are_scored_on_both_tasks_and_render_only_the_frames_that_count(root, bundle, folder):
    flags = ["--model", "draft", "--baseline", bundle, "--products", root / "0" / "photo.png", "--frames", 6]
    summary = evaluate(root, folder, *flags, "--baseline-set", "hole={kind: union, fill: grey}", *NO_JUDGES)
    assert summary["self", "hole_psnr", "difference"]["low"] > 0
    assert ("cross", "psnr", "model") not in summary and summary["cross", "product_score", "model"]["mean"] > 0.5
    rows = pq.read_table(folder / "scores.parquet").to_pylist()
    assert len(rows) == 16 and rows[0]["video_id"] == "00123"
    result, source = pixels_of(locate(rows[0]["result"])), pixels_of(root / "0" / "video.mp4")
    assert len(result) == 6
    assert rows[0]["psnr"] == pytest.approx(10 * np.log10(255**2 / np.square(result - source[:6]).mean()), abs=1e-3)


def test_a_baseline_is_never_rendered_over(root, folder, capsys):
    (root / "true").copy(folder / "model")
    evaluate(root, folder, "--model", "draft", "--baseline", folder / "model", *paired(root), status=2)
    assert "would replace those in" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--results", "0"], "has no video for any clip"),
        (["--results", "nowhere"], "is not a folder of videos"),
        (["--model", "draft", "--task", "cross"], "needs --products"),
        (["--model", "draft", "--baseline", "true", "--baseline-set", "seed=1"], "needs a --baseline that is a model"),
    ],
)
def test_wrong_usage_is_refused_before_anything_is_written(root, folder, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(root)
    evaluate(root, folder / "out", *flags, status=2)
    assert cause in capsys.readouterr().err
    assert not (folder / "out").exists()
