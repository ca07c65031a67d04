# The layout for `--model vace`: the whole frame at 480p, as VACE was trained. It is not for training.
extends: wan14b
views:
  crop: false
  buckets: [[480, 832], [832, 480], [576, 576]]
