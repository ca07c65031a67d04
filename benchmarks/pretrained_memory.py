"""Traces the GPU memory of `--model pretrained` at its largest view, on tensors that hold no data.

python benchmarks/pretrained_memory.py
"""

import diffusers
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from hoi_core.models.klein import TEXT_TOKENS
from hoi_core.models.loading import quiet
from hoi_jobs.resolve import open_model

GIB, HALF = 1 << 30, torch.bfloat16
PIXEL_COPIES = 6  # that VACE's pipeline holds of a window: video, mask, their two products, and the result twice


def trace() -> tuple[dict[str, int], dict[str, int]]:
    """Each model's parameters, and the peak bytes of each pass with all four models loaded."""
    quiet(diffusers)
    renderer, peaks = open_model("pretrained"), {}
    klein, vace = renderer.keyframes, renderer.windows
    width, height = bucket = max(renderer.recipe.views.buckets, key=vace.tokens)
    frames, side, tokens = renderer.recipe.views.window, klein.settings.side, klein.tokens(bucket)
    grid, zeros = (2 + frames // 4, height // 8, width // 8), lambda *shape: torch.zeros(shape, dtype=HALF)
    with torch.device("meta"):
        models = {
            "klein": klein.meta_transformer(diffusers.Flux2Transformer2DModel).to(HALF),
            "klein's VAE": diffusers.AutoencoderKLFlux2().to(HALF),
            "VACE": vace.meta_transformer(diffusers.WanVACETransformer3DModel).to(HALF),
            "Wan's VAE": diffusers.AutoencoderKLWan(),
        }
    passes = {
        "klein": lambda: models["klein"](
            zeros(1, tokens, 128), zeros(1, TEXT_TOKENS, 7680), zeros(1), zeros(tokens, 4), zeros(TEXT_TOKENS, 4)
        ),
        "klein's VAE": lambda: models["klein's VAE"](zeros(1, 3, side, side)),
        "VACE": lambda: models["VACE"](
            zeros(1, 16, *grid), zeros(1), zeros(1, 512, 4096), control_hidden_states=zeros(1, 96, *grid)
        ),
        # It works on four frames at a time, so nine reach its peak.
        "Wan's VAE": lambda: models["Wan's VAE"](torch.zeros(1, 3, 9, height, width)),
    }
    weights = sum(one.nbytes for model in models.values() for one in model.parameters())
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        for name, run in passes.items():
            own = sum(one.nbytes for one in models[name].parameters())
            models[name]._apply(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
            (tracker := MemTracker()).track_external(models[name])
            with tracker:
                run()
            peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
            peaks[name] = weights - own + peak + PIXEL_COPIES * 4 * 3 * frames * width * height
    return {name: model.num_parameters() for name, model in models.items()}, peaks


if __name__ == "__main__":
    parameters, peaks = trace()
    for name, peak in peaks.items():
        print(f"{name}: {parameters[name]:,} parameters; {peak / GIB:.1f} GiB while it runs")
