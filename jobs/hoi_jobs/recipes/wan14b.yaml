# For 8 H100s. Non-commercial, because of FLUX.1-Fill-dev.
views:
  window: 81
  buckets: [  # a frame's tokens divide by 8 in each, for Ulysses
    [256, 256], [320, 320], [384, 384], [512, 512], [576, 576],
    [256, 320], [256, 384], [320, 384], [320, 512], [384, 512], [384, 640], [480, 640], [480, 832],
    [320, 256], [384, 256], [384, 320], [512, 320], [512, 384], [640, 384], [640, 480], [832, 480],
  ]
keyframe:
  base:
    model: black-forest-labs/FLUX.1-Fill-dev
    licence: FLUX.1 [dev] Non-Commercial License, which covers fine-tunes too
  prompt: On the left, a photo of a product. On the right, a hand holds the same product.
  training: {steps: 10000, batch: 32, learning_rate: 1.0e-5, warmup: 200, outside_weight: 0.3}
  sampling: {steps: 28}
video:
  base:
    model: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
    licence: Apache-2.0
  prompt: A person holds a product in their hand and shows it to the camera.
  negative_prompt: Blurred, distorted product, deformed hands, extra fingers, flicker.
  training: {steps: 5000, batch: 16, learning_rate: 1.0e-5, warmup: 200, outside_weight: 0.3}
  sampling: {steps: 40, shift: 3}
rendering:
  offload: true  # 57 GB of weights would leave too little of 80 for a window at 480p
cluster:
  workers: 8
  gpu: true
  cpus: 4
  shard_size: 8  # one node; further nodes hold copies
  precision: bf16
  activation_checkpointing: true
