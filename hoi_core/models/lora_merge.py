"""Merges a LoRA file into a DiT's weights: whole and at its own strength, or not at all.

diffusers' converters drop dense deltas and some alphas without a word, so the file is read here.
"""

import json
import re
from collections import defaultdict
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor
from upath import UPath

from hoi_core.errors import ModelError
from hoi_core.models.lora_names import diffusers_names, flat, has_swapped_halves
from hoi_core.store import locate, read_file

# A tensor's role, by the end of its key. PEFT may put the adapter's name in it, as in `lora_A.default.weight`.
ROLES = {
    "down": r"(lora_A(\.\w+)?|lora[._]down|down)\.weight|lora_A",
    "up": r"(lora_B(\.\w+)?|lora[._]up|up)\.weight|lora_B",
    "up_bias": r"lora_B(\.\w+)?\.bias",
    "alpha": r"alpha|lora_alpha",
    "magnitude": r"lora_magnitude_vector(\.\w+){0,2}",
    "diff": r"diff",
    "diff_b": r"diff_b",
}
PEFT_FILE, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
Adapter = dict[str, Tensor]  # one layer's tensors, by role


def merge_lora(transformer: torch.nn.Module, url: str, field: str = "sampling.lora") -> None:
    """Adds the file's low-rank terms and dense deltas to the weights, in place. Raises if any of them does not fit."""
    path = locate(url)
    content = read_file(path, field)
    try:
        tensors = load(content)
        config = _config(path, content, tensors)
        adapters, layers = _adapters(tensors), _layers(transformer)
        targets = {name: [layers[each] for each in diffusers_names(name, layers)] for name in adapters}
        if strays := sorted(name for name in adapters if not targets[name]):
            count = sum(len(adapters[name]) for name in strays)
            raise ValueError(f"{count} of its weights fit no layer, such as those of {strays[0]}")
        for name, adapter in adapters.items():
            _merge(name, adapter, targets[name], config)
    except (SafetensorError, ValueError, re.error) as error:
        raise ModelError(f"{field} {url} cannot be merged: {' '.join(str(error).split())[:300]}") from error


def _adapters(tensors: dict[str, Tensor]) -> dict[str, Adapter]:
    adapters: dict[str, Adapter] = defaultdict(dict)
    for key, tensor in tensors.items():
        renamed = re.sub(r"(\.modulation)?\.diff_m$", ".modulation.diff", key)
        for role, ending in ROLES.items():
            if match := re.fullmatch(rf"(.+?)\.(?:{ending})", renamed):
                if role in adapters[match[1]]:
                    raise ValueError(f"it holds two adapters for {match[1]}")
                adapters[match[1]][role] = tensor
                break
        else:
            raise ValueError(f"{key} is neither a low-rank term, an alpha nor a dense delta (.diff, .diff_b, .diff_m)")
    if not adapters:
        raise ValueError("it holds no weights")
    return adapters


def _layers(transformer: torch.nn.Module) -> dict[str, dict[str, Tensor]]:
    """Each layer's `weight` and `bias` under its flat name. A bare parameter is its own layer's weight."""
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, parameter in transformer.named_parameters():
        owner, _, kind = name.rpartition(".")
        if kind not in ("weight", "bias"):
            owner, kind = name, "weight"
        layers[flat(owner)][kind] = parameter.data
    return dict(layers)


def _config(path: UPath, content: bytes, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """The fields of PEFT's `LoraConfig` that the file's header states, or the config file beside it."""
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}
    if text := header.get("lora_adapter_metadata") or header.get("lora_config"):
        return {name.removeprefix("transformer."): value for name, value in json.loads(text).items()}
    is_from_peft = any(key.startswith("base_model.") for key in tensors)
    if path.name == PEFT_FILE and (is_from_peft or path.with_name(PEFT_CONFIG).exists()):
        return dict(json.loads(read_file(path.with_name(PEFT_CONFIG), "the file with sampling.lora's alpha,")))
    names = ["lora_alpha", "network_alpha", "alpha"]
    if any(".lora_down." in key for key in tensors):  # kohya's converters rename the keys as they multiply alpha in
        names.append("ss_network_alpha")
    return next(({"lora_alpha": header[name]} for name in names if header.get(name, "None") != "None"), {})


def _strength(name: str, adapter: Adapter, config: dict[str, Any]) -> float:
    """alpha / rank. A layer's own alpha counts before the config's, and with neither it is 1."""
    rank, alpha = len(adapter["down"]), config.get("lora_alpha")
    for pattern, value in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", name):
            alpha = value
            break
    if "alpha" in adapter:
        if adapter["alpha"].numel() != 1:
            raise ValueError(f"the alpha of {name} is not one number")
        alpha = adapter["alpha"].item()
    return 1.0 if alpha is None else float(alpha) / (rank**0.5 if config.get("use_rslora") else rank)


def _merge(name: str, adapter: Adapter, layers: list[dict[str, Tensor]], config: dict[str, Any]) -> None:
    adapter = {role: tensor.to(layers[0]["weight"].device, torch.float32) for role, tensor in adapter.items()}
    deltas = {kind: adapter[role] for kind, role in (("weight", "diff"), ("bias", "diff_b")) if role in adapter}
    if adapter.keys() & {"down", "up", "up_bias", "magnitude"} or not deltas:
        down, up = adapter.get("down"), adapter.get("up")
        if down is None or up is None or min(down.ndim, up.ndim) < 2 or not 0 < len(down) == up[0].numel():
            raise ValueError(f"{name} lacks one of its two low-rank matrices, or their ranks differ")
        strength = _strength(name, adapter, config)
        _add(name, strength * up.flatten(1) @ down.flatten(1), layers, "weight", adapter.get("magnitude"))
        if "up_bias" in adapter:
            _add(name, strength * adapter["up_bias"], layers, "bias")
    for kind, delta in deltas.items():
        _add(name, delta, layers, kind)


def _add(name: str, delta: Tensor, layers: list[dict[str, Tensor]], kind: str, magnitude: Tensor | None = None) -> None:
    """Adds `delta` to the `kind` parameter of `layers`, which share its rows. DoRA's `magnitude` sets their norms."""
    if any(kind not in layer for layer in layers):
        raise ValueError(f"it changes the {kind} of {name}, which has none")
    parameters = [layer[kind] for layer in layers]
    merged = torch.cat(parameters).float()
    if delta.squeeze().shape not in (merged.squeeze().shape, merged.reshape(len(merged), -1).squeeze().shape):
        raise ValueError(f"its delta for the {kind} of {name} is {tuple(delta.shape)}, not {tuple(merged.shape)}")
    delta = delta.reshape(merged.shape)
    merged += delta.roll(len(delta) // 2, 0) if has_swapped_halves(name) else delta
    if magnitude is not None:
        if magnitude.numel() != len(merged):
            raise ValueError(f"the magnitudes of {name} are not one for each output")
        merged = (magnitude.reshape(-1, 1) * torch.nn.functional.normalize(merged.flatten(1))).reshape(merged.shape)
    if not merged.isfinite().all():
        raise ValueError(f"the weights of {name} are not finite")
    for parameter, rows in zip(parameters, merged.split([len(each) for each in parameters]), strict=True):
        parameter.copy_(rows)
