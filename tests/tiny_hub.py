"""Tiny random checkpoints of the real classes, saved in the hub's layout."""

import diffusers
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from hoi_core.models.flux import Flux
from hoi_core.models.klein import Klein
from hoi_core.models.wan import Wan
from hoi_core.recipe import PretrainedVideo

LORA = PretrainedVideo().lora.file
WORDS = ["<pad>", "<unk>", "a", "person", "holds", "product", "hand", "the", "Blurred", "left", "</s>"]
T5 = {"vocab_size": len(WORDS), "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
CLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def write_hub(root):
    """Maps each hub id of the built-in recipes to its stand-in's folder."""
    folders = {}
    for name, published in (Wan.published | Flux.published).items():
        torch.manual_seed(0)
        folders[name] = root / name.replace("/", "--")
        # Small shards, so that the weights are spread over several files as the real ones are.
        (_wan() if "Wan" in name else _flux(published)).save_pretrained(folders[name], max_shard_size="60KB")
    _vace().save_pretrained(folders.setdefault("vace", root / "vace"))
    _klein().save_pretrained(folders.setdefault("klein", root / "klein"))
    folders |= dict.fromkeys(Klein.published, folders["klein"])
    dino = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=56)
    transformers.Dinov2Model(dino).save_pretrained(folders.setdefault("dino", root / "dino"))
    folders["lora"] = _write_distillation(root / "lora")
    return folders


def pretrained_on(hub):
    """Overrides that put the tiny checkpoints in the place of `pretrained`'s."""
    return [
        f"pretrained.keyframe={{base: {{model: {hub['klein']}}}, judge: {hub['dino']}, side: 96, seeds: 2}}",
        f"pretrained.video={{base: {{model: {hub['vace']}}}, lora: {{model: {hub['lora']}}}}}",
    ]


def _write_distillation(folder):
    """In the published file's layout: Wan's original names, low-rank terms and dense deltas."""
    layer = "diffusion_model.blocks.0.self_attn"
    shapes = {"v.lora_down.weight": (2, 24), "v.lora_up.weight": (24, 2), "v.diff_b": (24,), "norm_q.diff": (24,)}
    folder.mkdir()
    save_file({f"{layer}.{name}": torch.randn(shape) for name, shape in shapes.items()}, folder / LORA)
    return folder


def _klein():
    tokenizer = _tokenizer(512)
    tokenizer.chat_template = "left {{ messages[0].content }}{{ ' the' if add_generation_prompt }}"
    tokenizer.chat_template += "{{ ' hand' if enable_thinking is false }}"
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 4,
    }
    qwen = transformers.Qwen3Config(vocab_size=len(WORDS), num_hidden_layers=28, tie_word_embeddings=True, **sizes)
    vae = diffusers.AutoencoderKLFlux2(block_out_channels=[4] * 4, norm_num_groups=2, layers_per_block=1)
    vae.bn.running_mean.normal_(0, 0.2), vae.bn.running_var.uniform_(0.5, 2)
    transformer = diffusers.Flux2Transformer2DModel(
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=2,
        attention_head_dim=16,
        axes_dims_rope=(4, 4, 4, 4),
        joint_attention_dim=24,
        timestep_guidance_channels=16,
        guidance_embeds=False,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=2.02, use_dynamic_shifting=True)
    text_encoder = transformers.Qwen3ForCausalLM(qwen)
    return diffusers.Flux2KleinInpaintPipeline(scheduler, vae, text_encoder, tokenizer, transformer, is_distilled=True)


def _tokenizer(length):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", len(WORDS) - 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", eos_token="</s>", model_max_length=length
    )


def _wan():
    return diffusers.WanImageToVideoPipeline(
        tokenizer=_tokenizer(512),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**T5)),
        vae=diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        image_processor=transformers.CLIPImageProcessor(size={"height": 32, "width": 32}, do_center_crop=False),
        image_encoder=transformers.CLIPVisionModelWithProjection(
            transformers.CLIPVisionConfig(image_size=32, patch_size=16, **CLIP)
        ),
        transformer=diffusers.WanTransformer3DModel(
            in_channels=36,
            num_layers=2,
            num_attention_heads=2,
            attention_head_dim=12,
            ffn_dim=33,
            freq_dim=32,
            text_dim=16,
            image_dim=16,
            added_kv_proj_dim=24,
        ),
    )


def _vace():
    shared = {name: part for name, part in _wan().components.items() if name in ("tokenizer", "text_encoder", "vae")}
    transformer = diffusers.WanVACETransformer3DModel(
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=12,
        ffn_dim=33,
        freq_dim=32,
        text_dim=16,
        vace_layers=[0],
    )
    return diffusers.WanVACEPipeline(**shared, transformer=transformer, scheduler=diffusers.UniPCMultistepScheduler())


def _flux(published):
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[4] * 4,
        norm_num_groups=2,
        latent_channels=16,
        use_quant_conv=False,
        use_post_quant_conv=False,
        scaling_factor=0.3611,
        shift_factor=0.1159,
    )
    with torch.no_grad():  # the pipeline samples the posterior, so it must have no spread to be repeatable
        vae.encoder.conv_out.weight[16:] = 0
        vae.encoder.conv_out.bias[16:] = -30
    clip = transformers.CLIPTextConfig(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=len(WORDS) - 1, **CLIP)
    return diffusers.FluxFillPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=vae,
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=_tokenizer(77),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**T5)),
        tokenizer_2=_tokenizer(512),
        transformer=diffusers.FluxTransformer2DModel(
            num_layers=1,
            num_single_layers=1,
            num_attention_heads=2,
            attention_head_dim=12,
            axes_dims_rope=(4, 4, 4),
            joint_attention_dim=16,
            pooled_projection_dim=16,
            **published,
        ),
    )
