"""What saves time leaves the output alone, unless it is one of the fields that say that they do not."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

import training_step
from factories import RECIPE, pixels_of, write_photo, write_source
from hoi_core.bundle import Bundle, load_denoiser
from hoi_core.errors import InputError
from hoi_core.models.families import family_of
from hoi_core.models.flow import sample
from hoi_core.recipe import STAGES, build_recipe
from hoi_core.render.renderer import Renderer
from hoi_jobs.cli import main
from sampler import compare
from support import for_both, hoi

CPU, LAYER = torch.device("cpu"), "blocks.0.attn1.to_v"


def changed(*overrides):
    return build_recipe(RECIPE.dump(), [*for_both("sampling.steps=8"), *overrides])


def loaded(bundle, *overrides, stage="video"):
    return load_denoiser(family_of(changed(*overrides), stage), Path(str(bundle), stage), CPU)


def conditions(stage="video", count=2):
    family, generator = family_of(RECIPE, stage), torch.Generator().manual_seed(0)
    shapes = family.sample_shapes(family.config(), (32, 32))
    return {name: torch.rand(count, *shapes[name], generator=generator) for name in ("condition", "hole")}


def cost_of(denoiser, given):
    with FlopCounterMode(display=False) as counter:
        return sample(denoiser, given, [1, 2]), counter.get_total_flops()


@pytest.mark.parametrize("guidance", [1, 5])
def test_the_benchmarks_two_samplers_give_the_same_latents(guidance):
    assert compare("narrow", 5, guidance, (48, 32), (32, 32), repeats=1, settings=["views.window=5"])[2] < 1e-5


def test_the_training_benchmark_steps():
    settings = ["views.window=5", "cluster.peak_tflops=1", "cluster.activation_checkpointing=selective"]
    assert 0 < training_step.measure("narrow", bucket=(32, 32), repeats=1, settings=settings) < 1


def test_the_gpu_checks_import_nothing_that_a_bare_machine_lacks():
    absent = ["ray", "mlflow", "av", "cv2", "decord", "deepspeed", "pyarrow", "skimage"]
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import gpu"
    subprocess.run([sys.executable, "-c", program], cwd=Path(training_step.__file__).parent, check=True)


def test_guidance_takes_one_pass_a_step_and_doubles_only_its_batch(bundle):
    for guidance, rows in ((1, 2), (3, 4)):
        denoiser, batches = (
            loaded(bundle, f"video.sampling.guidance={guidance}"),
            [],
        )
        denoiser.transformer.proj_out.register_forward_hook(
            lambda _, __, output, seen=batches: seen.append(len(output))
        )
        sample(denoiser, conditions(), [1, 2])
        assert batches == [rows] * 8


def test_a_stochastic_scheduler_gets_its_own_steps(bundle):
    denoiser = loaded(bundle, "video.sampling.euler=true")
    plain, make_scheduler = sample(denoiser, conditions(), [1, 2]), denoiser.family.scheduler

    def stochastic(shape):
        (scheduler := make_scheduler(shape)).register_to_config(stochastic_sampling=True)
        return scheduler

    denoiser.family.scheduler = stochastic
    noisy = sample(denoiser, conditions(), [1, 2])
    assert 0 < (noisy - plain).norm() < plain.norm()


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("cache", ["reuse_below=0.9", "compute_every=3"])
def test_a_cache_saves_work_and_carries_nothing_between_samples(bundle, stage, cache):
    given, cached = conditions(stage), loaded(bundle, f"{stage}.sampling.{cache}", stage=stage)
    (exact, full_cost), (near, cost) = cost_of(loaded(bundle, stage=stage), given), cost_of(cached, given)
    assert cost < 0.9 * full_cost
    assert 0 < (near - exact).norm() < 0.2 * exact.norm()
    alone = sample(cached, {name: tensor[1:] for name, tensor in given.items()}, [2])
    assert torch.allclose(alone, near[1:], atol=1e-4)


@pytest.mark.parametrize("name", [f"transformer.{LAYER}.lora_A", "diffusion_model.blocks.0.self_attn.v.lora_down"])
def test_a_lora_is_merged_and_makes_another_model(bundle, folder, name):
    down, up = torch.randn(2, 128), torch.randn(128, 2)
    weights = {f"{name}.weight": down, f"{name.replace('_A', '_B').replace('_down', '_up')}.weight": up}
    save_file(weights, str(folder / "few-steps.safetensors"))
    setting = f"video.sampling={{lora: {folder / 'few-steps.safetensors'}, euler: true, steps: 2}}"
    plain, merged = (loaded(bundle, *each) for each in ([], [setting]))
    before, after = (each.transformer.state_dict()[f"{LAYER}.weight"] for each in (plain, merged))
    assert torch.allclose(after - before, up @ down, atol=1e-5)
    assert sample(merged, conditions(), [1, 2]).isfinite().all()

    digest = Renderer.of("", changed(setting), Bundle.open(bundle)).digest
    save_file({key: 2 * value for key, value in weights.items()}, str(folder / "few-steps.safetensors"))
    assert Renderer.of("", changed(setting), Bundle.open(bundle)).digest != digest


def test_a_lora_for_another_model_is_refused(bundle, folder):
    weights = {f"transformer.blocks.9.attn1.to_v.lora_{half}.weight": torch.ones(2, 2) for half in "AB"}
    save_file(weights, str(folder / "other.safetensors"))
    with pytest.raises(InputError, match="2 of its weights fit no layer"):
        loaded(bundle, f"video.sampling.lora={folder / 'other.safetensors'}")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("video.sampling.fp8=true", "needs a GPU with fp8 units"),
        ("rendering.attention=nonesuch", "nonesuch cannot be used"),
        ("video.sampling={reuse_below: 0.1, compute_every: 2}", "two caches"),
    ],
)
def test_what_cannot_be_done_is_refused(bundle, setting, cause):
    with pytest.raises(InputError, match=cause):
        loaded(bundle, setting)


@pytest.mark.full
def test_compiled_blocks_give_the_same_latents(bundle):
    plain, compiled = (
        sample(loaded(bundle, f"rendering.compile={way}"), conditions(), [1, 2]) for way in (False, True)
    )
    assert torch.allclose(plain, compiled, atol=1e-4)


@pytest.mark.slow
def test_a_window_spread_over_two_processes_is_the_same(bundle, folder, capsys):
    source = write_source(folder, "in", 11)
    command = [
        "reenact",
        source["video"],
        write_photo(folder / "photo.png"),
        "--mask",
        source["mask"],
        "--model",
        bundle,
    ]
    command = [*map(str, command), "--set", "rendering.crf=1", "--out"]
    assert main([*command, str(folder / "one.mp4")]) == 0
    hoi(*command, folder / "two.mp4", "--set", "rendering.ulysses=2")
    assert np.abs(pixels_of(folder / "one.mp4") - pixels_of(folder / "two.mp4")).mean() < 0.1
    assert main([*command, str(folder / "three.mp4"), "--set", "rendering.ulysses=3"]) == 2
    assert "3 does not divide the video DiT's 4 attention heads" in capsys.readouterr().err
