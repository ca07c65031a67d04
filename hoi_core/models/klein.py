"""FLUX.2 klein: its published configuration and its text encoder."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from hoi_core.models.family import Config
from hoi_core.models.loading import load_strictly
from hoi_core.models.text import TextEncoder

TEXT_TOKENS, TEXT_LAYERS = 512, (9, 18, 27)
TOKEN_SIDE = 16  # pixels
KLEIN_4B: Config = {  # its departures from the class's defaults
    "num_layers": 5,
    "num_single_layers": 20,
    "num_attention_heads": 24,
    "joint_attention_dim": 7680,
    "guidance_embeds": False,
}


class Qwen3Encoder(TextEncoder):
    """Three of Qwen3's hidden layers side by side, for a prompt that is written as a chat's first turn."""

    def __init__(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        from transformers import AutoTokenizer, Qwen3ForCausalLM

        self._tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
        self.model = load_strictly(Qwen3ForCausalLM, folder / "text_encoder", dtype).model

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        turns = [[{"role": "user", "content": text}] for text in texts]
        chats = self._tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        tokens = self._tokenizer(
            chats, padding="max_length", max_length=TEXT_TOKENS, truncation=True, return_tensors="pt"
        ).to(self.model.device)
        output = self.model(tokens.input_ids, tokens.attention_mask, output_hidden_states=True, use_cache=False)
        return torch.cat([output.hidden_states[layer] for layer in TEXT_LAYERS], dim=-1)
