"""What each recipe field affects. Every hash, and every check of a recipe against something stored, derives from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict
from pydantic.fields import FieldInfo

Marker = TypeVar("Marker")

# The fields of format version 1, which stored recipes always spell out. Never add to this: a later field is left out
# while it has its legacy value, so that adding it changes no hash.
VERSION_1_FIELDS = {
    "Recipe": "seed tracking hole placement views fusion use_keyframe colour_anchor paste clips pairs keyframe video "
    "vace judges preparation cluster upkeep rendering",
    "Tracking": "model size detector text_detector looks",
    "Hole": "kind margin feather keep_faces fill",
    "Paste": "photo_within source_within",
    "Placement": "turn size",
    "Views": "window buckets crop margin short_side",
    "Pairs": "variants decoy_aspect colour_jitter scale_jitter angle_jitter keyframe_blur validation_share",
    "Clips": "longest least_area drop_duplicates",
    "Actors": "count cpus gpus",
    "Preparation": "cut track encode",
    "CodecChoice": "kind channels",
    "Base": "model revision licence",
    "Lora": "rank alpha",
    "Training": "steps batch micro_batch learning_rate muon warmup decay_share weight_decay clip shift outside_weight "
    "huber prompt_dropout ema lora",
    "Sampling": "steps shift guidance euler lora fp8 reuse_below compute_every",
    "Dit": "base transformer codec prompt negative_prompt prediction training sampling",
    "KeyframeDit": "conditioning panel embedded_guidance text_tokens",
    "Vace": "base prompt negative_prompt steps shift guidance",
    "Judges": "dinov2 dino inception amt",
    "Cluster": "workers gpu cpus sharding shard_size ulysses precision activation_checkpointing compile restarts "
    "peak_tflops",
    "Upkeep": "log_every validate_every validation_samples checkpoint_every checkpoint_minutes keep_checkpoints "
    "max_skipped_steps",
    "Rendering": "crf chunk gpu workers idle_workers encoders batch compile attention offload ulysses mfu",
}


class Affects(Flag):
    """Tags a field, as `Annotated[T, Affects.X]`. A section's tag holds for those of its fields that have none."""

    NOTHING = auto()  # that is stored
    ACTORS = auto()  # only how `prepare` is spread, so a dataset's version leaves it out
    CLIPS = auto()  # what `prepare` draws from a recording
    KEYFRAME_LATENTS = auto()  # a change re-encodes that stage of a dataset
    VIDEO_LATENTS = auto()
    WEIGHTS = auto()  # what a run learns: it cannot resume with another value
    ARCHITECTURE = auto()  # a bundle is refused with another value
    LAYOUT = auto()  # what a bundle has learnt to expect: another value gets a warning
    DRAFT_PIXELS = auto()  # a change makes that renderer's results stale
    VACE_PIXELS = auto()
    DIT_PIXELS = auto()
    PRETRAINED_KEYFRAME_PIXELS = auto()
    PRETRAINED_VIDEO_PIXELS = auto()

    LATENTS = KEYFRAME_LATENTS | VIDEO_LATENTS
    WINDOW_PIXELS = VACE_PIXELS | DIT_PIXELS | PRETRAINED_KEYFRAME_PIXELS | PRETRAINED_VIDEO_PIXELS
    PIXELS = DRAFT_PIXELS | WINDOW_PIXELS


ANYTHING = ~Affects(0)


@dataclass(frozen=True)
class Legacy:
    """Marks a field whose default is new behaviour: earlier datasets, runs and bundles were made with `value`."""

    value: Any


class Section(BaseModel):
    """A group of recipe fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def dump(self, effects: Affects = ANYTHING, sparse: bool = False, _tag: Affects = ANYTHING) -> dict[str, Any]:
        """The fields that have any of `effects`, as JSON for a file or a hash.

        A field at its legacy value is left out if it was added after version 1, and with `sparse` in any case.
        """
        original = {name for cls in type(self).__mro__ for name in VERSION_1_FIELDS.get(cls.__name__, "").split()}
        as_json, dumped = self.model_dump(mode="json"), {}
        for name, field in type(self).model_fields.items():
            value, tag = getattr(self, name), marker_of(field, Affects) or _tag
            if (sparse or name not in original) and _is_legacy(field, value):
                continue
            if isinstance(value, Section):
                if inner := value.dump(effects, sparse, tag):
                    dumped[name] = inner
            elif tag & effects:
                dumped[name] = as_json[name]
        return dumped

    @classmethod
    def with_legacy(cls, fields: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
        """Fills each `Legacy` field that `fields` leaves unset with the value that it has in the `stored` recipe."""
        filled = dict(fields)
        for name, field in cls.model_fields.items():
            if legacy := marker_of(field, Legacy):
                filled.setdefault(name, stored.get(name, legacy.value))
            elif section := section_of(field):
                given = fields.get(name, None if field.default is None else {})
                if isinstance(given, Mapping) and (inner := section.with_legacy(given, stored.get(name) or {})):
                    filled[name] = inner
        return filled


def marker_of(field: FieldInfo, kind: type[Marker]) -> Marker | None:
    return next((marker for marker in field.metadata if isinstance(marker, kind)), None)


def section_of(field: FieldInfo) -> type[Section] | None:
    kinds = (field.annotation, *get_args(field.annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


def _is_legacy(field: FieldInfo, value: Any) -> bool:
    if legacy := marker_of(field, Legacy):
        return bool(value == legacy.value)
    has_new_defaults = isinstance(value, Section) and value.with_legacy({}, {})
    return value == field.default and not has_new_defaults
