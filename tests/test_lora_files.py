"""LoRA files as trainers and distillers save them: each is merged whole and at its own strength, or refused."""

import json

import pytest
import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from diffusers.loaders import single_file_utils
from safetensors.torch import save_file

from hoi_core.errors import InputError
from hoi_core.models.lora_merge import merge_lora

WIDTH, RANK, LAYER = 12, 2, "blocks.0.attn1.to_v"
DOWN, UP = torch.randn(2, WIDTH, RANK, generator=torch.Generator().manual_seed(0))
DOWN = DOWN.T.contiguous()


def wan():
    sizes = {"text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "image_dim": 8, "added_kv_proj_dim": WIDTH}
    return WanTransformer3DModel(num_attention_heads=1, attention_head_dim=WIDTH, num_layers=1, **sizes)


def flux():
    sizes = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 4, 4), "in_channels": 4}
    return FluxTransformer2DModel(
        num_attention_heads=1, attention_head_dim=WIDTH, num_layers=1, num_single_layers=1, **sizes
    )


def changes(model, folder, tensors, metadata=None, name="lora.safetensors"):
    before = {key: value.clone() for key, value in model.state_dict().items()}
    save_file({key: value.clone() for key, value in tensors.items()}, str(folder / name), metadata)
    merge_lora(model, str(folder / name))
    return {key: value - before[key] for key, value in model.state_dict().items() if not value.equal(before[key])}


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def pair(layer, down="lora_A.weight", up="lora_B.weight", alpha=None):
    return {f"{layer}.{down}": DOWN, f"{layer}.{up}": UP} | ({f"{layer}.alpha": torch.tensor(alpha)} if alpha else {})


def header(**config):
    return {"lora_adapter_metadata": json.dumps({f"transformer.{name}": value for name, value in config.items()})}


KOHYA = ("lora_down.weight", "lora_up.weight")


@pytest.mark.parametrize(
    ("tensors", "metadata", "strength"),
    [
        (pair(f"transformer.{LAYER}"), None, 1),
        (pair(f"transformer.{LAYER}", alpha=8), None, 4),
        (pair(f"transformer.{LAYER}"), header(r=RANK, lora_alpha=8), 4),
        (pair(f"transformer.{LAYER}"), header(lora_alpha=8, alpha_pattern={"attn1.to_v": 1}), 0.5),
        (pair(f"transformer.{LAYER}"), header(lora_alpha=8, use_rslora=True), 8 / RANK**0.5),
        (pair("blocks.0.self_attn.v", "lora_A.default.weight", "lora_B.default.weight"), None, 1),
        (pair("diffusion_model.blocks.0.self_attn.v", *KOHYA, alpha=0.5), None, 0.25),
        (pair("lora_unet_blocks_0_self_attn_v", *KOHYA, alpha=1), {"ss_network_alpha": "8"}, 0.5),
        (pair("lora_unet_blocks_0_self_attn_v", *KOHYA), {"ss_network_alpha": "8"}, 4),
    ],
)
def test_each_naming_is_merged_at_alpha_over_rank(folder, tensors, metadata, strength):
    assert_same(changes(wan(), folder, tensors, metadata), {f"{LAYER}.weight": strength * UP @ DOWN})


def test_pefts_alpha_is_in_the_file_beside_it(folder):
    tensors, name = pair(f"base_model.model.{LAYER}"), "adapter_model.safetensors"
    with pytest.raises(InputError, match=r"alpha.*adapter_config\.json"):
        changes(wan(), folder, tensors, name=name)
    (folder / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 8}')
    assert_same(changes(wan(), folder, tensors, name=name), {f"{LAYER}.weight": 4 * UP @ DOWN})


def test_a_dora_sets_each_rows_norm(folder):
    model = wan()
    changes(model, folder, pair(LAYER) | {f"{LAYER}.lora_magnitude_vector": torch.full((WIDTH,), 3.0)})
    assert_same(model.state_dict()[f"{LAYER}.weight"].norm(dim=1), torch.full((WIDTH,), 3.0))


def test_wans_dense_deltas_go_where_diffusers_puts_the_same_checkpoint_keys(folder):
    in_block = [f"{kind}_attn.{part}" for kind in ("self", "cross") for part in (*"qkvo", "norm_q", "norm_k")]
    in_block += ["cross_attn.k_img", "cross_attn.v_img", "cross_attn.norm_k_img", "norm3", "ffn.0", "ffn.2"]
    layers = [f"blocks.0.{name}" for name in in_block] + [f"img_emb.proj.{number}" for number in "0134"]
    layers += [f"{kind}_embedding.{number}" for kind in ("text", "time") for number in "02"]
    layers += ["time_projection.1", "patch_embedding", "head.head"]
    keys = {f"{layer}.weight": f"{layer}.diff" for layer in layers}
    keys |= {f"{layer}.bias": f"{layer}.diff_b" for layer in layers if "norm_" not in layer}
    keys |= {f"{layer}.modulation": f"{layer}.diff_m" for layer in ("blocks.0", "head")}
    model, targets = wan(), single_file_utils.convert_wan_transformer_to_diffusers(keys)
    deltas = {name: torch.randn_like(value) for name, value in model.state_dict().items()}
    assert_same(changes(model, folder, {f"diffusion_model.{targets[name]}": deltas[name] for name in deltas}), deltas)


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("lora_unet_double_blocks_0_img_attn_qkv", [f"transformer_blocks.0.attn.to_{part}" for part in "qkv"]),
        ("double_blocks.0.processor.qkv_lora2", [f"transformer_blocks.0.attn.add_{part}_proj" for part in "qkv"]),
        ("diffusion_model.double_blocks.0.txt_attn.proj", ["transformer_blocks.0.attn.to_add_out"]),
        ("double_blocks.0.img_mlp.0", ["transformer_blocks.0.ff.net.0.proj"]),
        ("double_blocks.0.txt_mlp.2", ["transformer_blocks.0.ff_context.net.2"]),
        ("double_blocks.0.txt_mod.lin", ["transformer_blocks.0.norm1_context.linear"]),
        ("single_blocks.0.modulation.lin", ["single_transformer_blocks.0.norm.linear"]),
        (
            "lora_unet_single_blocks_0_linear1",
            [f"single_transformer_blocks.0.{part}" for part in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")],
        ),
        ("lora_transformer_single_transformer_blocks_0_proj_out", ["single_transformer_blocks.0.proj_out"]),
        ("lora_unet_vector_in_out_layer", ["time_text_embed.text_embedder.linear_2"]),
        ("lora_unet_final_layer_adaLN_modulation_1", ["norm_out.linear"]),
    ],
)
def test_fluxs_fused_layers_are_split(folder, name, layers):
    model = flux()
    shapes = {f"{layer}.weight": model.get_submodule(layer).weight.shape for layer in layers}
    rows = [shape[0] for shape in shapes.values()]
    down, up = torch.randn(RANK, next(iter(shapes.values()))[1]), torch.randn(sum(rows), RANK)
    tensors = {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up, f"{name}.alpha": torch.tensor(8)}
    delta = single_file_utils.swap_scale_shift(4 * up @ down, dim=0) if "adaLN" in name else 4 * up @ down
    assert_same(changes(model, folder, tensors), dict(zip(shapes, delta.split(rows), strict=True)))


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (pair("lora_te1_text_model_encoder_layers_0_mlp_fc1"), "2 of its weights fit no layer"),
        ({"blocks.0.self_attn.q.hada_w1_a": UP}, "neither a low-rank term"),
        ({"blocks.0.self_attn.q.lora_A.weight": DOWN}, "lacks one of its two low-rank matrices"),
        ({"blocks.0.norm3.diff": torch.ones(5)}, r"is \(5,\), not \(12,\)"),
        ({"blocks.0.self_attn.norm_q.diff_b": torch.ones(WIDTH)}, "which has none"),
        ({"blocks.0.norm3.diff": torch.full((WIDTH,), torch.nan)}, "not finite"),
    ],
)
def test_what_cannot_be_merged_whole_is_refused(folder, more, cause):
    with pytest.raises(InputError, match=cause):
        changes(wan(), folder, pair(LAYER) | more)
