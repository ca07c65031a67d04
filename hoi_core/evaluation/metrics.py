"""The metrics that an evaluation reports. docs/evaluation.md defines each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    name: str
    sign: int  # 1 where higher is better, -1 where lower is
    digits: int
    judge: str | None = None  # the network that it needs
    margin: float | None = None  # the least loss that fails a comparison with a baseline; None if none does
    of_the_set: bool = False  # one figure for all videos together, so it has no interval


METRICS = (
    Metric("psnr", 1, 2),
    Metric("fid", -1, 2, "inception", of_the_set=True),
    Metric("subject_consistency", 1, 4, "dino"),
    Metric("motion_smoothness", 1, 4, "amt"),
    Metric("frechet_dinov2", -1, 1, "dinov2", of_the_set=True),
    Metric("consistency_dinov2", 1, 4, "dinov2"),
    Metric("smoothness_dis", 1, 4),
    Metric("hole_psnr", 1, 2, margin=0.2),
    Metric("hole_ssim", 1, 3, margin=0.01),
    Metric("product_psnr", 1, 2),
    Metric("hand_psnr", 1, 2),
    Metric("background_psnr", 1, 2),
    Metric("fidelity", 1, 3, "dinov2", margin=0.05),
    Metric("fidelity_rank", -1, 1, "dinov2"),
    Metric("product_score", 1, 3, margin=0.15),
    Metric("leftover", -1, 3, margin=0.01),
    Metric("flicker", -1, 2, margin=0.3),
    Metric("frozen", -1, 2, margin=0.05),
    Metric("drift", -1, 2, margin=1),
)
