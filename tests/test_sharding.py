"""However the work is spread or interrupted, the same thing is learnt. The DiTs are tiny pretrained-layout ones."""

import signal
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

from hoi_core.bundle import load_denoiser
from hoi_core.errors import InputError
from hoi_core.models.families import family_of
from hoi_core.models.family import PROMPTS
from hoi_core.models.flow import Denoiser, flow_loss
from hoi_core.recipe import STAGES, build_recipe
from hoi_core.store import locate, seed_from
from hoi_core.training.checkpoint import Checkpoint
from hoi_core.training.export import export_bundle
from hoi_core.training.job import check_ulysses
from hoi_core.training.sampler import BucketSampler
from hoi_core.training.trainer import learning_rate
from ranks import (
    DIVERGED,
    job_for,
    killed_after_step_four,
    killed_while_saving_step_six,
    losses_of,
    nan_on_the_last_rank,
    run_ranks,
    saved,
)
from support import QUICK, for_both, on_tiny_hub, prepare_here, recipe_of

full = partial(pytest.param, marks=pytest.mark.full)
FSDP2, ZERO3, ULYSSES = "{workers: 2}", "{workers: 2, sharding: zero3}", "{workers: 2, ulysses: 2}"
LORA = for_both("training.lora={rank: 3, alpha: 6}")


@pytest.fixture(scope="module")
def make_job(hub, clips, tmp_path_factory):
    def recipe(name, *overrides):
        exact = ["cluster.precision=fp32", *for_both("training.learning_rate=0.003", "training.clip=0.3")]
        return recipe_of(name, *on_tiny_hub(name, hub), *exact, *overrides)

    dataset = prepare_here(clips, recipe("wan14b"), locate(tmp_path_factory.mktemp("dataset")))

    def make(stage, cluster="{}", *overrides, run=None, name="wan14b"):
        run = run or locate(tmp_path_factory.mktemp("run"))
        return job_for(stage, recipe(name, f"cluster={cluster}", *overrides), dataset, run)

    make.dataset = dataset
    return make


@pytest.fixture(scope="module")
def trained(make_job):
    """A finished job and its metrics, shared by the tests that only read them."""

    @cache
    def train(stage, cluster, *overrides):
        codes, metrics = run_ranks(job := make_job(stage, cluster, *overrides))
        assert set(codes) == {0}
        return job, metrics

    return train


@pytest.fixture(scope="module")
def plain(make_job):
    """The losses and final model of an ordinary single-process loop over whole batches."""

    @cache
    def train(stage, name="wan14b"):
        job, dataset = make_job(stage, name=name), make_job.dataset
        model, losses = job.recipe.model_of(stage), {}
        family = family_of(job.recipe, stage)
        transformer = family.transformer_class().from_pretrained(model.base.model, subfolder="transformer")
        denoiser = Denoiser(family, transformer, load((job.folder / PROMPTS).read_bytes()), torch.float32)
        optimizer = torch.optim.AdamW(
            transformer.parameters(), betas=(0.9, 0.95), weight_decay=model.training.weight_decay
        )
        order = BucketSampler(dataset.samples("train"), model.training.batch, seed_from(job.recipe.seed, stage))
        for step in range(1, model.training.steps + 1):
            samples, seeds = zip(*order.at(step - 1), strict=True)
            loss = flow_loss(denoiser, dataset.read(samples, stage), seeds).mean()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(transformer.parameters(), model.training.clip)
            optimizer.param_groups[0]["lr"] = learning_rate(model.training, step)
            optimizer.step()
            optimizer.zero_grad()
            losses[step] = loss.item(), norm.item()
        return losses, transformer

    return train


def assert_same_steps(metrics, expected, steps=range(1, 7)):
    assert list(metrics) == list(steps)
    difference = max(abs(metrics[step]["loss"] - expected[step][0]) for step in steps)
    print(f"largest difference in loss: {difference:.1e}")
    assert difference < 1e-5
    # Adam and clipping would hide a gradient that is wrong by a constant factor.
    assert [metrics[step]["gradient_norm"] for step in steps] == pytest.approx(
        [expected[step][1] for step in steps], rel=1e-3
    )


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    "cluster",
    [
        FSDP2,
        ZERO3,
        ULYSSES,
        full("{workers: 1}"),
        full("{workers: 4, shard_size: 2}"),
        full("{workers: 4, ulysses: 2}"),
        full("{workers: 3, sharding: zero3}"),
        "{workers: 1, activation_checkpointing: selective}",
        full("{workers: 2, activation_checkpointing: false}"),
        full("{workers: 2, compile: true, activation_checkpointing: selective}"),
    ],
)
def test_every_sharding_gives_the_plain_loops_losses(trained, plain, stage, cluster):
    _, metrics = trained(stage, cluster)
    assert_same_steps(metrics, plain(stage)[0])
    assert metrics[6]["validation_loss"] > 0


@pytest.mark.parametrize("cluster", [ULYSSES, full(FSDP2), full(ZERO3)])
def test_so_does_flux_with_condition_tokens(make_job, plain, cluster):
    _, metrics = run_ranks(make_job("keyframe", cluster, name="wan14b-apache"))
    assert_same_steps(metrics, plain("keyframe", "wan14b-apache")[0])


@pytest.mark.parametrize("cluster", [FSDP2, ZERO3])
@pytest.mark.parametrize("stage", ["video", full("keyframe")])
def test_bf16_stays_close_and_keeps_fp32_masters(make_job, plain, stage, cluster):
    job = make_job(stage, cluster, "cluster.precision=bf16")
    assert losses_of(job) == pytest.approx({step: loss for step, (loss, _) in plain(stage)[0].items()}, rel=0.02)
    weights = saved(job.folder)
    assert (weights != weights.bfloat16()).float().mean() > 0.9


@pytest.mark.parametrize("cluster", [ZERO3, full(FSDP2), full("{workers: 4, shard_size: 2}")])
def test_muon_learns_the_same_under_any_sharding(clips, folder, cluster):
    dataset = prepare_here(clips, recipe_of("small", *QUICK), folder / "dataset")

    def losses(name, *overrides):
        return losses_of(job_for("video", recipe_of("small", *QUICK, *overrides), dataset, folder / name))

    alone = losses("alone")
    assert losses("sharded", f"cluster={cluster}") == pytest.approx(alone, abs=1e-5)
    assert torch.allclose(saved(folder / "sharded" / "video"), saved(folder / "alone" / "video"), atol=2e-3)
    assert losses("adam", "video.training.muon=null") != pytest.approx(alone, abs=1e-5)


def test_ulysses_refuses_counts_that_do_not_divide(make_job):
    family = family_of(
        build_recipe(make_job("keyframe", ULYSSES).recipe.dump(), ["keyframe.own_view=false"]), "keyframe"
    )
    with pytest.raises(InputError, match="2 does not divide the keyframe DiT's 15 tokens in bucket 48x48"):
        check_ulysses(family, family.config(), {(32, 32), (48, 48)})


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (FSDP2, FSDP2),
        (FSDP2, "{workers: 3}"),
        (ZERO3, ZERO3),
        full(FSDP2, "{workers: 1}"),
        full(ZERO3, FSDP2),
        full(ULYSSES, ZERO3),
    ],
)
@pytest.mark.parametrize("stage", ["video", full("keyframe")])
def test_six_steps_equal_three_a_kill_and_three(make_job, plain, stage, before, after):
    first = make_job(stage, before)
    codes, _ = run_ranks(first, killed_after_step_four)
    assert codes[0] == -signal.SIGKILL
    _, metrics = run_ranks(make_job(stage, after, run=first.folder.parent))
    assert_same_steps(metrics, plain(stage)[0], steps=range(4, 7))


def test_a_kill_during_a_save_leaves_the_last_checkpoint_good(make_job, plain):
    job = make_job("video", FSDP2, "upkeep.keep_checkpoints=1")
    codes, _ = run_ranks(job, killed_while_saving_step_six)
    assert codes[1] == -signal.SIGKILL
    assert (job.folder / "checkpoints" / "step-00000006").exists()
    assert Checkpoint.latest(job.folder).meta.step == 3
    assert_same_steps(run_ranks(job)[1], plain("video")[0], steps=range(4, 7))
    assert [folder.name for folder in (job.folder / "checkpoints").iterdir()] == ["step-00000006"]


def test_the_clock_calls_for_checkpoints_too(make_job):
    job = make_job("video", FSDP2, "upkeep={checkpoint_every: 100, checkpoint_minutes: 1.0e-9, keep_checkpoints: 3}")
    losses_of(job)
    assert sorted(folder.name[-1] for folder in (job.folder / "checkpoints").iterdir()) == ["4", "5", "6"]


@pytest.mark.parametrize("cluster", [FSDP2, ZERO3, full(ULYSSES)])
def test_a_nan_on_one_rank_makes_all_skip_the_step(make_job, cluster):
    settings = [
        "video.training.batch=" + ("1" if cluster == ULYSSES else "2"),
        "upkeep={checkpoint_every: 1, keep_checkpoints: 6}",
    ]
    job = make_job("video", cluster, *settings)
    codes, metrics = run_ranks(job, partial(nan_on_the_last_rank, {3}))
    assert codes == [0, 0]
    assert [step for step in metrics if "loss" in metrics[step]] == [1, 2, 4, 5, 6]
    assert metrics[6]["skipped_steps"] == 1
    two, three, four = (Checkpoint.open(job.folder / "checkpoints" / f"step-{step:08}") for step in (2, 3, 4))
    for name in two.meta.files:
        before, skipped, after = (load((each.folder / name).read_bytes()) for each in (two, three, four))
        assert all(torch.equal(before[key], skipped[key]) for key in before)
        assert not all(torch.equal(before[key], after[key]) for key in before)


@pytest.mark.parametrize("cluster", [FSDP2, full(ZERO3)])
def test_repeated_nans_stop_the_run_and_save_nothing_bad(make_job, cluster):
    job = make_job("video", cluster, "video.training.batch=2", "upkeep.max_skipped_steps=2")
    codes, _ = run_ranks(job, partial(nan_on_the_last_rank, range(4, 100)))
    assert codes == [DIVERGED, DIVERGED]
    assert Checkpoint.latest(job.folder).meta.step == 3
    assert saved(job.folder, prefix="").isfinite().all()


def exported(trained, folder, cluster, *overrides):
    jobs, metrics = {}, {}
    for stage in STAGES:
        jobs[stage], metrics[stage] = trained(stage, cluster, *overrides)
    bundle = export_bundle({stage: Checkpoint.latest(job.folder) for stage, job in jobs.items()}, folder)
    denoisers = {
        stage: load_denoiser(family_of(bundle.recipe, stage), Path(bundle.folder, stage), torch.device("cpu"))
        for stage in STAGES
    }
    return jobs, metrics, denoisers


def validation_loss(denoiser, dataset, stage):
    held_out = enumerate(dataset.samples("validation"))
    losses = [
        flow_loss(denoiser, dataset.read([item], stage), [seed_from("validation", index)]) for index, item in held_out
    ]
    return torch.cat(losses).mean().item()


@pytest.mark.parametrize(("cluster", "overrides"), [(FSDP2, LORA), (ZERO3, []), full(ZERO3, LORA), full(FSDP2, [])])
def test_an_exported_bundle_is_the_model_that_was_trained(make_job, trained, folder, cluster, overrides):
    _, metrics, denoisers = exported(trained, folder, cluster, *overrides)
    for stage in STAGES:
        assert validation_loss(denoisers[stage], make_job.dataset, stage) == pytest.approx(
            metrics[stage][6]["validation_loss"], abs=1e-5
        )


@pytest.mark.parametrize("overrides", [[], full(LORA)])
def test_the_average_survives_a_kill(make_job, overrides):
    steady, interrupted = (make_job("video", FSDP2, "video.training.ema=0.9", *overrides) for _ in range(2))
    losses_of(steady)
    run_ranks(interrupted, killed_after_step_four)
    losses_of(interrupted)
    assert torch.equal(saved(steady.folder, "ema/"), saved(interrupted.folder, "ema/"))
    assert not torch.allclose(saved(steady.folder, "ema/"), saved(steady.folder), atol=1e-4)


def test_the_average_is_what_is_exported(trained, folder):
    jobs, _, denoisers = exported(trained, folder, "{}", *for_both("training.ema=0.9"))
    weights = dict(denoisers["video"].transformer.named_parameters())
    assert torch.equal(
        torch.cat([weights[name].flatten() for name in sorted(weights)]), saved(jobs["video"].folder, "ema/")
    )
