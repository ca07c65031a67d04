"""Maps the layer names in LoRA files, which are often the original model's, to diffusers' names."""

import re
from collections.abc import Collection

# Names are compared with `_` for `.`, as kohya's trainers write them.
PREFIX = re.compile(r"(?:(?:base_model|model|diffusion_model|transformer|pipe|dit|unet|lora|lycoris)_+)*")
# Substitutions, applied in order. A fused layer becomes its parts, as in `to_{q,k,v}`.
WAN = {
    r"self_attn": "attn1",
    r"cross_attn": "attn2",
    r"(attn\d)_([qkv])$": r"\1_to_\2",
    r"(attn\d)_o$": r"\1_to_out_0",
    r"norm_k_img$": "norm_added_k",
    r"([kv])_img$": r"add_\1_proj",
    r"ffn_0$": "ffn_net_0_proj",
    r"ffn_2$": "ffn_net_2",
    r"norm3$": "norm2",
    r"^(time|text)_embedding_0$": r"condition_embedder_\1_embedder_linear_1",
    r"^(time|text)_embedding_2$": r"condition_embedder_\1_embedder_linear_2",
    r"^time_projection_1$": "condition_embedder_time_proj",
    r"^img_emb_proj_0$": "img_emb_norm1",
    r"^img_emb_proj_1$": "img_emb_ff_net_0_proj",
    r"^img_emb_proj_3$": "img_emb_ff_net_2",
    r"^img_emb_proj_4$": "img_emb_norm2",
    r"^img_emb": "condition_embedder_image_embedder",
    r"^head_head$": "proj_out",
    r"^head_modulation$": "scale_shift_table",
    r"modulation$": "scale_shift_table",
    r"before_proj$": "proj_in",
    r"after_proj$": "proj_out",
}
FLUX = {
    r"^double_blocks": "transformer_blocks",
    r"^single_blocks": "single_transformer_blocks",
    r"(img_attn_qkv|processor_qkv_lora1?)$": "attn_to_{q,k,v}",
    r"(txt_attn_qkv|processor_qkv_lora2)$": "attn_add_{q,k,v}_proj",
    r"(img_attn_proj|processor_proj_lora1)$": "attn_to_out_0",
    r"(txt_attn_proj|processor_proj_lora2)$": "attn_to_add_out",
    r"txt_attn_norm_([qk])(uery|ey)_norm(_scale)?$": r"attn_norm_added_\1",
    r"(img_attn_)?norm_([qk])(uery|ey)_norm(_scale)?$": r"attn_norm_\2",
    r"mlp_0$": "mlp_net_0_proj",
    r"img_mlp(_net)?": "ff_net",
    r"txt_mlp(_net)?": "ff_context_net",
    r"img_mod_lin$": "norm1_linear",
    r"txt_mod_lin$": "norm1_context_linear",
    r"modulation_lin$": "norm_linear",
    r"linear1$": "{attn_to_q,attn_to_k,attn_to_v,proj_mlp}",
    r"(linear2|processor_proj_lora)$": "proj_out",
    r"^img_in$": "x_embedder",
    r"^txt_in$": "context_embedder",
    r"_in_layer$": "_linear_1",
    r"_out_layer$": "_linear_2",
    r"^time_in": "time_text_embed_timestep_embedder",
    r"^vector_in": "time_text_embed_text_embedder",
    r"^guidance_in": "time_text_embed_guidance_embedder",
    r"^final_layer_linear$": "proj_out",
    r"^final_layer_adaLN_modulation_1$": "norm_out_linear",
}


def flat(name: str) -> str:
    return name.replace(".", "_")


def diffusers_names(name: str, known: Collection[str]) -> list[str]:
    """The flat names in `known` that a file's `name` stands for: several for a fused layer, and none for a stray."""
    for substitutions in ({}, WAN, FLUX):
        renamed = PREFIX.sub("", flat(name), count=1)
        for pattern, replacement in substitutions.items():
            renamed = re.sub(pattern, replacement, renamed)
        fused = re.fullmatch(r"(.*)\{(.*)\}(.*)", renamed)
        names = [fused[1] + part + fused[3] for part in fused[2].split(",")] if fused else [renamed]
        if all(each in known for each in names):
            return names
    return []


def has_swapped_halves(name: str) -> bool:
    """Whether the layer's outputs are shift and scale, where diffusers has scale and shift."""
    return flat(name).endswith("final_layer_adaLN_modulation_1")
