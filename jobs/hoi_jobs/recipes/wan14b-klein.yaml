# Our recommendation, for 8 H100s. Both models allow commercial use.
extends: wan14b
keyframe:
  family: klein
  base:
    model: black-forest-labs/FLUX.2-klein-base-4B
    licence: Apache-2.0
  codec: {channels: 32}
  prompt: A hand holds the product of the second picture, where the first picture shows it.
  panel: 1
  training: {steps: 5000, product_dropout: 0.1}
video:
  training: {product_dropout: 0.1}
rendering:
  offload: false
