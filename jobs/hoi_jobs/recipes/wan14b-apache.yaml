# wan14b for commercial use. Fine-tuning undoes schnell's distillation, so it is sampled with ordinary steps.
extends: wan14b
keyframe:
  base:
    model: black-forest-labs/FLUX.1-schnell
    licence: Apache-2.0
  conditioning: tokens
  text_tokens: 256
