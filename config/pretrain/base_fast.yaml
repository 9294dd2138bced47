# What the MERT_fast presets share. It is not a preset itself. docs/explanation/design.md gives the reasons.
extends: base

task:
  recipe_version: 2
  precision: fastest
  pad_audio: true
  min_sample_size: 24000

model:
  mixture_prob: 0.0
  mask_blocks: true

optimization:
  clip_norm: 10.0
  update_freq: [1]

lr_scheduler:
  _name: hold_decay
