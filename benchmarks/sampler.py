"""Our sampler beside diffusers' `WanImageToVideoPipeline`: the same random weights, noise, steps and guidance.

python benchmarks/sampler.py [--size narrow|1.3b|14b] [--steps N] [--guidance G] [--view WxH] [--set A.B=C]

Both are given their latents and embeddings, so the VAE and the encoders are not timed.
"""

import argparse

import diffusers
import torch
from PIL import Image

from hoi_core.models.acceleration import accelerate_sampling, attention_for, compute_dtype
from hoi_core.models.flow import Denoiser, sample
from timing import DEVICE, SIZES, bucket_of, device_name, timed, wan

WHOLE_FRAME, VIEW = (832, 480), (320, 384)  # the latter is what `view_flops.py` gives for a mug that becomes a can


def random_wan(family, config, dtype):
    """As `from_pretrained` would load it, with some parameters in fp32."""
    torch.manual_seed(0)
    transformer = family.build_empty(config)
    for name, module in transformer.named_modules():
        for own, parameter in module.named_parameters(recurse=False):
            is_exact = set(f"{name}.{own}".split(".")) & set(family.transformer_class()._keep_in_fp32_modules)
            values = torch.empty(parameter.shape, dtype=torch.float32 if is_exact else dtype, device=DEVICE)
            values.normal_(
                float("norm" in name and own == "weight"), values[0].numel() ** -0.5 if values.ndim > 1 else 0.02
            )
            module.register_parameter(own, torch.nn.Parameter(values, requires_grad=False))
    return transformer.to(DEVICE).eval()


def our_denoiser(stock, family, config, prompts):
    """Another module on the same weights, so that what we do to it leaves the stock one alone."""
    transformer, dtype = family.build_empty(config), compute_dtype(family.recipe.cluster)
    transformer.load_state_dict(stock.state_dict(), assign=True)
    accelerate_sampling(transformer.to(DEVICE).eval(), family, DEVICE)
    denoiser = Denoiser(family, transformer, prompts, dtype)
    denoiser.attention = attention_for(family.recipe.rendering, DEVICE, dtype)
    return denoiser


def random_condition(family, config, bucket):
    shapes = family.sample_shapes(config, bucket)
    return {name: torch.rand(1, *shape, device=DEVICE) for name, shape in shapes.items() if name != "latents"}


def stock_sampler(transformer, family, prompts, given, bucket):
    sampling = family.recipe.video.sampling
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=sampling.shift
    )
    unused_vae = diffusers.AutoencoderKLWan(base_dim=4).to(DEVICE)
    pipeline = diffusers.WanImageToVideoPipeline(None, None, unused_vae, scheduler, transformer=transformer)
    pipeline.set_progress_bar_config(disable=True)
    noise = torch.randn(given["condition"].shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    pipeline.prepare_latents = lambda *_, **__: (noise, torch.cat([1 - given["hole"], given["condition"]], dim=1))
    pipeline.encode_image = lambda *_, **__: given["image"]
    return lambda: (
        pipeline(
            image=Image.new("RGB", bucket),
            prompt_embeds=prompts["text"][:1],
            negative_prompt_embeds=prompts["text"][1:],
            width=bucket[0],
            height=bucket[1],
            num_frames=family.recipe.views.window,
            num_inference_steps=sampling.steps,
            guidance_scale=sampling.guidance,
            output_type="latent",
        ).frames
    )


def compare(size, steps, guidance, whole=WHOLE_FRAME, view=VIEW, repeats=3, settings=()):
    """Returns how many times faster we are on the whole frame and on the view, and the outputs' relative difference."""
    sampling = f"video={{sampling: {{steps: {steps}, guidance: {guidance}}}}}"
    family, config = wan(size, sampling, *settings)
    stock = random_wan(family, config, compute_dtype(family.recipe.cluster))
    prompts = {"text": torch.randn_like(family.blank_prompts(config)["text"], device=DEVICE)}
    ours = our_denoiser(stock, family, config, prompts)
    on_whole, on_view = (random_condition(family, config, bucket) for bucket in (whole, view))
    samplers = {
        "stock, whole frame": stock_sampler(stock, family, prompts, on_whole, whole),
        "ours, whole frame": lambda: sample(ours, on_whole, [0]),
        "ours, view": lambda: sample(ours, on_view, [0]),
    }
    timings, results = timed(samplers, repeats)
    expected, found, _ = results.values()
    difference = float((found - expected).norm() / expected.norm())

    tokens = " and ".join(f"{family.token_count(config, bucket):,}" for bucket in (whole, view))
    print(f"{size} Wan, {stock.num_parameters():,} parameters, {tokens} tokens, {steps} steps, guidance {guidance:g}")
    print(f"{device_name()}, attention {ours.attention}; the outputs differ by {difference:.1e} of their norm")
    speeds = [timings["stock, whole frame"].median / timing.median for timing in timings.values()]
    for (name, timing), speed in zip(timings.items(), speeds, strict=True):
        print(f"  {name}: {timing}; {speed:.2f} times stock's speed")
    return speeds[1], speeds[2], difference


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="14b" if DEVICE.type == "cuda" else "narrow")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--guidance", type=float, default=5)
    parser.add_argument("--whole", type=bucket_of, default=WHOLE_FRAME, metavar="WxH")
    parser.add_argument("--view", type=bucket_of, default=VIEW, metavar="WxH")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", dest="settings", action="append", default=[], metavar="A.B=C", help="for ours")
    compare(**vars(parser.parse_args()))
