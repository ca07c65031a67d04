# The layout for `--model pretrained`, on one 80 GB GPU. It is not for training.
extends: wan14b
views:
  buckets: [[480, 640], [640, 480], [576, 576], [480, 832], [832, 480]]  # VACE was trained on no smaller frames
cluster:
  workers: 1
  shard_size: null
