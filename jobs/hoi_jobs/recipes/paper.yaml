# The paper's setting on 8 H100s, with our additions off. It gives no hyperparameters, so these are wan14b's.
extends: wan14b
hole: {kind: paper, keep_faces: false}
placement: {turn: false, size: hole, rigid: false, grip: false, avoid_mouth: false}
colour_anchor: false
clips: {max_fps: null}
views:
  crop: false
  own_scale: false
  buckets: [[480, 832], [832, 480], [576, 576]]
keyframe:
  base:
    model: black-forest-labs/FLUX.1-dev
  conditioning: tokens
  own_view: false
  training: {outside_weight: 1}
video:
  training: {outside_weight: 1, short_windows: 0}
