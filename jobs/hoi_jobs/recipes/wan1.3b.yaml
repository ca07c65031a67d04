# For one 80 GB GPU: a full fine-tune of the small Wan, and a LoRA on FLUX.1-Fill-dev (non-commercial).
extends: wan14b
keyframe:
  training: {steps: 5000, batch: 8, learning_rate: 1.0e-4, lora: {rank: 64, alpha: 64}}
video:
  base:
    model: weizhou03/Wan2.1-Fun-1.3B-InP-Diffusers
    licence: Apache-2.0 for alibaba-pai's code; check the model card of this community conversion
  training: {batch: 8, learning_rate: 2.0e-5}
cluster:
  workers: 1
  shard_size: null
