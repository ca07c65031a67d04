# The full method at about a million parameters a DiT, trained from scratch on a CPU: for the demo and the tests.
hole:
  fill: smooth  # its few steps then start from nearly the right background
paste: {photo_within: 40, source_within: 60}
views:
  window: 9
  own_scale: false  # at this size, sharpness would change visibly from window to window
  buckets: [[96, 96], [80, 112], [112, 80], [64, 128], [128, 64]]
pairs:
  variants: 3
  # A model this small answers a misaligned reference with blur, so it gets little jitter.
  colour_jitter: 0.03
  scale_jitter: 0.01
  angle_jitter: 1
  keyframe_blur: 3  # its own key frames are that soft
keyframe:
  codec: {kind: cosine, channels: 16}
  transformer:
    in_channels: 192  # 2x2 cells of 16 noisy, 16 condition and 4x4 mask channels
    out_channels: 64
    num_layers: 0
    num_single_layers: 4
    num_attention_heads: 4
    attention_head_dim: 32
    axes_dims_rope: [4, 14, 14]
    joint_attention_dim: 16
    pooled_projection_dim: 16
  panel: 0.125
  own_view: false
  prediction: correction
  training:
    steps: 900
    batch: 6
    micro_batch: 6
    learning_rate: 0.003
    muon: 1.5
    warmup: 50
    decay_share: 0.5
    shift: 5
    short_windows: 0
    outside_weight: 0.5
    huber: 0.1
  sampling: {steps: 4, shift: 8}
video:
  codec: {kind: cosine, channels: 64}
  transformer:
    in_channels: 132  # 64 noisy, 4 mask and 64 condition channels
    out_channels: 64
    num_layers: 3
    num_attention_heads: 4
    attention_head_dim: 32
    ffn_dim: 384
    text_dim: 16
    freq_dim: 64
  prediction: correction
  training:
    steps: 1200
    batch: 2
    micro_batch: 2
    learning_rate: 0.003
    muon: 1.5
    warmup: 50
    decay_share: 0.5
    shift: 5
    short_windows: 0
    outside_weight: 0.5
    huber: 0.1  # a squared error smears what it is unsure of, hand and background, over the product
  sampling: {steps: 4, shift: 8}
upkeep:
  log_every: 250
  validate_every: 1000
