# For one 80 GB GPU: LoRAs on both models of wan14b-klein, which allow commercial use.
extends: wan14b-klein
keyframe:
  training: {steps: 3000, batch: 4, learning_rate: 1.0e-4, lora: {rank: 64, alpha: 64}}
video:
  training: {steps: 2000, batch: 4, learning_rate: 1.0e-4, lora: {rank: 64, alpha: 64}}
cluster:
  workers: 1
  shard_size: null
