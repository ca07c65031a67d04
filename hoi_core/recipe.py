"""The recipe: every setting of data, models, training and sampling, typed. docs/recipes.md explains each field."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator, model_validator
from ruamel.yaml import YAML, YAMLError
from upath import UPath

from hoi_core.effects import Affects, Legacy, Section
from hoi_core.errors import InputError, explain
from hoi_core.store import exists, locate, require_file

Stage: TypeAlias = Literal["keyframe", "video"]
STAGES: tuple[Stage, ...] = ("keyframe", "video")
Share = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(gt=0, multiple_of=16)]  # a VAE's 8 times a patch's 2
DEFINES_THE_DIT = Affects.WEIGHTS | Affects.ARCHITECTURE
IN_EVERY_FRAME = Affects.LATENTS | Affects.PIXELS


class Tracking(Section):
    model: str = "facebook/sam2.1-hiera-tiny"
    size: Annotated[int, Field(ge=128, multiple_of=32)] | None = None
    detector: str = "facebook/detr-resnet-50"
    text_detector: str = "google/owlvit-base-patch32"
    looks: PositiveInt = 5

    @property
    def models(self) -> list[str]:
        return [self.model, self.detector, self.text_detector]


class Hole(Section):
    kind: Annotated[Literal["close", "union", "paper"], IN_EVERY_FRAME | Affects.LAYOUT, Legacy("union")] = "close"
    margin: Share = 0.03
    feather: Annotated[float, Field(gt=0, le=1)] = 0.1
    keep_faces: bool = True
    fill: Annotated[Literal["grey", "smooth"], IN_EVERY_FRAME | Affects.LAYOUT] = "grey"
    keep_hands: Annotated[bool, IN_EVERY_FRAME | Affects.LAYOUT] = True

    @property
    def uses_hands(self) -> bool:
        """Whether it leaves the hands alone. Only a close hole does."""
        return self.kind == "close" and self.keep_hands


class Paste(Section):
    """How far a rendered view may be from the photo, or from the source, to be given its pixels. In 8-bit levels."""

    photo_within: Annotated[float, Field(ge=0, le=255)] = 0
    source_within: Annotated[float, Field(ge=0, le=255)] = 0


class Placement(Section):
    turn: bool = True
    size: Literal["area", "hole"] = "area"
    rigid: Annotated[bool, Legacy(False)] = True
    grip: Annotated[bool, Legacy(False)] = True
    avoid_mouth: Annotated[bool, Legacy(False)] = True

    @property
    def uses_hands(self) -> bool:
        """Whether it needs the hands' masks. The rigid pose is measured along with them."""
        return self.rigid or self.grip


class Views(Section):
    window: PositiveInt
    buckets: Annotated[list[tuple[Side, Side]], Field(min_length=1)]
    crop: bool = True
    margin: Share = 0.05
    short_side: PositiveInt | None = None
    own_scale: Annotated[bool, Legacy(False)] = True

    @model_validator(mode="after")
    def _fits_the_codec(self) -> Self:
        if self.window < 5 or self.window % 4 != 1:
            raise ValueError(f"window must be 1+4k frames (5, 9, ... 81), not {self.window}")
        return self


class Pairs(Section):
    variants: PositiveInt = 2
    decoy_aspect: Annotated[float, Field(ge=1)] = 2.5
    colour_jitter: Share = 0.1
    scale_jitter: Share = 0.08
    angle_jitter: Annotated[float, Field(ge=0, le=180)] = 6
    keyframe_blur: Annotated[float, Field(ge=0), Affects.VIDEO_LATENTS] = 1
    validation_share: Annotated[Share, Affects.NOTHING] = 0.05


class Clips(Section):
    """What `prepare` takes from a recording."""

    longest: PositiveFloat = 20
    least_area: Share = 0.001
    max_fps: Annotated[PositiveFloat | None, Legacy(None), Affects.CLIPS | Affects.LATENTS] = 40
    keep_doubtful: Annotated[bool, Legacy(True)] = False
    drop_duplicates: Annotated[bool, Affects.NOTHING] = True

    def stride(self, fps: float) -> int:
        """A window takes every so many frames of a clip."""
        return math.ceil(fps / (self.max_fps or fps))


class Actors(Section):
    """One stage's actor pool. What is not set follows from the cluster's size and `cluster.gpu`."""

    count: PositiveInt | None = None
    cpus: PositiveFloat | None = None
    gpus: Share | None = None


class Preparation(Section):
    cut: Actors = Actors()
    track: Actors = Actors()
    encode: Actors = Actors()


class CodecChoice(Section):
    kind: Literal["vae", "cosine"] = "vae"
    channels: Annotated[int, Field(ge=3, le=192)] = 16


class Base(Section):
    """A pretrained checkpoint in the hub's diffusers layout."""

    model: str
    revision: str | None = None
    licence: str


class Lora(Section):
    rank: PositiveInt
    alpha: PositiveFloat


class Training(Section):
    steps: PositiveInt
    batch: PositiveInt
    micro_batch: Annotated[PositiveInt, Affects.NOTHING] = 1
    learning_rate: PositiveFloat
    muon: PositiveFloat | None = None
    warmup: Annotated[int, Field(ge=0)] = 0
    decay_share: Share = 0
    weight_decay: Share = 0.01
    clip: PositiveFloat = 1
    shift: PositiveFloat = 3
    outside_weight: Share = 1
    huber: PositiveFloat | None = None
    prompt_dropout: Share = 0
    product_dropout: Share = 0
    short_windows: Annotated[Share, Legacy(0)] = 0.15
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    lora: Lora | None = None


class Sampling(Section):
    steps: PositiveInt
    shift: PositiveFloat | None = None
    guidance: Annotated[float, Field(ge=1)] = 1
    product_guidance: Annotated[float, Field(ge=1)] = 1
    euler: bool = False
    lora: str | None = None
    fp8: bool = False
    reuse_below: Share = 0
    compute_every: PositiveInt = 1

    @field_validator("lora")
    @classmethod
    def _means_the_same_on_workers(cls, url: str | None) -> str | None:
        return url and str(locate(url))

    @property
    def branches(self) -> int:
        """Forward passes in a step."""
        return 1 + (self.guidance > 1) + (self.product_guidance > 1)

    @property
    def is_cached(self) -> bool:
        return self.reuse_below > 0 or self.compute_every > 1

    @model_validator(mode="after")
    def _has_one_cache(self) -> Self:
        if self.reuse_below and self.compute_every > 1:
            raise ValueError("reuse_below and compute_every are two caches: set one")
        return self


class Dit(Section):
    family: Annotated[str, DEFINES_THE_DIT | Affects.LATENTS] = "wan"
    base: Annotated[Base | None, DEFINES_THE_DIT] = None  # latents go by its encoders' weights, not by its name
    transformer: Annotated[dict[str, Any] | None, DEFINES_THE_DIT] = None
    codec: Annotated[CodecChoice, DEFINES_THE_DIT | Affects.LATENTS] = CodecChoice()
    prompt: Annotated[str, DEFINES_THE_DIT] = ""
    negative_prompt: Annotated[str, DEFINES_THE_DIT] = ""
    prediction: Annotated[Literal["velocity", "correction"], DEFINES_THE_DIT] = "velocity"
    training: Annotated[Training, Affects.WEIGHTS]
    sampling: Annotated[Sampling, Affects.DIT_PIXELS]

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.base is None) == (self.transformer is None):
            raise ValueError("give either base (pretrained) or transformer (from scratch)")
        if self.base is None and self.codec.kind == "vae":
            raise ValueError("codec.kind vae needs a base to take the VAE from")
        if self.base and self.training.muon:
            raise ValueError("training.muon holds whole matrices on every worker, so it is not for a base model")
        if self.sampling.product_guidance > 1 and not self.training.product_dropout:
            raise ValueError("sampling.product_guidance above 1 needs a model trained with training.product_dropout")
        return self


class KeyframeDit(Dit):
    family: Annotated[str, DEFINES_THE_DIT | Affects.LATENTS] = "flux"
    conditioning: Annotated[Literal["channels", "tokens"], DEFINES_THE_DIT] = "channels"
    panel: Annotated[Share, Affects.LATENTS | Affects.WEIGHTS | Affects.DIT_PIXELS] = 0.5
    own_view: Annotated[bool, Legacy(False), Affects.LATENTS | Affects.WEIGHTS | Affects.DIT_PIXELS] = True
    side: Annotated[Side, Affects.LATENTS | Affects.WEIGHTS | Affects.DIT_PIXELS] = 768
    embedded_guidance: Annotated[float, Affects.WEIGHTS | Affects.DIT_PIXELS] = 1
    text_tokens: Annotated[PositiveInt, DEFINES_THE_DIT] = 512

    def view_size(self, bucket: tuple[int, int]) -> tuple[int, int]:
        """The size at which a key frame is made, if its window has this bucket."""
        return (self.side, self.side) if self.own_view else bucket

    def panel_width(self, view_width: int) -> int:
        """The width of the product's half of the key-frame canvas, in pixels that make whole tokens."""
        return 16 * math.ceil(view_width * self.panel / 16)


class Vace(Section):
    base: Base = Base(model="Wan-AI/Wan2.1-VACE-1.3B-diffusers", licence="Apache-2.0")
    prompt: str = "A person holds the product of the reference image in their hand and shows it to the camera."
    negative_prompt: str = "Blurred, distorted product, deformed hands, extra fingers, flicker."
    steps: PositiveInt = 50
    shift: PositiveFloat = 16
    guidance: Annotated[float, Field(ge=1)] = 5


class PublishedFile(Base):
    """One file of a hub's repository, or of a folder."""

    file: str


class PretrainedKeyframe(Section):
    base: Base = Base(model="black-forest-labs/FLUX.2-klein-4B", licence="Apache-2.0")
    prompt: str = (
        "Turn the first picture into a real photograph. The person holds the product of the second picture, "
        "exactly where it is and at the same size, with the same shape, colours and printed text. "
        "The fingers grip it naturally, its light and shadows match the room, and the blurred patches around it "
        "show the sharp clothes and background. Change nothing else. It is {product}."
    )
    side: Annotated[Side, Field(le=1024)] = 1024
    steps: PositiveInt = 4
    strength: Annotated[float, Field(gt=0, le=1)] = 1
    seeds: PositiveInt = 4
    judge: str = "facebook/dinov2-small"


class PretrainedVideo(Vace):
    """`steps`, `shift` and `guidance` hold only without distillation."""

    base: Base = Base(model="Wan-AI/Wan2.1-VACE-14B-diffusers", licence="Apache-2.0")
    prompt: str = (
        "A person shows a product to the camera, with natural hands. The product is rigid, and its label stays sharp "
        "and unchanged. It is {product}."
    )
    distilled: bool = True
    lora: PublishedFile = PublishedFile(
        model="lightx2v/Wan2.1-Distill-Loras",
        file="wan2.1_t2v_14b_lora_rank64_lightx2v_4step.safetensors",
        licence="Apache-2.0",
    )
    paste: Share = 0


class Pretrained(Section):
    keyframe: Annotated[PretrainedKeyframe, Affects.PRETRAINED_KEYFRAME_PIXELS] = PretrainedKeyframe()
    video: Annotated[PretrainedVideo, Affects.PRETRAINED_VIDEO_PIXELS] = PretrainedVideo()


class Judges(Section):
    """The networks behind the metrics. Without one, its metrics are reported as missing."""

    dinov2: str | None = "facebook/dinov2-small"
    dino: str | None = "facebook/dino-vitb16"
    inception: str | None = (
        "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth"
    )
    amt: str | None = "https://huggingface.co/lalala125/AMT/resolve/main/amt-s.pth"

    @property
    def models(self) -> list[str]:
        return [name for name in self.model_dump().values() if name and not name.startswith("https://")]


class Cluster(Section):
    """How the work is spread. None of it changes what is learnt, so it may change when a run resumes."""

    workers: PositiveInt = 1
    gpu: bool = False
    cpus: PositiveInt = 1
    sharding: Literal["fsdp2", "zero3"] = "fsdp2"
    shard_size: PositiveInt | None = None
    ulysses: PositiveInt = 1
    precision: Literal["fp32", "bf16"] = "fp32"
    activation_checkpointing: bool | Literal["selective"] = False
    compile: bool = False
    restarts: Annotated[int, Field(ge=0)] = 3
    peak_tflops: PositiveFloat | None = None

    @model_validator(mode="after")
    def _divides(self) -> Self:
        for name, size in (("shard_size", self.shard_size or 1), ("ulysses", self.ulysses)):
            if self.workers % size:
                raise ValueError(f"{name} {size} does not divide {self.workers} workers")
        if self.sharding == "zero3" and (self.ulysses > 1 or self.shard_size or self.compile):
            raise ValueError("compile, ulysses and shard_size need sharding fsdp2")
        return self


class Upkeep(Section):
    """Logging, validation and checkpointing. These too may change when it resumes."""

    log_every: PositiveInt = 10
    validate_every: PositiveInt = 500
    validation_samples: PositiveInt = 32
    checkpoint_every: PositiveInt = 500
    checkpoint_minutes: PositiveFloat | None = 30
    keep_checkpoints: PositiveInt = 2
    keep_best: bool = True
    max_skipped_steps: PositiveInt = 5


class Rendering(Section):
    """How results are made. Beyond rounding, only `crf` changes them."""

    crf: Annotated[int, Field(ge=1, le=51), Affects.PIXELS] = 18
    chunk: PositiveInt = 120
    gpu: bool | None = None
    workers: PositiveInt | None = None
    idle_workers: Annotated[int, Field(ge=0)] = 1
    encoders: PositiveInt | None = None
    batch: PositiveInt = 2
    compile: bool | None = None
    attention: str | None = None
    offload: bool = False
    ulysses: PositiveInt = 1
    mfu: Annotated[float, Field(gt=0, le=1)] = 0.4


class Recipe(Section):
    seed: Annotated[int, Affects.CLIPS | Affects.WEIGHTS] = 0
    tracking: Annotated[Tracking, Affects.CLIPS | Affects.PIXELS] = Tracking()
    hole: Annotated[Hole, IN_EVERY_FRAME] = Hole()
    placement: Annotated[Placement, IN_EVERY_FRAME | Affects.LAYOUT] = Placement()
    views: Annotated[Views, Affects.LATENTS | Affects.WINDOW_PIXELS]
    fusion: Annotated[bool, Affects.VIDEO_LATENTS | Affects.LAYOUT | Affects.DIT_PIXELS] = True
    use_keyframe: Annotated[bool, Affects.VIDEO_LATENTS | Affects.LAYOUT | Affects.DIT_PIXELS] = True
    pretrained_keyframes: Annotated[bool, Affects.DIT_PIXELS] = False
    colour_anchor: Annotated[bool, Affects.WINDOW_PIXELS] = True
    paste: Annotated[Paste, Affects.WINDOW_PIXELS] = Paste()
    clips: Annotated[Clips, Affects.CLIPS] = Clips()
    pairs: Annotated[Pairs, Affects.LATENTS] = Pairs()
    keyframe: KeyframeDit
    video: Dit
    vace: Annotated[Vace, Affects.VACE_PIXELS] = Vace()
    pretrained: Pretrained = Pretrained()
    judges: Annotated[Judges, Affects.NOTHING] = Judges()
    preparation: Annotated[Preparation, Affects.ACTORS] = Preparation()
    cluster: Annotated[Cluster, Affects.NOTHING] = Cluster()
    upkeep: Annotated[Upkeep, Affects.NOTHING] = Upkeep()
    rendering: Annotated[Rendering, Affects.NOTHING] = Rendering()

    @model_validator(mode="after")
    def _ranks_agree(self) -> Self:
        if self.rendering.ulysses > 1 and self.video.sampling.reuse_below:
            raise ValueError("under rendering.ulysses, GPUs could disagree on video.sampling.reuse_below: use one")
        return self

    @classmethod
    def from_stored(cls, fields: Mapping[str, Any]) -> Self:
        """The recipe of a dataset, run or bundle. A field that it lacks means the behaviour that it was made with."""
        return cls.model_validate(cls.with_legacy(fields, fields))

    @property
    def uses_hands(self) -> bool:
        """Whether its layout needs the hands' masks."""
        return self.placement.uses_hands or self.hole.uses_hands

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The DiTs that it trains."""
        return ("video",) if self.pretrained_keyframes else STAGES

    def window_span(self, fps: float) -> int:
        """How many frames of a clip one training window reaches over."""
        return self.clips.stride(fps) * (self.views.window - 1) + 1

    def dump_stage(self, stage: Stage, effects: Affects) -> dict[str, Any]:
        """Like `dump`, without the other stage's section."""
        return {name: value for name, value in self.dump(effects).items() if name == stage or name not in STAGES}

    def model_of(self, stage: Stage) -> Dit:
        return self.keyframe if stage == "keyframe" else self.video

    def bases(self, stages: Iterable[Stage]) -> list[Base]:
        return [base for stage in stages if (base := self.model_of(stage).base)]


def differences(ours: Any, theirs: Any, prefix: str = "") -> list[str]:
    """Says `a.b is 1, not 2` for each field of `theirs` that differs from `ours`."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        keys = sorted({*ours, *theirs})
        return [line for key in keys for line in differences(ours.get(key), theirs.get(key), f"{prefix}{key}.")]
    return [] if ours == theirs else [f"{prefix[:-1]} is {theirs}, not {ours}"]


def build_recipe(
    fields: Mapping[str, Any], overrides: Iterable[str] = (), stored: Mapping[str, Any] | None = None
) -> Recipe:
    """Validates `fields` after applying each `a.b=c` of `overrides`.

    `stored` is the recipe of the dataset or bundle at hand, whose behaviour a newer default must not change.
    """
    for override in overrides:
        name, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"--set takes a.b=c, not {override!r}")
        change = _parse(text, f"--set {override}")
        for key in reversed(name.strip().split(".")):
            change = {key: change}
        fields = _merge(fields, change)
    if stored:
        fields = Recipe.with_legacy(fields, stored)
    try:
        return Recipe.model_validate(
            _merge({"vace": Vace().model_dump(), "pretrained": Pretrained().model_dump()}, fields)
        )
    except ValidationError as error:
        raise InputError(f"recipe: {explain(error)}") from error


def read_recipe(name: str, built_in: Mapping[str, UPath], _children: tuple[UPath, ...] = ()) -> dict[str, Any]:
    """Reads the fields of a built-in recipe or a YAML file, over those of the recipe that it `extends`."""
    path = built_in.get(name) or (_children[-1].parent / name if _children and "://" not in name else locate(name))
    if not exists(path):
        raise InputError(f"recipe {name} is neither a file nor one of: {', '.join(sorted(built_in))}")
    require_file(path, "recipe")
    if path.resolve() in _children:
        raise InputError(f"recipe {path} extends itself")
    fields = _parse(path.read_bytes(), f"recipe {path}")
    if not isinstance(fields, dict):
        raise InputError(f"recipe {path} must be a YAML mapping")
    if parent := fields.pop("extends", None):
        return _merge(read_recipe(str(parent), built_in, (*_children, path.resolve())), fields)
    return fields


def _parse(text: str | bytes, what: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        raise InputError(f"{what} is not valid YAML: {' '.join(str(error).split())}") from error


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        old = merged.get(key)
        merged[key] = _merge(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return merged
