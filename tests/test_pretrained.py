"""`--model pretrained`, on tiny random checkpoints of the real classes."""

from dataclasses import replace
from functools import partial

import diffusers
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from client import service
from factories import GREEN, as_arguments, pixels_of, write_photo, write_source
from hoi_core.inputs.prompts import PromptEmbedder, load_prompt
from hoi_core.metrics.checks import embed_close_up, embed_photo
from hoi_core.metrics.extractors import Dino
from hoi_core.models import loading
from hoi_core.models.conditioning import to_frames
from hoi_core.models.klein import Qwen3Encoder
from hoi_core.recipe import Pretrained
from hoi_core.render.klein import KleinGenerator
from hoi_core.render.plan import RenderPlan
from hoi_core.render.worker import WindowWorker
from hoi_core.store import locate, seed_from
from hoi_core.studio.swaps import StudioSwap
from hoi_jobs import api
from hoi_jobs.cli import main
from hoi_jobs.resolve import open_model
from hoi_pipelines.doctor import try_renderer
from pretrained_memory import GIB, trace
from scenes import square_shot, write_row, write_table
from support import QUICK, as_flags
from tiny_hub import LORA, pretrained_on

pytestmark = pytest.mark.usefixtures("in_this_process")
DESCRIPTION = "a person hand"  # words that the tiny tokenizers know


@pytest.fixture(scope="module")
def tiny(hub):
    return [*pretrained_on(hub), "views={window: 5, buckets: [[64, 48]]}", "judges.dinov2=null"]


class Rendering:
    """A studio swap's key frame and first window, with what each pipeline was given and what came of it."""

    def __init__(self, folder, *overrides):
        renderer, self.swap = open_model("pretrained", None, overrides), StudioSwap(0, 5, 128, 96)
        PromptEmbedder(folder, "cpu").embed(renderer.prompts(DESCRIPTION))
        inputs = replace(self.swap.inputs(renderer.recipe), embedded=partial(load_prompt, folder))
        self.plan = RenderPlan(renderer, replace(inputs, description=DESCRIPTION), 0, folder / "work")
        self.worker, self.conds, self.pixels = WindowWorker(renderer, "cpu"), {}, {}
        self.tasks = {task.stage: task for task in self.plan.windows_making(range(5))}
        for stage, task in self.tasks.items():
            self.conds[stage] = self.worker._condition(self.plan, task, self.worker._preprocess(self.plan, task)).cond
            (self.pixels[stage],) = self.worker.generators[stage].generate([self.conds[stage]], [7])
            self.worker.run([(self.plan, task)])

    def hole(self, stage):
        task = self.tasks[stage]
        return np.stack([self.plan.layout.holes.weights(index, task.view) > 0 for index in task.frames])


@pytest.fixture(scope="module")
def rendering(tiny, tmp_path_factory):
    return Rendering(locate(tmp_path_factory.mktemp("rendering")), *tiny, "pretrained.keyframe.seeds=1")


def as_mask(region):
    return Image.fromarray(255 * region.astype(np.uint8))


def stock_vace(hub, rendering, hole, pipeline=None, **settings):
    """diffusers' pipeline with its own text encoder, on a video and a mask that are built here."""
    pipeline = pipeline or diffusers.WanVACEPipeline.from_pretrained(hub["vace"])
    view, ((_, _, keyframe),) = rendering.tasks["video"].view, rendering.plan.compose(range(1))
    video = np.stack([view.crop(frame) for frame in (keyframe, *(one.frame for one in rendering.swap.source[1:]))])
    hole = hole.copy()
    hole[0] = False
    video[hole] = 128
    frames = pipeline(
        prompt=Pretrained().video.prompt.replace("{product}", DESCRIPTION),
        video=[*map(Image.fromarray, video)],
        mask=[as_mask(one).convert("RGB") for one in hole],
        reference_images=rendering.conds["video"]["reference_images"],
        **{"width": 64, "height": 48, "num_frames": 5, "output_type": "pt"},
        generator=torch.Generator().manual_seed(7),
        **settings,
    ).frames
    return 2 * frames.permute(0, 2, 1, 3, 4) - 1


def test_the_key_frame_is_that_of_diffusers_pipeline_on_the_draft(hub, rendering):
    pipeline = diffusers.Flux2KleinInpaintPipeline.from_pretrained(hub["klein"])
    inputs, view = rendering.plan.inputs, rendering.tasks["keyframe"].view
    draft = open_model("draft").windows.draw(rendering.swap.source[0].frame, 0, inputs)

    def stock(hole):
        images = pipeline(
            prompt=Pretrained().keyframe.prompt.replace("{product}", DESCRIPTION),
            image=Image.fromarray(view.crop(draft)),
            mask_image=as_mask(hole),
            image_reference=rendering.conds["keyframe"].arguments["image_reference"],
            **{"strength": 1.0, "num_inference_steps": 4, "guidance_scale": 1.0, "output_type": "pt"},
            generator=torch.Generator().manual_seed(7),
        ).images
        return 2 * images[:, :, None] - 1

    (hole,) = rendering.hole("keyframe")
    assert hole.shape == view.size == (96, 96) and view.width < 96 + 1
    assert (rendering.pixels["keyframe"] - stock(hole)).abs().max() < 1e-4
    assert (rendering.pixels["keyframe"] - stock(~hole)).abs().max() > 1e-2


def test_the_window_is_that_of_diffusers_pipeline_with_the_lora_and_euler_steps_on_the_distilled_grid(hub, rendering):
    ours = rendering.worker.generators["video"].pipeline.scheduler
    assert ours.sigmas.tolist() == pytest.approx([1, 0.9375, 0.8333, 0.625, 0], abs=1.1e-3)

    pipeline = diffusers.WanVACEPipeline.from_pretrained(hub["vace"])
    lora = {name.split("self_attn.")[1]: tensor for name, tensor in load_file(hub["lora"] / LORA).items()}
    attention = pipeline.transformer.blocks[0].attn1.requires_grad_(False)
    attention.to_v.weight += lora["v.lora_up.weight"] @ lora["v.lora_down.weight"]
    attention.to_v.bias += lora["v.diff_b"]
    attention.norm_q.weight += lora["norm_q.diff"]

    class Euler(diffusers.FlowMatchEulerDiscreteScheduler):
        def set_timesteps(self, steps, device):
            super().set_timesteps(sigmas=ours.sigmas[:-1].tolist())
            self.timesteps = ours.timesteps.float()  # which UniPC rounds down to whole numbers

    pipeline.scheduler = Euler()
    stock = partial(stock_vace, hub, rendering, pipeline=pipeline, num_inference_steps=4, guidance_scale=1)
    assert (rendering.pixels["video"] - stock(rendering.hole("video"))).abs().max() < 1e-4
    assert (rendering.pixels["video"] - stock(~rendering.hole("video"))).abs().max() > 1e-3


def test_without_distillation_it_is_plain_guided_vace(hub, tiny, folder):
    plain = Rendering(folder, *tiny, "pretrained.video={distilled: false, steps: 3, lora: {model: /nowhere}}")
    pipeline = diffusers.WanVACEPipeline.from_pretrained(hub["vace"])
    pipeline.scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=16
    )
    guided = {"num_inference_steps": 3, "guidance_scale": 5, "negative_prompt": Pretrained().video.negative_prompt}
    assert (plain.pixels["video"] - stock_vace(hub, plain, plain.hole("video"), pipeline, **guided)).abs().max() < 1e-4


def test_of_several_seeds_the_one_most_like_the_photo_is_kept(hub, tiny, rendering):
    cond, dino = rendering.conds["keyframe"], Dino(str(hub["dino"]), "cpu")
    seeds = [7, *(seed_from(7, number) for number in (1, 2))]
    each = list(rendering.worker.generators["keyframe"].generate([cond] * 3, seeds))
    likeness = [embed_close_up(dino, to_frames(one)[0], cond.box) @ embed_photo(dino, cond.product) for one in each]
    generator = KleinGenerator(open_model("pretrained", None, [*tiny, "pretrained.keyframe.seeds=3"]).recipe)
    generator.load(torch.device("cpu"))
    (kept,) = generator.generate([cond], [7])
    assert len(set(likeness)) == 3 and torch.equal(kept, each[np.argmax(likeness)])


def test_a_catalog_embeds_each_description_once_and_redoes_only_the_product_whose_text_changed(
    tiny, folder, monkeypatch
):
    embedded, call = [], Qwen3Encoder.__call__
    monkeypatch.setattr(Qwen3Encoder, "__call__", lambda self, texts: embedded.extend(texts) or call(self, texts))
    rows = [write_row(folder, name, *square_shot(seed, 5)) for seed, name in enumerate("ab")]
    videos, _ = write_table(folder / "videos.csv", rows), write_photo(folder / "tea.png")

    def run(second):
        (folder / "products.csv").write_text(f"id,image,description\none,tea.png,a {{hand}}\ntwo,tea.png,{second}")
        return api.catalog(videos, folder / "products.csv", model="pretrained", overrides=tiny, out=folder / "out")

    assert run("the person").pairs == 4
    before = pixels_of(folder / "out/a/two.mp4")
    assert sorted(text.rpartition("It is ")[2] for text in embedded) == ["a {hand}.", "the person."]
    assert (run("the person").pairs, run("left hand a").pairs, len(embedded)) == (0, 2, 3)
    assert (pixels_of(folder / "out/a/two.mp4") != before).any()
    assert pq.read_table(folder / "out/results.parquet")["description"].to_pylist()[-1] == "left hand a"
    drafts = api.catalog(videos, folder / "products.csv", model="draft", out=folder / "out", dry_run=True)
    assert (drafts.counts["stale"], drafts.counts["changed"]) == (4, 0)


def test_a_bundles_video_dit_takes_kleins_key_frames(hub, bundle, folder):
    words = ["reenact", *as_arguments(write_source(folder, "clip", 6)), write_photo(folder / "tea.png")]
    words += ["--model", bundle, "--out", folder / "out.mp4", *as_flags([*pretrained_on(hub), *QUICK])]
    results = []
    for flags in ([], ["--set", "pretrained_keyframes=true"]):
        assert main([*map(str, words), *flags]) == 0
        results.append(pixels_of(folder / "out.mp4"))
    assert np.abs(results[0][0] - GREEN).sum(axis=-1).min() < 60
    assert all((own != mixed).any() for own, mixed in zip(*results, strict=True))


def test_it_is_evaluated(tiny, folder):
    rows = [write_row(folder, name, *square_shot(seed, 5)) for seed, name in enumerate("ab")]
    settings = [*tiny, "judges={dino: null, inception: null, amt: null}"]
    found = api.evaluate(
        write_table(folder / "v.csv", rows), model="pretrained", overrides=settings, out=folder / "out"
    )
    assert not found.not_scored and "hole_psnr" in {row["metric"] for row in found.summary}


def test_only_needed_files_are_fetched_at_the_pinned_revisions(hub, folder, monkeypatch):
    defaults, asked = Pretrained(), {}
    stand_ins = {
        defaults.keyframe.base.model: "klein",
        defaults.video.base.model: "vace",
        defaults.video.lora.model: "lora",
    }

    def download(model, revision, allow_patterns):
        asked.setdefault((stand_ins[model], revision), set()).update(name.split("/")[0] for name in allow_patterns)
        return hub[stand_ins[model]]

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    renderer = open_model("pretrained", None, ["pretrained.keyframe.seeds=1"])
    WindowWorker(renderer, "cpu")
    pins = {name: loading.PINNED[model] for model, name in stand_ins.items()}
    parts = {"transformer", "vae"}
    assert asked == {("klein", pins["klein"]): parts, ("vace", pins["vace"]): parts, ("lora", pins["lora"]): {LORA}}


def test_weights_that_change_under_a_job_are_refused(hub, tiny, folder):
    (folder / "klein").mkdir()
    for part in ("transformer", "vae"):
        (folder / "klein" / part).symlink_to(hub["klein"] / part)
    renderer = open_model("pretrained", None, [*tiny, f"pretrained.keyframe.base.model={folder / 'klein'}"])
    (folder / "klein" / "vae").unlink()
    (folder / "klein" / "vae").symlink_to(hub["vace"] / "vae")
    with pytest.raises(api.InputError, match="has changed since this job began"):
        WindowWorker(renderer, "cpu")


def test_the_published_models_are_priced_without_a_download():
    renderer = open_model("pretrained")
    keyframe, window = (generator.flops((480, 832)) / 1e12 for generator in renderer.diffusion.values())
    assert window == pytest.approx(4 * 2179, rel=0.01)
    assert keyframe < window / 3


@pytest.mark.full
def test_the_published_models_fit_an_h100_together():
    parameters, peaks = trace()
    counted = (parameters["klein"], parameters["klein's VAE"], parameters["VACE"])
    assert counted == (3_875_544_576, 84_046_115, 17_337_592_896)
    assert 2 * sum(counted) < min(peaks.values()) <= max(peaks.values()) <= 70 * GIB


def test_the_service_gives_what_reenact_gives_with_a_description_and_with_a_key_frame(tiny, folder):
    files = write_source(folder / "in", "clip", 6) | {"product": write_photo(folder / "in/photo.png")}
    Image.fromarray(square_shot(0, colour=GREEN)[0][0]).save(folder / "key.png")
    with service(open_model("pretrained", None, tiny), folder / "store") as client:
        for given in (files, files | {"keyframe": folder / "key.png"}):
            job = client.ended(client.submit(**client.upload(**given), description=DESCRIPTION))
            assert (job["status"], job["renderer"]) == ("done", "pretrained")
            api.reenact(**given, description=DESCRIPTION, model="pretrained", overrides=tiny, out=folder / "out.mp4")
            assert client.get(f"/jobs/{job['id']}/result").content == (folder / "out.mp4").read_bytes()


@pytest.mark.parametrize(("model", "verdict"), [("draft", "ok"), ("pretrained", "fail")])
def test_a_trial_passes_a_right_swap_and_fails_random_weights(tiny, folder, model, verdict):
    speed, scores, pictures = try_renderer(open_model(model, None, tiny), folder)
    assert (scores.verdict, "17 frames in" in speed.finding) == (verdict, True)
    assert len(pixels_of(locate(pictures.finding.removeprefix("pictures: ")))) == 17
    assert len([*folder.glob("given-*.png")]) == (2 if model == "pretrained" else 0)
